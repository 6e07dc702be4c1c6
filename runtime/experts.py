"""Where a step gets the experts that its router chooses: from the mapping, or from a cache."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain

from ..format.errors import FormatError
from ..format.experts import role_name
from ..loader.experts.cache import ExpertCache
from ..models.ops.mixture import Mixture
from ..native.runtime import CheckedExpert, check_expert
from .weights import Weights

Found = tuple["CheckedExpert | None", ...]
# Gives some of a layer's wanted experts, valid until its next call, and None for the rest.
Fetch = Callable[[int, list[int]], Found]


class MappedExperts:
    """Each is looked up when it is first chosen, since a large model has tens of thousands."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._ops = weights, weights.binding.spec.ops(Mixture)
        self._checked: dict[tuple[int, int], CheckedExpert] = {}

    def fetching(self) -> AbstractContextManager[Fetch]:
        return nullcontext(self._fetch)

    def _fetch(self, layer: int, wanted: list[int]) -> Found:
        return tuple([self._checked.get((layer, n)) or self._check(layer, n) for n in wanted])

    def _check(self, layer: int, expert: int) -> CheckedExpert:
        checked = check_expert(self._weights.expert(layer, self._ops[layer], expert))
        return self._checked.setdefault((layer, expert), checked)


class PagedExperts:
    def __init__(self, weights: Weights, cache: ExpertCache) -> None:
        self._weights, self._cache = weights, cache
        self._in_slots: dict[tuple[int, int], tuple[int, CheckedExpert]] = {}
        self._ops = weights.binding.spec.ops(Mixture)
        for layer in self._ops:
            for name in self._names(layer, 0):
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

    def _names(self, layer: int, expert: int) -> list[str]:
        roles = list(chain(*self._weights.expert_inputs(self._ops[layer]).values()))
        return list(self._weights.stored(roles, layer, expert).values())

    def _in_slot(self, layer: int, slot: int, expert: int) -> CheckedExpert:
        known = self._in_slots.get((layer, slot))
        if not known or known[0] != expert:
            weights, held = self._weights, self._cache.weights(layer)
            names = self._names(layer, expert)
            tensors = {name: held[role_name(name)][slot] for name in names}
            own = Weights(weights.binding, tensors, weights.label, fma=weights.fma)
            known = expert, check_expert(own.expert(layer, self._ops[layer], expert))
            self._in_slots[layer, slot] = known
        return known[1]


def unmarked_experts(label: str) -> FormatError:
    return FormatError(
        f"{label}: its experts are not laid out for paging; convert the model again, or run it "
        "without an expert budget"
    )
