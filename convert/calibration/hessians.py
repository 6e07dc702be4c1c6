"""The Hessian of a product: the sum of its inputs' outer products, and how far to trust it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ...format.dtypes import Q8_0, Array
from ...format.parallel import run_jobs
from ...format.specs import TensorSpec, round_up
from ...loader import matmul
from ...loader.packed import Floats, PackedTensor, pack
from ..arrays.lazy import element_dtype
from ..tensors import round_to_nearest

PANEL = 256  # columns factored at a time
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
# A token counts by this power of its length over the median, up to a limit. From 0.6 to 1 gave
# 4% less KL than equal lengths did.
_LENGTH_POWER, _LONGEST_TOKEN = 0.75, 3
_HEAVIEST_TOKEN = 20  # times the median weight
_TIMES_THE_MEDIAN = 5  # SmolLM2's first token is up to 200 times as long, and few others 3 times

# With fewer tokens than these, the statistics are more noise than help.
_INPUTS_PER_TOKEN = 8  # for error feedback
_LEAST_FOR_FEEDBACK, _LEAST_FOR_DIAGONAL = 64, 8
# In an expert's Hessian, its layer's counts as this many tokens for each input.
_BORROWED_TOKENS = 1.0


def for_strips(function: Callable[[slice], object], width: int, threads: int) -> None:
    """Call `function` on threads, with slices that cover `width` columns, the last first."""
    strips = [slice(start, min(start + _STRIP, width)) for start in range(0, width, _STRIP)]
    run_jobs(function, reversed(strips), workers=max(1, min(threads, len(strips))))


def spans_of(sections: Iterable[Sized]) -> Iterator[slice]:
    """Return the columns that each of the consecutive sections covers."""
    start = 0
    for section in sections:
        yield slice(start, start := start + len(section))


def sections_of(width: int, *, is_inner: bool) -> list[range]:
    """Cut very wide inner activations of a feed-forward, the least correlated of all inputs."""
    count = math.ceil(width / _WIDEST_SECTION) if is_inner else 1
    # A strip holds whole blocks of every type, so no block lies in two sections.
    step = round_up(math.ceil(width / count), _STRIP)
    return [range(start, min(start + step, width)) for start in range(0, width, step)]


class Algebra:
    """The costly operations on Hessians, on this machine's cores."""

    def add_products(self, total: Any, parts: list[Array], threads: int) -> Any:
        """Return `total`, or zeros for None, plus xᵀ·x for each (tokens, width) in `parts`.

        The products are in q8_0, whose noise is a hundredth of what `damping` adds.
        """
        columns = _transposed(parts, threads)
        upper = np.zeros((len(columns),) * 2, np.float32) if total is None else total

        def add(strip: slice) -> None:
            packed = pack_q8(columns[strip])
            upper[: strip.stop, strip] += matmul(columns[: strip.stop], packed, threads=1)

        for_strips(add, len(upper), threads)
        return upper

    def matrix(self, total: Any, threads: int) -> Floats:
        """Turn what `add_products` returned into a square."""

        def mirror(strip: slice) -> None:
            total[strip, : strip.start] = total[: strip.start, strip].T

        for_strips(mirror, len(total), threads)
        return np.asarray(total)

    def take_root(self, matrix: Array, threads: int) -> None:
        """Replace the lower triangle of H by that of R, where H = Rᵀ·R.

        Above the diagonal, only PANEL columns are read. numpy's Cholesky would make several copies
        in f64, which for a wide layer take gigabytes.
        """

        def remainder(panel: slice, columns: slice) -> Array:
            done = matrix[panel.stop :]
            return np.asarray(matrix[panel, columns] - done[:, panel].T @ done[:, columns])

        def solve(panel: slice, inverse: Array, columns: slice) -> None:
            matrix[panel, columns] = inverse @ remainder(panel, columns)

        for stop in range(len(matrix), 0, -PANEL):
            panel = slice(max(stop - PANEL, 0), stop)
            backwards = remainder(panel, panel)[::-1, ::-1].astype(np.float64)
            corner = np.linalg.cholesky(backwards)[::-1, ::-1]
            inverse = invert_triangles(corner[::-1, ::-1])[::-1, ::-1].astype(np.float32)
            for_strips(partial(solve, panel, inverse), panel.start, threads)
            matrix[panel, panel] = corner.T


