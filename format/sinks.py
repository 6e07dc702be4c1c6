"""Places that a planned file is written to. Threads may write disjoint ranges at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from ..native import system
from .dtypes import Array
from .pieces import Digests, Planes, tile_and_hash
from .specs import Piece, TensorSpec


class Sink(Protocol):
    starts_zeroed: bool

    def staging(self, offset: int, size: int) -> Array:
        """Give memory in which to assemble bytes that will then be passed to `write`."""

    def write(self, offset: int, data: Array) -> None:
        """Store a flat uint8 array."""


class FileSink:
    starts_zeroed = True

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.written: list[int] = []  # the starts and ends of all writes

    def staging(self, offset: int, size: int) -> Array:
        return np.empty(size, np.uint8)

    def write(self, offset: int, data: Array) -> None:
        if data.size:
            system.write_at(self.fd, data, offset)
            self.written += offset, offset + data.size


class BufferSink:
    starts_zeroed = False

    def __init__(self, buffer: Array) -> None:
        self._buffer = buffer

    def staging(self, offset: int, size: int) -> Array:
        return self._buffer[offset : offset + size]

    def write(self, offset: int, data: Array) -> None:
        self._buffer[offset : offset + data.size] = data  # numpy skips a copy onto itself


@contextmanager
def job_sink(fd: int) -> Iterator[FileSink]:
    """Give a sink for one job, whose bytes then start for the disk while other jobs run.

    Left to the final flush, write-back would not overlap the work and would double the time.
    """
    sink = FileSink(fd)
    yield sink
    if sink.written:
        system.start_writeback(fd, min(sink.written), max(sink.written) - min(sink.written))


def write_piece(sink: Sink, spec: TensorSpec, offset: int, piece: Piece, planes: Planes) -> Digests:
    """Store a row-major piece of the tensor at `offset`. Tiling it overwrites `planes`."""
    digests = tile_and_hash(spec, planes)
    sink.write(offset + piece.data.start, planes.data)
    sink.write(offset + piece.side.start, planes.side)
    return digests
