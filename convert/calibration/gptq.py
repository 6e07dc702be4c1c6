"""Rounding matrices to the blocks whose products change least: GPTQ, given a Hessian."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ...format.atomic import scratch_folder
from ...format.dtypes import Array, DType
from ...format.parallel import JOB_BYTES, run_jobs
from ...format.pieces import Sink
from ...format.specs import round_up
from ...loader.packed import dequantize_blocks
from ...native.rounding import group_size, round_with_feedback, run_length
from ..arrays.reader import Reader
from ..quantizing.policy import Choice
from ..running.tasks import Task
from ..tensors import check_rounding, for_kernels, round_to_nearest
from .collection import Input
from .hessians import PANEL, Algebra, InputStatistics, for_strips, invert_triangles, spans_of
from .layerwise import Layerwise, Tensors

_PADDING = 16  # floats after each row; rows that are a power of two apart evict each other
_SINK_DAMPING = 1e-3  # of their own diagonal, which keeps the sum positive definite in f32
STEP_ROWS = 512  # fixed, so that the bytes don't depend on the number of workers
# A step's rows go in so many turns, each a multiple of the kernels' lanes.
_TURNS, _TURN_ROWS = 8, 16
# Shares of a row's own moment and of the median one, which gave the least error on other text.
_OWN_DAMPING, _MEDIAN_DAMPING, _MEAN_DAMPING = 0.2, 0.1, 1e-4

# The lengths of the spans of columns that stay together, each within the one before.
Nesting = tuple[int, ...]


class Factor(NamedTuple):
    """H, with its columns in the order of rounding, as Lᵀ·diag(costs)·L."""

    order: Array  # (inputs,)
    costs: Array  # (inputs,): of the error that is left in a column after feedback
    lower: Array  # L, f32 (inputs, inputs). What lies above its diagonal means nothing
    # (blocks, n, n): the inverses along L's diagonal, for the largest blocks that it can round.
    # Those for smaller blocks lie along their diagonals in turn.
    inverses: Array


class Gradients(NamedTuple):
    """How the model's output depends on one matrix's products."""

    tokens: Array  # for each: the length of its input, times that of its outputs' gradient
    moments: Array  # (outputs, STEP_ROWS): of the outputs' gradients, a square for each step's rows


# How to round rows: with error feedback in each section, by each column's importance, or plainly.
Method = list[Factor] | Array | None


def nesting_of(dtypes: Collection[DType]) -> Nesting:
    """Return what keeps the blocks, the groups and the runs of all these types whole."""
    sizes = {size for t in dtypes for size in (t.block_elements, group_size(t.name))}
    return (*sorted(sizes, reverse=True), max(run_length(t.name) for t in dtypes))


def rounding_order(diagonal: Array, nesting: Nesting) -> Array:
    """Put costly columns first, where many others can make up for them.

    The shortest spans, which are rounded jointly, keep their own order.
    """
    columns = np.arange(diagonal.size)
    for length, outer in reversed(list(zip(nesting, (diagonal.size, *nesting), strict=False))):
        runs = columns.reshape(-1, outer // length, length)
        ranks = np.argsort(-diagonal[runs].sum(2, keepdims=True), 1, kind="stable")
        columns = np.take_along_axis(runs, ranks, 1).ravel()
    return columns


def factorize(
    moments: Array, sinks: Array, nesting: Nesting, algebra: Algebra, threads: int
) -> Factor:
    """Factor the sum of `moments` and the moments of the rows `sinks`."""
    added = np.square(sinks).sum(0)
    order = rounding_order(moments.diagonal() + added, nesting)
    sinks, width, block = sinks[:, order], len(order), nesting[0]
    lower = np.zeros((width, width + _PADDING), np.float32)[:, :width]

    def gather(rows: slice) -> None:
        stop = rows.stop + PANEL
        lower[rows, :stop] = sinks[:, rows].T @ sinks[:, :stop]
        for row, source in zip(lower[rows, :stop], order[rows], strict=True):
            row += moments[source].take(order[:stop])

    for_strips(gather, width, threads)
    lower[np.diag_indices(width)] += _SINK_DAMPING * added[order]
    algebra.take_root(lower, threads)
    roots, inverses = lower.diagonal().copy(), np.empty((width // block, block, block), np.float32)

    def finish(rows: slice) -> None:
        lower[rows, : rows.stop] /= roots[rows, None]
        corners = [lower[at : at + block, at : at + block] for at in range(width)[rows][::block]]
        inverses[rows.start // block : rows.stop // block] = invert_triangles(np.stack(corners))

    for_strips(finish, width, threads)
    return Factor(order, roots**2 / np.mean(roots**2), lower, inverses)


def method_for(found: InputStatistics, nesting: Nesting, algebra: Algebra, threads: int) -> Method:
    if found.moments is None:
        return found.importance
    return [
        factorize(moments, found.sinks[:, columns], nesting, algebra, threads)
        for moments, columns in zip(found.moments, spans_of(found.moments), strict=True)
    ]


def round_with_factor(weights: Array, factor: Factor, dtype: DType) -> Array:
    """Return GGUF's blocks for rows of floats, as uint8 (rows, bytes)."""
    order, costs, lower, inverses = factor
    width = dtype.block_elements
    errors = np.ascontiguousarray(weights.T[order], np.float32)  # the weights, until rounded
    carried = np.zeros_like(errors)  # L times the errors so far
    blocks = np.empty((len(order) // width, len(weights), dtype.block_bytes), np.uint8)

    for done in range(1, len(blocks) + 1):
        stop = done * width
        span = slice(stop - width, stop)
        number, first = divmod(span.start, inverses.shape[-1])
        feedback = inverses[number, first : first + width, first : first + width]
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


def round_rows(weights: Array, method: Method, dtype: DType) -> Array:
    """Return GGUF's blocks, as uint8 (rows, bytes)."""
    if isinstance(method, list):
        sections = zip(method, spans_of(factor.order for factor in method), strict=True)
        return np.hstack([round_with_factor(weights[:, at], f, dtype) for f, at in sections])
    row_bytes = weights.shape[1] // dtype.block_elements * dtype.block_bytes
    blocks = np.empty((len(weights), row_bytes), np.uint8)
    round_to_nearest(weights, dtype, blocks, method)
    return blocks


def round_rows_in_turns(weights: Array, method: Method, dtype: DType, moments: Array) -> Array:
    """Feed errors from row to row too, by the `moments` of the rows' gradients, as YAQA does."""
    diagonal = moments.diagonal().astype(np.float64)
    if not diagonal.any():
        return round_rows(weights, method, dtype)
    floor = max(_MEDIAN_DAMPING * np.median(diagonal), _MEAN_DAMPING * diagonal.mean())
    order = np.argsort(-diagonal, kind="stable")
    damped = (moments + np.diag(_OWN_DAMPING * diagonal + floor))[np.ix_(order, order)]
    root = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1].T  # lower, with rootᵀ·root = damped
    errors, blocks = weights[order].astype(np.float32), []  # the weights, until rounded
    size = round_up(math.ceil(len(order) / _TURNS), _TURN_ROWS)
    for start in range(0, len(order), size):
        rows = slice(start, start + size)
        feedback = np.linalg.solve(root[rows, rows], root[rows, :start]).astype(np.float32)
        blocks.append(round_rows(errors[rows] + feedback @ errors[:start], method, dtype))
        errors[rows] -= dequantize_blocks(dtype, blocks[-1])
    return np.concatenate(blocks)[np.argsort(order)]


class _StoredFactors:
    """Factors are too large to send with every job, so remote workers map them from a file."""

    def __init__(self, factors: list[Factor], file: BinaryIO) -> None:
        self._path = file.name
        self._sections: list[tuple[Array, Array, int, tuple[int, ...]]] = []
        for order, costs, lower, inverses in factors:
            self._sections.append((order, costs, file.tell(), inverses.shape))
            file.writelines(row.data for row in (*lower, inverses))
        file.flush()

    def mapped(self) -> list[Factor]:
        factors = []
        for order, costs, offset, shape in self._sections:
            lower = np.memmap(self._path, np.float32, "r", offset, (len(order),) * 2)
            inverses = np.memmap(self._path, np.float32, "r", offset + lower.nbytes, shape)
            factors.append(Factor(order, costs, lower, inverses))
        return factors


@dataclass(frozen=True)
class _Round(Task):
    """A step is some rows of one matrix of `array`. Each is a job, as it takes long enough.

    It returns the type's name, the blocks' offset in the tensor, and the blocks.
    """

    matrix: int  # its place in a stack
    dtype: DType
    method: Method | _StoredFactors
    moments: Array | None  # as in Gradients

    @property
    def nbytes(self) -> int:
        return sum(map(self.step_bytes, self.steps()))

    def step_bytes(self, step: range) -> int:
        return JOB_BYTES

    def steps(self) -> Iterator[range]:
        height = self.array.shape[-2]
        rows = range(self.matrix * height, (self.matrix + 1) * height)
        return (rows[start : start + STEP_ROWS] for start in range(0, height, STEP_ROWS))

    def run(self, step: range, reader: Reader, sink: Sink) -> tuple[str, int, Array]:
        width = self.array.shape[-1]
        weights = self.array.read_flat(step.start * width, step.stop * width, reader)
        method = self.method.mapped() if isinstance(self.method, _StoredFactors) else self.method
        weights = weights.reshape(-1, width)
        if self.moments is None:
            blocks = round_rows(weights, method, self.dtype)
        else:
            moments = self.moments[step.start : step.stop, : len(step)]
            blocks = round_rows_in_turns(weights, method, self.dtype, moments)
        return self.dtype.name, step.start * blocks.shape[1], blocks


def round_turn(
    model: Layerwise,
    turn: list[Input],
    wanted: Mapping[str, Collection[Choice]],
    files: Mapping[tuple[str, str], Path],
    folder: Path,
    gradients: Mapping[str, Gradients],
    tensors: Tensors,
) -> None:
    """Round the turn's `tensors` to each wanted type, into the file for that tensor and type.

    Types that order their columns alike share a factor, and each factor goes before the next.
    """
    asked: dict[Nesting, list[tuple[int, str, Choice]]] = defaultdict(list)
    for number, (names, _, _) in enumerate(turn):
        for name in names:
            for choice in wanted[name]:
                asked[nesting_of([choice.dtype])].append((number, name, choice))

    def write(name: str, result: tuple[str, int, Array]) -> None:
        dtype, offset, blocks = result
        with files[name, dtype].open("r+b") as file:
            file.seek(offset)
            file.write(blocks.data)

    for nesting, jobs in asked.items():
        with ExitStack() as stack:
            methods = _methods(model, {n: turn[n] for n, _, _ in jobs}, nesting, folder, stack)
            tasks = []
            for number, name, (dtype, transpose) in jobs:
                floats = for_kernels(tensors[name], transpose=transpose).array
                matrix = (turn[number].expert or 0) if floats.shape[2:] else 0
                moments = gradients[name].moments if name in gradients else None
                tasks.append(_Round(name, floats, matrix, dtype, methods[number], moments))
            model.pipeline.run("", tasks, write)
            del methods, tasks


def _methods(
    model: Layerwise, inputs: dict[int, Input], nesting: Nesting, folder: Path, stack: ExitStack
) -> dict[int, Method | _StoredFactors]:
    pipeline, threads = model.pipeline, model.pipeline.local_threads
    methods: dict[int, Method | _StoredFactors] = {}

    def work(number: int) -> None:
        found = inputs[number].statistics
        methods[number] = method_for(found, nesting, model.algebra, threads // len(inputs))

    run_jobs(work, inputs, workers=min(threads, len(inputs)))
    if not pipeline.is_local:
        shared = stack.enter_context(scratch_folder(folder / "factors"))
        with (shared / "factors").open("wb") as file:
            for number, method in methods.items():
                if isinstance(method, list):
                    methods[number] = _StoredFactors(method, file)
    return methods
