"""Checking a warm file, beside hashing the same mapping on one thread."""

import mmap

from xxhash import xxh3_128_digest

from llama_convert.format import validate

from .harness import Result, interleave, timed
from .models import converted


def run():
    path = converted("llama.bin")

    def hash_mapping():
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            xxh3_128_digest(mapping)

    hash_mapping()
    times = interleave({"ours": timed(lambda: validate(path)), "peer": timed(hash_mapping)}, 9)
    yield Result(
        "Verify 2 GB, warm", "xxhash, one thread", *times.values(), "s", inverse=True, at_least=1
    )
