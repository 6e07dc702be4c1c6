"""The types that each tensor could have, with the size and the expected loss of each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ...format.dtypes import DTYPES, Q8_0, DType
from ...format.errors import FormatError
from ...loader.packed import Floats, dequantize_blocks
from ..arrays.lazy import LazyArray
from ..quantizing.policy import Choice, Choices
from ..retyping import KERNEL_FLOATS, for_kernels
from ..running.pipeline import Pipeline, naming_tensor
from ..source import Source
from .budget import Option, allocate, fill
from .guides import Guide, Guides
from .rounding import round_rows
from .sensitivity import PROBE, Group, Sensitivity

Changes = Mapping[str, Choice]

_TYPES = [dtype for dtype in DTYPES.values() if dtype.producible and dtype.has_blocks]
_SAMPLE_ROWS = 64  # of a matrix, which are rounded to every type
_SAMPLE_EXPERTS = 4
# Unmeasured, every matrix of a layer counts alike, and an embedding or head as this many of them.
_UNMEASURED_TABLE = 30


def groups_of(source: Source, names: Iterable[str]) -> list[Group]:
    """GGUF and the expert cache stack a layer's experts, so those need one type, as ties do."""
    naming = source.naming
    groups: dict[object, list[str]] = defaultdict(list)
    for name in names:
        slot = naming.locate(name) if naming else None
        is_expert = slot and slot.expert is not None
        groups[slot._replace(expert=None) if slot and is_expert else source.tensors[name]] += [name]
    return [tuple(group) for group in groups.values()]


class Menus:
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

    def estimate(self, guides: Guides, sensitivities: Mapping[Group, Sensitivity] | None) -> None:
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

    def _samples(self, group: Group, guides: Guides) -> list[tuple[Floats, Guide]]:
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
        self, group: Group, options: list[Option], guides: Guides, sensitivity: Sensitivity | None
    ) -> list[Option]:
        samples, threads = self._samples(group, guides), self._pipeline.local_threads
        own = {self._source.tensors[name].dtype for name in group}

        def costs(errors: Iterable[Floats]) -> Floats:
            """Give the squared errors in products and in lookups."""
            pairs = zip(errors, samples, strict=True)
            losses = [(guide.loss(e), Guide().loss(e)) for e, (_, guide) in pairs]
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
