"""Checking a warm file, beside only hashing its mapping on as many threads."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from xxhash import xxh3_128

from llama_convert import native
from llama_convert.format import validate

from .harness import Result, interleave, timed
from .models import converted


def run():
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
