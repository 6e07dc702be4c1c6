"""Parts of an array, and stacks of arrays, which read only what is asked for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...format.boxes import Box
from ...format.dtypes import Array
from ...format.inputs import Region
from .inputs import Reader
from .lazy import Derived, LazyArray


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
class Stacked(Derived):
    """Arrays that are alike, along a new first axis. `inner` is the first of them."""

    members: tuple[LazyArray, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.members), *self.inner.shape)

    def regions(self) -> Iterator[Region]:
        for member in self.members:
            yield from member.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        for member, target in zip(self.members[box[0]], out, strict=True):
            member.read_into(box[1:], target, reader)
