"""The second moments of a product's inputs, and how far to trust them."""

import math
from collections.abc import Callable

import numpy as np

from ...format.dtypes import Q8_0, Array
from ...format.parallel import run_jobs
from ...loader import matmul
from .packing import pack_q8

_STRIP = 512  # columns of one job; fixed, so that sums don't depend on the number of threads
_FOLDED_ROWS = 2048  # enough for a fast product
_LENGTH = 4096  # of a token; it keeps faint columns within the range of q8_0's f16 scales
# A few thousand tokens miss much of what other text holds. These shares of a column's own moment
# and of the median one are added to the diagonal; they gave the least error on unrelated text.
_OWN_DAMPING, _MEDIAN_DAMPING = 0.05, 0.3
_SCARCITY_DAMPING = 0.5  # more of its own, for each input a token: sampling noise grows with that
_SINKS_WEIGHT = 8  # of all sinks together, over all tokens; from 2 to 20 gave about the same KL
_INPUTS_PER_SINK = 16  # where sinks differ, each one that is kept takes a dimension from the rest
_LEAST_IMPORTANCE = 1e-6  # of the mean; it keeps sums in f32 meaningful


def for_strips(function: Callable[[slice], object], width: int, threads: int) -> None:
    """Call `function` on threads, with slices that together cover `width` columns."""
    strips = [slice(start, min(start + _STRIP, width)) for start in range(0, width, _STRIP)]
    run_jobs(function, reversed(strips), workers=max(1, min(threads, len(strips))))


class Moments:
    """Σ x·xᵀ over tokens, all scaled to one length.

    Unscaled, the few tokens with huge activations, such as a text's first, would drown the rest.
    Those are also kept apart, to be weighed after the damping, which they would otherwise inflate.
    The products are in q8_0, whose noise is a hundredth of what `damping` adds.
    """

    def __init__(self, width: int, threads: int) -> None:
        self.width, self._threads = width, threads
        self.tokens = 0
        self.diagonal = np.zeros(width)
        self._pending: list[Array] = []  # while there are few, rows take less room than the sum
        self._lower: Array | None = None
        self._sinks = np.empty((0, width), np.float32)

    def add(self, rows: Array, are_sinks: Array) -> None:
        """Take (tokens, width), which is scaled in place and kept, and a bool for each token.

        Raises FloatingPointError unless they are finite.
        """
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        if not np.isfinite(lengths).all():
            raise FloatingPointError
        rows /= (np.where(lengths > 0, lengths, 1) / _LENGTH)[:, None]
        self.tokens += len(rows)
        room = self.width // _INPUTS_PER_SINK - len(self._sinks)
        self._sinks = np.concatenate([self._sinks, rows[np.flatnonzero(are_sinks)[:room]]])
        self.diagonal += np.einsum("ij,ij->j", rows, rows)
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= min(self.width, _FOLDED_ROWS):
            self._fold()

    def weighted_sinks(self) -> Array:
        """Give some of the attention sinks' rows, scaled so that their moments outweigh the sum."""
        return self._sinks * math.sqrt(_SINKS_WEIGHT * self.tokens / max(1, len(self._sinks)))

    def take_matrix(self) -> Array:
        """Give the sum, as f32 (width, width), and let go of it."""
        matrix, self._lower = self._fold(), None
        for start in range(_STRIP, self.width, _STRIP):
            matrix[:start, start : start + _STRIP] = matrix[start : start + _STRIP, :start].T
        return matrix

    def _fold(self) -> Array:
        if self._lower is None:
            self._lower = np.zeros((self.width, self.width), np.float32)
        lower = self._lower
        if self._pending:
            columns = self._take_columns()

            def add_strip(strip: slice) -> None:
                products = matmul(columns[strip.start :], pack_q8(columns[strip]), threads=1)
                lower[strip.start :, strip] += products

            for_strips(add_strip, self.width, self._threads)
        return lower

    def _take_columns(self) -> Array:
        """Give the pending rows as (width, tokens), padded with zeros to whole blocks."""
        block, pending, self._pending = Q8_0.block_elements, self._pending, []
        columns = np.zeros((self.width, -(-sum(map(len, pending)) // block) * block), np.float32)

        def transpose(strip: slice) -> None:
            done = 0
            for rows in pending:
                for start in range(0, len(rows), block):  # a few at a time stay in the cache
                    part = rows[start : start + block, strip]
                    columns[strip, done : done + len(part)] = part.T
                    done += len(part)

        for_strips(transpose, self.width, self._threads)
        return columns


def damping(diagonal: Array, tokens: float = math.inf) -> Array:
    """Give what to add to the diagonal of second moments before relying on them."""
    floor = max(_MEDIAN_DAMPING * np.median(diagonal), _LEAST_IMPORTANCE * diagonal.mean())
    return np.asarray(
        (_OWN_DAMPING + _SCARCITY_DAMPING * len(diagonal) / tokens) * diagonal + floor
    )


def importance_of(diagonals: Array) -> Array:
    """Turn mean squares of inputs, (…, inputs), into what `round_blocks` takes.

    A row of zeros, for inputs that were never seen, stays so.
    """
    rows = diagonals.reshape(-1, diagonals.shape[-1]).astype(np.float64)
    for row in filter(np.any, rows):
        row += damping(row)
        row /= row.mean()
    return rows.astype(np.float32).reshape(diagonals.shape)
