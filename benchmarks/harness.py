"""Interleaved timing, and the rows that every benchmark reports.

A benchmark module defines `run()`, which yields a `Result` for each comparison.
"""

import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# Generated models are large, so they are kept between runs.
WORK = Path(os.environ.get("BENCH_DIR", Path(__file__).parent.parent / "build" / "bench"))
RECLAIMED_BYTES = 5 << 30  # more than any contender and its output take


@dataclass(frozen=True)
class Result:
    """One comparison. The ratio is ours / peer, or peer / ours where `inverse` is set."""

    work: str
    peer_name: str
    ours: float
    peer: float
    unit: str
    inverse: bool = False  # set it to turn two times into "how many times as fast"
    at_least: float | None = None
    at_most: float | None = None
    headline: bool = False  # a job that users do, so the row is in the manual

    @property
    def ratio(self):
        return self.peer / self.ours if self.inverse else self.ours / self.peer

    @property
    def target(self):
        if self.at_least is not None and self.at_least == self.at_most:
            return f"= {self.at_least:g}"
        if self.at_least is not None:
            return f"≥ {self.at_least:g}"
        return "" if self.at_most is None else f"≤ {self.at_most:g}"

    @property
    def missed(self):
        too_low = self.at_least is not None and self.ratio < self.at_least
        return too_low or (self.at_most is not None and self.ratio > self.at_most)


def interleave(contenders, rounds):
    """Call each contender in turn, `rounds` times, and give the median of what each returned."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(contender())
    return {name: _median(values) for name, values in samples.items()}


def _median(values):
    """Named tuples give the median of each field."""
    if hasattr(values[0], "_make"):
        return values[0]._make(map(statistics.median, zip(*values, strict=True)))
    return statistics.median(values)


def timed(function, calls=1):
    """Make a contender that returns the seconds one call of `function` takes."""

    def contender():
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls

    return contender


def reclaim_memory():
    """Touch and free memory, so that the next contender finds it ready.

    A virtual machine hands idle memory back to its host. Whoever needs it next would pay to get it
    again, so the order of the contenders would decide the race.
    """
    np.ones(RECLAIMED_BYTES, np.uint8)


def make_cold(*paths):
    """Drop files from the page cache, and have memory ready for whoever reads them next."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    reclaim_memory()
