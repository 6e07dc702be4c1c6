"""Laying out, checksumming and reordering one piece of a tensor."""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from .. import native
from .dtypes import Array
from .layouts import ROW_MAJOR, Tiling
from .specs import SCALE_BYTES, Piece, TensorSpec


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
