"""The expert cache on a generated 4.7 GB model, with a budget of an eighth. Linux only.

The weights are random and the routing trace is synthetic: each layer draws its experts
independently from a Zipf distribution.
"""

import ctypes
import mmap
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, product
from pathlib import Path

import numpy as np

from llama_convert.format.atomic import publishing
from llama_convert.format.dtypes import Q8_0
from llama_convert.format.experts import mark_experts
from llama_convert.format.pieces import Planes
from llama_convert.format.placement import FilePlan
from llama_convert.format.records import Entry
from llama_convert.format.sinks import FileSink, job_sink, write_piece
from llama_convert.format.specs import PAGE, TensorSpec
from llama_convert.loader import ExpertCache, matmul
from llama_convert.loader.opening import Options, open_model
from llama_convert.native import system

from .harness import WORK, Result, interleave, make_cold, timed

MB = 1 << 20
LAYERS, EXPERTS, TOP_K, HIDDEN, INNER = 8, 64, 4, 2048, 1408  # experts of Qwen1.5-MoE's size
SLOTS = EXPERTS // 8
ROLES = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
ATTENTION = TensorSpec(Q8_0, (HIDDEN, HIDDEN))  # stands for all of a layer's other weights
EXPERT_BYTES = sum(TensorSpec(Q8_0, shape).size for shape in ROLES.values())
BUDGET = LAYERS * SLOTS * EXPERT_BYTES
ALLOWED_BYTES = BUDGET + LAYERS * ATTENTION.size + 150 * MB
TOKENS = 24
PATH, VARIANTS = WORK / "moe.bin", WORK / "moe-variants"


def expert_name(layer, role, expert=None):
    return f"layers.{layer}.mlp.experts.{'' if expert is None else f'{expert}.'}{role}.weight"


def generate():
    """Write the model in q8_0 and the portable layout, a piece at a time."""
    entries = []
    for layer in range(LAYERS):
        entries.append(Entry(f"layers.{layer}.attention.weight", ATTENTION))
        for expert, role in product(range(EXPERTS), ROLES):
            entries.append(Entry(expert_name(layer, role, expert), TensorSpec(Q8_0, ROLES[role])))
    plan, rng = FilePlan(str(PATH), mark_experts(entries)), np.random.default_rng(0)
    noise = rng.integers(256, size=16 * MB, dtype=np.uint8)
    scales = np.full(MB, 2e-4, np.float16).view(np.uint8)
    WORK.mkdir(parents=True, exist_ok=True)
    with publishing(PATH, plan.size) as partial:
        for (_, spec, *_), offset in plan.owners():
            with job_sink(partial.fd) as sink:
                for piece in spec.pieces():
                    data = noise[rng.integers(8 * MB) :][: piece.units * spec.unit_bytes]
                    planes = Planes(data, scales[: piece.units * spec.side_unit_bytes])
                    plan.note([write_piece(sink, spec, offset, piece, planes)])
        plan.finish(FileSink(partial.fd))


def routing():
    rng = np.random.default_rng(0)
    popularity = 1 / np.arange(1, EXPERTS + 1)
    by_layer = [rng.permutation(popularity / popularity.sum()) for _ in range(LAYERS)]
    for _ in range(TOKENS):
        for layer, chances in enumerate(by_layer):
            yield layer, rng.choice(EXPERTS, TOP_K, replace=False, p=chances)


def decode(use_cache, cgroup):
    """Run the trace; give the seconds, the peak resident bytes and the sum of all outputs."""
    if cgroup:
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    model = open_model(PATH, Options(cache_dir=VARIANTS, skip_experts=use_cache, prefetch="none"))
    cache = ExpertCache(PATH, budget=BUDGET) if use_cache else None

    def feed_forward(x, gate, up, down):
        return float(matmul(matmul(x, gate) * matmul(x, up), down).sum())

    total, start = 0.0, time.perf_counter()
    for layer, ids in routing():
        x = matmul(np.ones(HIDDEN), model[f"layers.{layer}.attention.weight"])
        if cache:
            stacks = [cache.weights(layer)[expert_name(layer, role)] for role in ROLES]
            with cache.acquire(layer, ids) as slots:
                for slot in slots:
                    total += feed_forward(x, *(stack[slot] for stack in stacks))
        else:
            for expert in ids:
                total += feed_forward(x, *(model[expert_name(layer, r, expert)] for r in ROLES))
    seconds = time.perf_counter() - start
    peak_kb = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return seconds, int(peak_kb) << 10, total


def decode_cold(use_cache, cgroup=None):
    make_cold(PATH, *(path for path in VARIANTS.rglob("*") if path.is_file()))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(decode, use_cache, cgroup).result()


