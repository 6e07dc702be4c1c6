"""Opening a model: cold, warm, with very many tensors, and the import before it."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llama_convert.format import save
from llama_convert.loader import load
from llama_convert.native import system

from .harness import WORK, Result, interleave, make_cold, timed
from .models import converted

MANY_TENSORS = 100_000
MANY_TENSORS_SECONDS = 0.1
PAGE = 4096
READERS, READ_BYTES = 4, 16 << 20


def touch_ours(path):
    with load(path) as model:
        return sum(int(a.reshape(-1).view(np.uint8)[::PAGE].sum()) for a in model.values())


def touch_safetensors(path):
    import torch
    from safetensors.torch import load_file

    tensors = load_file(path).values()
    return sum(int(t.reshape(-1).view(torch.uint8).numpy()[::PAGE].sum()) for t in tensors)


def read_direct(path):
    """The most that the disk gives."""

    def read(first):
        buffer = system.allocate(READ_BYTES)
        for offset in range(first * READ_BYTES, path.stat().st_size, READERS * READ_BYTES):
            system.read_at(fd, buffer, offset)

    fd = system.open_read(path, uncached=True)
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read, range(READERS)))
    os.close(fd)


def cold_start(ours, peer):
    if touch_ours(ours) != touch_safetensors(peer):
        raise RuntimeError("the two files differ")

    def cold(touch, path):
        def contender():
            make_cold(path)
            return timed(lambda: touch(path))()

        return contender

    contenders = {"ours": cold(touch_ours, ours), "peer": cold(touch_safetensors, peer)}
    times = interleave(contenders | {"disk": cold(read_direct, ours)}, 9)
    work, disk = "Cold start to every page touched, 2 GB", times.pop("disk")
    yield Result(work, "O_DIRECT reads that keep nothing", times["ours"], disk, "s", inverse=True)
    yield Result(
        work,
        "safetensors",
        **times,
        unit="s",
        inverse=True,
        at_least=2,
        chart="Cold start",
    )


def warm_open(ours, peer):
    from safetensors.torch import load_file

    quantised = converted("llama-q8_0.bin", dtype="q8_0")
    with tempfile.TemporaryDirectory(dir=WORK) as cache:
        for path in (ours, quantised):
            load(path, prefetch="wait", cache_dir=cache).close()
        times = interleave(
            {
                "lossless": timed(lambda: dict(load(ours)), 20),
                "variant": timed(lambda: dict(load(quantised, cache_dir=cache)), 20),
                "peer": timed(lambda: load_file(peer), 5),
            },
            15,
        )
    for name, work, extras in (
        ("lossless", "Warm open with every view, 2 GB", {"at_least": 10, "chart": "Warm open"}),
        ("variant", "The same in q8_0, through its cached variant", {}),
    ):
        ours_ms, peer_ms = times[name] * 1e3, times["peer"] * 1e3
        yield Result(work, "safetensors load_file", ours_ms, peer_ms, "ms", inverse=True, **extras)


def many_tensors():
    from safetensors import safe_open
    from safetensors.numpy import save_file

    arrays = {f"layers.{n}.weight": np.full(4, n, np.float32) for n in range(MANY_TENSORS)}
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        ours, peer = f"{folder}/many.bin", f"{folder}/many.safetensors"
        save(arrays, ours)
        save_file(arrays, peer)
        del arrays
        times = interleave(
            {"ours": timed(lambda: load(ours)), "peer": timed(lambda: safe_open(peer, "np"))}, 5
        )
    work = f"Open {MANY_TENSORS:,} tensors"
    yield Result(work, "safetensors safe_open", **times, unit="s", inverse=True)
    yield Result(work, "the target", times["ours"], MANY_TENSORS_SECONDS, "s", at_most=1)


def import_time():
    def importing(module):
        code = (
            f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        )
        return lambda: float(subprocess.check_output([sys.executable, "-c", code]))

    times = interleave({"ours": importing("llama_convert.loader"), "peer": importing("numpy")}, 9)
    yield Result("Import the loader", "import numpy", **times, unit="s", at_most=2)


def run():
    ours, peer = converted("llama.bin"), converted("llama.safetensors")
    yield from cold_start(ours, peer)
    yield from warm_open(ours, peer)
    yield from many_tensors()
    yield from import_time()