def invert_triangles(lower: Array) -> Array:
    """Invert the lower triangles of (…, n, n) by halves, several times as fast as LAPACK's LU."""
    size = lower.shape[-1]
    if size <= 32:
        return np.asarray(np.linalg.inv(np.tril(lower)))
    first, second = slice(0, size // 2), slice(size // 2, size)
    inverse = np.zeros(lower.shape, lower.dtype)
    inverse[..., first, first] = invert_triangles(lower[..., first, first])
    inverse[..., second, second] = invert_triangles(lower[..., second, second])
    corner = np.ascontiguousarray(lower[..., second, first])
    inverse[..., second, first] = (
        -inverse[..., second, second] @ corner @ inverse[..., first, first]
    )
    return inverse


def _transposed(parts: list[Array], threads: int) -> Array:
    """Return the rows as (width, tokens), padded with zeros to whole blocks."""
    block = Q8_0.block_elements
    columns = np.zeros((parts[0].shape[1], round_up(sum(map(len, parts)), block)), np.float32)

    def transpose(strip: slice) -> None:
        done = 0
        for rows in parts:
            for start in range(0, len(rows), block):  # a few at a time stay in the cache
                part = rows[start : start + block, strip]
                columns[strip, done : done + len(part)] = part.T
                done += len(part)

    for_strips(transpose, len(columns), threads)
    return columns


@dataclass(eq=False)
class InputStatistics:
    """The damped second moments of one input: all of them, their diagonal, or none."""

    importance: Array | None = None
    moments: list[Array] | None = None  # of consecutive sections of the input
    # Rows whose own moments feedback adds, undamped.
    sinks: Array = field(default_factory=lambda: np.empty((0, 0), np.float32))
    tokens: int | None = None  # how many of its own it saw, if it was watched

    def loss(self, errors: Floats) -> float:
        """Return the squared error that these errors in rows of weights cause in the products."""
        if self.moments is not None:
            parts = (errors[:, columns] for columns in spans_of(self.moments))
            return sum(float(np.vdot(e @ h, e)) for e, h in zip(parts, self.moments, strict=True))
        costs = 1 if self.importance is None else self.importance
        return float(np.vdot(errors * costs, errors))


def has_enough_tokens(tokens: float, width: int) -> bool:
    """Whether they say enough about an input for error feedback."""
    return tokens >= max(_LEAST_FOR_FEEDBACK, width // _INPUTS_PER_TOKEN)


class Hessian:
    """Σ x·xᵀ over tokens, scaled to similar lengths, within each section of the input.

    Unscaled, the few tokens with huge activations, such as a text's first, would drown the rest.
    Those are also kept apart, to be weighed after the damping, which they would otherwise inflate.
    """

    def __init__(
        self,
        width: int,
        algebra: Algebra,
        threads: int,
        *,
        is_inner: bool = False,
        weights: Array | None = None,
    ) -> None:
        """`weights`, as from `token_weights`, take the place of the tokens' own lengths."""
        self._weights = weights
        self.width, self._algebra, self._threads = width, algebra, threads
        self._sections = sections_of(width, is_inner=is_inner)
        self.tokens = 0
        self.diagonal = np.zeros(width)
        self._pending: list[Array] = []
        self._totals: list[Any] = [None] * len(self._sections)
        self._matrices: list[Floats] = []
        self._sinks = np.empty((0, width), np.float32)

    def add(self, rows: Array, are_sinks: Array) -> None:
        """Take (tokens, width), which is scaled in place and kept, and a bool for each token.

        Each token is weighed against the median length of these.
        Raises FloatingPointError unless they are finite.
        """
        lengths = lengths_of(rows)
        if not np.isfinite(lengths).all():
            raise FloatingPointError
        scales = _LENGTH / np.where(lengths > 0, lengths, 1)
        room = len(self._sections[0]) // _INPUTS_PER_SINK - len(self._sinks)
        kept = np.flatnonzero(are_sinks)[:room]
        self._sinks = np.concatenate([self._sinks, rows[kept] * scales[kept, None]])
        if self._weights is not None and self.tokens + len(rows) <= len(self._weights):
            scales *= self._weights[self.tokens :][: len(rows)]
        elif len(rows) and (median := np.median(lengths)):
            relative = np.where(are_sinks, 1, np.minimum(lengths / median, _LONGEST_TOKEN))
            scales *= relative**_LENGTH_POWER
        rows *= scales[:, None]
        self.tokens += len(rows)
        self.diagonal += np.einsum("ij,ij->j", rows, rows)
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= _FOLDED_ROWS:
            self._fold()

    def matrices(self) -> list[Floats]:
        """Return each section's sum. No row can be added afterwards."""
        if not self._matrices:
            self._fold()
            self._matrices = [
                np.zeros((len(section),) * 2, np.float32)
                if total is None
                else self._algebra.matrix(total, self._threads)
                for total, section in zip(self._totals, self._sections, strict=True)
            ]
            self._totals = []
        return self._matrices

    def statistics(self, shared: "Hessian | None" = None) -> InputStatistics:
        """Damp the sums, which uses them up. An expert leans on its layer's `shared` ones."""
        tokens, diagonal, share = float(self.tokens), self.diagonal, 0.0
        if shared and shared.tokens:
            share = min(1, _BORROWED_TOKENS * self.width / shared.tokens)
            tokens, diagonal = tokens + share * shared.tokens, diagonal + share * shared.diagonal
        if tokens < _LEAST_FOR_DIAGONAL or not diagonal.any():
            return InputStatistics(tokens=self.tokens)
        found = InputStatistics(importance_of(diagonal), tokens=self.tokens)
        if has_enough_tokens(tokens, self.width):
            # Tokens of unequal weight are as noisy as fewer equal ones.
            spread = 1 if self._weights is None else float(np.mean(self._weights**4))
            added = damping(diagonal, tokens / spread, is_cut=len(self._sections) > 1)
            mean = np.float32(np.mean(diagonal + added))
            found.moments, self._matrices = self.matrices(), []
            for number, columns in enumerate(spans_of(found.moments)):
                matrix = found.moments[number]
                if shared and share:
                    matrix += np.float32(share) * shared.matrices()[number]
                matrix[np.diag_indices_from(matrix)] += added[columns]
                matrix /= mean
            found.sinks = self._weighted_sinks(tokens / float(mean))
        return found

    def regress(self, products: Floats) -> Floats:
        """Return weights that predict some y from the tokens x, given Σ y·xᵀ (outputs, width).

        The ridge is heavy, so that they hold on other text. They give next to nothing for sinks.
        """
        ridge, sinks = self.diagonal + np.median(self.diagonal), self._weighted_sinks(self.tokens)
        ridge += _LEAST_IMPORTANCE * self.diagonal.mean()
        weights = np.empty_like(products)
        for matrix, columns in zip(self.matrices(), spans_of(self._sections), strict=True):
            damped = matrix + sinks[:, columns].T @ sinks[:, columns].astype(np.float64)
            damped[np.diag_indices_from(damped)] += ridge[columns]
            weights[:, columns] = np.linalg.solve(damped, products[:, columns].T).T
        # Each section predicts again a part of what the others do.
        return weights / np.float32(math.sqrt(len(self._sections)))

    def _weighted_sinks(self, tokens: float) -> Array:
        """Together, their moments outweigh those of so many tokens."""
        weight = _SINKS_WEIGHT * tokens / max(1, len(self._sinks))
        return self._sinks * np.float32(math.sqrt(weight))

    def _fold(self) -> None:
        pending, self._pending = self._pending, []
        for number, columns in enumerate(spans_of(self._sections) if pending else ()):
            parts = [rows[:, columns] for rows in pending]
            total = self._algebra.add_products(self._totals[number], parts, self._threads)
            self._totals[number] = total


def token_weights(effects: Sequence[Array]) -> Array | None:
    """Return a length for each token, from its effect through each matrix that shares the input.

    Its square is the effect itself. The effect's square would be exact, but is too noisy.
    """
    squares = np.sqrt(np.square(effects, dtype=np.float64).sum(0))
    if not (limit := _HEAVIEST_TOKEN * np.median(squares)):
        return None
    squares = np.minimum(squares, limit)
    return np.asarray(np.sqrt(squares / squares.mean()), np.float32)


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


def lengths_of(rows: Floats) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))


def find_sinks(hidden: Floats) -> Array:
    """Return a bool for each row of the residual stream."""
    lengths = np.sqrt(np.einsum("ij,ij->i", hidden, hidden, dtype=np.float64))
    return np.asarray(lengths > _TIMES_THE_MEDIAN * np.median(lengths))


def pack_q8(matrix: Array) -> PackedTensor:
    """Round floats to q8_0, whose products are several times as fast."""
    blocks = np.empty((len(matrix), matrix.shape[1] // Q8_0.block_elements), element_dtype(Q8_0))
    round_to_nearest(matrix, Q8_0, blocks.view(np.uint8))
    return pack(TensorSpec(Q8_0, matrix.shape), blocks)
