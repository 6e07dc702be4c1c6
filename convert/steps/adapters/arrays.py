"""The lazy arrays that adapters are made of, and that they make of a base's weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .... import native
from ....format.dtypes import Array
from ....format.inputs import Region
from ....format.pieces import Box
from ...arrays.lazy import Derived, LazyArray, Shaped
from ...arrays.reader import Reader

_SLAB_ELEMENTS = 1 << 19  # read at once in a pass over a whole matrix
_CACHED_ELEMENTS = 1 << 16  # of a product, so that it is still in L2 when it is added
_REMEMBERED_MATRICES = 16
_BAND_BYTES, _REMEMBERED_BANDS = 8 << 20, 4


def _slabs(rows: slice, width: int) -> Iterator[tuple[slice, slice]]:
    """Cut a range of rows into a few at a time. Yield each part, and its place in the range."""
    height = max(_SLAB_ELEMENTS // width, 1)
    for start in range(rows.start, rows.stop, height):
        stop = min(start + height, rows.stop)
        yield slice(start, stop), slice(start - rows.start, stop - rows.start)


@dataclass(frozen=True)
class LowRankSum(Derived):
    """inner + scale · left · right, all of f32."""

    left: LazyArray  # (rows, rank)
    right: LazyArray  # (rank, columns)
    scale: float

    def regions(self) -> Iterator[Region]:
        for array in (self.inner, self.left, self.right):
            yield from array.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(box, out, reader)
        rank, width = self.right.shape[0], out.shape[1]
        # Unlike BLAS, the kernel for column-major matrices adds in one order, without fusing.
        # A single column would pass for row-major, so it is doubled.
        columns = np.empty((rank, width), np.float32)
        self.right.read_into((slice(0, rank), box[1]), columns, reader)
        columns = columns.repeat(2, axis=1) if width == 1 else columns
        right = native.float_matrix(columns.T, fused=False)
        left = np.empty((len(out), rank), np.float32)
        self.left.read_into((box[0], slice(0, rank)), left, reader)
        height = max(_CACHED_ELEMENTS // width, 1)
        products = np.empty((min(height, len(out)), columns.shape[1]), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for top in range(0, len(out), height):
                rows, product = out[top : top + height], products[: len(out) - top]
                native.matmul(left[top : top + height], right, None, product, 1)
                if self.scale != 1:
                    product *= self.scale
                rows += product[:, :width]


@dataclass(frozen=True)
class Rescaled(Derived):
    """DoRA: each output's weights are scaled to the length that `magnitudes` gives it."""

    magnitudes: LazyArray
    outputs_are_columns: bool

    def regions(self) -> Iterator[Region]:
        yield from self.inner.regions()
        yield from self.magnitudes.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(box, out, reader)
        outputs = box[self.outputs_are_columns]
        if not self.outputs_are_columns and out.shape[1] == self.shape[1]:
            squares = _row_squares(out)
        elif self.outputs_are_columns or len(out) > 1:
            squares = self._all_squares(reader)[outputs]
        else:  # the part of a row with which a step starts or ends
            squares = _row_squares(self.inner.read((outputs, slice(0, self.shape[1])), reader))
        lengths = np.sqrt(squares).astype(np.float32)
        with np.errstate(all="ignore"):
            # Weights that are all zero have no direction, and stay zero.
            factors = np.where(lengths == 0, 0, self.magnitudes.read((outputs,), reader) / lengths)
            out *= factors if self.outputs_are_columns else factors[:, None]

    def _all_squares(self, reader: Reader) -> Array:
        """Return every output's sum of squares. That takes a pass, which a process makes once."""
        memo = _memo(self)
        if not memo:
            height, width = self.shape
            sums = np.zeros(self.magnitudes.shape, np.float64)
            for rows, _ in _slabs(slice(0, height), width):
                slab = self.inner.read((rows, slice(0, width)), reader)
                if self.outputs_are_columns:
                    sums += np.square(slab, dtype=np.float64).sum(axis=0)
                else:
                    sums[rows] = _row_squares(slab)
            memo.append(sums)
        return memo[0]


def _row_squares(values: Array) -> Array:
    return np.asarray(np.square(values, dtype=np.float64, order="C").sum(axis=1))


@lru_cache(maxsize=_REMEMBERED_MATRICES)
def _memo(array: Rescaled) -> list[Array]:
    """Return a list that all equal arrays share, such as the copies that a cluster's jobs hold."""
    return []


@dataclass(frozen=True)
class WithRows(Derived):
    """A matrix with some rows replaced. It grows if their numbers lie past its end."""

    rows: LazyArray
    numbers: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        height, width = self.inner.shape
        return max(height, max(self.numbers) + 1), width

    def regions(self) -> Iterator[Region]:
        yield from self.inner.regions()
        yield from self.rows.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        start, stop = box[0].start, box[0].stop
        if (end := min(stop, self.inner.shape[0])) > start:
            self.inner.read_into((slice(start, end), box[1]), out[: end - start], reader)
        for place, number in enumerate(self.numbers):
            if start <= number < stop:
                out[number - start] = self.rows.read((slice(place, place + 1), box[1]), reader)[0]


@dataclass(frozen=True)
class ScaledSum(Derived):
    """inner + scale · addend, all of f32."""

    addend: LazyArray
    scale: float

    def regions(self) -> Iterator[Region]:
        yield from self.inner.regions()
        yield from self.addend.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = self.inner.read(box, reader) + self.addend.read(box, reader) * self.scale


@dataclass(frozen=True)
class ExpertColumns(Derived):
    """`inner[:, expert::experts]`, which is how PEFT stores one expert's B.

    Reading that takes a pass over all of `inner`, so a pass keeps a band of neighbouring experts.
    """

    expert: int
    experts: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape[0], self.inner.shape[1] // self.experts

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        height, rank = self.shape
        size = max(_BAND_BYTES // (height * rank * out.itemsize), 1)
        first = self.expert - self.expert % size
        memo = _band(self.inner, first)
        if not memo:
            width, band = self.inner.shape[1], slice(first, min(first + size, self.experts))
            values = np.empty((band.stop - first, height, rank), self.dtype)
            for rows, _ in _slabs(slice(0, height), width):
                slab = self.inner.read((rows, slice(0, width)), reader)
                values[:, rows] = slab.reshape(-1, rank, self.experts)[..., band].transpose(2, 0, 1)
            memo.append(values)
        out[...] = memo[0][self.expert - first][box]


@lru_cache(maxsize=_REMEMBERED_BANDS)
def _band(array: LazyArray, first: int) -> list[Array]:
    return []


@dataclass(frozen=True)
class Patches(Shaped, LazyArray):
    """A matrix of f32 zeros with patches in it: (first row, first column, values, scale)."""

    element: np.dtype[np.float32]
    lengths: tuple[int, ...]
    patches: tuple[tuple[int, int, LazyArray, float], ...]

    @property
    def gather_elements(self) -> int:
        return 0

    def regions(self) -> Iterator[Region]:
        for _, _, values, _ in self.patches:
            yield from values.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = 0
        for *corner, values, scale in self.patches:
            inside, place = [], []
            for wanted, edge, length in zip(box, corner, values.shape, strict=True):
                start = max(wanted.start, edge)
                stop = max(min(wanted.stop, edge + length), start)
                inside.append(slice(start - edge, stop - edge))
                place.append(slice(start - wanted.start, stop - wanted.start))
            out[tuple(place)] = values.read(tuple(inside), reader) * np.float32(scale)
