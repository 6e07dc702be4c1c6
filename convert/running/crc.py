"""Checking zip members' CRCs from the reads that the conversion makes anyway."""

from collections import defaultdict
from dataclasses import dataclass

from zlib_ng import zlib_ng

from ...format.dtypes import U8
from ...format.errors import FETCH_AGAIN
from ...format.inputs import Region
from ...format.sinks import Sink
from ..arrays.inputs import CrcSpan, CrcSpans, Reader
from ..arrays.strided import strided
from .tasks import Task


@dataclass(frozen=True)
class _ReadOnly(Task):
    def run(self, step: range, reader: Reader, sink: Sink) -> None:
        self.array.read_flat(step.start, step.stop, reader)


class CrcLedger:
    def __init__(self) -> None:
        self._users: dict[Region, str] = {}
        self.spans = CrcSpans()

    def expect(self, region: Region, tensor_name: str) -> None:
        if region.crc32 is not None and not region.compressed:  # inflating checks its own
            self._users.setdefault(region, tensor_name)

    def plan_rest(self) -> list[Task]:
        """Give tasks that read what views skipped, after which the spans tile each region."""
        tasks: list[Task] = []
        by_region, self.spans = self._by_region(), CrcSpans()
        for region, name in self._users.items():
            gaps, end = [], 0
            for span in by_region[region]:
                if span.start >= end:
                    gaps.append((end, span.start))
                    self.spans.add([span])
                    end = span.stop
            tasks += (
                _ReadOnly(name, strided(name, region, U8.array_dtype, [stop - start], offset=start))
                for start, stop in (*gaps, (end, region.size))
                if start < stop
            )
        return tasks

    def check(self) -> None:
        by_region = self._by_region()
        for region, name in self._users.items():
            crc = 0
            for span in by_region[region]:
                crc = zlib_ng.crc32_combine(crc, span.crc32, span.stop - span.start)
            if crc != region.crc32:
                raise region.file.error(
                    f"tensor '{name}' is damaged (CRC mismatch in {region.member}); {FETCH_AGAIN}"
                )

    def _by_region(self) -> dict[Region, list[CrcSpan]]:
        by_region = defaultdict(list)
        for span in sorted(self.spans, key=lambda span: (span.start, -span.stop)):
            by_region[span.region].append(span)
        return by_region
