"""Checking zip members' CRCs from the reads that the conversion makes anyway."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from zlib_ng import zlib_ng

from ..format.errors import FETCH_AGAIN
from ..format.sinks import Sink
from .inputs import CrcSpan, Reader, Region
from .strided import strided
from .tasks import Task


@dataclass(frozen=True)
class _ReadOnly(Task):
    def run(self, step: range, reader: Reader, sink: Sink) -> None:
        self.array.read_flat(step.start, step.stop, reader)


class CrcLedger:
    def __init__(self) -> None:
        self._users: dict[Region, str] = {}
        self._spans: dict[Region, list[CrcSpan]] = defaultdict(list)

    def expect(self, region: Region, tensor_name: str) -> None:
        if region.crc32 is not None and not region.compressed:  # inflating checks its own
            self._users.setdefault(region, tensor_name)

    def add(self, spans: Iterable[CrcSpan]) -> None:
        for span in spans:
            self._spans[span.region].append(span)

    def unread(self) -> Iterator[Task]:
        """Give tasks that read what views skipped, after which the spans tile each region."""
        for region, name in self._users.items():
            end, chosen = 0, []
            for span in (*self._in_order(region), CrcSpan(region, region.size, region.size, 0)):
                if span.start > end:
                    gap = strided(name, region, np.dtype(np.uint8), [span.start - end], offset=end)
                    yield _ReadOnly(name, gap)
                if span.start >= end:
                    chosen.append(span)
                    end = span.stop
            self._spans[region] = chosen

    def check(self) -> None:
        for region, name in self._users.items():
            crc = 0
            for span in self._in_order(region):
                crc = zlib_ng.crc32_combine(crc, span.crc32, span.stop - span.start)
            if crc != region.crc32:
                raise region.file.error(
                    f"tensor '{name}' is damaged (CRC mismatch in {region.member}); {FETCH_AGAIN}"
                )

    def _in_order(self, region: Region) -> list[CrcSpan]:
        return sorted(self._spans[region], key=lambda span: (span.start, -span.stop))
