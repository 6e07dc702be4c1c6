"""Choosing: the types that bring the output closest to the original in so many bytes."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...format.dtypes import DTYPES, Q8_0, Array, DType
from ...format.errors import FormatError
from ...format.experts import role_name
from ...format.parallel import run_jobs
from ...loader.packed import dequantize_blocks
from ..quantizing.policy import Choice, Choices
from ..running.pipeline import Pipeline, naming_tensor
from ..source import Source
from ..tensors import KERNEL_FLOATS, for_kernels
from .collection import Input, matrix_shape
from .gptq import Method, method_for, nesting_of, round_rows
from .hessians import Algebra, InputStatistics
from .sensitivity import PROBE, Group, Sensitivity

Changes = Mapping[str, Choice]

SAMPLE_EXPERTS = 4  # of a layer's, whose rows are rounded to every type
_SAMPLE_ROWS = 64  # of a matrix
_TYPES = [dtype for dtype in DTYPES.values() if dtype.producible and dtype.has_blocks]
_TRIES = 10  # two or three are usual
# Unmeasured, every matrix of a layer counts alike, and an embedding or head as this many of them.
_UNMEASURED_TABLE = 30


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
    groups: dict[object, list[str]] = defaultdict(list)
    for name in names:
        role = role_name(name)
        groups[source.tensors[name] if role == name else role].append(name)
    return [tuple(group) for group in groups.values()]


def _fitting_types(source: Source, name: str) -> list[DType]:
    inputs = matrix_shape(source, name)[-1]
    return [dtype for dtype in _TYPES if inputs % dtype.block_elements == 0]


class Trials:
    """Each type's error in each group, found by rounding a few of its rows to all of them."""

    def __init__(
        self, source: Source, groups: Sequence[Group], pipeline: Pipeline, algebra: Algebra
    ) -> None:
        self._source, self._groups = source, groups
        self._pipeline, self._algebra = pipeline, algebra
        self._numbers = {name: number for number, group in enumerate(groups) for name in group}
        # By group: for each type, for the probe, and for weights of zero, the squared errors in
        # products and in lookups.
        self.errors = np.zeros((len(groups), len(_TYPES) + 2, 2))

    def add(self, turn: Iterable[Input]) -> None:
        for names, expert, found in turn:
            if names:
                types, threads = (
                    _fitting_types(self._source, names[0]),
                    self._pipeline.local_threads,
                )
                method = method_for(found, nesting_of(types), self._algebra, threads)
                for name in names:
                    self._try_types(name, expert, types, method, found)

    def _try_types(
        self,
        name: str,
        expert: int | None,
        types: list[DType],
        method: Method,
        found: InputStatistics,
    ) -> None:
        shape, tensor = matrix_shape(self._source, name), self._source.tensors[name]
        transpose = not tensor.transposed and self._source.roles.is_transposed(name)
        picks = np.linspace(0, shape[-2] - 1, min(shape[-2], _SAMPLE_ROWS), dtype=int)
        picks += (expert or 0) * shape[-2] if shape[2:] else 0
        floats = for_kernels(tensor, transpose=transpose).array
        rows = self._pipeline.read_rows(name, floats, picks).astype(np.float32)
        totals = self.errors[self._numbers[name]]

        def note(place: int, errors: Array) -> None:
            totals[place] += found.loss(errors), InputStatistics().loss(errors)

        def attempt(trial: tuple[int, DType, Method]) -> None:
            place, dtype, own = trial
            note(place, rows - dequantize_blocks(dtype, round_rows(rows, own, dtype)))

        trials = [*((_TYPES.index(dtype), dtype, method) for dtype in types), (-2, PROBE, None)]
        with naming_tensor(str(self._source.path), self._source.given_name(name)):
            run_jobs(attempt, trials, workers=self._pipeline.local_threads)
        note(-1, rows)

    def losses(
        self, sensitivities: Mapping[Group, Sensitivity] | None, tables: Iterable[str] = ()
    ) -> dict[Group, dict[DType, float]]:
        """Scale each type's error by what the probe's error cost.

        Without sensitivities, errors count by their share of the product, and more in `tables`.
        """
        found, heavy = {}, set(tables)
        for group, errors in zip(self._groups, self.errors, strict=True):
            if sensitivities is not None:
                worth, baseline = sensitivities[group], errors[-2]
            else:
                worth = Sensitivity(_UNMEASURED_TABLE if heavy.intersection(group) else 1)
                baseline = errors[-1]
            prices = np.divide(worth, baseline, out=np.zeros(2), where=baseline > 0)
            found[group] = dict(zip(_TYPES, (errors @ prices).tolist(), strict=False))
        return found


class Candidates:
    """The types that each group of one file can have, with their sizes."""

    def __init__(self, source: Source, choices: Choices, calibrated: Collection[str]) -> None:
        """`choices` are those for q8_0. They stand for what is pinned or stays in floats.

        Only the `calibrated` tensors may have the types that need importance.
        """
        self._source, self._choices, self._calibrated = source, choices, set(calibrated)
        fixed = choices.pinned.union(choices.unquantized)
        self._free = {
            name: choices.changes.get(name, Choice(Q8_0))
            for name, tensor in source.tensors.items()
            if tensor.shape[1:] and name not in fixed
        }
        self.groups = groups_of(source, self._free)
        self._sizes = list(map(self._sizes_of, self.groups))

    def check_reachable(self, limit: int, size_of: Callable[[Changes], int]) -> None:
        if (least := size_of(self._changes(allocate(self._sizes, 0)))) > limit:
            advice = ", or loosen --tensor-type" if self._choices.pinned else ""
            raise FormatError(
                f"{self._source.path}: the smallest size that it can reach is {least} bytes, which "
                f"is more than the {limit} asked for; use --size {least} or more{advice}"
            )

    def best(
        self,
        losses: Mapping[Group, Mapping[DType, float]],
        limit: int,
        size_of: Callable[[Changes], int],
    ) -> Changes:
        menus = []
        for group, options in zip(self.groups, self._sizes, strict=True):
            own = {self._source.tensors[name].dtype for name in group}
            menus.append(
                [
                    o if {o.dtype} == own else o._replace(loss=losses[group][o.dtype])
                    for o in options
                ]
            )
        chosen = fill(menus, limit, lambda options: size_of(self._changes(options)))
        return self._changes(chosen or allocate(self._sizes, 0))

    def _changes(self, chosen: list[Option]) -> Changes:
        changes = {name: c for name, c in self._choices.changes.items() if name not in self._free}
        for group, (_, _, dtype) in zip(self.groups, chosen, strict=True):
            retyped = (name for name in group if self._source.tensors[name].dtype is not dtype)
            changes |= {name: self._free[name]._replace(dtype=dtype) for name in retyped}
        return changes

    def _sizes_of(self, group: Group) -> list[Option]:
        tensors = {self._source.tensors[name] for name in group}
        weights = sum(math.prod(tensor.shape) for tensor in tensors)
        own = {tensor.dtype for tensor in tensors}
        kept = [t for t in own if len(own) == 1 and (t in KERNEL_FLOATS or t.multipliable)]
        is_plain = self._calibrated.isdisjoint(group)
        types = _fitting_types(self._source, group[0])
        types = [t for t in types if not (is_plain and t.needs_importance)]
        types += [t for t in kept if not t.has_multiplier]
        return [
            Option(weights // dtype.block_elements * dtype.block_bytes, 0.0, dtype)
            for dtype in dict.fromkeys(types)
        ]
