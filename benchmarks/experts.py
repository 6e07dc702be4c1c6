"""What a miss and a hit of the expert cache cost, on a generated 4.7 GB model. Linux only."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, product

import numpy as np

from llama_convert.format.atomic import publishing
from llama_convert.format.dtypes import Q8_0
from llama_convert.format.experts import mark_experts
from llama_convert.format.index import Entry
from llama_convert.format.pieces import FileSink, Planes, job_sink, write_piece
from llama_convert.format.placement import FilePlan
from llama_convert.format.specs import PAGE, TensorSpec
from llama_convert.loader import ExpertCache
from llama_convert.native import system

from .harness import WORK, Result, interleave, timed

MB = 1 << 20
LAYERS, EXPERTS, HIDDEN, INNER = 8, 64, 2048, 1408  # experts of Qwen1.5-MoE's size
SLOTS = EXPERTS // 8
ROLES = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
EXPERT_BYTES = sum(TensorSpec(Q8_0, shape).size for shape in ROLES.values())
BUDGET = LAYERS * SLOTS * EXPERT_BYTES
PATH = WORK / "moe.bin"


def expert_name(layer, role, expert):
    return f"layers.{layer}.mlp.experts.{expert}.{role}.weight"


def generate():
    """Write the model in q8_0 and the portable layout, a piece at a time."""
    entries = []
    for layer in range(LAYERS):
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


def run():
    if not PATH.exists():
        generate()
    yield miss_rate("verified and reordered")
    yield miss_rate("reordered, unverified", verify=False)
    yield miss_rate("as stored, unverified", layout="portable", verify=False)
    yield hit_cost()
