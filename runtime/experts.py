"""Where a step gets the experts that its router chooses: from the mapping, or from a cache."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

from ..format.errors import FormatError
from ..format.experts import role_name
from ..loader.experts.cache import ExpertCache
from ..native.runtime import CheckedExpert, check_expert
from .blocks import EXPERT, feed_forward
from .weights import Weights

Found = tuple["CheckedExpert | None", ...]
# Gives some of a layer's wanted experts, valid until its next call, and None for the rest.
Fetch = Callable[[int, list[int]], Found]


class MappedExperts:
    """Each is looked up when it is first chosen, since a large model has tens of thousands."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._checked: dict[tuple[int, int], CheckedExpert] = {}

    def fetching(self) -> AbstractContextManager[Fetch]:
        return nullcontext(self._fetch)

    def _fetch(self, layer: int, wanted: list[int]) -> Found:
        return tuple([self._checked.get((layer, n)) or self._check(layer, n) for n in wanted])

    def _check(self, layer: int, expert: int) -> CheckedExpert:
        checked = check_expert(feed_forward(self._weights, EXPERT, layer, expert))
        return self._checked.setdefault((layer, expert), checked)


class PagedExperts:
    def __init__(self, weights: Weights, cache: ExpertCache) -> None:
        self._weights, self._cache = weights, cache
        self._in_slots: dict[tuple[int, int], tuple[int, CheckedExpert]] = {}
        for layer in range(weights.binding.settings.layers):
            for name in weights.names(sum(EXPERT, ()), layer, 0):
                if layer not in cache.layers or role_name(name) not in cache.weights(layer):
                    raise unmarked_experts(weights.label)

    @contextmanager
    def fetching(self) -> Iterator[Fetch]:
        with ExitStack() as pins:
            yield partial(self._fetch, pins)

    def _fetch(self, pins: ExitStack, layer: int, wanted: list[int]) -> Found:
        pins.close()
        count = self._cache.slots
        order = wanted
        if len(wanted) > count:
            # Those that were in slots last time go first, before the others can evict them.
            held = {self._in_slots.get((layer, slot), (None,))[0] for slot in range(count)}
            order = sorted(wanted, key=lambda expert: expert not in held)
            count = max(count // 2, 1)  # the other slots are filled while these experts work
        slots = pins.enter_context(self._cache.acquire(layer, order[:count])).tolist()
        if later := order[count : self._cache.slots]:
            self._cache.prefetch(layer, later)
        found = {n: self._in_slot(layer, slot, n) for slot, n in zip(slots, order, strict=False)}
        return tuple(map(found.get, wanted))

    def _in_slot(self, layer: int, slot: int, expert: int) -> CheckedExpert:
        known = self._in_slots.get((layer, slot))
        if not known or known[0] != expert:
            weights, held = self._weights, self._cache.weights(layer)
            names = weights.names(sum(EXPERT, ()), layer, expert)
            tensors = {name: held[role_name(name)][slot] for name in names}
            own = Weights(weights.binding, tensors, weights.label, fused=weights.fused)
            known = expert, check_expert(feed_forward(own, EXPERT, layer, expert))
            self._in_slots[layer, slot] = known
        return known[1]


def unmarked_experts(label: str) -> FormatError:
    return FormatError(
        f"{label}: its experts are not laid out for paging; convert the model again, or run it "
        "without an expert budget"
    )
