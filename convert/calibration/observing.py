"""Watching the inputs of every matrix while the calibration text goes through the model."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...format.dtypes import Array
from ...loader.packed import Floats
from ...models.roles import Role, Slot
from ..quantizing.policy import Choice
from .attention_sinks import find_sinks
from .guides import Guide, Guides, guide_from
from .layerwise import Layerwise, Windows, steps
from .moments import Moments

_READ_INNER_ACTIVATIONS = {Role.DOWN, Role.EXPERT_DOWN, Role.SHARED_DOWN}


def observe(
    model: Layerwise, windows: Windows, wanted: Mapping[str, Choice], title: str
) -> Iterator[Guides]:
    """Run the model, and yield the wanted matrices' guides for each layer and then the head.

    An embedding that is only looked up comes last, with all of its columns counting alike.
    Each dict is emptied when the next is asked for.
    """
    hidden = model.embed(model.in_q8_0, windows)
    with model.pipeline.progress(title, len(model.matrices)) as advance:
        for stage, names in enumerate(model.matrices):
            seen = _gather(model, _products(model, stage, hidden, windows), wanted)
            guides = {
                name: [seen[name].get(expert) or Guide() for expert in model.experts_in(name)]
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
        yield {model.embedding: [Guide(np.ones(model.spec.width, np.float32))]}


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
) -> dict[str, dict[int | None, Guide]]:
    inputs: dict[tuple[tuple[str, ...], int | None], Moments] = {}
    for (slots, expert, rows, _), sinks in products:
        names = tuple(model.binding.names.get(slot, model.head) for slot in slots)
        if any(name in wanted for name in names):
            if (names, expert) not in inputs:
                threads = model.pipeline.local_threads
                is_inner = slots[0].role in _READ_INNER_ACTIVATIONS
                inputs[names, expert] = Moments(rows.shape[1], threads, is_inner=is_inner)
            try:
                inputs[names, expert].add(rows, sinks)
            except FloatingPointError:
                raise model.not_finite(f"'{names[0]}'") from None
    seen: dict[str, dict[int | None, Guide]] = defaultdict(dict)
    for (names, expert), moments in inputs.items():
        guide = guide_from(moments)
        for name in names:
            seen[name][expert] = guide
    return seen
