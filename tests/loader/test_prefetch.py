"""Prefetching and locking."""

import multiprocessing
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from llama_convert.format import save
from llama_convert.loader import load, prefetch
from llama_convert.loader.opening import Options, open_model
from llama_convert.native import system
from support.packed_files import write_model

WEIGHTS = np.arange(3 << 20, dtype=np.int32)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


@pytest.fixture
def large(tmp_path):
    path = tmp_path / "large.bin"
    save({"w": WEIGHTS}, path)
    return path


@pytest.fixture
def populated(monkeypatch):
    """Make files seem cold and the disk slow, and give the sizes of the chunks read."""
    sizes, populate = [], system.populate

    def slowly(view):
        time.sleep(0.005)
        sizes.append(len(view))
        populate(view)

    monkeypatch.setattr(prefetch, "_CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr(system, "is_cached", lambda *_: False)
    monkeypatch.setattr(system, "populate", slowly)
    return sizes


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "llama-prefetch"]


def finish():
    for thread in readers():
        thread.join()


def mapped_kib(path, field):
    pattern = rf"{re.escape(str(path))}\n(?:.*\n)*?{field}: +(\d+) kB"
    return sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


def test_auto_reads_a_cold_file_in_the_background(large, populated, monkeypatch):
    disk, populate = threading.Event(), system.populate
    monkeypatch.setattr(system, "populate", lambda view: disk.wait(20) and populate(view))
    load(large)
    assert not populated
    disk.set()
    finish()
    assert sum(populated) == large.stat().st_size


@pytest.mark.parametrize("reason", ["resident", "too large", "none"])
def test_when_nothing_is_prefetched(large, populated, monkeypatch, reason):
    if reason == "resident":
        monkeypatch.setattr(system, "is_cached", lambda *_: True)
    elif reason == "too large":
        monkeypatch.setattr(system, "available_memory", lambda: WEIGHTS.nbytes // 2)
    load(large, prefetch="none" if reason == "none" else "auto")
    finish()
    assert not populated


def test_a_half_cached_file_is_not_resident(large, populated, monkeypatch):
    monkeypatch.setattr(system, "is_cached", lambda _, offset: offset < WEIGHTS.nbytes // 2)
    load(large)
    finish()
    assert populated


@pytest.mark.parametrize(("spins", "count"), [(True, 1), (False, prefetch._READERS)])
def test_a_spinning_disk_gets_one_reader(large, populated, monkeypatch, spins, count):
    disk = threading.Event()
    monkeypatch.setattr(system, "populate", lambda view: disk.wait(20))
    monkeypatch.setattr(system, "is_rotational", lambda _: spins)
    with load(large):
        started = len(readers())
        disk.set()
    assert started == count


def test_neither_experts_nor_reordered_originals_are_read(tmp_path, populated, cache_folder):
    megabyte = ("q8_0", (1024, 1024))
    tensors = {"a": megabyte, "norm": ("f32", (9,)), "layers.0.experts.0.up": megabyte}
    path = write_model(tmp_path / "moe.bin", tensors=tensors)
    open_model(path, Options("avx2", prefetch="wait", skip_experts=True))
    (variant,) = cache_folder.glob("*.variant")
    assert 0 < sum(populated) - variant.stat().st_size < 3 * 4096


@linux_only
def test_wait_returns_with_every_page_mapped(tmp_path):
    path = tmp_path / "cold.bin"
    save({"w": WEIGHTS}, path)
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with load(path, prefetch="wait"):
        assert mapped_kib(path, "Rss") * 1024 >= WEIGHTS.nbytes


def test_close_stops_the_readers(large, populated, monkeypatch):
    monkeypatch.setattr(prefetch, "_CHUNK_BYTES", 4096)
    with load(large) as model:
        weights = model["w"]
        assert readers()
    assert not readers()
    assert sum(populated) < WEIGHTS.nbytes
    np.testing.assert_array_equal(weights, WEIGHTS)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_during_prefetch(large, populated, monkeypatch):
    def use_and_close():
        np.testing.assert_array_equal(model["w"], WEIGHTS)
        model.close()

    monkeypatch.setattr(prefetch, "_CHUNK_BYTES", 4096)
    with load(large) as model:
        child = multiprocessing.get_context("fork").Process(target=use_and_close, daemon=True)
        child.start()
        assert readers()
        child.join(20)
    assert child.exitcode == 0


def test_exit_does_not_wait_for_prefetch(large):
    code = """
import sys, threading
from llama_convert.loader import load
from llama_convert.native import system
def forever(view, populate=system.populate):
    while True:
        populate(view)
system.is_cached, system.populate = lambda *_: False, forever
load(sys.argv[1])
print(threading.active_count() > 1)
"""
    done = subprocess.run([sys.executable, "-c", code, large], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"True", b"")


@linux_only
@pytest.mark.parametrize("writable", [False, True])
def test_locked_pages_stay_shared(path, writable):
    import resource

    from llama_convert.native.system.posix import call_on_pages

    if writable and call_on_pages("mlock2", memoryview(system.allocate(1)), 1):
        pytest.skip("this kernel or emulator has no mlock2")
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if 0 <= limit < 2 * path.stat().st_size:
        pytest.skip(f"RLIMIT_MEMLOCK is only {limit} bytes")
    with load(path, "portable", lock=True, writable=writable):
        assert mapped_kib(path, "Locked") * 1024 >= path.stat().st_size
        assert mapped_kib(path, "Anonymous") == 0


@pytest.mark.parametrize("io", ["mmap", "read"])
def test_a_small_model_can_be_locked(tmp_path, monkeypatch, io):
    path = write_model(tmp_path / "small.bin", tensors={"w": ("q8_0", (16, 32))})
    views, lock = [], system.lock_memory
    monkeypatch.setattr(system, "lock_memory", lambda view: (lock(view), views.append(view)))
    locked = load(path, "avx2", io=io, lock=True)
    assert any(np.shares_memory(view, locked["w"].data) for view in views)
    np.testing.assert_array_equal(locked["w"].dequantize(), load(path)["w"].dequantize())


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_MEMLOCK")
def test_the_lock_error_names_the_limit(large):
    code = """
import os, resource, sys
from llama_convert.loader import load
load(content := open(sys.argv[1], "rb").read())
resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
if os.getuid() == 0:  # root is exempt from the limit
    os.setuid(65534)
try:
    load(content, lock=True)
except OSError as error:
    print(error)
"""
    message = subprocess.check_output([sys.executable, "-c", code, large], text=True)
    assert "RLIMIT_MEMLOCK is 65,536 bytes" in message
    assert "ulimit -l" in message
