"""What a network remembers of one text: pages of keys and values, and recurrent state."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..format.dtypes import Array
from ..models.ops import Borrowed, Pages, Recurrent
from ..models.spec import ModelSpec
from ..native import system
from ..native.runtime import HEAD_STEP, KEY_GROUP, SPAN

_HALF, _FLOAT = np.dtype(np.float16), np.dtype(np.float32)
_MOST_MARKS = 2  # each holds a copy of the recurrent state, and the pages that were in the windows
# Returns zeroed memory of some bytes, which is about to be filled if the flag is true.
Allocate = Callable[[int, bool], Any]


class Pool(NamedTuple):
    """The blocks whose keys and values have one shape and one window, and so share pages."""

    pages: Pages
    blocks: int

    @property
    def widths(self) -> tuple[int, int]:
        """Those of a key and of a value, with their padding."""
        _, key, value, _ = self.pages
        return -(-key // HEAD_STEP) * HEAD_STEP, -(-value // HEAD_STEP) * HEAD_STEP

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return self.blocks, self.pages.heads, SPAN * sum(self.widths)

    def live_pages(self, length: int) -> range:
        """Return the pages that the position after `length` others sees something of."""
        first = max(length + 1 - self.pages.window, 0) if self.pages.window else 0
        return range(first // SPAN, -(-length // SPAN))

    def parts(self, page: Array, used: int) -> tuple[Array, Array]:
        """Return keys (block, head, group, element, position) and values (…, position, element)."""
        (blocks, heads, _), (key, value) = self.page_shape, self.widths
        keys = page[..., : SPAN * key].reshape(blocks, heads, -1, key, KEY_GROUP)
        values = page[..., SPAN * key :].reshape(blocks, heads, SPAN, value)
        return keys[:, :, : -(-used // KEY_GROUP)], values[:, :, :used]


class StateLayout:
    """Where each of a model's blocks keeps its state, and what each row carries for it."""

    def __init__(self, spec: ModelSpec) -> None:
        counts: dict[Pages, int] = {}
        carried: dict[object, int] = {}
        self.floats = self.carried_floats = 0
        self.places: dict[tuple[int, int], dict[str, int]] = {}  # by layer and block, for the C
        for layer, blocks in enumerate(spec.layers):
            for number, block in enumerate(blocks):
                state = block.op.state(spec.width)
                if isinstance(state, Recurrent):
                    self.places[layer, number] = {"offset": self.floats}
                    self.floats += state.floats
                elif isinstance(state, Borrowed):
                    self.places[layer, number] = dict(self.places[state.layer, number])
                elif state:
                    if state.window and state.window >= spec.max_positions:
                        state = state._replace(window=None)
                    earlier = Pool(state, counts.get(state, 0))
                    counts[state] = earlier.blocks + 1
                    pool, offset = list(counts).index(state), prod(earlier.page_shape)
                    self.places[layer, number] = {"pool": pool, "offset": offset}
                if need := block.op.carried(layer):
                    if need[0] not in carried:
                        carried[need[0]], self.carried_floats = (
                            self.carried_floats,
                            self.carried_floats + need[1],
                        )
                    self.places.setdefault((layer, number), {})["carried_at"] = carried[need[0]]
        self.carried_at = carried
        self.pools = [Pool(*item) for item in counts.items()]
        # Whether reading on loses what an earlier position needs, so that only marks lead back.
        self.forgets = bool(self.floats) or any(pool.pages.window for pool in self.pools)

    @property
    def first_page_bytes(self) -> int:
        """The memory of a state that has read up to SPAN tokens."""
        halves = sum(prod(pool.page_shape) for pool in self.pools)
        return halves * _HALF.itemsize + self.floats * _FLOAT.itemsize


def _private_memory(size: int, will_fill: bool) -> Any:
    # Huge pages are faster, but all of one is resident as soon as it holds a position.
    return system.allocate(size, huge_pages=will_fill)


class _Mark(NamedTuple):
    length: int
    pages: tuple[tuple[Array | None, ...], ...]
    recurrent: Array


