"""Laying out, checksumming and reordering one piece of a tensor."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from .. import native
from ..native import system
from .dtypes import Array
from .specs import ROW_MAJOR, SCALE_BYTES, Piece, TensorSpec, Tiling

Box = tuple[slice, ...]  # one `slice(start, stop)` an axis, in bounds


class Planes(NamedTuple):
    """Whole units of one slab, as flat uint8 arrays. `side` is empty for most types."""

    data: Array
    side: Array


class Digests(NamedTuple):
    stored: bytes  # the piece's checksum
    canonical: bytes  # that of its row-major bytes, which goes into the content id


def checksum(planes: Planes) -> bytes:
    if not planes.side.size:
        return xxh3_128_digest(planes.data.data)
    state = xxh3_128(planes.data.data)
    state.update(planes.side.data)
    return state.digest()


def scale_tiling(tiling: Tiling) -> Tiling:
    return tiling if tiling == ROW_MAJOR else Tiling(tiling.rows, SCALE_BYTES)


def retile(spec: TensorSpec, source: Planes, target: Planes, old: Tiling, new: Tiling) -> None:
    """Reorder groups of 16 packed rows. `target` may be `source`."""
    native.reorder(source.data, target.data, spec.unit_bytes, old, new)
    if spec.dtype.has_scale_plane:
        old, new = scale_tiling(old), scale_tiling(new)
        native.reorder(source.side, target.side, spec.side_unit_bytes, old, new)
    else:
        target.side[:] = source.side  # row sums are never tiled


def retile_blocks(spec: TensorSpec, rows: Array, old: Tiling, new: Tiling) -> None:
    """Reorder GGUF's blocks in place. Rows after the last whole group of 16 stay as they are."""
    native.retile_gguf_blocks(spec.dtype.name, rows, spec.block_row_bytes, old.rows, new.rows)


def tile_and_hash(spec: TensorSpec, planes: Planes) -> Digests:
    """Put a row-major piece into its spec's tiling, in place, hashing it before and after."""
    canonical = checksum(planes)
    if spec.tiling == ROW_MAJOR:
        return Digests(canonical, canonical)
    retile(spec, planes, planes, ROW_MAJOR, spec.tiling)
    return Digests(checksum(planes), canonical)


def block_fields(blocks: Array) -> tuple[Array, Array]:
    """View the scales and the integers of q8_0 or q4_0 blocks."""
    fields = blocks.view([("scale", "u2"), ("integers", f"V{blocks.itemsize - SCALE_BYTES}")])
    return fields["scale"], fields["integers"]


def as_planes(spec: TensorSpec, piece: Piece, units: Array) -> Planes:
    """Return a row-major piece, given its units as the rows of an array of elements or blocks."""
    units = units[: piece.units]
    if not spec.dtype.in_planes:
        data = units.reshape(-1).view(np.uint8)
        return Planes(data, data[:0])
    rows, row_elements = units.shape
    data = np.empty((piece.units, spec.unit_bytes), np.uint8)
    side = np.empty((piece.units, spec.side_unit_bytes), np.uint8)
    data[rows:] = side[rows:] = 0
    if spec.dtype.has_scale_plane:
        scales, integers = block_fields(units)
        side.view(scales.dtype)[:rows] = scales
        data.view(integers.dtype)[:rows] = integers
    else:
        data.view(units.dtype)[:rows, :row_elements] = units
        data.view(units.dtype)[:rows, row_elements:] = 0
        if spec.dtype.shifted:
            side.view(np.int32)[:rows, 0] = units.sum(axis=1, dtype=np.int32)
    return Planes(data.reshape(-1), side.reshape(-1))


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, length) for length in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in box)


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Cover the elements from `start` to `stop`, in order, with under two boxes an axis."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if within or stop - start < inner:
            end = min(stop - row * inner, inner)
            yield from ((slice(row, row + 1), *box) for box in boxes(shape[1:], within, end))
            start = row * inner + end
        else:
            yield (slice(row, stop // inner), *whole(shape[1:]))
            start = stop // inner * inner


def box_targets(shape: tuple[int, ...], start: int, out: Array) -> Iterator[tuple[Box, Array]]:
    """Pair each box of the range that flat `out` will hold with its own part of `out`."""
    filled = 0
    for box in boxes(shape, start, start + out.size):
        lengths = box_shape(box)
        count = math.prod(lengths)
        yield box, out[filled : filled + count].reshape(lengths)
        filled += count


class Sink(Protocol):
    """Where a writer stores bytes, at offsets of its choice."""

    starts_zeroed: bool

    def staging(self, offset: int, size: int) -> Array:
        """Return memory in which to assemble bytes that will then be passed to `write`."""

    def write(self, offset: int, data: Array) -> None:
        """Store a flat uint8 array."""


class FileSink:
    starts_zeroed = True

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.written: list[int] = []  # the starts and ends of all writes

    def staging(self, offset: int, size: int) -> Array:
        return np.empty(size, np.uint8)

    def write(self, offset: int, data: Array) -> None:
        if data.size:
            system.write_at(self.fd, data, offset)
            self.written += offset, offset + data.size


class BufferSink:
    starts_zeroed = False

    def __init__(self, buffer: Array) -> None:
        self._buffer = buffer

    def staging(self, offset: int, size: int) -> Array:
        return self._buffer[offset : offset + size]

    def write(self, offset: int, data: Array) -> None:
        self._buffer[offset : offset + data.size] = data  # numpy skips a copy onto itself


@contextmanager
def job_sink(fd: int) -> Iterator[FileSink]:
    """Yield a sink for one job, and then start writing its bytes back while other jobs run.

    Left to the final flush, write-back would not overlap the work and would double the time.
    """
    sink = FileSink(fd)
    yield sink
    if sink.written:
        system.start_writeback(fd, min(sink.written), max(sink.written) - min(sink.written))


def write_piece(sink: Sink, spec: TensorSpec, offset: int, piece: Piece, planes: Planes) -> Digests:
    """Store a row-major piece of the tensor at `offset`. Tiling it overwrites `planes`."""
    digests = tile_and_hash(spec, planes)
    sink.write(offset + piece.data.start, planes.data)
    sink.write(offset + piece.side.start, planes.side)
    return digests
