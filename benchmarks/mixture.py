"""Granite 3.1 1B-A400M in q8_0, answering questions under an expert budget. Linux only.

Each of its 24 layers uses 8 of 32 experts for a token. A hit is a use that needed no read.
To compare with a plain mapping in too little memory, set BENCH_CGROUP to the folder of a memory
cgroup in which this may make a child.
"""

import ctypes
import mmap
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llama_convert.convert import convert
from llama_convert.loader import ExpertCache
from llama_convert.runtime import Decoder

from .harness import WORK, Result, make_cold
from .llama_cpp import hub_folder

NAME, LABEL = "ibm-granite/granite-3.1-1b-a400m-instruct", "Granite 1B-A400M q8_0"
PATH = WORK / "granite-q8_0.bin"
EXPERTS, TOP_K = 32, 8
SLOTS = (8, 16, 24)
QUESTIONS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a ferry.",
)
NEW_TOKENS = 64  # of each answer
MB = 1e6
OVERHEAD = 150 * MB  # Python, the tokenizer, the KV cache and working memory


class Run(NamedTuple):
    answers: list[str]
    tokens: int  # these three leave the prompts out
    seconds: float
    bytes_read: int
    peak_bytes: int

    @property
    def rate(self):
        return self.tokens / self.seconds


def answer(budget, cgroup):
    if cgroup:
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    decoder = Decoder(PATH, expert_budget=budget)

    def progress():
        bytes_read = decoder.expert_cache.stats.bytes_read if budget else 0
        return np.array([len(context.tokens), time.perf_counter(), bytes_read])

    answers, totals = [], 0
    for question in QUESTIONS:
        context = decoder.context()
        text = context.generate([{"role": "user", "content": question}], max_tokens=NEW_TOKENS)
        first, start = next(text), progress()
        answers.append(first + "".join(text))
        totals += progress() - start
    peak_kb = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return Run(answers, *totals, int(peak_kb) << 10)


def answer_cold(budget, cgroup=None):
    make_cold(PATH)
    return answer_apart(budget, cgroup)


def answer_apart(budget, cgroup=None):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(answer, budget, cgroup).result()


def cached_bytes():
    with open(PATH, "rb") as file:
        mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    pages = np.zeros(-(-mapping.size // mmap.PAGESIZE), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mincore(mapping.ctypes, ctypes.c_size_t(mapping.size), pages.ctypes):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return np.count_nonzero(pages & 1) * mmap.PAGESIZE


@contextmanager
def memory_limit(parent, limit):
    """Return a new child of a memory cgroup, of version 1 or 2, that may use `limit` bytes."""
    folder = Path(parent, f"llama-convert-benchmark-{os.getpid()}")
    folder.mkdir()
    try:
        version_2 = folder / "memory.max"
        setting = version_2 if version_2.exists() else folder / "memory.limit_in_bytes"
        setting.write_text(str(limit))
        yield folder
    finally:
        folder.rmdir()


def run():
    WORK.mkdir(parents=True, exist_ok=True)
    convert(hub_folder(NAME), PATH, dtype="q8_0", layout="native")
    with ExpertCache(PATH, slots=1) as cache:
        slot_bytes, size = cache.nbytes, PATH.stat().st_size  # of one slot in every layer
    mapped = answer_apart(None)
    runs = {slots: answer_cold(slots * slot_bytes) for slots in SLOTS}
    if any(paged.answers != mapped.answers for paged in runs.values()):
        raise RuntimeError("the cache and the mapping gave different answers")
    left = cached_bytes()

    for slots, paged in runs.items():
        hit_rate = 1 - paged.bytes_read / (paged.tokens * TOP_K * slot_bytes)
        work = f"Expert hit rate, {LABEL}, {slots} of {EXPERTS} in memory"
        percents = 100 * hit_rate, 100 * slots / EXPERTS
        yield Result(work, "random routing", *percents, "%", headline=True)

    slots, other_bytes = SLOTS[1], size - EXPERTS * slot_bytes
    allowed = int(slots * slot_bytes + other_bytes + OVERHEAD)
    work, peer = f"{LABEL} under a budget", f"budget + other weights + {OVERHEAD / MB:.0f} MB"
    peak = runs[slots].peak_bytes
    yield Result(f"{work}: peak resident", peer, peak / MB, allowed / MB, "MB", at_most=1)
    sizes = max(left - other_bytes, 0) / MB, (size - other_bytes) / MB
    yield Result(f"{work}: experts left in the page cache", "all", *sizes, "MB", at_most=0.05)

    work = f"Decode {LABEL}, {slots} of {EXPERTS} experts in memory"
    yield Result(work, "all in memory", runs[slots].rate, mapped.rate, "tokens/s", headline=True)

    if not (parent := os.environ.get("BENCH_CGROUP")):
        print("skipped mmap in too little memory: set BENCH_CGROUP", file=sys.stderr)
        return
    with memory_limit(parent, allowed) as cgroup:
        rates = answer_cold(slots * slot_bytes, cgroup).rate, answer_cold(None, cgroup).rate
    work = f"Decode {LABEL} in {allowed / MB:.0f} MB"
    yield Result(work, "plain mmap", *rates, "tokens/s", headline=True)
