"""The ways in which a format can store a tensor otherwise than the model uses it.

A move only describes the change. `apply` makes it in memory, and a conversion makes it lazily.
Axes count from the end, so that one move fits both a matrix and a stack of experts.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ..format.dtypes import Array


@dataclass(frozen=True)
class Interleave:
    """Cut each of some consecutive parts into `groups` pieces, and take a piece of each in turn.

    The first `start` places stay. The pattern repeats along the axis, such as once for each head.
    """

    sizes: tuple[int, ...]
    groups: int
    axis: int = -2
    start: int = 0
    undone: bool = False

    def inverse(self) -> "Interleave":
        return replace(self, undone=not self.undone)

    def order(self, length: int) -> Array:
        """Return the place that each of the axis's places is taken from."""
        edges = np.cumsum([self.start, *self.sizes])
        parts = (np.arange(*edges[n : n + 2]) for n in range(len(self.sizes)))
        mixed = np.hstack([part.reshape(self.groups, -1) for part in parts]).ravel()
        period = np.concatenate([np.arange(self.start), mixed])
        period = np.argsort(period) if self.undone else period
        return np.asarray(np.add.outer(np.arange(0, length, len(period)), period).ravel())

    def apply(self, values: Array) -> Array:
        return values.take(self.order(values.shape[self.axis]), self.axis)


@dataclass(frozen=True)
class Transpose:
    """Swap the last two axes."""

    def inverse(self) -> "Transpose":
        return self

    def apply(self, values: Array) -> Array:
        return values.swapaxes(-1, -2)


@dataclass(frozen=True)
class Reshape:
    old: tuple[int, ...]
    new: tuple[int, ...]

    def inverse(self) -> "Reshape":
        return Reshape(self.new, self.old)

    def apply(self, values: Array) -> Array:
        return values.reshape(self.new)


@dataclass(frozen=True)
class Add:
    """Add to every value, in f32."""

    offset: float

    def inverse(self) -> "Add":
        return Add(-self.offset)

    def apply(self, values: Array) -> Array:
        return np.asarray(np.add(values, np.float32(self.offset), dtype=np.float32))


@dataclass(frozen=True)
class LogOfNegative:
    """Turn each x into log(-x), as a recurrence's rates of decay are stored."""

    undone: bool = False

    def inverse(self) -> "LogOfNegative":
        return LogOfNegative(not self.undone)

    def apply(self, values: Array) -> Array:
        wide = values.astype(np.float64)
        with np.errstate(all="ignore"):
            return np.asarray(-np.exp(wide) if self.undone else np.log(-wide), np.float32)


@dataclass(frozen=True)
class SkipRows:
    """Leave out a table's first rows, which nothing looks up. They come back as zeros."""

    count: int
    undone: bool = False

    def inverse(self) -> "SkipRows":
        return SkipRows(self.count, not self.undone)

    def apply(self, values: Array) -> Array:
        return np.pad(values, ((self.count, 0), (0, 0))) if self.undone else values[self.count :]


@dataclass(frozen=True)
class AgainstZero:
    """Put a row of zeros under a matrix of one row: the softmax of the two is that one's sigmoid.

    Of any two rows, it is the sigmoid of their difference.
    """

    undone: bool = False

    def inverse(self) -> "AgainstZero":
        return AgainstZero(not self.undone)

    def apply(self, values: Array) -> Array:
        return values[:1] - values[1:] if self.undone else np.pad(values, ((0, 1), (0, 0)))


Move = Interleave | Transpose | Reshape | Add | LogOfNegative | SkipRows | AgainstZero
Moves = tuple[Move, ...]


def undoing(moves: Moves) -> Moves:
    return tuple(move.inverse() for move in reversed(moves))


def simplified(moves: Iterable[Move]) -> Moves:
    """Leave out each move that the next one undoes."""
    kept: list[Move] = []
    for move in moves:
        kept[-1:] = [] if kept and kept[-1] == move.inverse() else [*kept[-1:], move]
    return tuple(kept)
