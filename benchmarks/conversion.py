"""Converting the 2 GB checkpoint, beside the same reading and writing and beside torch."""

from .harness import WORK, Result, interleave
from .models import checkpoint
from .processes import COMMAND, MEGABYTE, run_measured, run_timing_itself, timed_python, writer

ROUNDS = 5
VARIANTS = {
    "lossless": [],
    "q8_0": ["--dtype", "q8_0"],
    "q4_0, avx2 layout": ["--dtype", "q4_0", "--layout", "avx2"],
}
# Reads all of the file $0, and writes and flushes its first $2 bytes.
SAME_TRAFFIC = 'head -c "$2" "$0" > "$1" && tail -c "+$2" "$0" > /dev/null && sync "$1"'
# Each library's imports, and the work, which alone is timed.
ROUTES = {
    "ours": ("from llama_convert.convert import convert", "convert(source, output)"),
    "torch": (
        "import os, torch; from safetensors.torch import save_file",
        "save_file(torch.load(source, mmap=True), output); os.fsync(os.open(output, os.O_RDWR))",
    ),
}


def run():
    source, output = checkpoint(), WORK / "output.bin"
    for name, options in VARIANTS.items():
        ours = [*COMMAND, source, output, "--quiet", *options]
        run_measured(ours)  # every contender then finds the source in the page cache
        copy = ["sh", "-c", SAME_TRAFFIC, source, output, str(output.stat().st_size)]
        times = interleave({"ours": writer([ours], output), "peer": writer([copy], output)}, ROUNDS)
        yield Result(
            f"Convert 2 GB of bf16: {name}",
            "reading it and writing as many bytes",
            times["ours"].seconds,
            times["peer"].seconds,
            "s",
            at_most=None if options else 1.15,
        )
        output.unlink()

    commands = {
        name: timed_python(*code, source=source, output=output) for name, code in ROUTES.items()
    }
    contenders = {name: writer([c], output, run_timing_itself) for name, c in commands.items()}
    ours, theirs = interleave(contenders, ROUNDS).values()
    output.unlink()
    work, peer = "Convert a 2 GB .pth losslessly", "torch.load(mmap=True) and safetensors"
    yield Result(work, peer, ours.work, theirs.work, "s", inverse=True, headline=True)
    yield Result(f"{work}: peak memory", peer, ours.peak / MEGABYTE, theirs.peak / MEGABYTE, "MB")
    yield Result(f"{work}: peak memory", "the limit", ours.peak / MEGABYTE, 120, "MB", at_most=1)
