"""Workers that start together on an empty cache: how many build, and what memory each holds."""

import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from llama_convert.loader import PackedTensor, load, matmul
from llama_convert.loader.variants.variant import Variant

from .harness import WORK, Result
from .models import converted

WORKERS, ROUNDS = 8, 3
MB = 1e6
_barrier = None  # in a worker


class Report(NamedTuple):
    builds: int
    private_bytes: int  # of the whole process, with Python and numpy
    added_bytes: int  # those of them that loading and multiplying added


def private_bytes():
    """Return the memory that no other process can share: anonymous pages, not the page cache's."""
    with open("/proc/self/smaps_rollup") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith("Anonymous:")) * 1024


def keep_barrier(barrier):
    global _barrier
    _barrier = barrier


def work(path, reorder, cache):
    builds, write = [], Variant.write
    Variant.write = lambda *arguments: builds.append(write(*arguments))
    before = private_bytes()
    _barrier.wait()
    model = load(path, reorder=reorder, cache_dir=cache)
    for weights in model.values():
        if isinstance(weights, PackedTensor):
            matmul(np.ones(weights.shape[-1], np.float32), weights)
    _barrier.wait()
    after = private_bytes()
    return Report(len(builds), after, after - before)


def start_together(count, path, reorder):
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(dir=WORK) as cache,
        ProcessPoolExecutor(count, context, keep_barrier, (context.Barrier(count),)) as pool,
    ):
        futures = [pool.submit(work, path, reorder, cache) for _ in range(count)]
        return [future.result() for future in futures]


def largest(rounds, field):
    """Return the median over the rounds of the largest worker's figure, in MB."""
    return statistics.median(max(getattr(r, field) for r in reports) for reports in rounds) / MB


def run():
    path = converted("llama-q8_0.bin", dtype="q8_0")
    load(path, "portable", prefetch="wait").close()
    shared = [start_together(WORKERS, path, "cache") for _ in range(ROUNDS)]
    private = [start_together(1, path, "memory") for _ in range(ROUNDS)]
    who = f"{WORKERS} workers on an empty cache"
    builds = max(sum(report.builds for report in reports) for reports in shared)
    yield Result(f"{who}: builds", "one build", builds, 1, "builds", at_least=1, at_most=1)
    whole = (largest(rounds, "private_bytes") for rounds in (shared, private))
    work = f"{who}: the largest one's whole private memory"
    yield Result(work, 'a worker with reorder="memory"', *whole, "MB")
    sizes = largest(shared, "added_bytes"), path.stat().st_size / MB
    yield Result("What loading added to that", "the model's size", *sizes, "MB", at_most=0.02)
