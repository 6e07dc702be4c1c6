"""Running a mixture-of-experts model in a fraction of its size."""

import operator
import os
import sys
import weakref
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from ...format.container import StrPath
from ...format.dtypes import Array
from ...format.errors import printable
from ...format.inputs import parse_size
from ...format.specs import resolve_layout
from ...native import system
from .slots import CLOSED, Lease, Slots, Workers
from .store import ExpertFile, ExpertLayer, SlotStore, Weights, expert_layers


@dataclass(frozen=True)
class Stats:
    """Totals so far. Each distinct expert of an `acquire` is one hit or one miss."""

    hits: int  # it was in a slot, or on its way there
    misses: int  # that call had to read it
    evictions: int
    bytes_read: int  # by `prefetch` too


class ExpertCache:
    """A fixed number of slots a layer, into which experts are read as the router asks for them.

    slots: how many experts of each layer are held at once.
    budget: instead of `slots`, the memory for all slots together, as bytes or text such as "2G".
    layout: the order for packed experts; "auto" is this CPU's.
    verify: check each expert against its checksums whenever it is read.

    `layers` holds the numbers of the layers with experts, `slots` the slots that each has (fewer
    if it has fewer experts), `nbytes` their memory, and `content_id` is the model's.
    """

    def __init__(
        self,
        path: StrPath,
        slots: int | None = None,
        *,
        budget: int | str | None = None,
        layout: str = "auto",
        verify: bool = True,
    ) -> None:
        if (slots is None) == (budget is None):
            raise ValueError("give either slots or budget")
        layout = resolve_layout(layout)
        file = ExpertFile(path)
        self._close_file = file.close
        self._workers = Workers()
        try:
            container = file.mapped.container
            self._label = printable(container.label)
            layers = expert_layers(container)
            self.content_id: str = container.header.content_id.hex()
            self.layers: tuple[int, ...] = tuple(layers)
            self.slots: int = self._count_slots(layers.values(), slots, budget)
            self.nbytes: int = _memory_for(layers.values(), self.slots)
            memory = self._allocate()
            self._layers: dict[int, Slots] = {}
            for number, layer in layers.items():
                own, memory = np.split(memory, [_memory_for([layer], self.slots)])
                store = SlotStore(file, layer, own, layout, verify=verify)
                self._layers[number] = Slots(number, store, self._workers)
        except BaseException:
            self._close_file()
            raise
        self._final_stats: Stats | None = None  # set by `close`
        weakref.finalize(self, self._workers.stop).atexit = False
        _caches.add(self)

    @contextmanager
    def acquire(self, layer: int, ids: npt.ArrayLike) -> Iterator[npt.NDArray[np.int64]]:
        """Yield the slot of each id, in the shape of `ids`, and pin them until the block ends.

        It waits its turn while other threads pin too many slots, and raises RuntimeError where no
        wait could help. More distinct ids than slots, or one out of range, raises ValueError.
        """
        slots = self._slots(layer)
        shape, flat, experts = _checked_ids(ids, layer, slots.store.experts)
        if len(experts) > slots.store.slots:
            raise ValueError(
                f"{len(experts)} distinct experts do not fit in the {slots.store.slots} slots of "
                f"layer {layer}; split the batch (see max_batch) or give the cache more slots"
            )
        leases = slots.leases
        lease = Lease(experts, leases)
        try:
            yield np.array(slots.hold(lease, flat), np.int64).reshape(shape)
        finally:
            leases.pop(lease, None)
            if leases:
                slots.notify()

    def prefetch(self, layer: int, ids: npt.ArrayLike) -> None:
        """Start reading experts in the background: the first of `ids` that unpinned slots hold."""
        slots = self._slots(layer)
        slots.prefetch(_checked_ids(ids, layer, slots.store.experts)[2])

    def weights(self, layer: int) -> Weights:
        """Return a layer's tensors, by their names less the expert's number, each indexed by slot.

        One is a read-only array of shape (slots, …) or a tuple of PackedTensor. These views never
        change, so they can be kept; what a slot holds is defined only while it is pinned.
        """
        return self._slots(layer).store.weights

    def expert_count(self, layer: int) -> int:
        return self._slots(layer).store.experts

    def max_batch(self, top_k: int) -> int:
        """Return the most tokens whose experts always fit: sys.maxsize if every expert does."""
        if operator.index(top_k) < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        if all(self.expert_count(layer) <= self.slots for layer in self.layers):
            return sys.maxsize
        return self.slots // operator.index(top_k)

    @property
    def stats(self) -> Stats:
        layers = self._layers.values()
        return self._final_stats or Stats(
            sum(slots.hits for slots in layers),
            sum(slots.misses for slots in layers),
            sum(slots.evictions for slots in layers),
            sum(slots.bytes_read for slots in layers),
        )

    def close(self) -> None:
        """Let go of the file, the threads and, once no view of them is left, the slots."""
        for slots in self._layers.values():
            slots.close()
        self._final_stats, self._layers = self.stats, {}
        self._workers.stop()
        self._close_file()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"{len(self.layers)} layers of {self.slots} slots" if self._layers else "closed"
        return f"<ExpertCache '{self._label}': {state}>"

    def _slots(self, layer: int) -> Slots:
        if slots := self._layers.get(operator.index(layer)):
            return slots
        if not self._layers:
            raise ValueError(CLOSED)
        raise ValueError(f"{self._label}: layer {layer} has no experts; use one of `layers`")

    def _count_slots(
        self, layers: Collection[ExpertLayer], slots: int | None, budget: int | str | None
    ) -> int:
        most = max(layer.experts for layer in layers)
        if slots is not None:
            if operator.index(slots) < 1:
                raise ValueError(f"slots must be at least 1, not {slots}")
            return min(operator.index(slots), most)
        limit = parse_size(budget) if isinstance(budget, str) else int(budget or 0)
        count = bisect_right(range(1, most + 1), limit, key=lambda n: _memory_for(layers, n))
        if not count:
            raise ValueError(
                f"{self._label}: a budget of {limit:,} bytes is too small; one slot a layer "
                f"takes {_memory_for(layers, 1):,}"
            )
        return count

    def _allocate(self) -> Array:
        try:
            return np.frombuffer(system.allocate(self.nbytes), np.uint8)
        except OSError as error:
            problem = f"no memory for {self.nbytes:,} bytes of slots; lower slots or budget"
            raise OSError(error.errno, problem, self._label) from error


def _memory_for(layers: Collection[ExpertLayer], slots: int) -> int:
    return sum(min(slots, layer.experts) * layer.slot_bytes for layer in layers)


def _checked_ids(
    ids: npt.ArrayLike, layer: int, count: int
) -> tuple[tuple[int, ...], list[int], Collection[int]]:
    """Return the shape of `ids`, their values, and the distinct ones in order of appearance."""
    array = np.asarray(ids)
    flat = array.ravel().tolist()
    if flat and array.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers, not {array.dtype}")
    experts = dict.fromkeys(flat)
    if flat and not 0 <= min(experts) <= max(experts) < count:
        stray = next(expert for expert in experts if not 0 <= expert < count)
        raise ValueError(f"expert {stray} is out of range: layer {layer} has {count} experts")
    return array.shape, flat, experts


def _after_fork() -> None:
    for cache in _caches:
        cache._workers.reset()
        for slots in cache._layers.values():
            slots.after_fork()


_caches: weakref.WeakSet[ExpertCache] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
