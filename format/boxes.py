"""Cutting a range of an array's row-major elements into rectangular boxes."""

import math
from collections.abc import Iterator

from .dtypes import Array

Box = tuple[slice, ...]  # one `slice(start, stop)` an axis, in bounds


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, length) for length in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in box)


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Cover the elements from `start` to `stop`, in order, with under two boxes an axis."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if within or stop - start < inner:
            end = min(stop - row * inner, inner)
            yield from ((slice(row, row + 1), *box) for box in boxes(shape[1:], within, end))
            start = row * inner + end
        else:
            yield (slice(row, stop // inner), *whole(shape[1:]))
            start = stop // inner * inner


def box_targets(shape: tuple[int, ...], start: int, out: Array) -> Iterator[tuple[Box, Array]]:
    """Pair each box of the range that flat `out` will hold with its own part of `out`."""
    filled = 0
    for box in boxes(shape, start, start + out.size):
        lengths = box_shape(box)
        count = math.prod(lengths)
        yield box, out[filled : filled + count].reshape(lengths)
        filled += count
