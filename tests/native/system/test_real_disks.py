"""A disk that really is full, and one that really is read-only: small tmpfs mounts."""

import os
import subprocess
import sys

import numpy as np
import pytest

from llama_convert.format import save, validate
from llama_convert.loader import load
from llama_convert.native import system
from support.packed_files import stored, write_model


@pytest.fixture
def disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a filesystem needs root on Linux")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("noticed", ["before starting", "when reserving", "when writing"])
def test_converting_onto_a_full_disk(disk, tmp_path, cli, monkeypatch, noticed):
    if noticed != "before starting":  # as when another writer takes the space
        monkeypatch.setattr("llama_convert.format.atomic.check_space", lambda target, size: None)
    if noticed == "when writing":  # as on a filesystem that cannot reserve
        monkeypatch.setattr(system, "preallocate", os.ftruncate)
    save({"w": np.ones(1 << 20)}, tmp_path / "in.bin")
    save({"w": np.ones(3)}, tmp_path / "small.bin")
    (disk / "out.bin").write_bytes((tmp_path / "small.bin").read_bytes())
    result = cli(tmp_path / "in.bin", disk / "out.bin")
    assert result.exit_code == 1
    assert "out.bin" in result.stderr and "space" in result.stderr
    assert [path.name for path in disk.iterdir()] == ["out.bin"]
    validate(disk / "out.bin")


@pytest.mark.parametrize("read_only", [False, True], ids=["full", "read-only"])
def test_an_unusable_cache_means_reordering_in_memory(disk, tmp_path, read_only):
    if read_only:
        subprocess.run(["mount", "-o", "remount,ro,size=64m", disk], check=True)
    path = write_model(tmp_path / "model.bin")
    with pytest.warns(RuntimeWarning, match="Read-only" if read_only else "space"):
        model = load(path, layout="avx2", cache_dir=disk)
    assert stored(model) == stored(load(path, layout="avx2", reorder="memory"))
    assert not [path for path in disk.iterdir() if path.stat().st_size]
