"""The lazy arrays from which every layout is composed: unpack the codes, then scale them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ....format.dtypes import F32, Array
from ....format.inputs import Region
from ....format.pieces import Box
from ...arrays.lazy import Derived, LazyArray
from ...arrays.reader import Reader

_GROUP = 8  # codes of any width fill this many times a whole number of bytes
_ALIGNED_CODES = 64  # and this many fill whole words, of up to 8 bytes
_WORKING_ELEMENTS = 1 << 21  # computed at once; each needs some 12 bytes meanwhile
IN_ORDER = tuple(range(_GROUP))


@dataclass(frozen=True)
class Unpacked(Derived):
    """The codes that each row's words hold, from the low bits up, as u8."""

    bits: int
    length: int  # codes a row; what follows them is padding
    order: tuple[int, ...] = IN_ORDER  # where each of 8 neighbouring fields belongs

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.inner.shape[:-1], self.length)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8)

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        first = box[-1].start - box[-1].start % _ALIGNED_CODES
        groups = -(-(box[-1].stop - first) // _ALIGNED_CODES) * (_ALIGNED_CODES // _GROUP)
        word_bits = 8 * self.inner.dtype.itemsize
        start, count = first * self.bits // word_bits, groups * _GROUP * self.bits // word_bits
        present = min(count, self.inner.shape[-1] - start)
        words = np.zeros((*out.shape[:-1], count), self.inner.dtype)
        self.inner.read_into(
            (*box[:-1], slice(start, start + present)), words[..., :present], reader
        )
        packed = words.view(np.uint8).reshape(-1, self.bits)
        codes = np.empty((len(packed), _GROUP), np.uint8)
        for field, place in enumerate(self.order):
            byte, shift = divmod(field * self.bits, 8)
            codes[:, place] = packed[:, byte] >> shift
            if shift + self.bits > 8:
                codes[:, place] |= packed[:, byte + 1] << (8 - shift)
        codes &= (1 << self.bits) - 1
        skipped = box[-1].start - first
        out[...] = codes.reshape(*out.shape[:-1], -1)[..., skipped : skipped + out.shape[-1]]


@dataclass(frozen=True)
class Reshaped(Derived):
    """The same elements in row-major order, under another shape of at least one axis."""

    lengths: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lengths

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self._fill(0, self.lengths, box, out, reader)

    def _fill(self, at: int, shape: tuple[int, ...], box: Box, out: Array, reader: Reader) -> None:
        row = math.prod(shape[1:])
        start, stop = at + box[0].start * row, at + box[0].stop * row
        if out.shape[1:] == shape[1:]:
            out[...] = self.inner.read_flat(start, stop, reader).reshape(out.shape)
        else:
            for index, row_start in enumerate(range(start, stop, row)):
                self._fill(row_start, shape[1:], box[1:], out[index], reader)


@dataclass(frozen=True)
class Viewed(Derived):
    """The same bytes as another type of the same size."""

    element: np.dtype[Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(box, out.view(self.inner.dtype), reader)


@dataclass(frozen=True)
class Combined(Derived):
    """`operation(element, operand)`, in the array's own type."""

    operation: np.ufunc
    operand: float

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(box, out, reader)
        self.operation(out, self.dtype.type(self.operand), out=out)


def _as_f32(values: Array) -> Array:
    if values.itemsize == 1 and values.dtype.kind not in "iu":
        return _float8_table(values.dtype)[values.view(np.uint8)]  # faster than converting
    return values.astype(np.float32, copy=False)


@cache
def _float8_table(dtype: np.dtype[Any]) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


@dataclass(frozen=True)
class Grid:
    """One value for each tile of a larger array. Tiles at the far edges may be partial."""

    values: LazyArray
    tile: tuple[int, ...]
    groups: LazyArray | None = None  # each column's tile, if their columns are scattered

    def regions(self) -> Iterator[Region]:
        for array in filter(None, (self.values, self.groups)):
            yield from array.regions()

    def spread(self, box: Box, reader: Reader, stride: int = 1) -> Array:
        """Return f32 that broadcasts to a box of the larger array, for each `stride`-th column."""
        tiles = [
            np.arange(axis.start, axis.stop) // n for axis, n in zip(box, self.tile, strict=True)
        ]
        if self.groups:
            tiles[-1] = self.groups.read(box[-1:], reader)
        tiles[-1] = tiles[-1][::stride]
        covered = tuple(slice(int(axis.min()), int(axis.max()) + 1) for axis in tiles)
        values = _as_f32(self.values.read(covered, reader))
        for axis in reversed(range(len(box))):
            is_scattered = self.groups and axis == len(box) - 1
            if values.shape[axis] > 1 and (values.shape[axis] != len(tiles[axis]) or is_scattered):
                values = values.take(tiles[axis] - covered[axis].start, axis)
        return values


@dataclass(frozen=True)
class Scaled(Derived):
    """(code - offset - zero) · scale in f32. `inner` has the codes, or indices into `table`."""

    scales: Grid
    zeros: Grid | None = None
    offset: int = 0
    table: LazyArray | None = None
    divides: bool = False  # by the scale, in place of multiplying
    span: tuple[int, int] | None = None  # the least and greatest code, if the codes are integers

    @property
    def dtype(self) -> np.dtype[Any]:
        return F32.array_dtype

    @property
    def gather_elements(self) -> int:
        return min(self.inner.gather_elements, _WORKING_ELEMENTS)

    def regions(self) -> Iterator[Region]:
        for part in (self.inner, self.scales, self.zeros, self.table):
            yield from part.regions() if part else ()

    def levels(self, box: Box, reader: Reader) -> Array:
        """Return what the scales multiply."""
        codes = self.inner.read(box, reader)
        if self.table:
            return _as_f32(self.table.read_flat(0, self.table.shape[0], reader))[codes]
        levels = _as_f32(codes)
        if self.zeros:
            levels -= self.zeros.spread(box, reader)
        if self.offset:
            levels -= self.offset
        return levels

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        height = max(_WORKING_ELEMENTS // math.prod(out.shape[1:]), 1)
        apply = np.divide if self.divides else np.multiply
        for start in range(box[0].start, box[0].stop, height):
            slab = (slice(start, min(start + height, box[0].stop)), *box[1:])
            target = out[start - box[0].start :][:height]
            with np.errstate(all="ignore"):
                apply(self.levels(slab, reader), self.scales.spread(slab, reader), out=target)