def cached_bytes():
    with open(PATH, "rb") as file:
        mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    pages = np.zeros(-(-mapping.size // mmap.PAGESIZE), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mincore(mapping.ctypes, ctypes.c_size_t(mapping.size), pages.ctypes):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return np.count_nonzero(pages & 1) * mmap.PAGESIZE


@contextmanager
def memory_limit(limit):
    """Give a new child of this process's cgroup, or None where none can be made."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = dict(line.split(":", 2)[1:] for line in lines)
    version_1 = "memory" in own
    parent = f"memory{own['memory']}" if version_1 else own.get("", "").lstrip("/")
    folder = Path("/sys/fs/cgroup", parent, f"llama-convert-benchmark-{os.getpid()}")
    try:
        try:
            folder.mkdir()
            with open(folder / ("memory.limit_in_bytes" if version_1 else "memory.max"), "r+") as f:
                f.write(str(limit))
        except OSError as error:
            print(f"skipping the comparison with mmap: no memory cgroup ({error})", file=sys.stderr)
            yield None
        else:
            yield folder
    finally:
        if folder.exists():
            folder.rmdir()


def footprint():
    _, peak, _ = decode_cold(use_cache=True)
    work, allowed = "Expert cache, synthetic routing", "budget + other weights + 150 MB"
    yield Result(f"{work}: peak resident", allowed, peak / MB, ALLOWED_BYTES / MB, "MB", at_most=1)
    sizes = cached_bytes() / MB, PATH.stat().st_size / MB
    yield Result(f"{work}: left in the page cache", "the file", *sizes, "MB", at_most=0.05)


def miss_rate(label, **options):
    """Fill every slot of every layer, beside as many bytes read by threads that never pause."""
    cache, batches = (
        ExpertCache(PATH, SLOTS, **options),
        cycle(np.arange(EXPERTS).reshape(-1, SLOTS)),
    )
    fd = system.open_read(PATH, uncached=True)
    targets = np.frombuffer(system.allocate(BUDGET), np.uint8).reshape(-1, EXPERT_BYTES)
    places = cycle(range(0, PATH.stat().st_size - EXPERT_BYTES, EXPERT_BYTES // PAGE * PAGE))

    def misses():
        ids = next(batches)
        for layer in cache.layers:
            with cache.acquire(layer, ids):
                pass

    def direct(threads):
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda target, at: os.preadv(fd, [target], at), targets, places))

    contenders = {"ours": timed(misses)} | {n: timed(lambda n=n: direct(n)) for n in (4, 8)}
    interleave(contenders, 1)  # the first touch of the memory
    rates = {name: BUDGET / seconds / 1e9 for name, seconds in interleave(contenders, 9).items()}
    os.close(fd)
    cache.close()
    if cache.stats.hits:
        raise RuntimeError("the benchmark of misses had hits")
    ours, peer = rates.pop("ours"), "O_DIRECT, the better of 4 and 8 threads"
    return Result(f"Expert misses, {label}", peer, ours, max(rates.values()), "GB/s", at_least=0.8)


def hit_cost():
    ids = np.arange(8)
    with ExpertCache(PATH, SLOTS) as cache:

        def hit():
            with cache.acquire(0, ids):
                pass

        micros = 1e6 * interleave({"hit": timed(hit, 1000)}, 21)["hit"]
    return Result("acquire of 8 resident experts", "the limit", micros, 20, "µs", at_most=1)


def beside_mmap(cgroup):
    totals = set()

    def tokens_a_second(use_cache):
        seconds, _, total = decode_cold(use_cache, cgroup)
        totals.add(total)
        return TOKENS / seconds

    rates = interleave({use: lambda use=use: tokens_a_second(use) for use in (True, False)}, 2)
    if len(totals) > 1:
        raise RuntimeError("the cache and the mapping gave different results")
    work = f"Decoding in {ALLOWED_BYTES // MB} MB, synthetic routing"
    return Result(work, "plain mmap", rates[True], rates[False], "tokens/s")


def run():
    if not PATH.exists():
        generate()
    for skip_experts in (True, False):  # so that no timed run builds a variant
        open_model(PATH, Options(cache_dir=VARIANTS, skip_experts=skip_experts, prefetch="none"))
    yield from footprint()
    yield miss_rate("verified and reordered")
    yield miss_rate("reordered, unverified", verify=False)
    yield miss_rate("as stored, unverified", layout="portable", verify=False)
    yield hit_cost()
    with memory_limit(ALLOWED_BYTES) as cgroup:
        if cgroup:
            yield beside_mmap(cgroup)
