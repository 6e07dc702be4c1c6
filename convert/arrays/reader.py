"""Reading bytes from input files, which must not change meanwhile."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from zlib_ng import zlib_ng

from ...format.dtypes import Array
from ...format.inputs import InputFile, Region
from ...native import system

_MOST_OPEN = 4  # files a job; a model may have more shards than a process has descriptors


class CrcSpan(NamedTuple):
    region: Region
    start: int
    stop: int
    crc32: int


class CrcSpans:
    """Spans that were read. One that continues another is merged into it, so there are few."""

    def __init__(self, spans: Iterable[CrcSpan] = ()) -> None:
        self._by_end: dict[tuple[Region, int], CrcSpan] = {}
        self.add(spans)

    def add(self, spans: Iterable[CrcSpan]) -> None:
        for region, start, stop, crc in spans:
            if before := self._by_end.pop((region, start), None):
                start, crc = before.start, zlib_ng.crc32_combine(before.crc32, crc, stop - start)
            rival = self._by_end.get((region, stop))
            if not rival or rival.start > start:
                self._by_end[region, stop] = CrcSpan(region, start, stop, crc)

    def __iter__(self) -> Iterator[CrcSpan]:
        return iter(self._by_end.values())


class Reader:
    """One job's open inputs. `inflated` says where compressed regions were unpacked."""

    def __init__(self, inflated: Mapping[Region, Region] | None = None) -> None:
        self._inflated = inflated or {}
        self._descriptors: dict[InputFile, int] = {}
        self.spans = CrcSpans()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        for fd in self._descriptors.values():
            os.close(fd)

    def read(self, region: Region, start: int, out: Array) -> None:
        """Fill flat uint8 `out` from `start` bytes into the region."""
        with self._opened(region) as (place, fd):
            if system.read_at(fd, out, place.offset + start) < out.size:
                raise place.file.changed()
        if place.crc32 is not None:
            self.spans.add([CrcSpan(place, start, start + out.size, zlib_ng.crc32(out.data))])

    def read_runs(self, region: Region, start: int, out: Array, run: int, stride: int) -> None:
        """Fill `out` with runs of `run` bytes that start `stride` apart."""
        with self._opened(region) as (place, fd):
            if system.read_runs(fd, out, place.offset + start, run, stride) < out.size:
                raise place.file.changed()

    @contextmanager
    def _opened(self, region: Region) -> Iterator[tuple[Region, int]]:
        place = self._inflated[region] if region.compressed else region
        try:
            if place.file not in self._descriptors:
                if len(self._descriptors) == _MOST_OPEN:
                    os.close(self._descriptors.pop(next(iter(self._descriptors))))  # the oldest
                place.file.check_unchanged()
                self._descriptors[place.file] = system.open_read(place.file.path)
            yield place, self._descriptors[place.file]
        except OSError as error:
            error.filename = str(place.file.path)
            raise