class State:
    """Stands for the first `length` tokens of a text.

    What a page holds of a position is never written again, so marks and forks share pages. A page
    that has left its window is None.
    """

    def __init__(self, layout: StateLayout, allocate: Allocate = _private_memory) -> None:
        self.layout, self._allocate = layout, allocate
        self.length = 0
        self.long = False  # whether its keys have LongRoPE's frequencies for long texts
        self.is_spoilt = False  # a step did not finish, so only `rewind` makes it sound again
        self.pages: tuple[tuple[Array | None, ...], ...] = ((),) * len(layout.pools)
        self.recurrent = self._new((layout.floats,), _FLOAT)
        self._marks: list[_Mark] = []

    def reserve(self, positions: int, eventually: int = 0) -> None:
        """Add the pages that `positions` need. The text is known to reach `eventually`."""
        self.pages = tuple(
            pages
            + tuple(
                self._new(pool.page_shape, _HALF, (page + 1) * SPAN <= max(positions, eventually))
                for page in range(len(pages), -(-positions // SPAN))
            )
            for pool, pages in zip(self.layout.pools, self.pages, strict=True)
        )

    def advance(self, rows: int) -> None:
        """Count rows that a step has read, and let go of the pages that left their windows."""
        self.length += rows
        if self.layout.forgets:
            firsts = (pool.live_pages(self.length).start for pool in self.layout.pools)
            pairs = zip(firsts, self.pages, strict=True)
            self.pages = tuple((None,) * first + pages[first:] for first, pages in pairs)
        self.is_spoilt = False

    def mark(self) -> None:
        """Make sure that `rewind` can come back here, until later marks take this one's place."""
        if self.layout.forgets:
            others = [mark for mark in self._marks if mark.length != self.length]
            self._marks = [*others, _Mark(self.length, self.pages, self.recurrent.copy())]
            del self._marks[:-_MOST_MARKS]

    def rewind(self, length: int) -> None:
        """Go back to the latest point that is at most `length`, and that all the state is left of.

        That is `length` itself if the model forgets nothing, and at worst the start.
        """
        if length >= self.length and not self.is_spoilt:
            return
        length = min(length, self.length)
        self._marks = [mark for mark in self._marks if mark.length <= length]
        point = _Mark(length, self.pages, self.recurrent)
        firsts = (pool.live_pages(length) for pool in self.layout.pools)
        if self.layout.floats or any(
            live and pages[live.start] is None
            for live, pages in zip(firsts, self.pages, strict=True)
        ):
            start = _Mark(0, self.pages, np.zeros_like(self.recurrent))
            point = self._marks[-1] if self._marks else start
        self._go_to(point)

    def fork(self) -> "State":
        """Return a state that goes its own way from here."""
        other = copy(self)
        other._go_to(_Mark(self.length, self.pages, self.recurrent))
        return other

    def arrays(self) -> dict[str, Array]:
        """Return views of all that is held, by the names that saved state has for them."""
        arrays = {"recurrent": self.recurrent} if self.layout.floats else {}
        for number, page, pool, used in self._live(self.length):
            held = self.pages[number][page]
            assert held is not None
            names = f"keys.{number}.{page}", f"values.{number}.{page}"
            arrays |= zip(names, pool.parts(held, used), strict=True)
        return arrays

    def restore(self, length: int, saved: Mapping[str, Array]) -> bool:
        """Copy in what `arrays` gave for `length` positions. Return False if it is not that."""
        needed = (used * prod(pool.page_shape) // SPAN for _, _, pool, used in self._live(length))
        if sum(saved[name].size for name in saved) < sum(needed):
            return False
        self.pages = tuple((None,) * pool.live_pages(length).start for pool in self.layout.pools)
        self.reserve(length)
        self.length = length
        for name, target in self.arrays().items():
            source = saved.get(name)
            if source is None or (source.dtype, source.shape) != (target.dtype, target.shape):
                return False
            target[...] = source
        return True

    def _live(self, length: int) -> Iterator[tuple[int, int, Pool, int]]:
        for number, pool in enumerate(self.layout.pools):
            for page in pool.live_pages(length):
                yield number, page, pool, min(length - page * SPAN, SPAN)

    def _go_to(self, point: _Mark) -> None:
        """Copy what will be written to, leaving no trace of the positions after the point."""
        full, used = divmod(point.length, SPAN)
        pages = [list(pages[:full]) for pages in point.pages]
        for pool, own, theirs in zip(self.layout.pools, pages, point.pages, strict=True):
            if used and (last := theirs[full]) is not None:
                own.append(page := self._new(pool.page_shape, _HALF))
                for new, old in zip(pool.parts(page, used), pool.parts(last, used), strict=True):
                    new[...] = old
                pool.parts(page, used)[0][:, :, -1, :, (used - 1) % KEY_GROUP + 1 :] = 0
        recurrent = self._new((self.layout.floats,), _FLOAT)
        recurrent[...] = point.recurrent
        self.is_spoilt = True
        self.length, self.pages, self.recurrent = point.length, tuple(map(tuple, pages)), recurrent
        self.advance(0)

    def _new(self, shape: tuple[int, ...], dtype: np.dtype[Any], will_fill: bool = False) -> Array:
        size = prod(shape) * dtype.itemsize
        return (
            np.ndarray(shape, dtype, self._allocate(size, will_fill))
            if size
            else np.zeros(1, dtype)[:0]
        )
