"""Arrays whose values torch derives from the stored ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....format.boxes import Box
from ....format.dtypes import Array
from ....format.inputs import Region
from ...arrays.inputs import Reader
from ...arrays.lazy import Derived, LazyArray


@dataclass(frozen=True)
class SignFlipped(Derived):
    """A negated or conjugated view: an element is `len(flips)` numbers, some of them negated."""

    flips: tuple[bool, ...]

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        values = self.inner.read(box, reader)
        width = self.dtype.itemsize // len(self.flips)
        numbers = values.reshape(-1).view(f"u{width}").reshape(-1, len(self.flips))
        if self.dtype.kind in "iu":
            np.negative(numbers, out=numbers)
        else:
            numbers ^= np.array([flip << (8 * width - 1) for flip in self.flips], numbers.dtype)
        out[...] = values


@dataclass(frozen=True)
class Dequantized(Derived):
    """(integer - zero point) * scale, with one pair for each index of `axis` or one for all."""

    scales: LazyArray
    zero_points: LazyArray
    axis: int | None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    def regions(self) -> Iterator[Region]:
        for array in (self.inner, self.scales, self.zero_points):
            yield from array.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        channels = () if self.axis is None else (box[self.axis],)
        shape = [-1 if axis == self.axis else 1 for axis in range(len(box))]
        scales = self.scales.read(channels, reader).reshape(shape)
        zero_points = self.zero_points.read(channels, reader).reshape(shape)
        with np.errstate(all="ignore"):
            integers = self.inner.read(box, reader).astype(np.float32)
            out[...] = (integers - zero_points.astype(np.float32)) * scales


@dataclass(frozen=True)
class Cast(Derived):
    """Floats as another float type."""

    element: np.dtype[Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        with np.errstate(all="ignore"):
            out[...] = self.inner.read(box, reader)
