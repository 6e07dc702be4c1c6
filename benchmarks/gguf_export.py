"""A folder to a q8_0 GGUF file, beside llama.cpp's converter."""

import os

from . import llama_cpp
from .harness import WORK, Result, interleave, reclaim_memory
from .processes import COMMAND, run_measured

ROUNDS = 3
MEGABYTE = 1e6


def run():
    if not llama_cpp.is_available("the export to GGUF"):
        return
    WORK.mkdir(parents=True, exist_ok=True)
    folder, output, peer = llama_cpp.smollm2("1.7B"), WORK / "export.gguf", "convert_hf_to_gguf.py"
    commands = {
        "ours": [*COMMAND, folder, output, "--dtype", "q8_0", "--quiet"],
        peer: llama_cpp.convert_command(folder, output, "q8_0"),
    }
    peaks = {}

    def contender(name):
        def seconds():
            os.sync()
            reclaim_memory()
            elapsed, peak = run_measured(commands[name])
            peaks[name] = peak / MEGABYTE
            output.unlink()
            return elapsed

        return seconds

    output.unlink(missing_ok=True)
    contender("ours")()  # both then find the folder in the page cache
    times = interleave({name: contender(name) for name in commands}, ROUNDS)
    work = "SmolLM2-1.7B to q8_0 GGUF"
    yield Result(
        work, peer, times["ours"], times[peer], "s", inverse=True, at_least=5, headline=True
    )
    yield Result(f"{work}: peak memory", peer, peaks["ours"], peaks[peer], "MB")
    yield Result(
        f"{work}: peak memory", "the limit", peaks["ours"], 120, "MB", at_most=1, headline=True
    )
