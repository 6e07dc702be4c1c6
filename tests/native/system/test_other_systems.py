"""The macOS and Windows modules, through fakes of those systems' calls."""

import ctypes
import importlib
import os
import shutil
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from llama_convert.format import save
from llama_convert.format.atomic import check_space, publishing, scratch_folder
from llama_convert.loader import load
from llama_convert.native import system

needs_fakes = pytest.mark.skipif(sys.platform == "win32", reason="the fakes rest on Unix's calls")
SHARING_VIOLATION, ACCESS_DENIED, PATH_NOT_FOUND = 32, 5, 3


@pytest.fixture
def macos():
    return importlib.import_module("llama_convert.native.system.macos")


@pytest.fixture
def windows():
    """The module, over a kernel32 that records its calls, with a clock that only counts."""
    kernel32 = mock.patch.object(ctypes, "WinDLL", mock.Mock(), create=True)
    with (
        mock.patch.dict(sys.modules, msvcrt=mock.Mock()),
        mock.patch.dict(vars(system)),
        mock.patch.object(sys, "platform", "win32"),
        kernel32,
    ):
        module = importlib.import_module("llama_convert.native.system.windows")
    module.pauses = []
    module.time = SimpleNamespace(sleep=module.pauses.append)
    module.os = SimpleNamespace(**vars(os) | {"O_NOINHERIT": 0})
    return module


@needs_fakes
def test_macos_never_advises_on_a_writable_mapping(macos, tmp_path, monkeypatch):
    def madvise(function, view, advice):
        advised.append(view.readonly)

    advised, weights = [], np.arange(1 << 18)
    save({"w": weights}, tmp_path / "model.bin")
    monkeypatch.setattr(macos.posix, "call_on_pages", madvise)
    for name in ("populate", "POPULATE_COPIES"):
        monkeypatch.setattr(system, name, getattr(macos, name))
    model = load(tmp_path / "model.bin", writable=True, prefetch="wait")
    assert set(advised) == {True}
    model["w"][:] += 1
    np.testing.assert_array_equal(model["w"], weights + 1)


@needs_fakes
@pytest.mark.parametrize("version", [(3, 12), (3, 13)])
def test_macos_trusts_free_space_only_where_it_cannot_wrap(macos, tmp_path, monkeypatch, version):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=4096, free=4096))
    monkeypatch.setattr(macos, "sys", SimpleNamespace(version_info=version))
    monkeypatch.setattr(system, "free_space", macos.free_space)
    if version < (3, 13):
        assert macos.free_space(tmp_path) is None
        check_space(tmp_path / "model.bin", 1 << 30)
    else:
        with pytest.raises(OSError, match="not enough disk space"):
            check_space(tmp_path / "model.bin", 1 << 30)


def refusing(windows, code, seconds):
    """Make renames fail with `code` for a while, and give the list of those that succeed."""

    def replace(*paths):
        if sum(windows.pauses) < seconds:
            error = OSError("refused")
            error.winerror = code
            raise error
        renamed.append(paths)

    renamed, windows.os.replace = [], replace
    return renamed


@needs_fakes
@pytest.mark.parametrize("code", [SHARING_VIOLATION, ACCESS_DENIED])
def test_windows_outwaits_a_scanner_that_holds_a_new_file(windows, code):
    renamed = refusing(windows, code, seconds=10)
    windows.replace("C:/out/.partial", "C:/out/model.bin")
    assert renamed == [(r"\\?\C:\out\.partial", r"\\?\C:\out\model.bin")]


@needs_fakes
def test_windows_gives_up_on_a_rename_with_the_cause(windows):
    refusing(windows, PATH_NOT_FOUND, seconds=60)
    with pytest.raises(OSError, match=r"a\.bin"):
        windows.replace("C:/.partial", "C:/a.bin")
    assert not windows.pauses
    refusing(windows, SHARING_VIOLATION, seconds=60)
    with pytest.raises(PermissionError, match="virus scanner"):
        windows.replace("C:/.partial", "C:/a.bin")


@needs_fakes
@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("C:/models/../out/a.bin", r"\\?\C:\out\a.bin"),
        (r"\\server\share\a.bin", r"\\?\UNC\server\share\a.bin"),
        (r"\\?\C:\a.bin", r"\\?\C:\a.bin"),
        (r"\\.\pipe\a", r"\\.\pipe\a"),
    ],
)
def test_long_paths(windows, path, wanted):
    assert windows.long_path(path) == wanted


@needs_fakes
@pytest.mark.parametrize("ticks", [116_444_736_000_000_007, 0], ids=["NTFS", "FAT"])
def test_windows_identifies_a_file_by_its_time_of_change(windows, tmp_path, ticks):
    def basic_info(handle, kind, info, size):
        info[24:32] = ticks.to_bytes(8, "little")
        return (kind, size) == (0, 40)

    windows.win32.GetFileInformation = basic_info
    with open(tmp_path / "a.bin", "wb") as file:
        *_, modified, changed = windows.identity(file.fileno())
    assert changed == (700 if ticks else modified)


@needs_fakes
def test_windows_opens_files_by_their_long_paths(windows):
    windows.open_write("C:/out/a.bin", create=True)
    assert windows.win32.CreateFile.call_args.args[0] == r"\\?\C:\out\a.bin"


@needs_fakes
def test_partial_files_and_folders_go_by_their_long_paths(tmp_path, monkeypatch):
    (tmp_path / "long").symlink_to(tmp_path)
    monkeypatch.setattr(system, "long_path", lambda path: str(tmp_path / "long" / path))
    monkeypatch.chdir(tmp_path)
    with publishing("a.bin", 1) as partial, scratch_folder(partial.path) as folder:
        assert partial.path.parent == folder.parent == tmp_path / "long"
    assert sorted(os.listdir()) == ["a.bin", "long"]


@needs_fakes
def test_windows_gives_each_reader_a_handle(windows, tmp_path, monkeypatch):
    def read_at(fd, buffer, offset, read=system.read_at):
        if threading.get_ident() != caller:
            in_flight.append(fd)
            both_reading.wait(20)
        return read(fd, buffer, offset)

    weights = np.arange(3 << 20, dtype=np.int32)  # two jobs of reading
    save({"w": weights}, tmp_path / "model.bin")
    windows.msvcrt = SimpleNamespace(get_osfhandle=int, open_osfhandle=lambda handle, _: handle)
    windows.win32.ReOpenFile = lambda handle, *_: os.dup(handle)
    in_flight, both_reading, caller = [], threading.Barrier(2), threading.get_ident()
    monkeypatch.setattr(system, "open_reader", windows.open_reader)
    monkeypatch.setattr(system, "read_at", read_at)
    monkeypatch.setattr(system, "is_rotational", lambda _: False)
    np.testing.assert_array_equal(load(tmp_path / "model.bin", io="read")["w"], weights)
    assert len(set(in_flight)) == 2
    for fd in in_flight:
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(fd)
