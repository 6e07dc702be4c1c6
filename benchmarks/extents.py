"""Fragmentation when four conversions write to one disk at once."""

import multiprocessing
import statistics
import tempfile
from pathlib import Path

from llama_convert.convert import convert
from llama_convert.native import system

from .harness import WORK, Result, interleave
from .models import checkpoint

CONVERSIONS = 4


def write(source, target, preallocate, barrier):
    if not preallocate:
        system.preallocate = lambda fd, size: None
    barrier.wait()
    convert(source, target, dtype="q8_0")


def mean_extents(preallocate):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(CONVERSIONS)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        targets = [Path(folder, f"{number}.bin") for number in range(CONVERSIONS)]
        writers = [
            context.Process(target=write, args=(checkpoint(), target, preallocate, barrier))
            for target in targets
        ]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        counts = [system.count_extents(target) for target in targets]
    if None in counts:
        raise RuntimeError(f"a conversion failed, or the filesystem of {WORK} reports no extents")
    return statistics.mean(counts)


def run():
    checkpoint()
    counts = interleave(
        {"ours": lambda: mean_extents(True), "peer": lambda: mean_extents(False)}, 3
    )
    yield Result(
        f"Extents a 1 GB file, {CONVERSIONS} conversions at once",
        "the same without preallocation",
        **counts,
        unit="extents",
        at_most=1,
    )
