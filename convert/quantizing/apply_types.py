"""Applying the chosen types, with the first pass over the weights that intgemm's types need."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ... import native
from ...format.dtypes import DType
from ...format.pieces import Sink
from ..arrays.reader import Reader
from ..marian_format import INTGEMM16
from ..running.pipeline import Pipeline
from ..running.tasks import Task
from ..source import Source
from ..tensors import (
    Tensor,
    UnrepresentableError,
    cast,
    for_kernels,
    keeps_integers,
    not_finite,
    quantize,
)
from .policy import Choice

_INT8_LIMIT = np.float32(127)
_INT16_LIMIT = np.iinfo(np.int16).max
_INT16_MULTIPLIER = 1024.0  # Marian's, whatever the weights


@dataclass(frozen=True)
class _Measure(Task):
    target: DType

    def run(self, step: range, reader: Reader, sink: Sink) -> float:
        largest = native.max_abs(self.array.read_flat(step.start, step.stop, reader))
        if not math.isfinite(largest):
            raise not_finite(self.target)
        # Only intgemm16's multiplier does not follow the weights.
        if self.target is INTGEMM16 and round(largest * _INT16_MULTIPLIER) > _INT16_LIMIT:
            limit = _INT16_LIMIT / _INT16_MULTIPLIER
            raise UnrepresentableError(f"has a weight beyond intgemm16's ±{limit:.0f}", "keep")
        return largest


def measure(source: Source, changes: Mapping[str, Choice], pipeline: Pipeline) -> dict[str, float]:
    """Return the largest magnitude in each tensor that is to be quantised for intgemm."""
    tasks = [
        _Measure(name, for_kernels(source.tensors[name]).array, dtype)
        for name, (dtype, _) in changes.items()
        if dtype.has_multiplier and not keeps_integers(source.tensors[name].dtype, dtype)
    ]
    largest: dict[str, float] = {}

    def note(name: str, value: float) -> None:
        largest[name] = max(value, largest.get(name, 0.0))

    pipeline.run("measuring", tasks, note)
    return largest


def apply_types(
    source: Source,
    changes: Mapping[str, Choice],
    largest: Mapping[str, float],
    alphas: Mapping[str, float],
    rounded: Mapping[str, Tensor] | None = None,
) -> Source:
    """Return the source with its new types, taking from `rounded` what calibration has made.

    Without `largest`, the result is good for planning sizes only.
    """
    tensors = dict(source.tensors)
    for name, (dtype, transpose) in changes.items():
        if rounded and name in rounded:
            tensors[name] = rounded[name]
        elif dtype.is_quantized:
            multiplier = _multiplier(dtype, largest.get(name, 0.0))
            tensors[name] = quantize(
                tensors[name], dtype, transpose=transpose, multiplier=multiplier
            )
        else:
            tensors[name] = cast(tensors[name], dtype)
    for name, alpha in alphas.items():
        tensors[name] = replace(tensors[name], activation_multiplier=alpha)
    return replace(source, tensors=tensors, dtype=None if changes else source.dtype)


def main_type(source: Source) -> str | None:
    """Name the type that most of the weights have."""
    weights = Counter[str]()
    for tensor in dict.fromkeys(source.tensors.values()):
        weights[tensor.dtype.name] += math.prod(tensor.shape)
    return max(weights, key=weights.__getitem__, default=None)


def _multiplier(dtype: DType, largest: float) -> float:
    if not dtype.has_multiplier:
        return 0.0
    if dtype is INTGEMM16:
        return _INT16_MULTIPLIER
    if not largest:
        return 1.0
    with np.errstate(over="ignore"):
        return float(min(_INT8_LIMIT / np.float32(largest), np.finfo(np.float32).max))
