"""Rounding matrices so that their products change least: GPTQ, or less with fewer tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ...format.atomic import scratch_folder
from ...format.dtypes import Array, DType
from ...format.inputs import InputFile
from ...format.parallel import JOB_BYTES
from ...format.pieces import Sink
from ...loader.packed import Floats
from ...native.rounding import group_size, round_with_feedback
from ..arrays.reader import Reader
from ..arrays.strided import strided
from ..quantizing.policy import Choice
from ..running.pipeline import Pipeline
from ..running.tasks import Task
from ..source import Source
from ..tensors import Tensor, check_rounding, for_kernels, quantize, round_to_nearest
from .hessians import Hessian, damping, for_strips, importance_of

_PANEL = 256  # columns factored at a time
_PADDING = 16  # floats after each row; rows that are a power of two apart evict each other
_SINK_DAMPING = 1e-3  # of their own diagonal, which keeps the sum positive definite in f32

_STEP_ROWS = 512  # fixed, so that the bytes don't depend on the number of workers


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
    """Return GGUF's blocks for rows of floats, as uint8 (rows, bytes)."""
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


# With fewer tokens than these, the statistics are more noise than help.
_INPUTS_PER_TOKEN = 8  # for error feedback
_LEAST_FOR_FEEDBACK, _LEAST_FOR_DIAGONAL = 64, 8

# How to round rows: with error feedback in each section, by each column's importance, or plainly.
Method = list[Factor] | Array | None


@dataclass(eq=False)
class InputStatistics:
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
        """Return the squared error that these errors in rows of weights cause in the products."""
        if self.moments is not None:
            parts = (errors[:, columns] for columns in spans_of(self.moments))
            return sum(float(np.vdot(e @ h, e)) for e, h in zip(parts, self.moments, strict=True))
        costs = 1 if self.importance is None else self.importance
        return float(np.vdot(errors * costs, errors))


Statistics = dict[str, list[InputStatistics]]  # by tensor: one, or one for each expert of a stack


def spans_of(sections: Iterable[Sized]) -> Iterator[slice]:
    """Return the columns that each of the consecutive sections covers."""
    start = 0
    for section in sections:
        yield slice(start, start := start + len(section))


def statistics_from(moments: Hessian) -> InputStatistics:
    if moments.tokens < _LEAST_FOR_DIAGONAL or not moments.diagonal.any():
        return InputStatistics()
    guide = InputStatistics(importance_of(moments.diagonal))
    if moments.tokens >= max(_LEAST_FOR_FEEDBACK, moments.width // _INPUTS_PER_TOKEN):
        added = damping(moments.diagonal, moments.tokens, is_cut=moments.is_cut)
        mean = np.float32(np.mean(moments.diagonal + added))
        guide.moments = moments.take_matrices()
        for matrix, columns in zip(guide.moments, spans_of(guide.moments), strict=True):
            matrix[np.diag_indices_from(matrix)] += added[columns]
            matrix /= mean
        guide.sinks = moments.weighted_sinks() / np.sqrt(mean)
    return guide


def round_rows(weights: Array, method: Method, dtype: DType) -> Array:
    """Return GGUF's blocks, as uint8 (rows, bytes)."""
    if isinstance(method, list):
        sections = zip(method, spans_of(factor.order for factor in method), strict=True)
        return np.hstack([round_with_factor(weights[:, at], f, dtype) for f, at in sections])
    row_bytes = weights.shape[1] // dtype.block_elements * dtype.block_bytes
    blocks = np.empty((len(weights), row_bytes), np.uint8)
    round_to_nearest(weights, dtype, blocks, method)
    return blocks


class _StoredFactors:
    """Factors are too large to send with every job, so remote workers map them from a file."""

    def __init__(self, factors: list[Factor], file: BinaryIO) -> None:
        self._path = file.name
        self._sections: list[tuple[Array, Array, int]] = []
        for order, costs, lower in factors:
            self._sections.append((order, costs, file.tell()))
            file.writelines(row.data for row in lower)

    def mapped(self) -> list[Factor]:
        return [
            Factor(order, costs, np.memmap(self._path, np.float32, "r", at, (len(order),) * 2))
            for order, costs, at in self._sections
        ]


@dataclass(frozen=True)
class _Round(Task):
    """A step is some rows of one matrix of `array`. Each is a job, as it takes long enough."""

    matrix: tuple[int, ...]  # its place in a stack
    dtype: DType
    method: Method | _StoredFactors
    offset: int  # of its blocks

    @property
    def nbytes(self) -> int:
        return sum(map(self.step_bytes, self.steps()))

    def step_bytes(self, step: range) -> int:
        return JOB_BYTES

    def steps(self) -> Iterator[range]:
        rows = range(self.array.shape[-2])
        return (rows[start : start + _STEP_ROWS] for start in rows[::_STEP_ROWS])

    def run(self, step: range, reader: Reader, sink: Sink) -> None:
        place = [slice(index, index + 1) for index in self.matrix]
        box = (*place, slice(step.start, step.stop), slice(0, self.array.shape[-1]))
        weights = self.array.read(box, reader).reshape(len(step), -1)
        method = self.method.mapped() if isinstance(self.method, _StoredFactors) else self.method
        blocks = round_rows(weights, method, self.dtype)
        sink.write(self.offset + step.start * blocks.shape[1], blocks.ravel())


def round_tensors(
    source: Source,
    changes: Mapping[str, Choice],
    guides: Statistics,
    path: Path,
    pipeline: Pipeline,
) -> dict[str, Tensor]:
    """Round the tensors that have guides into `path`, and give them as they lie there."""
    if not guides:
        return {}
    stored: dict[int, _StoredFactors] = {}

    def sendable(method: Method, file: BinaryIO) -> Method | _StoredFactors:
        if pipeline.is_local or not isinstance(method, list):
            return method
        if id(method) not in stored:
            stored[id(method)] = _StoredFactors(method, file)
        return stored[id(method)]

    tasks, planned, size = [], [], 0
    with scratch_folder(path) as folder:
        with (folder / "factors").open("wb") as factors:
            for name, slabs in guides.items():
                tensor, (dtype, transpose) = source.tensors[name], changes[name]
                floats = for_kernels(tensor, transpose=transpose).array
                blocks = quantize(tensor, dtype, transpose=transpose)
                planned.append((name, blocks, size))
                for matrix, guide in zip(np.ndindex(floats.shape[:-2]), slabs, strict=True):
                    method = sendable(guide.method(dtype, pipeline.local_threads), factors)
                    tasks.append(_Round(name, floats, matrix, dtype, method, size))
                    size += blocks.nbytes // len(slabs)
        path.touch()
        pipeline.run("", tasks, output=path)
    region = InputFile.at(path).region(0, size)
    return {
        name: replace(t, array=strided(name, region, t.array.dtype, t.array.shape, offset=offset))
        for name, t, offset in planned
    }
