"""Sizing and saving 512 MB of state."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llama_convert import native
from llama_convert.loader import load_state, save_state, state_size

from .harness import Result, interleave, timed

MB = 1 << 20
ARRAYS, HEADS, WIDTH = 64, 8, 128  # the keys and values of 32 layers, in float16
TOKENS_A_MB = MB // (ARRAYS * HEADS * WIDTH * 2)
ROUNDS = 9


def kv_cache(megabytes, spare_tokens=0):
    """Return the used part of a cache, which is strided if there is room to spare."""
    tokens = megabytes * TOKENS_A_MB
    shape = (HEADS, tokens + spare_tokens, WIDTH)
    return {f"kv.{n}": np.full(shape, n, np.float16)[:, :tokens] for n in range(ARRAYS)}


def peak_allocation(function):
    tracemalloc.start()
    function()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / MB


def sizing():
    large, small = kv_cache(512), kv_cache(1)
    contenders = {
        "large": timed(lambda: state_size(large), 20),
        "small": timed(lambda: state_size(small), 20),
    }
    micros = {name: 1e6 * s for name, s in interleave(contenders, 5 * ROUNDS).items()}
    # The two do the same work, so the margin is for noise.
    return Result("state_size of 512 MB", "of 1 MB", *micros.values(), "µs", at_most=1.1)


def copy_on_threads(target, source, threads):
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.copyto, np.array_split(target, threads), np.array_split(source, threads)))


def saving(label, arrays):
    buffer = np.ones(state_size(arrays), np.uint8)
    source, threads = np.ones_like(buffer), native.usable_cores()
    contenders = {
        "ours": timed(lambda: save_state(arrays, buffer)),
        "copy": timed(lambda: np.copyto(buffer, source)),
        "threads": timed(lambda: copy_on_threads(buffer, source, threads)),
    }
    ours, copy, threaded = (1e3 * seconds for seconds in interleave(contenders, ROUNDS).values())
    work = f"save_state of 512 MB to a buffer, {label}, on {threads} threads"
    yield Result(work, "a plain copy, on one", ours, copy, "ms", at_most=1.5)
    yield Result(work, "that copy, split among as many", ours, threaded, "ms")
    peak = peak_allocation(lambda: save_state(arrays, buffer))
    yield Result(f"{work}: temporaries", "the state", peak, buffer.size / MB, "MB", at_most=0.002)
    if not all(np.array_equal(arrays[name], found) for name, found in load_state(buffer).items()):
        raise RuntimeError("the state did not come back as it was saved")


def run():
    yield sizing()
    yield from saving("contiguous", kv_cache(512))
    yield from saving("strided", kv_cache(512, spare_tokens=512))
