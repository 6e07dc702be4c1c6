"""Comparing any two sources, tensor by tensor, in constant memory."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...format.dtypes import F32, Array
from ...format.errors import FormatError
from ...format.inputs import Region
from ...format.pieces import Sink
from ...models.binding import has_gguf_names
from ...models.naming import gguf_naming
from ..arrays.lazy import LazyArray
from ..arrays.reader import Reader
from ..running.pipeline import Pipeline
from ..running.tasks import Task
from ..source import Source
from ..steps.ngram_tables import gathered
from ..steps.translating import translated
from ..tensors import Tensor, as_floats, cast

_SLICE_ELEMENTS = 1 << 16  # widened to doubles at once; they stay in L2


class Error(NamedTuple):
    relative: float  # the norm of the difference over the norm of A's tensor
    largest: float


@dataclass
class Comparison:
    only_in_a: list[str]
    only_in_b: list[str]
    reshaped: list[str] = field(default_factory=list)
    errors: dict[str, Error] = field(default_factory=dict)  # worst first, and every retyped one
    identical: int = 0
    settings: list[str] | None = None  # each difference; None if a side is bare tensors

    @property
    def differs(self) -> bool:
        return any((self.only_in_a, self.only_in_b, self.reshaped, self.errors, self.settings))


@dataclass(frozen=True)
class _Pair(Task):
    other: LazyArray

    def regions(self) -> Iterator[Region]:
        yield from self.array.regions()
        yield from self.other.regions()

    def _read(self, step: range, reader: Reader) -> tuple[Array, Array]:
        a, b = (
            array.read_flat(step.start, step.stop, reader) for array in (self.array, self.other)
        )
        return a, b


@dataclass(frozen=True)
class _CompareBits(_Pair):
    def run(self, step: range, reader: Reader, sink: Sink) -> bool:
        a, b = self._read(step, reader)
        return np.array_equal(a.view(np.uint8), b.view(np.uint8))


@dataclass(frozen=True)
class _CompareValues(_Pair):
    def run(self, step: range, reader: Reader, sink: Sink) -> list[tuple[float, float, float]]:
        a, b = self._read(step, reader)
        slices = (slice(at, at + _SLICE_ELEMENTS) for at in range(0, a.size, _SLICE_ELEMENTS))
        return [_sums(a[part], b[part]) for part in slices]


def _sums(a: Array, b: Array) -> tuple[float, float, float]:
    """Return the squared norms of the difference and of `a`, and the largest difference."""
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    with np.errstate(all="ignore"):
        a, b = a.astype(wide), b.astype(wide)
        difference, magnitude = np.abs(a - b), np.abs(a)
        if not np.isfinite(difference).all():  # the same NaN or infinity on both sides agrees
            difference[np.isnan(difference)] = np.inf
            difference[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
            magnitude[~np.isfinite(magnitude)] = 0
        return np.square(difference).sum(), np.square(magnitude).sum(), difference.max()


def named_alike(a: Source, b: Source) -> tuple[Source, Source]:
    """If only one of two models has GGUF's names and row order, give them to the other too."""
    is_gguf_a, is_gguf_b = (has_gguf_names(s.tensors, s.metadata) for s in (a, b))
    if is_gguf_a == is_gguf_b:
        return a, b
    return _as_in_gguf(b, a)[::-1] if is_gguf_a else _as_in_gguf(a, b)


def _as_in_gguf(source: Source, gguf: Source) -> tuple[Source, Source]:
    """Arrange `source` as GGUF would, so that f32 norms, a tied head and RoPE compare equal."""
    try:
        source = gathered(source)
        binding = source.binding
    except FormatError:  # a model of no known family is compared by the names that it has
        return source, gguf
    arranged = translated(source, gguf_naming(binding.spec.family))
    needs_f32 = arranged.roles.needs_f32_in_gguf
    ours = {name: cast(t, F32) if needs_f32(name) else t for name, t in arranged.tensors.items()}
    ours |= {name: source.tensors[name] for name in binding.left_out}
    holds_settings = binding.spec.family.gguf.holds_settings
    theirs = {name: t for name, t in gguf.tensors.items() if not holds_settings(name)}
    for tensors, other in ((ours, theirs), (theirs, ours)):
        if "output.weight" in other:
            tensors.setdefault("output.weight", tensors["token_embd.weight"])
    return replace(source, tensors=ours), replace(gguf, tensors=theirs)


def compare(a: Source, b: Source, *, progress: bool = False) -> Comparison:
    result = Comparison(
        [name for name in a.tensors if name not in b.tensors],
        [name for name in b.tensors if name not in a.tensors],
    )
    pairs: dict[str, tuple[Tensor, Tensor]] = {}
    for name in filter(b.tensors.__contains__, a.tensors):
        left, right = a.tensors[name], b.tensors[name]
        if left.model_shape != right.model_shape:
            result.reshaped.append(name)
        else:
            pairs[name] = left, right

    with Pipeline([a, b], Path(tempfile.gettempdir(), "diff"), progress=progress) as pipeline:
        # Bits first: that is faster, and needs no decoder for GGUF's block types.
        alike = {name: pair for name, pair in pairs.items() if _same_encoding(*pair)}
        identical = set(alike)
        tasks = [
            _CompareBits(name, left.array, right.array) for name, (left, right) in alike.items()
        ]
        pipeline.run("comparing", tasks, lambda n, same: None if same else identical.discard(n))
        errors = _errors({n: pair for n, pair in pairs.items() if n not in identical}, pipeline)
        pipeline.check_inputs()
    result.identical = len(identical)
    result.errors = dict(sorted(errors.items(), key=lambda item: item[1], reverse=True))
    return result


def _same_encoding(left: Tensor, right: Tensor) -> bool:
    return replace(left, array=right.array) == right


def _errors(pairs: dict[str, tuple[Tensor, Tensor]], pipeline: Pipeline) -> dict[str, Error]:
    tasks, errors = [], {}
    for name, pair in pairs.items():
        left, right = map(as_floats, pair)
        if all(t.dtype.is_float or t.array.dtype.kind in "biufc" for t in (left, right)):
            tasks.append(_CompareValues(name, left.array, right.array))
        else:
            errors[name] = Error(math.inf, math.inf)  # text has no distance
    totals: dict[str, tuple[float, float, float]] = defaultdict(lambda: (0.0, 0.0, 0.0))

    def add(name: str, parts: list[tuple[float, float, float]]) -> None:
        differences, magnitudes, largest = zip(totals[name], *parts, strict=True)
        totals[name] = sum(differences), sum(magnitudes), max(largest)

    pipeline.run("measuring", tasks, add)
    for task in tasks:
        difference, magnitude, largest = totals[task.name]
        finite = 0 < magnitude < math.inf
        relative = math.sqrt(difference / magnitude) if finite else math.inf if largest else 0.0
        errors[task.name] = Error(relative, float(largest))
    return errors
