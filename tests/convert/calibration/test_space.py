"""A disk that is too small is an error before the long work, and never a signal during it."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llama_convert.convert import convert
from llama_convert.convert.calibration.layerwise import Layerwise, OnRuntime
from llama_convert.convert.calibration.texts import scratch_bytes
from llama_convert.native import system

FILL_THE_DISK = """
import os, sys, numpy as np
from pathlib import Path
from llama_convert.convert.calibration.texts import scratch_bytes
disk = Path(sys.argv[1])
array = scratch_bytes(disk / "out", 1 << 20)
os.write(os.open(disk / "another program's", os.O_CREAT | os.O_WRONLY), bytes(4 << 20))
array[:] = 1
"""


@pytest.fixture
def free(monkeypatch):
    """Return a function that sets the free space, and forbids running the model."""

    def set_free(count):
        monkeypatch.setattr(system, "free_space", lambda _: count)
        monkeypatch.setattr(OnRuntime, "embed", lambda *_: pytest.fail("the long work began"))

    return set_free


@pytest.mark.parametrize("share", [0.9, 1.5], ids=["the output", "its blocks too"])
@pytest.mark.parametrize("mode", ["self", "text", "size", "size and text"])
def test_space_is_checked_before_the_model_runs(llama, text, tmp_path, free, mode, share):
    size = convert(llama, tmp_path / "out.bin", dtype="q4_0", dry_run=True).size + 5000
    options = {"size": size} if "size" in mode else {"dtype": "q4_0"}
    if mode != "size":
        options["calibrate"] = "self" if mode == "self" else text
    free(int(size * share))
    with pytest.raises(OSError, match="not enough disk space"):
        convert(llama, tmp_path / "out.bin", **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("engine", ["runtime", "torch"])
def test_too_little_memory_is_refused_with_what_is_needed(llama, tmp_path, monkeypatch, engine):
    monkeypatch.setattr(system, "available_memory", lambda: 100_000)
    monkeypatch.delattr(Layerwise, "run_stage")
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes of memory, and 100,000 are avail"):
        convert(llama, tmp_path / "out.bin", dtype="q4_0", calibrate="builtin", engine=engine)
    assert os.listdir(tmp_path) == []


def test_a_generous_size_and_a_dry_run_need_no_room_of_that_size(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "free_space", lambda _: 100 << 20)
    convert(llama, tmp_path / "out.bin", size="1T")
    monkeypatch.setattr(system, "free_space", lambda _: 0)
    convert(llama, tmp_path / "dry.bin", dtype="q4_0", calibrate="self", dry_run=True)


def test_a_quota_is_met_when_an_array_is_made(llama, monkeypatch):
    def refuse(fd, size):
        raise OSError(errno.EDQUOT, "over the quota")

    monkeypatch.setattr(system, "preallocate", refuse)
    with pytest.raises(OSError, match=r"over the quota.*out"):
        scratch_bytes(llama / "out", 1 << 20)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a filesystem with holes")
@pytest.mark.parametrize("can_reserve", [True, False])
def test_only_reserved_blocks_are_mapped(llama, monkeypatch, can_reserve):
    if not can_reserve:
        monkeypatch.setattr(system, "preallocate", os.ftruncate)
    array = scratch_bytes(llama / "out", 3 << 20)
    assert (array.shape, array.any()) == ((3 << 20,), False)
    assert (str(llama) in Path("/proc/self/maps").read_text()) == can_reserve


def test_a_disk_that_fills_up_under_an_array(tmp_path):
    mount = 'mount -t tmpfs -o size=2m none "$0" && exec "$@"'
    on_a_small_disk = ["unshare", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"]).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    command = [*on_a_small_disk, sys.executable, "-c", FILL_THE_DISK, tmp_path]
    assert subprocess.run(command).returncode == 0
