"""Ten times the bytes and ten times the tensors, each beside the smaller job."""

import os

import numpy as np
from safetensors.numpy import save_file

from .harness import WORK, Result, interleave
from .processes import COMMAND, run_measured

ABOUT_TEN = 12  # allows for noise and for caches that the smaller job fits in
# The tensors of the smaller and the larger job: (count, shape).
JOBS = {
    "bytes (0.2 to 2 GB)": [(20, (1_250, 4096)), (20, (12_500, 4096))],
    "tensors (10,000 to 100,000)": [(10_000, (16, 32)), (100_000, (16, 32))],
}


def run():
    WORK.mkdir(parents=True, exist_ok=True)
    for what, sizes in JOBS.items():
        yield from _compare(what, sizes)


def _compare(what, sizes):
    output, peaks = WORK / "growth.bin", {}
    sources = [WORK / f"growth-{size}.safetensors" for size in ("small", "large")]
    for source, (count, shape) in zip(sources, sizes, strict=True):
        weight = np.random.default_rng(0).random(shape, np.float32).astype(np.float16)
        save_file({f"layers.{number}.weight": weight for number in range(count)}, source)

    def contender(source):
        def seconds():
            output.unlink(missing_ok=True)
            os.sync()
            elapsed, peaks[source] = run_measured([*COMMAND, source, output, "--dtype", "q8_0"])
            return elapsed

        return seconds

    small, large = interleave({source: contender(source) for source in sources}, 3).values()
    for path in (*sources, output):
        path.unlink()
    peer = "the smaller job"
    yield Result(f"Convert 10 times the {what}", peer, large, small, "s", at_most=ABOUT_TEN)
    small, large = (peaks[source] / 1e6 for source in sources)
    yield Result(f"Peak memory for 10 times the {what}", peer, large, small, "MB")
