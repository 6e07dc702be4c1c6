"""SmolLM2-1.7B from its folder to a quantised GGUF file, beside llama.cpp's own programs."""

from . import llama_cpp
from .harness import WORK, Result, interleave
from .processes import COMMAND, MEGABYTE, writer

ROUNDS = 3
# type: how many times as fast, and the most megabytes
TARGETS = {"q8_0": (5, 120), "q4_k_m": (6, 150)}


def run():
    if not llama_cpp.is_available("conversions to GGUF"):
        return
    folder, output, floats = llama_cpp.smollm2("1.7B"), WORK / "output.gguf", WORK / "floats.gguf"
    WORK.mkdir(parents=True, exist_ok=True)
    routes = {
        "q8_0": ("convert_hf_to_gguf.py", [llama_cpp.convert_command(folder, output, "q8_0")]),
        "q4_k_m": (
            "convert_hf_to_gguf.py and llama-quantize",
            [
                llama_cpp.convert_command(folder, floats),
                llama_cpp.quantize_command(floats, output, "Q4_K_M"),
            ],
        ),
    }
    for dtype, (peer, commands) in routes.items():
        speed, megabytes = TARGETS[dtype]
        contenders = {
            "ours": writer([[*COMMAND, folder, output, "--dtype", dtype, "--quiet"]], output),
            "peer": writer([*commands, ["sync", output]], output, scratch=[floats]),
        }
        contenders["ours"]()  # both then find the model in the page cache
        ours, theirs = interleave(contenders, ROUNDS).values()
        work = f"SmolLM2-1.7B folder to {dtype.upper()} GGUF"
        yield Result(
            work,
            peer,
            ours.seconds,
            theirs.seconds,
            "s",
            inverse=True,
            at_least=speed,
            headline=True,
        )
        work, peak = f"{work}: peak memory", ours.peak / MEGABYTE
        yield Result(work, peer, peak, theirs.peak / MEGABYTE, "MB", headline=True)
        yield Result(work, "the limit", peak, megabytes, "MB", at_most=1)
    output.unlink()
