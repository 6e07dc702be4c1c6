"""Where each byte of a tensor lies, given its type, its shape and the SIMD layout."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .. import native
from .dtypes import DType
from .lazy import cached_property

ROW_GROUP = 16  # every tile height divides this, so a tensor has one size in all layouts
LAYOUT_VERSION = 1  # part of a cached variant's key: raise it when a layout's tiling changes
BLOCK_TILING_VERSION = 1  # the same for the tiles of GGUF's blocks

ALIGNMENT = 64  # a cache line, and the widest register
PAGE = 4096  # what uncached reads need
PIECE_BYTES = 1 << 20  # data under one checksum: it stays in L2 from copy to hash to write
SCALE_BYTES = 2  # f16
ROW_SUM_BYTES = 4  # i32
MAX_RANK = 16
MAX_ELEMENTS = 1 << 42  # with the largest element, a size still fits in 63 bits
MAX_PACKED_INPUTS = 1 << 17  # the longest row whose int8 dot product fits in 32 bits


class Tiling(NamedTuple):
    rows: int
    run: int  # bytes


ROW_MAJOR = Tiling(1, 0)


class _Layout(NamedTuple):
    blocks: Tiling  # of the types with a plane of scales
    integers: Tiling  # of the types with one multiplier


_TILINGS = {
    "portable": _Layout(blocks=ROW_MAJOR, integers=ROW_MAJOR),
    "ssse3": _Layout(blocks=Tiling(4, 4), integers=Tiling(8, 16)),
    "avx2": _Layout(blocks=Tiling(8, 4), integers=Tiling(8, 32)),
    "avx512": _Layout(blocks=Tiling(16, 4), integers=Tiling(8, 64)),
}
LAYOUTS = tuple(_TILINGS)


def tiling_for(dtype: DType, layout: str) -> Tiling:
    if not dtype.in_planes:
        return ROW_MAJOR
    return _TILINGS[layout].integers if dtype.has_multiplier else _TILINGS[layout].blocks


def kernel_form_tiling(layout: str) -> Tiling:
    """Return the tiling in which the kernels read GGUF's blocks. No file's index names it."""
    return _TILINGS[layout].blocks


def resolve_layout(name: str) -> str:
    """Return the layout that `name` means on this CPU."""
    if name in ("native", "auto"):
        return native.native_layout()
    if name not in _TILINGS:
        raise ValueError(f"unknown layout {name!r}; use native, {', '.join(LAYOUTS)}")
    return name


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Piece(NamedTuple):
    """The units of one slab that share a checksum; `data` and `side` count from the tensor."""

    slab: int
    first: int
    units: int
    data: slice
    side: slice


@dataclass(frozen=True)
class TensorSpec:
    dtype: DType
    shape: tuple[int, ...]  # packed: (…, outputs, inputs)
    tiling: Tiling = ROW_MAJOR
    transposed: bool = False  # quantised only: the model has the last two axes swapped
    stacked: bool = False  # the first axis counts experts

    def in_layout(self, layout: str) -> "TensorSpec":
        tiling = tiling_for(self.dtype, layout)
        return self if tiling == self.tiling else _retiled(self, tiling)

    def for_kernels(self, layout: str) -> "TensorSpec":
        """Do as `in_layout`, and also tile GGUF's blocks, which only a cache or memory may hold."""
        if not self.has_kernel_form:
            return self.in_layout(layout)
        return _retiled(self, kernel_form_tiling(layout))

    @cached_property
    def has_kernel_form(self) -> bool:
        """Whether these are GGUF's blocks that multiply faster with each ROW_GROUP interleaved."""
        if not (self.dtype.stored_as_gguf and self.dtype.multipliable):
            return False
        matrix_axes = len(self.shape) - self.stacked  # of a slab
        return (
            matrix_axes >= 2
            and self.outputs >= ROW_GROUP
            and self.shape[-1] <= MAX_PACKED_INPUTS
            and (matrix_axes == 2 or self.outputs % ROW_GROUP == 0)  # no group spans two matrices
        )

    @cached_property
    def block_row_bytes(self) -> int:
        """Bytes of one row as GGUF's blocks."""
        return self.shape[-1] // self.dtype.block_elements * self.dtype.block_bytes

    def defect(self) -> str | None:
        """Say why a file cannot hold such a tensor, if it cannot."""
        dtype, shape = self.dtype, self.shape
        if len(shape) > MAX_RANK:
            return f"it has {len(shape)} axes and the limit is {MAX_RANK}"
        if math.prod(length or 1 for length in shape) > MAX_ELEMENTS:
            return f"shape {shape} is over the limit of 2^42 elements"
        if dtype.is_quantized:
            if not shape or 0 in shape:
                return f"{dtype} cannot hold the empty or 0-d shape {shape}"
            if shape[-1] % dtype.block_elements:
                return (
                    f"{dtype} needs rows of a multiple of {dtype.block_elements}, not {shape[-1]}"
                )
        if dtype.in_planes and shape[-1] > MAX_PACKED_INPUTS:
            return f"{dtype} allows rows of up to {MAX_PACKED_INPUTS}, not {shape[-1]}"
        if self.transposed and not (dtype.is_quantized and len(shape) >= 2):
            return "only a quantised matrix can be marked transposed"
        if self.stacked and (len(shape) < 2 or 0 in shape or (dtype.in_planes and len(shape) != 3)):
            return f"{dtype} of shape {shape} cannot be a stack of experts"
        return None

    @cached_property
    def outputs(self) -> int:
        """Rows of each packed matrix, padding left out."""
        return self.shape[-2] if len(self.shape) > 1 else 1

    @cached_property
    def slabs(self) -> int:
        if self.dtype.in_planes:
            return math.prod(self.shape[:-2])
        return self.shape[0] if self.stacked else 1

    @cached_property
    def units(self) -> int:
        if self.dtype.in_planes:
            return round_up(self.outputs, ROW_GROUP)
        return math.prod(self.shape) // self.dtype.block_elements // self.slabs

    @cached_property
    def unit_bytes(self) -> int:
        dtype = self.dtype
        if dtype.has_scale_plane:
            return self.shape[-1] // dtype.block_elements * (dtype.block_bytes - SCALE_BYTES)
        if dtype.has_multiplier:
            return round_up(self.shape[-1] * dtype.block_bytes, ALIGNMENT)  # the longest run
        return dtype.block_bytes

    @cached_property
    def side_unit_bytes(self) -> int:
        if self.dtype.has_scale_plane:
            return self.shape[-1] // self.dtype.block_elements * SCALE_BYTES
        return ROW_SUM_BYTES if self.dtype.shifted else 0

    @cached_property
    def side_offset(self) -> int:
        """Where the side plane starts in a slab."""
        return self.units * self.unit_bytes

    @cached_property
    def slab_bytes(self) -> int:
        return self.units * (self.unit_bytes + self.side_unit_bytes)

    @cached_property
    def stride(self) -> int:
        if self.stacked:
            return round_up(self.slab_bytes, PAGE)
        return round_up(self.slab_bytes, ALIGNMENT) if self.dtype.in_planes else self.slab_bytes

    @cached_property
    def size(self) -> int:
        return self.slabs * self.stride

    @cached_property
    def piece_units(self) -> int:
        group = ROW_GROUP if self.dtype.in_planes else 1
        return max(1, PIECE_BYTES // (group * self.unit_bytes)) * group

    @cached_property
    def slab_pieces(self) -> int:
        return -(-self.units // self.piece_units)

    @cached_property
    def piece_count(self) -> int:
        return self.slabs * self.slab_pieces

    def piece(self, number: int) -> Piece:
        slab, position = divmod(number, self.slab_pieces)
        first = position * self.piece_units
        units = min(self.piece_units, self.units - first)
        data = slab * self.stride + first * self.unit_bytes
        side = slab * self.stride + self.side_offset + first * self.side_unit_bytes
        return Piece(
            slab,
            first,
            units,
            slice(data, data + units * self.unit_bytes),
            slice(side, side + units * self.side_unit_bytes),
        )

    def pieces(self) -> Iterator[Piece]:
        return map(self.piece, range(self.piece_count))


@functools.lru_cache(maxsize=1024)  # a load asks for each tiling several times
def _retiled(spec: TensorSpec, tiling: Tiling) -> TensorSpec:
    return replace(spec, tiling=tiling)
