"""Calibrating SmolLM2-360M and -1.7B: the quality, and for the larger the time and the memory."""

import subprocess
import time
from contextlib import suppress

import psutil

from . import closeness, llama_cpp
from .harness import WORK, Result, reclaim_memory
from .processes import MEGABYTE, Cost

_MOST_MEGABYTES = 2000
_SAMPLING_SECONDS = 0.05


def run():
    if not llama_cpp.is_available("the calibration of larger models"):
        return
    yield from _largest()
    judge = closeness.Judge("360M")
    for case in closeness.TARGETS:
        yield judge.compare(case)[0]


def _largest():
    """Each side runs once, as it takes minutes. The peer's files stay for the comparison."""
    size, output, floats = "1.7B", WORK / "calibrated.gguf", WORK / "floats.gguf"
    text, imatrix = closeness.calibration_text(), closeness.kept(size, "imatrix")
    theirs = closeness.kept(size, "q4_k_m-imatrix")
    peer = _cost(
        llama_cpp.convert_command(llama_cpp.smollm2(size), floats),
        closeness.imatrix_command(floats, imatrix),
        llama_cpp.quantize_command(floats, theirs, "Q4_K_M", "--imatrix", imatrix),
    )
    floats.unlink()
    ours = _cost(closeness.our_command(size, output, "--dtype", "q4_k_m", "--calibrate", text))

    work, name = "SmolLM2-1.7B to calibrated Q4_K_M", "llama.cpp's convert, imatrix and quantize"
    yield Result(work, name, ours.seconds, peer.seconds, "s", at_most=1, headline=True)
    work, peak = f"{work}: private memory", ours.peak / MEGABYTE
    yield Result(work, "the limit", peak, _MOST_MEGABYTES, "MB", at_most=1, headline=True)
    judge = closeness.Judge(size)
    yield judge.compare("q4_k_m", judge.score(output))[0]
    output.unlink()


def _cost(*commands):
    """Run commands in turn. The peak leaves mapped files out, so it has to be sampled."""
    reclaim_memory()
    start, peak = time.perf_counter(), 0
    for command in commands:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(_SAMPLING_SECONDS)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(time.perf_counter() - start, peak)
