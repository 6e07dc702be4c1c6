"""Arrays that are read a box at a time, so that no tensor need ever fit in memory.

They are frozen dataclasses: jobs carry them to other processes, and two that compare equal
hold the same values, which is how tied weights are found.
"""

from abc import ABC, abstractmethod
from bisect import bisect, bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from ...format.dtypes import Array, DType
from ...format.inputs import Region
from ...format.pieces import Box, box_shape, box_targets
from .reader import Reader

# Rows of a transposed tensor are gathered from all over its file, so many are read at once.
GATHER_BYTES = 16 << 20
# Rows of column shards come from several files, and every read leaves a CRC to be combined.
_INTERLEAVED_BYTES = 4 << 20


class LazyArray(ABC):
    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]: ...

    @property
    @abstractmethod
    def gather_elements(self) -> int:
        """How many elements to read at once if they lie scattered in the input; otherwise 0."""

    @abstractmethod
    def regions(self) -> Iterator[Region]: ...

    @abstractmethod
    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        """Fill `out`, which has the shape of the non-empty box but any strides."""

    def read(self, box: Box, reader: Reader) -> Array:
        out = np.empty(box_shape(box), self.dtype)
        if out.size:
            self.read_into(box, out, reader)
        return out

    def read_flat(self, start: int, stop: int, reader: Reader) -> Array:
        """Read a range of the elements, counted in row-major order."""
        out = np.empty(stop - start, self.dtype)
        for box, target in box_targets(self.shape, start, out):
            self.read_into(box, target, reader)
        return out


class Shaped:
    """A mixin for dataclasses that store their shape and dtype, under other field names."""

    element: np.dtype[Any]
    lengths: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lengths

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element


@dataclass(frozen=True)
class Derived(LazyArray):
    """A base for arrays computed from one other, whose traits they keep unless they override."""

    inner: LazyArray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.inner.dtype

    @property
    def gather_elements(self) -> int:
        return min(self.inner.gather_elements, GATHER_BYTES // self.dtype.itemsize)

    def regions(self) -> Iterator[Region]:
        return self.inner.regions()


@dataclass(frozen=True)
class Transposed(Derived):
    """The last two axes swapped."""

    @property
    def shape(self) -> tuple[int, ...]:
        return swap_last_two(self.inner.shape)

    @property
    def gather_elements(self) -> int:
        return GATHER_BYTES // self.dtype.itemsize

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(swap_last_two(box), out.swapaxes(-1, -2), reader)


def swap_last_two(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


@dataclass(frozen=True)
class Concatenated(LazyArray):
    """Parts of one dtype that differ in shape only along `axis`."""

    parts: tuple[LazyArray, ...]
    axis: int

    @cached_property
    def _edges(self) -> list[int]:
        return [0, *accumulate(part.shape[self.axis] for part in self.parts)]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.parts[0].shape
        return (*shape[: self.axis], self._edges[-1], *shape[self.axis + 1 :])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parts[0].dtype

    @property
    def gather_elements(self) -> int:
        across = _INTERLEAVED_BYTES // self.dtype.itemsize if self.axis else 0
        return max(across, *(part.gather_elements for part in self.parts))

    def regions(self) -> Iterator[Region]:
        for part in self.parts:
            yield from part.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        wanted, edges = box[self.axis], self._edges
        for number in range(bisect(edges, wanted.start) - 1, bisect_left(edges, wanted.stop)):
            part, edge = self.parts[number], edges[number]
            start, stop = max(wanted.start, edge), min(wanted.stop, edge + part.shape[self.axis])
            if start < stop:
                part_box = list(box)
                part_box[self.axis] = slice(start - edge, stop - edge)
                target = out.swapaxes(0, self.axis)[start - wanted.start : stop - wanted.start]
                part.read_into(tuple(part_box), target.swapaxes(0, self.axis), reader)


@dataclass(frozen=True)
class Constant(Shaped, LazyArray):
    """A small array that is already in memory."""

    content: bytes
    element: np.dtype[Any]
    lengths: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> "Constant":
        return cls(array.tobytes(), array.dtype, array.shape)

    @property
    def gather_elements(self) -> int:
        return 0

    def regions(self) -> Iterator[Region]:
        return iter(())

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = np.frombuffer(self.content, self.element).reshape(self.lengths)[box]


def element_dtype(dtype: DType) -> np.dtype[Any]:
    """Return the dtype of a Tensor's array: for block types, one whole block as GGUF stores it."""
    if dtype.has_blocks:
        return np.dtype(f"V{dtype.block_bytes}")
    return dtype.array_dtype
