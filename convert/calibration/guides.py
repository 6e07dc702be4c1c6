"""What is known of each matrix's inputs, and so how it is rounded."""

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

# How to round rows: with error feedback, by the importance of each column, or plainly.
Method = Factor | Array | None


@dataclass(eq=False)
class Guide:
    """The damped second moments of one input: all of them, their diagonal, or none."""

    importance: Array | None = None
    moments: Array | None = None
    sinks: Array | None = None  # rows whose own moments feedback adds, undamped
    _factors: dict[tuple[int, int], Factor] = field(default_factory=dict)

    def method(self, dtype: DType, threads: int) -> Method:
        if self.moments is None:
            return self.importance
        geometry = dtype.block_elements, group_size(dtype.name)
        if geometry not in self._factors:
            self._factors[geometry] = factorize(self.moments, dtype, threads, self.sinks)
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
        mean = np.float32(guide.moments.diagonal().mean())
        guide.moments /= mean
        guide.sinks = moments.weighted_sinks() / np.sqrt(mean)
    return guide
