"""Eight scored files of one model: `package`, beside llama.cpp's four tools on the same texts.

BENCH_SMOLLM2 names another size than 1.7B, which takes over an hour on two cores.
"""

import json
import os
import resource
import shutil
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from llama_convert.convert.reports.packaging import scoring_text
from llama_convert.convert.reports.quality import compare_on_text

from . import closeness, llama_cpp
from .harness import WORK, Result
from .processes import COMMAND, MEGABYTE

TYPES = ("Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
# Left alone, llama-quantize gives some of a Q4_0 file's tensors other types than ours have.
_SAME_TYPES = {"Q4_0": ("--pure", "--token-embedding-type", "q8_0")}
_SAMPLING_SECONDS = 0.05


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak: float  # private bytes


def run():
    if not llama_cpp.is_available("packaging"):
        return
    size, folder = os.environ.get("BENCH_SMOLLM2", "1.7B"), WORK / "packaging"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    model, calibration = llama_cpp.smollm2(size), ("--calibrate", closeness.calibration_text())
    (text := folder / "scoring.txt").write_text(scoring_text(), encoding="utf-8")
    options = ("--name", "ours", "--types", ",".join(TYPES), *calibration)
    ours = _cost([*COMMAND, "package", model, folder / "release", *options])
    peer = _cost(*_peer_commands(model, folder, text))
    one = _cost([*COMMAND, model, folder / "one.gguf", "--dtype", "q4_k_m", *calibration])

    work, name = f"Eight scored types of SmolLM2-{size}", "llama.cpp's four tools"
    speed = {"inverse": True, "at_least": 2, "headline": True}
    yield Result(work, name, ours.seconds, peer.seconds, "s", **speed)
    yield Result(f"{work}: CPU time", name, ours.cpu_seconds, peer.cpu_seconds, "s", inverse=True)
    peaks = ours.peak / MEGABYTE, one.peak / MEGABYTE
    yield Result(
        f"{work}: private memory", "one conversion", *peaks, "MB", at_most=1.5, headline=True
    )
    # The peer's files are scored as ours were, since llama-perplexity takes only half of a window.
    stated = json.loads((folder / "release" / "quality.json").read_bytes())
    files = [str(folder / f"{mix}.gguf") for mix in TYPES]
    for mix, score in zip(TYPES, compare_on_text(str(model), files, scoring_text()), strict=True):
        pair = stated[f"ours-{mix}.gguf"]["kl_divergence"], score.kl_divergence
        yield Result(f"{work}: KL of {mix}", closeness.PEER, *pair, "nats", at_most=1)


def _peer_commands(model, folder, text):
    floats, imatrix, logits = (folder / name for name in ("bf16.gguf", "imatrix.gguf", "logits"))
    judge = [llama_cpp.program("llama-perplexity"), "-c", "512", "-t", str(llama_cpp.THREADS)]
    yield llama_cpp.convert_command(model, floats)
    yield closeness.imatrix_command(floats, imatrix)
    yield [*judge, "-m", floats, "-f", text, "--kl-divergence-base", logits]
    for mix in TYPES:
        options = (*_SAME_TYPES.get(mix, ()), "--imatrix", imatrix)
        yield llama_cpp.quantize_command(floats, folder / f"{mix}.gguf", mix, *options)
        yield [
            *judge,
            "-m",
            folder / f"{mix}.gguf",
            "--kl-divergence-base",
            logits,
            "--kl-divergence",
        ]


def _cost(*commands):
    """Run commands in turn. The peak leaves mapped files out, so it has to be sampled."""

    def cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, cpu_start, peak = time.perf_counter(), cpu_seconds(), 0
    for command in commands:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(_SAMPLING_SECONDS)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(time.perf_counter() - start, cpu_seconds() - cpu_start, peak)
