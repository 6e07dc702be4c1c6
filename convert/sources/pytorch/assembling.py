"""Putting a tensor together from the pieces that ranks hold, without reading them."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ....format.dtypes import Array
from ....format.pieces import Box
from ...arrays.lazy import Concatenated, Derived, LazyArray
from ...arrays.reader import Reader
from ...arrays.strided import Strided, row_major_strides
from ..limits import MAX_NESTING

ALL_RANKS = "copy every rank's files, from one save, into this folder"
_SPAN_BYTES = 1 << 20  # read at once for a box whose elements are not neighbours


class Chunk(NamedTuple):
    corner: tuple[int, ...]  # the index of its first element in the whole tensor
    array: LazyArray


def from_chunks(chunks: Sequence[Chunk], shape: tuple[int, ...]) -> LazyArray | None:
    """Join non-empty boxes, or return None unless they cover the shape exactly once."""
    return _fill(chunks, tuple(slice(0, length) for length in shape), MAX_NESTING)


def _fill(chunks: Sequence[Chunk], box: Box, depth_left: int) -> LazyArray | None:
    if len(chunks) == 1:
        ((corner, array),) = chunks
        covered = tuple(slice(at, at + n) for at, n in zip(corner, array.shape, strict=True))
        return array if covered == box else None
    for axis in range(len(box) if depth_left else 0):
        if len(slabs := _slabs(chunks, axis)) > 1:
            edges = [box[axis].start, *(slab[0].corner[axis] for slab in slabs[1:]), box[axis].stop]
            parts = []
            for slab, start, stop in zip(slabs, edges, edges[1:], strict=False):
                part = _fill(
                    slab, (*box[:axis], slice(start, stop), *box[axis + 1 :]), depth_left - 1
                )
                if part is None:
                    return None
                parts.append(part)
            return Concatenated(tuple(parts), axis)
    return None


def _slabs(chunks: Sequence[Chunk], axis: int) -> list[list[Chunk]]:
    """Group the chunks between those cuts across `axis` that pass through none of them."""
    slabs: list[list[Chunk]] = []
    end = 0
    for chunk in sorted(chunks, key=lambda chunk: chunk.corner[axis]):
        if chunk.corner[axis] >= end:
            slabs.append([])
        slabs[-1].append(chunk)
        end = max(end, chunk.corner[axis] + chunk.array.shape[axis])
    return slabs


class FlatBuffer:
    """Vectors laid end to end, from the front of which parameters are cut in turn."""

    def __init__(self, vectors: Iterable[Strided]) -> None:
        self._vectors = deque(vector for vector in vectors if vector.shape[0])
        self.left = sum(vector.shape[0] for vector in self._vectors)  # elements

    def take(self, count: int) -> list[Strided]:
        """Return the pieces that hold the next `count` elements, or as many as are left."""
        pieces = []
        while count and self._vectors:
            vector = self._vectors.popleft()
            taken, rest = min(count, vector.shape[0]), vector.shape[0] - count
            pieces.append(replace(vector, lengths=(taken,)))
            if rest > 0:
                offset = vector.offset + taken * vector.strides[0]
                self._vectors.appendleft(replace(vector, offset=offset, lengths=(rest,)))
            count, self.left = count - taken, self.left - taken
        return pieces


@dataclass(frozen=True)
class Unflattened(Derived):
    """The first elements of a vector, in row-major order. Any further ones are padding."""

    lengths: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lengths

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        steps = row_major_strides(self.lengths, 1)
        first = sum(axis.start * step for axis, step in zip(box, steps, strict=True))
        last = sum((axis.stop - 1) * step for axis, step in zip(box, steps, strict=True))
        span, count = (slice(first, last + 1),), last + 1 - first
        if count == out.size and out.flags.c_contiguous:
            self.inner.read_into(span, out.reshape(-1), reader)
        elif count * out.itemsize <= _SPAN_BYTES:
            strides = row_major_strides(self.lengths, out.itemsize)
            values = self.inner.read(span, reader).view(np.uint8)
            out[...] = np.ndarray(out.shape, out.dtype, values, 0, strides)
        else:
            axis = next(axis for axis, length in enumerate(out.shape) if length > 1)
            half, start = out.shape[axis] // 2, box[axis].start
            halves = (slice(start, start + half), slice(start + half, box[axis].stop))
            for part, target in zip(halves, np.split(out, [half], axis), strict=True):
                self.read_into((*box[:axis], part, *box[axis + 1 :]), target, reader)
