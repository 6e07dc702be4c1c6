"""Several processes, and threads, that load one model."""

import contextlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from llama_convert.format import FormatError, validate
from llama_convert.loader import load
from llama_convert.loader.variants import cache
from llama_convert.loader.variants.variant import Variant
from llama_convert.native import system
from support.packed_files import stored, write_model

# Loads when told to, and says what it does. It stops for good at the system call named, if any.
WORKER = """
import sys, time
from llama_convert.loader import load
from llama_convert.native import system

def announce(name, pause):
    call = getattr(system, name)
    def announced(*arguments):
        print(name, flush=True)
        time.sleep(pause)
        return call(*arguments)
    setattr(system, name, announced)

if sys.argv[2:]:
    announce(sys.argv[2], 60)
else:
    announce("preallocate", 0.3)
print("ready", flush=True)
input()
print(load(sys.argv[1], "avx2")["large"].dequantize().sum().item())
"""


@pytest.fixture
def start_workers(path):
    with contextlib.ExitStack() as stack:

        def start(count, *stop_at):
            command = [sys.executable, "-W", "error::RuntimeWarning", "-c", WORKER, path, *stop_at]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers = [
                stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)
            ]
            for worker in workers:
                stack.callback(worker.kill)
            for worker in workers:
                assert worker.stdout.readline() == "ready\n"
            for worker in workers:
                print(file=worker.stdin, flush=True)
            return workers

        yield start


def test_of_workers_started_together_one_builds(path, start_workers):
    lines = [line for worker in start_workers(8) for line in worker.stdout.read().split()]
    total = str(load(path, "portable")["large"].dequantize().sum().item())
    assert sorted(lines) == [total] * 8 + ["preallocate"]


@pytest.mark.parametrize("step", ["preallocate", "write_at", "flush", "replace"])
def test_a_killed_builder_neither_blocks_nor_misleads(
    path, expected, cache_folder, start_workers, step
):
    (builder,) = start_workers(1, step)
    assert builder.stdout.readline().strip() == step
    cache.Cache().prune(0)
    assert len(list(cache_folder.glob(".*"))) == 1  # work in progress is not debris
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(load, path, "avx2")
        with pytest.raises(TimeoutError):
            waiter.result(0.1)
        builder.kill()
        assert stored(waiter.result(20)) == expected
    builder.wait()
    cache.Cache().prune(1 << 30)  # a dying process may give up its two locks in either order
    left = [file.suffix for file in cache_folder.iterdir() if file.suffix != ".checked"]
    assert sorted(left) == [".lock", ".variant"]


def test_the_next_build_removes_a_killed_builders_debris(path, cache_folder, start_workers):
    (builder,) = start_workers(1, "flush")
    builder.stdout.readline()
    builder.kill()
    builder.wait()
    assert list(cache_folder.glob(".*"))
    load(path, "ssse3")
    assert {file.suffix for file in cache_folder.iterdir() if "ssse3" not in file.name} == {
        ".checked"
    }


def test_a_stuck_builder_is_overtaken(path, expected, start_workers, monkeypatch):
    (builder,) = start_workers(1, "flush")
    builder.stdout.readline()
    monkeypatch.setattr("llama_convert.loader.variants.cache._PATIENCE_SECONDS", 0)
    assert stored(load(path, "avx2")) == expected


@pytest.mark.filterwarnings("ignore:cannot use the cache")  # Windows keeps the first one published
def test_racing_builders_agree_where_locks_do_not_work(path, expected, cache_folder, monkeypatch):
    all_building, write = threading.Barrier(4, timeout=20), Variant.write

    def write_together(*arguments):
        all_building.wait()
        write(*arguments)

    monkeypatch.setattr(system, "try_lock", lambda *_, **__: None)
    monkeypatch.setattr(Variant, "write", write_together)
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: load(path, "avx2"), range(4)))
    assert all(stored(model) == expected for model in models)
    validate(*cache_folder.glob("*.variant"))
    assert not list(cache_folder.glob(".*"))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_map_a_pickled_model_again(path, expected, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {method}")
    model = load(path, "avx2")
    assert len(pickle.dumps(model)) < 1000
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(stored, model).result() == expected


def test_a_pickle_keeps_its_options_and_survives_a_change_of_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    model = load(path.name, "ssse3", writable=True, cache_dir="here")
    (path.parent / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    again = pickle.loads(pickle.dumps(model))
    assert again.layout == "ssse3"
    assert again["norm"].flags.writeable
    assert os.listdir() == []


def test_a_pickle_refuses_other_weights_but_not_another_layout(path, expected):
    with load(path, "avx2") as model:
        pickled = pickle.dumps(model)
    write_model(path, "avx512")
    assert stored(pickle.loads(pickled)) == expected
    write_model(path, seed=1)
    with pytest.raises(FormatError, match=r"model\.bin: the file was replaced"):
        pickle.loads(pickled)


def test_a_model_from_a_buffer_does_not_pickle(path):
    with pytest.raises(TypeError, match="loaded from a buffer"):
        pickle.dumps(load(path.read_bytes()))


def test_replacing_a_model_leaves_running_workers_the_old_one(path, expected):
    model = load(path, "avx2")
    if sys.platform == "win32":
        with pytest.raises(PermissionError, match=r"mapped.*model\.bin"):
            write_model(path, seed=1)
    else:
        write_model(path, seed=1)
        assert load(path).content_id != model.content_id
    assert stored(model) == expected
    assert os.listdir(path.parent) == [path.name]
