"""The tensors that together stand for one weight, checked as they are taken."""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from ....format.dtypes import DTYPES, Array
from ....format.errors import FETCH_AGAIN, FormatError
from ...arrays.lazy import LazyArray
from ...source import Source
from ..peeking import pieces
from .arrays import Grid, Reshaped, Unpacked, Viewed

FLOAT8 = [name for name, dtype in DTYPES.items() if dtype.is_float and dtype.block_bytes == 1]
FLOATS = [name for name, dtype in DTYPES.items() if dtype.is_float]
WORDS = ("i32", "u32", "i16", "i8", "u8", "i64")
E8M0 = DTYPES["f8_e8m0fnu"].array_dtype
_USUAL_TILE = 128
_MAX_SMALL_ELEMENTS = 1 << 20  # of a list that is read whole: it has at most one for each input


class Parts:
    """The tensors whose names start with `stem`. `used` lists those that were taken."""

    def __init__(self, source: Source, stem: str) -> None:
        self._source, self.path, self.stem = source, source.path, stem
        self.used: list[str] = []

    def error(self, problem: str) -> FormatError:
        return FormatError(
            f"{self.path}: cannot expand the quantised '{self.stem:.200}': {problem}; "
            f"{FETCH_AGAIN}, or convert it without --dtype to keep it as it is"
        )

    def type_of(self, suffix: str) -> str | None:
        tensor = self._source.tensors.get(self.stem + suffix)
        return tensor.dtype.name if tensor else None

    def take(
        self,
        suffix: str,
        types: Collection[str] = DTYPES,
        shape: Sequence[int | None] | None = None,
    ) -> LazyArray:
        """Give a tensor that must be there. In `shape`, None stands for any length."""
        name = self.stem + suffix
        if not (tensor := self._source.tensors.get(name)):
            raise self.error(f"'{name:.200}' is missing")
        dtype = tensor.dtype
        if dtype.name not in types or dtype.is_quantized:
            raise self.error(f"its {suffix[1:] or 'type'} is {dtype}")
        found = tensor.shape
        wanted = found if shape is None else shape
        fits = len(wanted) == len(found) and all(
            length in (None, actual) for length, actual in zip(wanted, found, strict=True)
        )
        if not fits or 0 in found:
            expected = str(tuple(wanted)).replace("None", "any")
            raise self.error(f"its {suffix[1:]} has shape {found}, not {expected}")
        self.used.append(name)
        return tensor.array

    def values(self, array: LazyArray) -> Array:
        """Read a small tensor now, flat."""
        if math.prod(array.shape) > _MAX_SMALL_ELEMENTS:
            raise self.error(f"a list in it has over {_MAX_SMALL_ELEMENTS} items")
        return np.concatenate(list(pieces(array)))

    def unpacked(self, words: LazyArray, bits: int, length: int) -> Unpacked:
        if words.shape[-1] != packed_length(words, bits, length):
            raise self.error(f"{words.shape[-1]} words a row are not {length} codes of {bits} bits")
        return Unpacked(words, bits, length)

    def scales(self, suffix: str) -> LazyArray:
        """Take scales. As bytes, they are the exponents of powers of two."""
        array = self.take(suffix, (*FLOATS, "u8"))
        return Viewed(array, E8M0) if array.dtype == np.uint8 else array

    def grid(
        self, values: LazyArray, shape: tuple[int, ...], stated: Iterable[list[int]] = ()
    ) -> Grid:
        """Lay values over an array of `shape`. `stated` has the tiles that a config names.

        Each gives the sides along the last axes, so a group's size is a list of one.
        """
        counts = values.shape if math.prod(values.shape) > 1 else ()
        if len(counts) < len(shape) and counts == shape[: len(counts)]:  # one a tensor or a row
            counts += (1,) * (len(shape) - len(counts))
            values = Reshaped(values, counts)
        tiles = list(stated)
        tile = tuple(
            _side(length, count, [sides[axis] for sides in tiles if len(sides) >= -axis])
            for axis, length, count in zip(range(-len(shape), 0), shape, counts, strict=False)
        )
        if len(counts) != len(shape) or 0 in tile:
            raise self.error(f"it is unclear how {values.shape} scales cover {shape} weights")
        return Grid(values, tile)

    def grouped(self, values: LazyArray, suffix: str) -> Grid:
        """Lay (rows, groups) values over columns, given a tensor that has each column's group."""
        array = self.take(suffix, ("i32", "i64", "i16"), (None,))
        groups, count = self.values(array), values.shape[-1]
        if groups.min() < 0 or groups.max() >= count:
            raise self.error(f"its {suffix[1:]} names a group outside the {count} that it has")
        size = max(int(np.count_nonzero(groups == 0)), 1)
        in_order = np.array_equal(groups, np.arange(len(groups)) // size)
        return Grid(values, (1, size), None if in_order else array)


def packed_length(words: LazyArray, bits: int, length: int) -> int:
    return -(-length * bits // (8 * words.dtype.itemsize))


def _side(length: int, count: int, stated: Collection[int]) -> int:
    """Give the side of `count` tiles that cover `length`, or 0 if there is none or several."""
    if count in (1, length):
        return length // count
    guesses = [1 << power for power in range(length.bit_length())]
    guesses += [length // count] * (length % count == 0)
    sides = {side for side in stated or guesses if -(-length // side) == count}
    if not stated and _USUAL_TILE in sides:
        return _USUAL_TILE
    return sides.pop() if len(sides) == 1 else 0
