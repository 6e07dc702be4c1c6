"""Ten times the bytes and ten times the tensors, each beside the smaller job."""

import numpy as np
from safetensors.numpy import save_file

from .harness import WORK, Result, interleave
from .processes import COMMAND, MEGABYTE, writer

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
    output = WORK / "growth.bin"
    sources = [WORK / f"growth-{size}.safetensors" for size in ("small", "large")]
    for source, (count, shape) in zip(sources, sizes, strict=True):
        weight = np.random.default_rng(0).random(shape, np.float32).astype(np.float16)
        save_file({f"layers.{number}.weight": weight for number in range(count)}, source)
    contenders = {s: writer([[*COMMAND, s, output, "--dtype", "q8_0"]], output) for s in sources}
    small, large = interleave(contenders, 3).values()
    for path in (*sources, output):
        path.unlink()
    work, peer = f"Convert 10 times the {what}", "the smaller job"
    yield Result(work, peer, large.seconds, small.seconds, "s", at_most=ABOUT_TEN)
    yield Result(f"{work}: peak memory", peer, large.peak / MEGABYTE, small.peak / MEGABYTE, "MB")
