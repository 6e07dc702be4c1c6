"""The keys and values of one text, in f16, in pages that are added as it grows."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from ..format.dtypes import Array
from ..native import system
from ..native.runtime import HEAD_STEP, KEY_GROUP, SPAN

_HALF = np.dtype(np.float16)


class CacheShape(NamedTuple):
    layers: int
    heads: int
    head_size: int

    @property
    def padded_size(self) -> int:
        return -(-self.head_size // HEAD_STEP) * HEAD_STEP

    @property
    def bytes_per_token(self) -> int:
        return self.layers * self.heads * 2 * self.padded_size * _HALF.itemsize


class KeyValueCache:
    """Holds `length` positions. Nothing is ever moved, and unused pages take no memory."""

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self.length = 0
        self.pages: tuple[Array, ...] = ()

    def reserve(self, positions: int) -> None:
        layers, heads, _ = self.shape
        shape = (layers, heads, 2, SPAN * self.shape.padded_size)
        while len(self.pages) * SPAN < positions:
            # Huge pages are faster, but all of one is resident as soon as it holds a position.
            will_fill = (len(self.pages) + 1) * SPAN <= positions
            memory = system.allocate(prod(shape) * _HALF.itemsize, huge_pages=will_fill)
            self.pages += (np.ndarray(shape, _HALF, memory),)

    def truncate(self, length: int) -> None:
        """Forget the positions from `length` on, leaving no trace of them in `arrays`."""
        self.length = length
        self.pages = self.pages[: -(-length // SPAN)]
        if length % KEY_GROUP:
            keys, _ = self._parts(len(self.pages) - 1)
            keys[:, :, -1, :, length % KEY_GROUP :] = 0
        if length % SPAN:  # the later groups too, which may become the last
            used = -(-(length % SPAN) // KEY_GROUP) * KEY_GROUP * self.shape.padded_size
            self.pages[-1][:, :, 0, used:] = 0

    def arrays(self) -> dict[str, Array]:
        """Give views of all that is held, by the names that saved state has for them."""
        arrays = {}
        for page in range(-(-self.length // SPAN)):
            arrays[f"keys.{page}"], arrays[f"values.{page}"] = self._parts(page)
        return arrays

    def restore(self, length: int, saved: Mapping[str, Array]) -> bool:
        """Copy in what `arrays` gave for `length` positions. Give False if it is not that."""
        if sum(saved[name].nbytes for name in saved) < length * self.shape.bytes_per_token:
            return False
        self.reserve(length)
        self.length = length
        for name, target in self.arrays().items():
            source = saved.get(name)
            if source is None or (source.dtype, source.shape) != (_HALF, target.shape):
                return False
            target[...] = source
        return True

    def _parts(self, page: int) -> tuple[Array, Array]:
        """Give keys (layer, head, group, element, position) and values (…, position, element)."""
        layers, heads, _ = self.shape
        size, used = self.shape.padded_size, min(self.length - page * SPAN, SPAN)
        keys = self.pages[page][:, :, 0].reshape(layers, heads, -1, size, KEY_GROUP)
        values = self.pages[page][:, :, 1].reshape(layers, heads, SPAN, size)
        return keys[:, :, : -(-used // KEY_GROUP)], values[:, :, :used]
