"""Workers that start together on an empty cache: how many build, and what memory each adds."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from llama_convert.loader import PackedTensor, load, matmul
from llama_convert.loader.variants.variant import Variant

from .harness import WORK, Result
from .models import converted

WORKERS = 8
MB = 1e6
_barrier = None  # in a worker


class Report(NamedTuple):
    builds: int
    private_bytes: int


def private_bytes():
    """Give the memory that no other process can share: anonymous pages, not the page cache's."""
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
    return Report(len(builds), private_bytes() - before)


def start_together(count, path, reorder):
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(dir=WORK) as cache,
        ProcessPoolExecutor(count, context, keep_barrier, (context.Barrier(count),)) as pool,
    ):
        futures = [pool.submit(work, path, reorder, cache) for _ in range(count)]
        return [future.result() for future in futures]


def run():
    path = converted("llama-q8_0.bin", dtype="q8_0")
    load(path, "portable", prefetch="wait").close()
    shared, private = start_together(WORKERS, path, "cache"), start_together(1, path, "memory")
    who, peer = f"{WORKERS} workers on an empty cache", "a worker that repacks privately"
    builds = sum(report.builds for report in shared)
    yield Result(f"{who}: builds", "one build", builds, 1, "builds", at_least=1, at_most=1)
    growth, peer_growth = (max(r.private_bytes for r in run) / MB for run in (shared, private))
    work = f"{who}: most private memory added"
    yield Result(work, "the model's size", growth, path.stat().st_size / MB, "MB", at_most=0.02)
    yield Result(work, peer, growth, peer_growth, "MB")
