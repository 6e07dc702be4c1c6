"""Converting the 2 GB checkpoint, beside copying it and beside the usual routes."""

import math
import os
import shutil
import sys

import numpy as np

from .harness import WORK, Result, interleave, reclaim_memory, timed
from .models import as_gguf, checkpoint, llama_shapes
from .processes import COMMAND, run_measured

ROUNDS = 9
MEGABYTE = 1e6
TORCH_ROUTE = """
import os, sys, torch
from safetensors.torch import save_file
save_file(torch.load(sys.argv[1]), sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDWR))
"""
VARIANTS = {
    "lossless": [],
    "q8_0": ["--dtype", "q8_0"],
    "q8_0, avx512 layout": ["--dtype", "q8_0", "--layout", "avx512"],
    "q4_0": ["--dtype", "q4_0"],
    "q4_0, avx2 layout": ["--dtype", "q4_0", "--layout", "avx2"],
}


def run():
    source, output = checkpoint(), WORK / "output.bin"
    commands = {
        name: [*COMMAND, source, output, "--quiet", *extra] for name, extra in VARIANTS.items()
    }
    commands["cp"] = ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync', source, output]
    commands["torch"] = [sys.executable, "-c", TORCH_ROUTE, source, output]
    peaks = {}

    def contender(name):
        def seconds():
            output.unlink(missing_ok=True)
            os.sync()
            reclaim_memory()
            elapsed, peaks[name] = run_measured(commands[name])
            return elapsed

        return seconds

    contender("cp")()  # every contender then finds the source in the page cache
    times = interleave({name: contender(name) for name in commands}, ROUNDS)
    output.unlink()
    for name in VARIANTS:
        work = f"Convert 2 GB of bf16: {name}"
        yield Result(work, "cp && sync", times[name], times["cp"], "s", at_most=1.15)
    peer = "torch.load + safetensors"
    yield Result(
        "Convert 2 GB of bf16: lossless",
        peer,
        times["lossless"],
        times["torch"],
        "s",
        inverse=True,
        at_least=2.5,
        chart="convert vs torch + safetensors",
    )
    ours = max(peaks[name] for name in VARIANTS) / MEGABYTE
    yield Result("Peak memory of those conversions", peer, ours, peaks["torch"] / MEGABYTE, "MB")
    yield Result("Peak memory of those conversions", "the limit", ours, 120, "MB", at_most=1)
    yield from _quantisers(times["q8_0"], output)


def _quantisers(our_seconds, output):
    """Ours is the whole command, reading and writing included."""
    import gguf

    weights = sum(math.prod(shape) for _, shape in llama_shapes()) / 1e6
    ours, work = weights / our_seconds, "Quantise to q8_0"
    sample = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    quantize = timed(lambda: gguf.quantize(sample, gguf.GGMLQuantizationType.Q8_0))
    peer = sample.size / 1e6 / interleave({"gguf": quantize}, 3)["gguf"]
    yield Result(work, "gguf-py in memory, one core", ours, peer, "M weights/s")

    # Packaged builds are often for old CPUs, so the peer is only ever one that is named.
    if program := shutil.which(os.environ.get("LLAMA_QUANTIZE", "")):
        command = [program, as_gguf(), output, "q8_0", str(os.cpu_count())]
        seconds = interleave({"peer": lambda: run_measured(command)[0]}, 3)["peer"]
        output.unlink()
        yield Result(work, "llama-quantize", ours, weights / seconds, "M weights/s")
    else:
        print("skipped: set LLAMA_QUANTIZE to a native build of llama-quantize", file=sys.stderr)
