"""`--size`: choosing the types that bring the output closest to the original in so many bytes."""

import heapq
import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...format.dtypes import DTYPES, Q4_0, Q8_0, DType
from ...format.errors import FormatError
from ...loader.packed import Floats, dequantize_blocks
from ..arrays.lazy import LazyArray
from ..quantizing.policy import Choice, Choices
from ..running.pipeline import Pipeline, naming_tensor
from ..source import Source
from ..tensors import KERNEL_FLOATS, Tensor, as_floats, for_kernels, quantize
from .gptq import InputStatistics, Statistics, round_rows
from .layerwise import Layerwise, Windows, closeness

Group = tuple[str, ...]  # tensors that get one type: tied names, or a layer's experts in one role

PROBE = Q4_0  # rounded plainly: it is quick, and its errors are of the size that matters
# The time goes with these, and with the square of the depth. A bit divides a loss by four, so an
# estimate that is off by a quarter seldom changes a choice.
_WINDOWS, _WINDOW_TOKENS = 4, 96
PROBE_TOKENS = 1024  # of calibration text that is enough to take them from

_TRIES = 10  # two or three are usual

Changes = Mapping[str, Choice]

_TYPES = [dtype for dtype in DTYPES.values() if dtype.producible and dtype.has_blocks]
_SAMPLE_ROWS = 64  # of a matrix, which are rounded to every type
_SAMPLE_EXPERTS = 4
# Unmeasured, every matrix of a layer counts alike, and an embedding or head as this many of them.
_UNMEASURED_TABLE = 30


class Sensitivity(NamedTuple):
    """The KL divergence that PROBE's errors cause. A tied head has both kinds."""

    multiplied: float = 0.0
    looked_up: float = 0.0


