"""Parts of an array, and other shapes of it, which read only what is asked for."""

from dataclasses import dataclass

import numpy as np

from ...format.boxes import Box
from ...format.dtypes import Array
from .inputs import Reader
from .lazy import Concatenated, Derived, LazyArray


@dataclass(frozen=True)
class Rows(Derived):
    """A range of the places along one axis."""

    rows: range
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.inner.shape
        return (*shape[: self.axis], len(self.rows), *shape[self.axis + 1 :])

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        rows = self.rows[box[self.axis]]
        moved = (*box[: self.axis], slice(rows.start, rows.stop), *box[self.axis + 1 :])
        self.inner.read_into(moved, out, reader)


@dataclass(frozen=True)
class Member(Derived):
    """`inner[number]`"""

    number: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape[1:]

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into((slice(self.number, self.number + 1), *box), out[np.newaxis], reader)


@dataclass(frozen=True)
class _NewAxis(Derived):
    """`inner[np.newaxis]`"""

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.inner.shape)

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(box[1:], out[0], reader)


def stacked(members: list[LazyArray]) -> LazyArray:
    return Concatenated(tuple(map(_NewAxis, members)), 0)
