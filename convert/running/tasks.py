"""Work on one tensor, in steps that any thread or process can run in any order."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from ...format.inputs import Region
from ...format.pieces import Sink
from ...format.specs import PIECE_BYTES
from ..arrays.lazy import LazyArray
from ..arrays.reader import Reader

_STEP_ELEMENTS = 1 << 20  # however small the elements, what they are made from stays bounded


@dataclass(frozen=True)
class Task(ABC):
    """By default a step is a range of `array`'s elements in row-major order."""

    name: str
    array: LazyArray

    def regions(self) -> Iterator[Region]:
        return self.array.regions()

    @property
    def nbytes(self) -> int:
        """The sum of `step_bytes` over all steps."""
        return math.prod(self.array.shape) * self.array.dtype.itemsize

    def steps(self) -> Iterator[range]:
        total = math.prod(self.array.shape)
        usual = min(_STEP_ELEMENTS, PIECE_BYTES // self.array.dtype.itemsize)
        length = max(self.array.gather_elements, usual, 1)
        return (range(start, min(start + length, total)) for start in range(0, total, length))

    def step_bytes(self, step: range) -> int:
        return len(step) * self.array.dtype.itemsize

    @abstractmethod
    def run(self, step: range, reader: Reader, sink: Sink) -> Any:
        """Do one step. Running it twice must do no harm: a cluster retries lost jobs."""


@dataclass(frozen=True)
class Copy(Task):
    """Write the array's bytes at `offset`. A step gives (CRC-32, bytes) if `with_crc` is set."""

    offset: int
    with_crc: bool = False

    def run(self, step: range, reader: Reader, sink: Sink) -> tuple[int, int] | None:
        data = self.array.read_flat(step.start, step.stop, reader).view(np.uint8)
        sink.write(self.offset + step.start * self.array.dtype.itemsize, data)
        return (zlib_ng.crc32(data.data), data.size) if self.with_crc else None
