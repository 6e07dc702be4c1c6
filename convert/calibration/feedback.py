"""Rounding a matrix so that its products change least: GPTQ, with scales searched in the loop.

With H the second moments of a matrix's inputs, a row's error e costs e·H·eᵀ. Columns are rounded
one after another, each aiming at the value that best makes up for the errors before it.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ...format.dtypes import Array, DType
from ...native.rounding import group_size, round_with_feedback
from ..retyping import check_rounding
from .moments import for_strips

_PANEL = 256  # columns factored at a time
_PADDING = 16  # floats after each row; rows that are a power of two apart evict each other
_SINK_DAMPING = 1e-3  # of their own diagonal, which keeps the sum positive definite in f32


class Factor(NamedTuple):
    """H, with its columns in the order of rounding, as Lᵀ·diag(costs)·L."""

    order: Array  # (inputs,)
    costs: Array  # (inputs,): of the error that is left in a column after feedback
    # L, f32 (inputs, inputs), with each block on its diagonal inverted. The rest means nothing.
    lower: Array


def rounding_order(diagonal: Array, dtype: DType) -> Array:
    """Put costly columns first, where many others can make up for them, keeping blocks whole."""
    group = group_size(dtype.name)
    shape = (-1, dtype.block_elements // group, group)
    columns = np.arange(diagonal.size).reshape(shape)
    for axis, within in ((2, ()), (1, (2,)), (0, (1, 2))):
        totals = diagonal[columns].sum(within, keepdims=True)
        columns = np.take_along_axis(columns, np.argsort(-totals, axis, kind="stable"), axis)
    return columns.ravel()


def factorize(moments: Array, dtype: DType, threads: int, sinks: Array) -> Factor:
    """Factor the sum of `moments` and the moments of the rows `sinks`."""
    added = np.square(sinks).sum(0)
    order = rounding_order(moments.diagonal() + added, dtype)
    sinks, width = sinks[:, order], len(order)
    lower = np.zeros((width, width + _PADDING), np.float32)[:, :width]

    def gather(rows: slice) -> None:
        stop = rows.stop + _PANEL
        lower[rows, :stop] = sinks[:, rows].T @ sinks[:, :stop]
        for row, source in zip(lower[rows, :stop], order[rows], strict=True):
            row += moments[source].take(order[:stop])

    for_strips(gather, width, threads)
    lower[np.diag_indices(width)] += _SINK_DAMPING * added[order]
    _take_root(lower, threads)
    roots = lower.diagonal().copy()

    def finish(rows: slice) -> None:
        lower[rows, : rows.stop] /= roots[rows, None]
        for start in range(rows.start, rows.stop, dtype.block_elements):
            block = slice(start, start + dtype.block_elements)
            lower[block, block] = np.linalg.inv(np.tril(lower[block, block]))

    for_strips(finish, width, threads)
    return Factor(order, roots**2 / np.mean(roots**2), lower)


def _take_root(matrix: Array, threads: int) -> None:
    """Replace the lower triangle of H by that of R, where H = Rᵀ·R.

    Above the diagonal, only _PANEL columns are read. numpy's Cholesky would make several copies in
    f64, which for a wide layer take gigabytes.
    """

    def remainder(panel: slice, columns: slice) -> Array:
        done = matrix[panel.stop :]
        return np.asarray(matrix[panel, columns] - done[:, panel].T @ done[:, columns])

    def solve(panel: slice, inverse: Array, columns: slice) -> None:
        matrix[panel, columns] = inverse @ remainder(panel, columns)

    for stop in range(len(matrix), 0, -_PANEL):
        panel = slice(max(stop - _PANEL, 0), stop)
        backwards = remainder(panel, panel)[::-1, ::-1].astype(np.float64)
        corner = np.linalg.cholesky(backwards)[::-1, ::-1]
        inverse = np.linalg.inv(corner).astype(np.float32)
        for_strips(partial(solve, panel, inverse), panel.start, threads)
        matrix[panel, panel] = corner.T


def round_with_factor(weights: Array, factor: Factor, dtype: DType) -> Array:
    """Give GGUF's blocks for rows of floats, as uint8 (rows, bytes)."""
    order, costs, lower = factor
    width = dtype.block_elements
    errors = np.ascontiguousarray(weights.T[order], np.float32)  # the weights, until rounded
    carried = np.zeros_like(errors)  # L times the errors so far
    blocks = np.empty((len(order) // width, len(weights), dtype.block_bytes), np.uint8)

    for done in range(1, len(blocks) + 1):
        stop = done * width
        span = slice(stop - width, stop)
        feedback = lower[span, span]
        targets = errors[span] + feedback @ carried[span]
        block, places = order[span.start] // width, order[span] % width
        status = round_with_feedback(
            dtype.name, targets, places, costs[span], feedback, blocks[block]
        )
        check_rounding(status, dtype, weights)
        errors[span] -= targets
        # The last 2ⁿ blocks pass their errors to the next 2ⁿ, for the largest 2ⁿ that divides
        # `done`. So every two blocks meet once, and most of the work is in a few large products.
        reach = (done & -done) * width
        earlier, later = slice(stop - reach, stop), slice(stop, stop + reach)
        carried[later] += lower[later, earlier] @ errors[earlier]
    return blocks.swapaxes(0, 1).reshape(len(weights), -1)
