"""Collecting the statistics of every matrix's inputs while the calibration text runs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...format.dtypes import Array
from ...format.errors import some_tensors
from ...loader.packed import Floats
from ...models.ops.mixture import Mixture
from ...models.roles import Role, Slot
from ..quantizing.policy import Choice
from .gptq import InputStatistics, Statistics, statistics_from
from .hessians import Hessian, find_sinks
from .layerwise import Layerwise, Windows, steps

_READ_INNER_ACTIVATIONS = {Role.DOWN, Role.EXPERT_DOWN, Role.SHARED_DOWN}


def observe(
    model: Layerwise, windows: Windows, wanted: Mapping[str, Choice], title: str
) -> Iterator[Statistics]:
    """Run the model, and yield the wanted matrices' guides for each layer and then the head.

    An embedding that is only looked up comes last, with all of its columns counting alike.
    Each dict is emptied when the next is asked for.
    """
    hidden = model.embed(model.in_q8_0, windows)
    with model.pipeline.progress(title, len(model.matrices)) as advance:
        for stage, names in enumerate(model.matrices):
            seen = _gather(model, _products(model, stage, hidden, windows), wanted)
            guides = {
                name: [
                    seen[name].get(expert) or InputStatistics() for expert in model.experts_in(name)
                ]
                for name in names
                if name in wanted
            }
            del seen
            yield guides
            guides.clear()
            advance(1)
    tensors = model.source.tensors
    is_head = model.head in wanted and tensors[model.head] == tensors[model.embedding]
    if model.embedding in wanted and not (
        is_head and wanted[model.head] == wanted[model.embedding]
    ):
        yield {model.embedding: [InputStatistics(np.ones(model.spec.width, np.float32))]}


class _Product(NamedTuple):
    """What the runtime's hook is given."""

    slots: tuple[Slot, ...]
    expert: int | None
    inputs: Floats
    rows: Array | None  # of the step, for an expert


def _products(
    model: Layerwise, stage: int, hidden: Floats, windows: Windows
) -> Iterator[tuple[_Product, Array]]:
    """Run a layer, and yield each product with a bool for each token that is an attention sink."""
    network = model.network(model.load(model.in_q8_0))
    products: list[_Product] = []
    for span, texts in steps(windows):
        rows = hidden[span]
        if stage == len(model.spec.layers):
            products.append(_Product((Slot(Role.HEAD),), None, network.final_norm(rows), None))
            sinks = np.zeros(len(rows), bool)
        else:
            sinks = find_sinks(rows)
            model.run_step(network, stage, rows, texts, lambda *a: products.append(_Product(*a)))
            sinks |= find_sinks(rows)  # the layer that makes a sink counts too
        while products:
            product = products.pop()
            yield product, sinks if product.rows is None else sinks[product.rows]


def _gather(
    model: Layerwise, products: Iterable[tuple[_Product, Array]], wanted: Collection[str]
) -> dict[str, dict[int | None, InputStatistics]]:
    inputs: dict[tuple[tuple[str, ...], int | None], Hessian] = {}
    for (slots, expert, rows, _), sinks in products:
        names = tuple(model.binding.names.get(slot, model.head) for slot in slots)
        if any(name in wanted for name in names):
            if (names, expert) not in inputs:
                threads = model.pipeline.local_threads
                is_inner = slots[0].role in _READ_INNER_ACTIVATIONS
                inputs[names, expert] = Hessian(rows.shape[1], threads, is_inner=is_inner)
            try:
                inputs[names, expert].add(rows, sinks)
            except FloatingPointError:
                raise model.not_finite(f"'{names[0]}'") from None
    seen: dict[str, dict[int | None, InputStatistics]] = defaultdict(dict)
    for (names, expert), moments in inputs.items():
        guide = statistics_from(moments)
        for name in names:
            seen[name][expert] = guide
    return seen


class Fallbacks:
    def __init__(self, model: Layerwise) -> None:
        self._model = model
        self._experts: dict[tuple[int | None, int], str] = {}  # by layer: the worst method
        self._matrices: list[str] = []

    def count(self, guides: Statistics) -> None:
        for name, slabs in guides.items():
            slot = self._model.source.roles.slots.get(name)
            if slot is None or slot.role is Role.EMBEDDING:
                continue
            for expert, guide in zip(self._model.experts_in(name), slabs, strict=True):
                if guide.moments is None and expert is None:
                    self._matrices.append(name)
                elif guide.moments is None and expert is not None:
                    is_plain = guide.importance is None
                    self._experts[slot.layer, expert] = "plain" if is_plain else "diagonal"

    def notices(self) -> list[str]:
        found, total = [], sum(op.experts for op in self._model.spec.ops(Mixture).values())
        if total and not self._experts:
            found.append("every expert saw enough tokens for error feedback; 0 fell back")
        elif self._experts:
            methods = Counter(self._experts.values())
            found.append(
                f"{len(self._experts):,} of {total:,} experts saw too few tokens for error "
                f"feedback: {methods['diagonal']:,} fell back to the diagonal of their "
                f"statistics, and {methods['plain']:,} to plain rounding"
            )
        if self._matrices:
            found.append(
                f"the text is too short for error feedback in {some_tensors(self._matrices)}, so "
                "only the diagonal of the statistics was used; a longer one gives a closer model"
            )
        return found
