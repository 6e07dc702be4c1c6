"""The Hessian of a product: the sum of its inputs' outer products, and how far to trust it."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ...format.dtypes import Q8_0, Array
from ...format.parallel import run_jobs
from ...format.specs import TensorSpec, round_up
from ...loader import matmul
from ...loader.packed import Floats, PackedTensor, pack
from ..arrays.lazy import element_dtype
from ..tensors import round_to_nearest

_STRIP = 512  # columns of one job; fixed, so that sums don't depend on the number of threads
_FOLDED_ROWS = 2048  # enough for a fast product
_WIDEST_SECTION = 4096  # of inner activations; halving 8,192 leaves about 4% more squared error
_LENGTH = 4096  # of a token; it keeps faint columns within the range of q8_0's f16 scales
# A few thousand tokens miss much of what other text holds. These shares of a column's own moment
# and of the median one are added to the diagonal; they gave the least error on unrelated text.
_OWN_DAMPING, _MEDIAN_DAMPING = 0.05, 0.3
_SCARCITY_DAMPING = 0.5  # more of its own, for each input a token: sampling noise grows with that
_CUT_DAMPING = 0.4  # more again for an input in sections; from 0.4 to 1 gave about the same error
_SINKS_WEIGHT = 8  # of all sinks together, over all tokens; from 2 to 20 gave about the same KL
_INPUTS_PER_SINK = 16  # where sinks differ, each one that is kept takes a dimension from the rest
_LEAST_IMPORTANCE = 1e-6  # of the mean; it keeps sums in f32 meaningful

_TIMES_THE_MEDIAN = 5  # SmolLM2's first token is up to 200 times as long, and few others 3 times


def for_strips(function: Callable[[slice], object], width: int, threads: int) -> None:
    """Call `function` on threads, with slices that cover `width` columns, the last first."""
    strips = [slice(start, min(start + _STRIP, width)) for start in range(0, width, _STRIP)]
    run_jobs(function, reversed(strips), workers=max(1, min(threads, len(strips))))


class Hessian:
    """Σ x·xᵀ over tokens, all scaled to one length.

    Unscaled, the few tokens with huge activations, such as a text's first, would drown the rest.
    Those are also kept apart, to be weighed after the damping, which they would otherwise inflate.
    The products are in q8_0, whose noise is a hundredth of what `damping` adds.

    A feed-forward's inner activations are the widest inputs by far, and the least correlated. Very
    wide ones are cut into sections, and only the sums within each are kept.
    """

    def __init__(self, width: int, threads: int, *, is_inner: bool = False) -> None:
        self.width, self._threads = width, threads
        count = math.ceil(width / _WIDEST_SECTION) if is_inner else 1
        # A strip holds whole blocks of every type, so no block lies in two sections.
        self._section_width = min(width, round_up(math.ceil(width / count), _STRIP))
        self.is_cut = self._section_width < width
        self.tokens = 0
        self.diagonal = np.zeros(width)
        self._pending: list[Array] = []  # while there are few, rows take less room than the sum
        self._uppers: list[Array] = []  # a triangle for each section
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
        room = self._section_width // _INPUTS_PER_SINK - len(self._sinks)
        self._sinks = np.concatenate([self._sinks, rows[np.flatnonzero(are_sinks)[:room]]])
        self.diagonal += np.einsum("ij,ij->j", rows, rows)
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= min(self.width, _FOLDED_ROWS):
            self._fold()

    def weighted_sinks(self) -> Array:
        """Return some attention sinks' rows, scaled so that their moments outweigh the sum."""
        return self._sinks * math.sqrt(_SINKS_WEIGHT * self.tokens / max(1, len(self._sinks)))

    def take_matrices(self) -> list[Array]:
        """Return each section's sum, as a square of f32, and let go of them."""
        if self._pending:
            self._fold()
        matrices, self._uppers = self._uppers, []
        for matrix in matrices:
            for_strips(partial(_mirror, matrix), len(matrix), self._threads)
        return matrices

    def _fold(self) -> None:
        cuts = range(self._section_width, self.width, self._section_width)
        sections = np.split(self._take_columns(), cuts)
        self._uppers = self._uppers or [np.zeros((len(s), len(s)), np.float32) for s in sections]
        for upper, columns in zip(self._uppers, sections, strict=True):
            for_strips(partial(_add_products, upper, columns), len(upper), self._threads)

    def _take_columns(self) -> Array:
        """Return the pending rows as (width, tokens), padded with zeros to whole blocks."""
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


def _add_products(upper: Array, columns: Array, strip: slice) -> None:
    upper[: strip.stop, strip] += matmul(columns[: strip.stop], pack_q8(columns[strip]), threads=1)


def _mirror(upper: Array, strip: slice) -> None:
    upper[strip, : strip.start] = upper[: strip.start, strip].T


def damping(diagonal: Array, tokens: float = math.inf, *, is_cut: bool = False) -> Array:
    """Return what to add to the diagonal of second moments before relying on them."""
    floor = max(_MEDIAN_DAMPING * np.median(diagonal), _LEAST_IMPORTANCE * diagonal.mean())
    own = _OWN_DAMPING + _SCARCITY_DAMPING * len(diagonal) / tokens + _CUT_DAMPING * is_cut
    return np.asarray(own * diagonal + floor)


def importance_of(diagonals: Array) -> Array:
    """Turn mean squares of inputs, (…, inputs), into what `round_blocks` takes.

    A row of zeros, for inputs that were never seen, stays so.
    """
    rows = diagonals.reshape(-1, diagonals.shape[-1]).astype(np.float64)
    for row in filter(np.any, rows):
        row += damping(row)
        row /= row.mean()
    return rows.astype(np.float32).reshape(diagonals.shape)


def find_sinks(hidden: Floats) -> Array:
    """Return a bool for each row of the residual stream."""
    lengths = np.sqrt(np.einsum("ij,ij->i", hidden, hidden, dtype=np.float64))
    return np.asarray(lengths > _TIMES_THE_MEDIAN * np.median(lengths))


def pack_q8(matrix: Array) -> PackedTensor:
    """Round floats to q8_0, whose products are several times as fast."""
    blocks = np.empty((len(matrix), matrix.shape[1] // Q8_0.block_elements), element_dtype(Q8_0))
    round_to_nearest(matrix, Q8_0, blocks.view(np.uint8))
    return pack(TensorSpec(Q8_0, matrix.shape), blocks)
