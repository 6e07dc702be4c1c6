"""The arithmetic of a merge, in f32 and with the same bits on every processor."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .... import native
from ....format.boxes import Box
from ....format.dtypes import Array
from ....format.inputs import Region
from ...arrays.inputs import Reader
from ...arrays.lazy import Derived, LazyArray

_SLAB_ELEMENTS = 1 << 19  # summed at once, however large the box
_REMEMBERED_MATRICES = 16


def _slabs(rows: slice, width: int) -> Iterator[tuple[slice, slice]]:
    """Cut a range of rows into a few at a time. Give each part, and its place in the range."""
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
        rank, width = slice(0, self.right.shape[0]), out.shape[1]
        # Unlike BLAS, the kernel for column-major matrices adds in one order, without fusing.
        # A single column would pass for row-major, so it is doubled.
        columns = self.right.read((rank, box[1]), reader)
        columns = columns.repeat(2, axis=1) if width == 1 else columns
        right = native.float_matrix(columns.T, fused=False)
        for rows, place in _slabs(box[0], width):
            left = self.left.read((rows, rank), reader)
            product = np.empty((len(left), columns.shape[1]), np.float32)
            native.matmul(left, right, None, product, 1)
            with np.errstate(over="ignore", invalid="ignore"):
                product *= np.float32(self.scale)
                out[place] += product[:, :width]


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
        """Give every output's sum of squares. That takes a pass, which a process makes once."""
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
    """Give a list that all equal arrays share, such as the copies that a cluster's jobs hold."""
    return []
