"""Arrays that lie in a file: at any strides, or packed in tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import native
from ...format.dtypes import Array, DType
from ...format.errors import FETCH_AGAIN
from ...format.inputs import Region
from ...format.pieces import Box, block_fields, box_shape
from ...format.specs import ROW_MAJOR, Tiling, round_up
from .lazy import GATHER_BYTES, Derived, LazyArray, Shaped, element_dtype
from .reader import Reader

_BLOCK_BYTES = 512 << 10  # rearranged at once; it stays in L2, where a transposing copy is fast
_SEEK_BYTES = 2048  # reading a shorter gap costs less than a system call to skip it

_BAND_BYTES = 1 << 20  # untiled at once, however few of the columns are wanted


def row_major_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _span(lengths: Sequence[int], strides: Sequence[int], itemsize: int) -> int:
    """Return the bytes from the first element to the end of the last."""
    return itemsize + sum((n - 1) * stride for n, stride in zip(lengths, strides, strict=True))


@dataclass(frozen=True)
class Strided(Shaped, LazyArray):
    """Make one with `strided`, which checks the bounds."""

    region: Region
    offset: int
    element: np.dtype[Any]
    lengths: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    swap_width: int

    @property
    def gather_elements(self) -> int:
        moving = [stride for stride in self.strides if stride]
        in_order = moving == sorted(moving, reverse=True)
        return 0 if in_order else GATHER_BYTES // self.element.itemsize

    def regions(self) -> Iterator[Region]:
        yield self.region

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        skipped = sum(axis.start * stride for axis, stride in zip(box, self.strides, strict=True))
        self._gather(self.offset + skipped, out, reader)

    def _gather(self, start: int, out: Array, reader: Reader) -> None:
        itemsize, lengths = out.itemsize, out.shape
        moving = [axis for axis, length in enumerate(lengths) if length > 1]
        if out.flags.c_contiguous and all(out.strides[a] == self.strides[a] for a in moving):
            raw = out.reshape(-1).view(np.uint8)
            reader.read(self.region, start, raw)
            self._swap(raw)
            return

        # Either read all that the box spans, or one run for each step along the widest axis.
        strides, size = list(self.strides), _span(lengths, self.strides, itemsize)
        axis = max(moving, key=self.strides.__getitem__)
        stride, count = strides[axis], lengths[axis]
        run = size - (count - 1) * stride
        skips_gaps = stride - run >= _SEEK_BYTES
        if skips_gaps:
            strides[axis], size = run, run * count
        if size > max(_BLOCK_BYTES, itemsize):
            half, along = count // 2, out.swapaxes(0, axis)
            self._gather(start, along[:half].swapaxes(0, axis), reader)
            self._gather(start + half * stride, along[half:].swapaxes(0, axis), reader)
            return
        raw = np.empty(size, np.uint8)
        if skips_gaps:
            reader.read_runs(self.region, start, raw, run, stride)
        else:
            reader.read(self.region, start, raw)
        self._swap(raw)
        # As plain bits: numpy's fast loops know neither bfloat16 nor records.
        bits = np.dtype(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")
        out.view(bits)[...] = np.ndarray(lengths, bits, raw, 0, strides)

    def _swap(self, raw: Array) -> None:
        if self.swap_width > 1:
            raw.view(f"u{self.swap_width}").byteswap(inplace=True)


def strided(
    name: str,
    region: Region,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    *,
    offset: int = 0,
    strides: Sequence[int] | None = None,
    swap_width: int = 0,
) -> Strided:
    """Describe tensor `name` in a region; `offset` and `strides` count bytes.

    For big-endian data, `swap_width` is the size of one number (half a complex element).
    """
    if strides is None:
        strides = row_major_strides(shape, dtype.itemsize)
    if len(strides) != len(shape) or min((offset, *shape, *strides)) < 0:
        raise region.file.error(
            f"tensor '{name}' has an impossible shape, stride or offset; {FETCH_AGAIN}"
        )
    # The stride of an axis that never advances is arbitrary, and would hide a tie.
    strides = [stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True)]
    end = 0 if 0 in shape else offset + _span(shape, strides, dtype.itemsize)
    if end > region.size:
        raise region.file.error(
            f"tensor '{name}' needs {end} bytes but its data is truncated to {region.size}; "
            f"{FETCH_AGAIN}"
        )
    return Strided(region, offset, dtype, tuple(shape), tuple(strides), swap_width)


@dataclass(frozen=True)
class Untiled(Shaped, Derived):
    """`inner` is a plane of bytes (…, padded rows, row bytes); this is what its tiles hold."""

    tiling: Tiling
    element: np.dtype[Any]
    lengths: tuple[int, ...]  # padding left out

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        if len(box) == 1:  # a vector is stored as a matrix of one row
            box, out = (slice(0, 1), *box), out[np.newaxis]
        *stack, rows, columns = box
        group, row_bytes = self.tiling.rows, self.inner.shape[-1]
        band_rows = max(1, _BAND_BYTES // (group * row_bytes)) * group
        for matrix in np.ndindex(box_shape(tuple(stack))):
            place = [
                slice(a.start + i, a.start + i + 1) for a, i in zip(stack, matrix, strict=True)
            ]
            for top in range(rows.start // group * group, rows.stop, band_rows):
                start, stop = max(top, rows.start), min(top + band_rows, rows.stop)
                band_box = (*place, slice(top, round_up(stop, group)), slice(0, row_bytes))
                band = self.inner.read(band_box, reader).reshape(-1, row_bytes)
                native.reorder(band, band, row_bytes, self.tiling, ROW_MAJOR)
                values = band.view(self.element)[start - top : stop - top, columns]
                out[matrix][start - rows.start : stop - rows.start] = values


@dataclass(frozen=True)
class JoinedBlocks(Derived):
    """q8_0 or q4_0 blocks from their integers (`inner`, one element a block) and their scales."""

    scales: LazyArray
    block_type: DType

    @property
    def dtype(self) -> np.dtype[Any]:
        return element_dtype(self.block_type)

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        scales, integers = block_fields(out)
        self.scales.read_into(box, scales, reader)
        self.inner.read_into(box, integers, reader)
