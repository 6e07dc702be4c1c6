"""What is known of each matrix's inputs, and so how it is rounded."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, field

import numpy as np

from ...format.dtypes import Array, DType
from ...loader.packed import Floats
from ...native.rounding import group_size
from .feedback import Factor, factorize
from .moments import Moments, damping, importance_of

# With fewer tokens than these, the statistics are more noise than help.
_INPUTS_PER_TOKEN = 8  # for error feedback
_LEAST_FOR_FEEDBACK, _LEAST_FOR_DIAGONAL = 64, 8

# How to round rows: with error feedback in each section, by each column's importance, or plainly.
Method = list[Factor] | Array | None


@dataclass(eq=False)
class Guide:
    """The damped second moments of one input: all of them, their diagonal, or none."""

    importance: Array | None = None
    moments: list[Array] | None = None  # of consecutive sections of the input
    # Rows whose own moments feedback adds, undamped.
    sinks: Array = field(default_factory=lambda: np.empty((0, 0), np.float32))
    _factors: dict[tuple[int, int], list[Factor]] = field(default_factory=dict)

    def method(self, dtype: DType, threads: int) -> Method:
        if self.moments is None:
            return self.importance
        geometry = dtype.block_elements, group_size(dtype.name)
        if geometry not in self._factors:
            self._factors[geometry] = [
                factorize(moments, dtype, threads, self.sinks[:, columns])
                for moments, columns in zip(self.moments, spans_of(self.moments), strict=True)
            ]
        return self._factors[geometry]

    def loss(self, errors: Floats) -> float:
        """Give the squared error that these errors in rows of weights cause in the products."""
        if self.moments is not None:
            parts = (errors[:, columns] for columns in spans_of(self.moments))
            return sum(float(np.vdot(e @ h, e)) for e, h in zip(parts, self.moments, strict=True))
        costs = 1 if self.importance is None else self.importance
        return float(np.vdot(errors * costs, errors))


Guides = dict[str, list[Guide]]  # by tensor: one, or one for each expert of a stack


def spans_of(sections: Iterable[Sized]) -> Iterator[slice]:
    """Give the columns that each of the consecutive sections covers."""
    start = 0
    for section in sections:
        yield slice(start, start := start + len(section))


def guide_from(moments: Moments) -> Guide:
    if moments.tokens < _LEAST_FOR_DIAGONAL or not moments.diagonal.any():
        return Guide()
    guide = Guide(importance_of(moments.diagonal))
    if moments.tokens >= max(_LEAST_FOR_FEEDBACK, moments.width // _INPUTS_PER_TOKEN):
        added = damping(moments.diagonal, moments.tokens, is_cut=moments.is_cut)
        mean = np.float32(np.mean(moments.diagonal + added))
        guide.moments = moments.take_matrices()
        for matrix, columns in zip(guide.moments, spans_of(guide.moments), strict=True):
            matrix[np.diag_indices_from(matrix)] += added[columns]
            matrix /= mean
        guide.sinks = moments.weighted_sinks() / np.sqrt(mean)
    return guide
