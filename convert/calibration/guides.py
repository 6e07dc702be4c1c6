"""What is known of each matrix's inputs, and so how it is rounded."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...format.dtypes import Array, DType
from ...loader.packed import Floats
from ...models.roles import Role
from ...native.rounding import group_size
from ..quantizing.policy import Choice
from ..reports.notices import some_tensors
from .feedback import Factor, factorize
from .layerwise import Layerwise, Windows, steps
from .moments import Moments, damping, importance_of

# With fewer tokens than these, the statistics are more noise than help.
_INPUTS_PER_TOKEN = 8  # for error feedback
_LEAST_FOR_FEEDBACK, _LEAST_FOR_DIAGONAL = 64, 8

# How to round rows: with error feedback, by the importance of each column, or plainly.
Method = Factor | Array | None


@dataclass(eq=False)
class Guide:
    """The damped second moments of one input: all of them, their diagonal, or none."""

    importance: Array | None = None
    moments: Array | None = None
    _factors: dict[tuple[int, int], Factor] = field(default_factory=dict)

    def method(self, dtype: DType, threads: int) -> Method:
        if self.moments is None:
            return self.importance
        geometry = dtype.block_elements, group_size(dtype.name)
        if geometry not in self._factors:
            self._factors[geometry] = factorize(self.moments, dtype, threads)
        return self._factors[geometry]

    def loss(self, errors: Floats) -> float:
        """Give the squared error that these errors in rows of weights cause in the products."""
        if self.moments is not None:
            return float(np.vdot(errors @ self.moments, errors))
        costs = 1 if self.importance is None else self.importance
        return float(np.vdot(errors * costs, errors))


Guides = dict[str, list[Guide]]  # by tensor: one, or one for each expert of a stack


def guide_from(moments: Moments) -> Guide:
    if moments.tokens < _LEAST_FOR_DIAGONAL or not moments.diagonal.any():
        return Guide()
    guide = Guide(importance_of(moments.diagonal))
    if moments.tokens >= max(_LEAST_FOR_FEEDBACK, moments.width // _INPUTS_PER_TOKEN):
        added = damping(moments.diagonal, moments.tokens)
        guide.moments = moments.take_matrix()
        guide.moments[np.diag_indices(moments.width)] += added
        guide.moments /= np.float32(guide.moments.diagonal().mean())
    return guide


def observe(
    model: Layerwise, windows: Windows, wanted: Mapping[str, Choice], title: str
) -> Iterator[Guides]:
    """Run the model, and yield the wanted matrices' guides for each layer and then the head.

    An embedding that is only looked up comes last, with all of its columns counting alike.
    Each dict is emptied when the next is asked for.
    """
    hidden = model.embed(model.draft, windows)
    with model.pipeline.progress(title, len(model.matrices)) as advance:
        for stage, names in enumerate(model.matrices):
            seen = _gather(model, stage, hidden, windows, wanted)
            guides = {
                name: [seen[name].get(expert) or Guide() for expert in _experts(model, name)]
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
        yield {model.embedding: [Guide(np.ones(model.settings.width, np.float32))]}


class Fallbacks:
    """Counts the matrices that saw too few tokens for error feedback, for the summary."""

    def __init__(self, model: Layerwise) -> None:
        self._model = model
        self._experts: dict[tuple[int | None, int], str] = {}  # by layer: the worst method
        self._matrices: list[str] = []

    def count(self, guides: Guides) -> None:
        for name, slabs in guides.items():
            slot = self._model.binding.naming.locate(name)
            if slot is None or slot.role is Role.EMBEDDING:
                continue
            for expert, guide in zip(_experts(self._model, name), slabs, strict=True):
                if guide.moments is None and expert is None:
                    self._matrices.append(name)
                elif guide.moments is None and expert is not None:
                    is_plain = guide.importance is None
                    self._experts[slot.layer, expert] = "plain" if is_plain else "diagonal"

    def notices(self) -> list[str]:
        found, settings = [], self._model.settings
        if settings.experts and not self._experts:
            found.append("every expert saw enough tokens for error feedback; 0 fell back")
        elif self._experts:
            methods, total = Counter(self._experts.values()), settings.layers * settings.experts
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


def _experts(model: Layerwise, name: str) -> Collection[int | None]:
    shape, slot = model.source.tensors[name].shape, model.binding.naming.locate(name)
    return range(shape[0]) if len(shape) > 2 else [slot and slot.expert]


def _gather(
    model: Layerwise, stage: int, hidden: Floats, windows: Windows, wanted: Collection[str]
) -> dict[str, dict[int | None, Guide]]:
    inputs: dict[tuple[tuple[str, ...], int | None], Moments] = {}

    def tap(names: tuple[str, ...], expert: int | None, rows: Floats, _: object) -> None:
        if any(name in wanted for name in names):
            if (names, expert) not in inputs:
                inputs[names, expert] = Moments(rows.shape[1], model.pipeline.local_threads)
            inputs[names, expert].add(rows)

    network = model.network(model.load(model.draft))
    if stage < model.settings.layers:
        model.run_layer(network, stage, hidden, windows, tap)
    else:
        for span, _ in steps(windows):
            tap((model.head,), None, network.final_norm(hidden[span]), None)
    seen: dict[str, dict[int | None, Guide]] = defaultdict(dict)
    for (names, expert), moments in inputs.items():
        guide = guide_from(moments)
        for name in names:
            seen[name][expert] = guide
    return seen
