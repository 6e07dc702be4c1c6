"""Checking our files beside only hashing them, and GGUF files beside only reading them."""

import mmap
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from xxhash import xxh3_128

from llama_convert import native
from llama_convert.convert import convert
from llama_convert.format import validate

from .harness import WORK, Result, interleave, make_cold, timed
from .llama_cpp import smollm2
from .models import converted
from .processes import COMMAND


def run():
    yield from _ours()
    for dtype in ("f16", "q8_0"):
        yield from _gguf(dtype)


def _gguf(dtype):
    """Each side is a whole command, so starting Python counts."""
    path = WORK / "verified.gguf"
    WORK.mkdir(parents=True, exist_ok=True)
    convert(smollm2("1.7B"), path, dtype=dtype, force=True)

    def contender(command, is_cold):
        def seconds():
            if is_cold:
                make_cold(path)
            return timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))()

        return seconds

    commands = {"ours": [*COMMAND, "verify", path], "peer": ["cat", path]}
    for state in ("cold", "warm"):
        times = interleave({n: contender(c, state == "cold") for n, c in commands.items()}, 5)
        work = f"`verify` of a {path.stat().st_size / 1e9:.1f} GB {dtype.upper()} GGUF, {state}"
        yield Result(work, "`cat` to /dev/null", *times.values(), "s", at_most=2, headline=True)
    path.unlink()


def _ours():
    path, threads = converted("llama.bin"), native.usable_cores()

    def hash_mapping():
        with open(path, "rb") as file, ThreadPoolExecutor(threads) as pool:
            mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
            # `update` lets other threads run.
            list(pool.map(lambda part: xxh3_128().update(part), np.array_split(mapping, threads)))

    hash_mapping()
    times = interleave({"ours": timed(lambda: validate(path)), "peer": timed(hash_mapping)}, 9)
    work = f"Verify 2 GB, warm, on {threads} threads"
    yield Result(work, "xxhash alone, on the same", *times.values(), "s", inverse=True)
