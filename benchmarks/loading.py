"""Opening a model: cold, warm, with very many tensors, and the import before it."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from safetensors.torch import load_file

from llama_convert.format import save
from llama_convert.loader import load
from llama_convert.loader.torch import load_state_dict
from llama_convert.native import system

from .harness import WORK, Result, interleave, make_cold, timed
from .models import converted

MANY_TENSORS = 100_000
MANY_TENSORS_SECONDS = 0.1
PAGE = 4096
COLD_ROUNDS = 5
PEER_THREADS = 8  # as many as our prefetch has
DISK_SETTINGS = [(2, 64 << 20), (8, 16 << 20), (32, 1 << 20)]  # threads, and the bytes of a read


def touch(tensor):
    """Read a byte of each page. numpy lets other threads run while it waits for one."""
    return int(tensor.reshape(-1).view(torch.uint8).numpy()[::PAGE].sum())


def touch_ours(path):
    with load(path) as model:
        return sum(int(a.reshape(-1).view(np.uint8)[::PAGE].sum()) for a in model.values())


def touch_safetensors(path, threads):
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(touch, load_file(path).values()))


def read_direct(path, threads, read_bytes):
    """Read a file as fast as the disk allows: past the page cache, and keeping nothing."""

    def read(first):
        buffer = system.allocate(read_bytes)
        for offset in range(first * read_bytes, path.stat().st_size, threads * read_bytes):
            system.read_at(fd, buffer, offset)

    fd = system.open_read(path, uncached=True)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))
    os.close(fd)


def cold(function, path, *arguments):
    def contender():
        make_cold(path)
        return timed(partial(function, path, *arguments))()

    return contender


def cold_start(ours, peer):
    """The disk and safetensors each get the best of several settings."""
    if touch_ours(ours) != touch_safetensors(peer, 1):
        raise RuntimeError("the two files differ")
    disks = {setting: cold(read_direct, ours, *setting) for setting in DISK_SETTINGS}
    peers = {threads: cold(touch_safetensors, peer, threads) for threads in (1, PEER_THREADS)}
    times = interleave({"ours": cold(touch_ours, ours)} | disks | peers, COLD_ROUNDS)
    rates = {name: ours.stat().st_size / seconds / 1e9 for name, seconds in times.items()}
    disk, threads = max(disks, key=rates.get), max(peers, key=rates.get)
    work = "Cold start to every page touched, 2 GB"
    best_read = f"the disk's best: O_DIRECT on {disk[0]} threads, keeping nothing"
    yield Result(work, best_read, rates["ours"], rates[disk], "GB/s", at_least=0.9, headline=True)
    rival = f"safetensors, on 1 or {PEER_THREADS} threads, whichever is faster"
    yield Result(work, rival, times["ours"], times[threads], "s", inverse=True, headline=True)


def first_load(quantised):
    def build(path):
        with tempfile.TemporaryDirectory(dir=WORK) as cache:
            make_cold(path)
            return timed(lambda: load(path, prefetch="wait", cache_dir=cache).close())()

    with tempfile.TemporaryDirectory(dir=WORK) as cache:
        load(quantised, cache_dir=cache).close()

        def reload():
            make_cold(quantised, *Path(cache).glob("*.variant"))
            return timed(lambda: load(quantised, prefetch="wait", cache_dir=cache).close())()

        times = interleave({"ours": partial(build, quantised), "peer": reload}, COLD_ROUNDS)
    work = "First cold load of q8_0, 1 GB, which builds its variant"
    yield Result(work, "each later cold load", **times, unit="s")


def warm_open(ours, peer, quantised):
    """Both sides make torch tensors over a mapping."""
    with tempfile.TemporaryDirectory(dir=WORK) as cache:
        os.environ["LLAMA_CONVERT_CACHE"] = cache
        for path in (ours, quantised):
            load(path, prefetch="wait").close()
        touch_safetensors(peer, 1)
        times = interleave(
            {
                "lossless": timed(lambda: load_state_dict(ours), 10),
                "variant": timed(lambda: load_state_dict(quantised), 10),
                "peer": timed(lambda: load_file(peer), 10),
            },
            15,
        )
    for name, work in (
        ("lossless", "Warm open as torch tensors, 2 GB"),
        ("variant", "The same in q8_0, through its cached variant"),
    ):
        millis, shown = (times[name] * 1e3, times["peer"] * 1e3), name == "lossless"
        yield Result(work, "safetensors load_file", *millis, "ms", inverse=True, headline=shown)


def many_tensors():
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
    quantised = converted("llama-q8_0.bin", dtype="q8_0")
    yield from cold_start(ours, peer)
    yield from first_load(quantised)
    yield from warm_open(ours, peer, quantised)
    yield from many_tensors()
    yield from import_time()
