"""Parts, stacks and rearrangements of arrays, which read only what is asked for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...format.dtypes import Array
from ...format.inputs import Region
from ...format.pieces import Box
from ...models.moves import Add, Interleave, LogOfNegative
from .lazy import Derived, LazyArray
from .reader import Reader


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


@dataclass(frozen=True)
class Interleaved(Derived):
    move: Interleave

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        axis = self.move.axis % len(box)
        origins = _order(self.move, self.shape[axis])[box[axis]]
        # A whole head comes from one run of rows. Part of one comes from a run in each half, or
        # from every other row; reading only those keeps memory in proportion to the box.
        ascending = np.sort(origins)
        for run in np.split(ascending, np.flatnonzero(np.diff(ascending) > 2) + 1):
            start, stop = int(run[0]), int(run[-1]) + 1
            values = self.inner.read((*box[:axis], slice(start, stop), *box[axis + 1 :]), reader)
            inside = (start <= origins) & (origins < stop)
            out.swapaxes(0, axis)[inside] = values.swapaxes(0, axis)[origins[inside] - start]


_order = lru_cache(maxsize=32)(Interleave.order)


@dataclass(frozen=True)
class Reshaped(Derived):
    """It reads whole members of its first axis, so those must be small."""

    lengths: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lengths

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        size = math.prod(self.lengths[1:])
        values = self.inner.read_flat(box[0].start * size, box[0].stop * size, reader)
        out[...] = values.reshape(-1, *self.lengths[1:])[:, *box[1:]]


@dataclass(frozen=True)
class Mapped(Derived):
    """Each f32 changed by itself."""

    move: Add | LogOfNegative

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = self.move.apply(self.inner.read(box, reader))