def measure_sensitivities(
    model: Layerwise, windows: Windows, groups: Sequence[Group], choices: Mapping[str, Choice]
) -> dict[Group, Sensitivity]:
    """Each group's probe starts a copy of the hidden rows, which then goes through the rest."""
    # An odd spacing mixes the chats among the model's own text with the other rows.
    windows = [w[:_WINDOW_TOKENS] for w in windows[:: (len(windows) // _WINDOWS - 1) | 1]][
        :_WINDOWS
    ]
    tensors, layers = model.source.tensors, len(model.spec.layers)
    stage_of = {name: stage for stage, names in enumerate(model.matrices) for name in names}
    stages: list[list[Group]] = [[] for _ in model.matrices]
    for group in groups:
        for stage in {stage_of[name] for name in group if name in stage_of}:
            stages[stage].append(group)
    looked_up = [group for group in groups if model.embedding in group]

    def probed(group: Group) -> dict[str, Tensor]:
        # As floats, since rounding the activations would add more noise than the probe does.
        return {
            name: as_floats(quantize(tensors[name], PROBE, transpose=choices[name].transpose))
            for name in group
        }

    exact = {name: as_floats(tensor) for name, tensor in tensors.items()}
    hidden = model.embed(exact, windows)
    runs = sum(len(stage) * (layers + 1 - n) for n, stage in enumerate(stages))
    copies = model.scratch_array((len(groups) + 1, *hidden.shape), np.float32)
    with model.pipeline.progress("measuring", runs + len(looked_up) * (layers + 1)) as advance:
        for copy, group in zip(copies, looked_up, strict=False):
            copy[...] = model.embed(exact | probed(group), windows)
        count = len(looked_up)
        for layer in range(layers):
            loaded = model.load(exact)
            network = model.network(loaded)
            for copy in copies[:count]:
                model.run_layer(network, layer, copy, windows)
                advance(1)
            for group in stages[layer]:
                own = model.load(probed(group))
                varied = model.network(ChainMap({name: own[name] for name in group}, loaded))
                copies[count] = hidden
                model.run_layer(varied, layer, copies[count], windows)
                count += 1
                advance(1)
            model.run_layer(network, layer, hidden, windows)

        network = model.network(model.load(exact))
        outputs = [(network, copy) for copy in copies[:count]]
        outputs += [(model.network(model.load(exact | probed(g))), hidden) for g in stages[layers]]
        found = [result.kl_divergence for result in closeness(network, hidden, outputs, advance)]
    lookups = dict(zip(looked_up, found, strict=False))
    products = dict(zip(itertools.chain(*stages), found[len(looked_up) :], strict=True))
    return {group: Sensitivity(products.get(group, 0), lookups.get(group, 0)) for group in groups}


class Option(NamedTuple):
    size: int  # bytes
    loss: float  # the KL divergence that it is expected to add
    dtype: DType


def allocate(menus: Sequence[Sequence[Option]], budget: int) -> list[Option]:
    """Choose from each menu, always buying the upgrade that saves the most loss for each byte.

    If even the smallest options exceed the budget, those are given.
    """
    chosen = [min(menu, key=lambda option: option[:2]) for menu in menus]
    left = budget - sum(option.size for option in chosen)
    offers: list[tuple[float, int, int]] = []  # loss a byte, menu, place in the menu

    def offer(index: int) -> None:
        now = chosen[index]
        upgrades = [
            ((option.loss - now.loss) / (option.size - now.size), index, place)
            for place, option in enumerate(menus[index])
            if 0 < option.size - now.size <= left and option.loss < now.loss
        ]
        if upgrades:
            heapq.heappush(offers, min(upgrades))

    for index in range(len(menus)):
        offer(index)
    while offers:
        _, index, place = heapq.heappop(offers)
        extra = menus[index][place].size - chosen[index].size
        if extra <= left:
            chosen[index], left = menus[index][place], left - extra
        offer(index)
    return chosen


def fill(
    menus: Sequence[Sequence[Option]], limit: int, size_of: Callable[[list[Option]], int]
) -> list[Option] | None:
    """Return the best choice whose whole output, which `size_of` measures, is within `limit`."""
    best = None
    fits, too_large = -1, sum(max(option.size for option in menu) for menu in menus) + 1
    chosen = allocate(menus, budget := 0)
    for _ in range(_TRIES):  # since padding and headers change with the types
        slack = limit - size_of(chosen)
        if slack >= 0:
            best, fits = chosen, budget
        else:
            too_large = budget
        guess = min(sum(option.size for option in chosen) + slack, too_large - (slack >= 0))
        budget = guess if fits < guess < too_large else (fits + too_large) // 2
        before, chosen = chosen, allocate(menus, budget)
        if slack >= 0 and chosen == before:
            break
    return best


def groups_of(source: Source, names: Iterable[str]) -> list[Group]:
    """GGUF and the expert cache stack a layer's experts, so those need one type, as ties do."""
    naming = source.naming
    groups: dict[object, list[str]] = defaultdict(list)
    for name in names:
        slot = naming.locate(name) if naming else None
        is_expert = slot and slot.expert is not None
        groups[slot._replace(expert=None) if slot and is_expert else source.tensors[name]] += [name]
    return [tuple(group) for group in groups.values()]


class Candidates:
    """Each group's options. They have their sizes at once, and their losses after `estimate`."""

    def __init__(
        self, source: Source, choices: Choices, names: Iterable[str], pipeline: Pipeline
    ) -> None:
        """`choices` are those for q8_0. They stand, but for the named matrices and their ties."""
        self._source, self._choices, self._pipeline = source, choices, pipeline
        matrices = {source.tensors[name] for name in names if source.tensors[name].shape[1:]}
        fixed = choices.pinned.union(choices.unquantized)
        self.free = {
            name: choices.changes.get(name, Choice(Q8_0))
            for name, tensor in source.tensors.items()
            if tensor in matrices and name not in fixed
        }
        self.options = {group: self._sizes(group) for group in groups_of(source, self.free)}
        self._smallest = self._changes(allocate(list(self.options.values()), 0))

    def check_reachable(self, limit: int, size_of: Callable[[Changes], int]) -> None:
        if (least := size_of(self._smallest)) > limit:
            advice = ", or loosen --tensor-type" if self._choices.pinned else ""
            raise FormatError(
                f"{self._source.path}: the smallest size that it can reach is {least} bytes, which "
                f"is more than the {limit} asked for; use --size {least} or more{advice}"
            )

    def best(self, limit: int, size_of: Callable[[Changes], int]) -> Changes:
        chosen = fill(list(self.options.values()), limit, lambda c: size_of(self._changes(c)))
        return self._smallest if chosen is None else self._changes(chosen)

    def _changes(self, chosen: list[Option]) -> Changes:
        changes = {name: c for name, c in self._choices.changes.items() if name not in self.free}
        for group, (_, _, dtype) in zip(self.options, chosen, strict=True):
            retyped = (name for name in group if self._source.tensors[name].dtype is not dtype)
            changes |= {name: self.free[name]._replace(dtype=dtype) for name in retyped}
        return changes

    def estimate(
        self, guides: Statistics, sensitivities: Mapping[Group, Sensitivity] | None
    ) -> None:
        """Round a few rows to each type, and scale their error by what the probe's error cost."""
        for group, options in self.options.items():
            if any(name in guides for name in group):
                sensitivity = None if sensitivities is None else sensitivities[group]
                self.options[group] = self._with_losses(group, options, guides, sensitivity)

    def _floats(self, name: str) -> LazyArray:
        return for_kernels(self._source.tensors[name], transpose=self.free[name].transpose).array

    def _sizes(self, group: Group) -> list[Option]:
        tensors = {self._source.tensors[name] for name in group}
        weights = sum(math.prod(tensor.shape) for tensor in tensors)
        own = {tensor.dtype for tensor in tensors}
        fitting = [t for t in _TYPES if self._floats(group[0]).shape[-1] % t.block_elements == 0]
        kept = [t for t in own if len(own) == 1 and (t in KERNEL_FLOATS or t.multipliable)]
        return [
            Option(weights // dtype.block_elements * dtype.block_bytes, 0.0, dtype)
            for dtype in dict.fromkeys(fitting + [t for t in kept if not t.has_multiplier])
        ]

    def _samples(self, group: Group, guides: Statistics) -> list[tuple[Floats, InputStatistics]]:
        matrices = [(name, n, g) for name in group for n, g in enumerate(guides.get(name, ()))]
        samples = []
        for name, index, guide in matrices[:: -(-len(matrices) // _SAMPLE_EXPERTS)]:
            floats = self._floats(name)
            rows = floats.shape[-2]
            picked = index * rows + np.linspace(0, rows - 1, min(rows, _SAMPLE_ROWS), dtype=int)
            samples.append(
                (self._pipeline.read_rows(name, floats, picked).astype(np.float32), guide)
            )
        return samples

    def _with_losses(
        self,
        group: Group,
        options: list[Option],
        guides: Statistics,
        sensitivity: Sensitivity | None,
    ) -> list[Option]:
        samples, threads = self._samples(group, guides), self._pipeline.local_threads
        own = {self._source.tensors[name].dtype for name in group}

        def costs(errors: Iterable[Floats]) -> Floats:
            """Return the squared errors in products and in lookups."""
            pairs = zip(errors, samples, strict=True)
            losses = [(guide.loss(e), InputStatistics().loss(e)) for e, (_, guide) in pairs]
            return np.asarray(np.sum(losses, axis=0))

        def trial(dtype: DType, *, plain: bool = False) -> Floats:
            methods = [None if plain else guide.method(dtype, threads) for _, guide in samples]
            with naming_tensor(str(self._source.path), group[0]):
                return costs(
                    rows - dequantize_blocks(dtype, round_rows(rows, method, dtype))
                    for (rows, _), method in zip(samples, methods, strict=True)
                )

        if sensitivity is not None:
            worth, baseline = sensitivity, trial(PROBE, plain=True)
        else:  # errors relative to the whole product
            is_table = samples[0][1].importance is None
            worth = Sensitivity(_UNMEASURED_TABLE if is_table else 1)
            baseline = costs(rows for rows, _ in samples)
        prices = np.divide(worth, baseline, out=np.zeros(2), where=baseline > 0)
        return [
            option if {option.dtype} == own else option._replace(loss=prices @ trial(option.dtype))
            for option in options
        ]
