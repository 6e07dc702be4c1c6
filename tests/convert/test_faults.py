"""Whatever goes wrong, the old file or the whole new one remains, and no debris lasts."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, save, validate
from llama_convert.loader import load, matmul
from llama_convert.native import system
from support.commands import COMMAND, RUN_MAIN

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals or renames")

# Sends itself a signal just before the nth OS call that a conversion makes. A child inherits
# ignored signals, as from nohup, so it first restores the usual handlers.
SIGNAL_AT_CALL = f"""
import itertools, os, signal, sys
from llama_convert.native import system
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
number, nth, calls = int(sys.argv.pop(1)), int(sys.argv.pop(1)), itertools.count()
def tripping(function):
    def call(*args, **kwargs):
        if next(calls) == nth:
            os.kill(os.getpid(), number)
        return function(*args, **kwargs)
    return call
for name in "open_write try_lock preallocate write_at flush replace flush_folder".split():
    setattr(system, name, tripping(getattr(system, name)))
{RUN_MAIN}
"""


def weights(seed, rows=1500):
    return {"w": np.random.default_rng(seed).random((rows, 1024), np.float32)}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A source, and an older output that a conversion of it would replace."""
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **weights(1))
    save(weights(2, rows=1), "out.bin")


def content(path):
    with open(path, "rb") as file:
        return file.read()


def expected_output(source, **options):
    convert(source, "expected.bin", **options)
    expected = content("expected.bin")
    os.remove("expected.bin")
    return expected


def hook(monkeypatch, name, before):
    """Call `before(n)` ahead of the nth call of an OS function."""
    function, calls = getattr(system, name), itertools.count()
    monkeypatch.setattr(system, name, lambda *a, **k: (before(next(calls)), function(*a, **k))[1])


@posix_only
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_at_every_step(name):
    # Compressed, so that there is a scratch folder to leave behind as well.
    np.savez_compressed("in.npz", w=np.ones((600, 1024), np.float32))
    old, new = content("out.bin"), expected_output("in.npz")
    outcomes, debris_seen = set(), False
    for nth in itertools.count(step=3 if name in ("SIGTERM", "SIGHUP") else 1):
        arguments = [str(int(getattr(signal, name))), str(nth), "in.npz", "out.bin"]
        run = subprocess.run(
            [sys.executable, "-c", SIGNAL_AT_CALL, *arguments], capture_output=True
        )
        if run.returncode == 0:
            break
        assert run.returncode == (-signal.SIGKILL if name == "SIGKILL" else 130)
        assert b"Traceback" not in run.stderr
        outcomes.add({old: "old", new: "new"}[content("out.bin")])
        debris_seen |= len(os.listdir()) > 2
        save(weights(2, rows=1), "out.bin")  # the next run
        assert sorted(os.listdir()) == ["in.npz", "out.bin"]
    assert nth > 10 and "old" in outcomes
    assert debris_seen == (name == "SIGKILL")


@pytest.mark.parametrize(("call", "nth"), [("preallocate", 0), ("write_at", 3), ("flush", 0)])
def test_the_disk_fills_midway(cli, monkeypatch, call, nth):
    def fail(count):
        if count >= nth:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    old = content("out.bin")
    hook(monkeypatch, call, fail)
    result = cli("in.npz", "out.bin")
    assert (result.exit_code, "out.bin: No space left" in result.stderr) == (1, True)
    assert (sorted(os.listdir()), content("out.bin")) == (["in.npz", "out.bin"], old)


@pytest.mark.parametrize("change", ["rewrite", "shrink", "replace", "delete"])
def test_the_source_changes_while_being_read(monkeypatch, change):
    if sys.platform == "win32" and change == "replace":
        pytest.skip("Windows refuses to replace a file that is open")

    def interfere(count):
        if count != 1:
            return
        if change == "rewrite":
            with open("in.npy", "r+b") as file:
                file.seek(1000)  # already read, so only the file's date can tell
                file.write(b"new")
        elif change == "shrink":
            os.truncate("in.npy", 2 << 20)
        elif change == "replace":
            os.replace("other.npy", "in.npy")
        else:
            os.remove("in.npy")

    np.save("in.npy", weights(1)["w"])
    np.save("other.npy", weights(3)["w"])
    os.utime("in.npy", (1, 1))
    old = content("out.bin")
    hook(monkeypatch, "write_at", interfere)
    with pytest.raises(FormatError, match=r"in\.npy: it changed while being read"):
        convert("in.npy", "out.bin", threads=1)
    assert content("out.bin") == old
    assert not [name for name in os.listdir() if name.startswith(".")]


@posix_only
def test_one_of_our_own_files_shrinks_while_being_checked(monkeypatch):
    save(weights(1, rows=6000), "in.bin")
    hook(monkeypatch, "read_at", lambda count: count == 4 and os.truncate("in.bin", 1 << 20))
    with pytest.raises(FormatError, match=r"in\.bin: it changed"):
        convert("in.bin", "out.bin")


def test_two_conversions_to_one_target(monkeypatch):
    np.savez("second.npz", **weights(3))
    candidates = [expected_output("in.npz"), expected_output("second.npz")]
    both_written = threading.Barrier(2, timeout=60)
    hook(monkeypatch, "flush", lambda _: both_written.wait())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(convert, ["in.npz", "second.npz"], ["out.bin"] * 2))
    assert content("out.bin") in candidates
    assert sorted(os.listdir()) == ["in.npz", "out.bin", "second.npz"]


def test_many_processes_to_one_target():
    expected = expected_output("in.npz")
    runs = [subprocess.Popen([*COMMAND, "in.npz", "out.bin", "--quiet"]) for _ in range(4)]
    assert [run.wait() for run in runs] == [0] * 4
    assert (sorted(os.listdir()), content("out.bin")) == (["in.npz", "out.bin"], expected)


@posix_only
def test_a_model_is_replaced_while_a_worker_uses_it():
    x = np.ones((1, 1024), np.float32)
    np.savez("second.npz", **weights(3, rows=16))  # smaller, so an overwrite would fault
    convert("in.npz", "out.bin", dtype="q8_0", layout="native")
    expected = matmul(x, load(content("out.bin"))["w"])
    worker = load("out.bin", prefetch="none")
    convert("second.npz", "out.bin", dtype="q8_0")
    assert np.array_equal(matmul(x, worker["w"]), expected)
    assert load("out.bin")["w"].shape == (16, 1024)


@pytest.mark.parametrize("alias", [None, os.link, os.symlink], ids=["same", "hard", "symbolic"])
def test_output_onto_its_own_input(cli, alias):
    if alias and sys.platform == "win32":
        pytest.skip("links need privileges on Windows")
    target, old = "link.bin" if alias else "./out.bin", content("out.bin")
    if alias:
        alias("out.bin", target)
    result = cli("out.bin", target, "--dtype", "f16")
    assert (result.exit_code, "the output is the input" in result.stderr) == (1, True)
    assert content("out.bin") == old
    assert cli("out.bin", target, "--dtype", "f16", "--force").exit_code == 0
    validate(target)
    assert np.array_equal(load(target)["w"], weights(2, rows=1)["w"].astype(np.float16))


@posix_only
def test_replacing_a_file_keeps_its_permissions():
    os.chmod("out.bin", 0o640)
    convert("in.npz", "out.bin")
    assert os.stat("out.bin").st_mode & 0o777 == 0o640
