"""Rounding some tensors by their guides, as tasks, into a scratch file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...format.atomic import scratch_folder
from ...format.dtypes import Array, DType
from ...format.inputs import InputFile
from ...format.parallel import JOB_BYTES
from ...format.sinks import Sink
from ..arrays.inputs import Reader
from ..arrays.strided import strided
from ..quantizing.policy import Choice
from ..retyping import for_kernels, quantize, round_to_nearest
from ..running.pipeline import Pipeline
from ..running.tasks import Task
from ..source import Source
from ..tensors import Tensor
from .feedback import Factor, round_with_factor
from .guides import Guides, Method, spans_of

_STEP_ROWS = 512  # fixed, so that the bytes don't depend on the number of workers


def round_rows(weights: Array, method: Method, dtype: DType) -> Array:
    """Give GGUF's blocks, as uint8 (rows, bytes)."""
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
    source: Source, changes: Mapping[str, Choice], guides: Guides, path: Path, pipeline: Pipeline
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
