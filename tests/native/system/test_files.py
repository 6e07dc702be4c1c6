import errno
import mmap
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_convert.format.atomic import publishing
from llama_convert.native import system
from llama_convert.native.system.buffers import count_fragments

CONTENT = np.random.default_rng(0).bytes(100_003)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a Unix system")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "données 模型.bin"
    path.write_bytes(CONTENT)
    return path


@pytest.fixture
def closing():
    descriptors = []
    yield lambda fd: descriptors.append(fd) or fd
    for fd in descriptors:
        os.close(fd)


@pytest.mark.parametrize("offset", [0, 99_000, len(CONTENT), 1 << 33])
def test_a_read_is_short_only_at_the_end(path, closing, offset):
    buffer = np.zeros((10, 500), np.uint8)
    count = system.read_at(closing(system.open_read(path)), buffer, offset)
    assert buffer.tobytes()[:count] == CONTENT[offset : offset + buffer.size]


def test_partial_transfers_are_continued(tmp_path, closing, monkeypatch):
    monkeypatch.setattr(system, "_MAX_TRANSFER", 777)
    fd, buffer = closing(system.open_write(tmp_path / "a", create=True)), bytearray(len(CONTENT))
    system.write_at(fd, CONTENT, 5)
    assert system.read_at(fd, buffer, 5) == len(CONTENT)
    assert buffer == CONTENT


def test_an_uncached_read_stops_at_an_unaligned_end(path, closing):
    try:
        fd = closing(system.open_read(path, uncached=True))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        pytest.skip("this filesystem has no uncached reads")
    buffer = system.allocate(1 << 17)
    assert buffer[: system.read_at(fd, buffer, 4096)] == CONTENT[4096:]


@pytest.mark.parametrize(
    ("size", "offset", "run", "stride"),
    [(5120, 3, 512, 4096), (1000, 0, 300, 301), (900, 9, 30, 30), (4000, 90_000, 1000, 4800)],
)
def test_runs(path, closing, size, offset, run, stride):
    expected = b"".join(CONTENT[at : at + run] for at in range(offset, len(CONTENT), stride))[:size]
    buffer = bytearray(size)
    count = system.read_runs(closing(system.open_read(path)), buffer, offset, run, stride)
    assert buffer[:count] == expected


def test_threads_and_handles_share_a_file(tmp_path, closing):
    path, step = tmp_path / "a", 1000
    handles = [closing(system.open_write(path, create=create)) for create in (True, False)]
    system.preallocate(handles[0], len(CONTENT))
    assert path.stat().st_size == len(CONTENT)

    def copy(start):
        system.write_at(handles[start // step % 2], CONTENT[start : start + step], start)
        system.start_writeback(handles[0], start, step)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(copy, range(0, len(CONTENT), step)))
    system.flush(handles[0])
    system.flush_folder(tmp_path)
    buffer = bytearray(len(CONTENT))
    system.read_at(handles[1], buffer, 0)
    assert buffer == CONTENT


def test_open_errors_name_the_file(path):
    with pytest.raises(FileExistsError, match="données"):
        system.open_write(path, create=True)
    with pytest.raises(FileNotFoundError, match="absent"):
        system.open_read(path.with_name("absent"))
    assert path.read_bytes() == CONTENT


@posix_only
def test_new_files_honour_the_umask(tmp_path, closing):
    before = os.umask(0o027)
    try:
        fd = closing(system.open_write(tmp_path / "a", create=True))
    finally:
        os.umask(before)
    assert os.fstat(fd).st_mode & 0o777 == 0o640


@linux_only
def test_preallocation_reserves_blocks(tmp_path, closing):
    fd = closing(system.open_write(tmp_path / "a", create=True))
    system.preallocate(fd, 1 << 22)
    assert os.fstat(fd).st_blocks * 512 >= 1 << 22


@linux_only
@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.ENOSPC])
def test_refused_preallocation(tmp_path, closing, monkeypatch, code):
    import ctypes

    from llama_convert.native.system import posix

    def refuse(*_):
        ctypes.set_errno(code)
        return -1

    monkeypatch.setattr(posix.libc(), "fallocate", refuse)
    fd = closing(system.open_write(tmp_path / "a", create=True))
    if code == errno.ENOSPC:
        with pytest.raises(OSError, match="No space"):
            system.preallocate(fd, 5000)
    else:
        system.preallocate(fd, 5000)
        assert os.fstat(fd).st_size == 5000


def test_a_lock_excludes_other_locks_but_not_io(path, closing):
    holder, other = system.open_write(path, create=False), system.open_write(path, create=False)
    assert system.try_lock(holder) is True
    assert system.try_lock(closing(other)) is False
    system.write_at(other, b"abc", 0)
    buffer = bytearray(3)
    system.read_at(other, buffer, 0)
    assert buffer == b"abc"
    os.close(holder)
    assert system.try_lock(other) is True


def test_shared_locks_exclude_only_exclusive_ones(path, closing):
    for _ in range(2):
        assert system.try_lock(closing(system.open_read(path)), shared=True) is True
    assert system.try_lock(closing(system.open_write(path, create=False))) is False


@pytest.mark.parametrize("shared", [False, True])
def test_a_reader_can_tell_whether_a_file_is_locked(path, closing, shared):
    holder, asker = system.open_write(path, create=False), closing(system.open_read(path))
    assert system.try_lock(holder, shared=shared) is True
    assert system.is_locked(asker)
    os.close(holder)
    assert not system.is_locked(asker)


def test_another_reader_gets_the_same_file_whatever_its_path_names(path, closing):
    fd, buffer = closing(system.open_read(path)), bytearray(9)
    readers = [system.open_reader(fd)]
    assert (readers[0] != fd) == (sys.platform == "win32")
    system.replace(path, path.with_name("moved"))
    path.write_bytes(bytes(99))
    for reader in (*readers, system.open_reader(fd)):
        system.read_at(reader if reader == fd else closing(reader), buffer, 5)
        assert buffer == CONTENT[5:14]


def test_a_file_is_published_where_its_partial_name_passes_260_characters(tmp_path):
    target = tmp_path / ("f" * (250 - len(str(tmp_path)))) / "a.bin"
    os.mkdir(system.long_path(target.parent))
    with publishing(target, 3) as partial:
        assert len(str(target)) < 260 < len(str(partial.path))
    assert os.listdir(system.long_path(target.parent)) == ["a.bin"]


def test_a_file_that_is_being_written_can_be_published(path, closing):
    fd = closing(system.open_write(path.with_name("new"), create=True))
    system.write_at(fd, b"new", 0)
    system.replace(path.with_name("new"), path)
    buffer = bytearray(9)
    assert buffer[: system.read_at(closing(system.open_read(path)), buffer, 0)] == b"new"


def test_replacing_a_mapped_file_never_changes_the_mapping(path):
    fd = system.open_read(path)
    mapping = system.map_file(fd, len(CONTENT))
    os.close(fd)
    new = path.with_name("new")
    new.write_bytes(b"new")
    if sys.platform == "win32":
        with pytest.raises(PermissionError, match="stop the programs that have it loaded"):
            system.replace(new, path)
    else:
        system.replace(new, path)
    assert mapping[:] == CONTENT


def test_copy_on_write(path, closing):
    fd = closing(system.open_read(path))
    private, shared = (system.map_file(fd, len(CONTENT), copy_on_write=c) for c in (True, False))
    private[:3] = b"abc"
    view = memoryview(shared)[7:]
    system.prefer_huge_pages(view)
    system.populate(view)
    assert private[:4] == b"abc" + CONTENT[3:4]
    assert shared[:] == CONTENT
    assert view.readonly


@linux_only
def test_a_file_larger_than_memory_maps_copy_on_write(tmp_path, closing):
    with open("/proc/sys/vm/overcommit_memory") as setting:
        if setting.read().strip() == "2":
            pytest.skip("this kernel reserves memory for every writable mapping")
    size = 4 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    fd = closing(system.open_write(tmp_path / "sparse", create=True))
    os.ftruncate(fd, size)
    assert system.map_file(fd, size, copy_on_write=True)[-1] == 0
    os.ftruncate(fd, 0)


def test_allocated_memory_is_aligned_and_zero():
    memory = system.allocate(10_000)
    assert system.address_of(memoryview(memory)) % mmap.PAGESIZE == 0
    assert memory[:] == bytes(10_000)


def test_adjoining_extents_count_as_one():
    assert count_fragments([(100, 10), (110, 5), (200, 1), (0, 3)]) == 3


def test_extents_of_a_real_file(path):
    count = system.count_extents(path)
    if count is None:
        pytest.skip("this filesystem does not report extents")
    assert 1 <= count <= len(CONTENT) // 512
    assert system.count_extents(path.with_name("absent")) is None


@linux_only
def test_residency_follows_the_page_cache(path, closing):
    from llama_convert.native.system import linux

    fd = closing(system.open_read(path))
    system.read_at(fd, bytearray(len(CONTENT)), 0)
    assert system.is_cached(fd, 50_000)
    if linux._is_on_tmpfs(fd):
        pytest.skip("the temporary folder is in memory, so no file in it is ever cold")
    os.fsync(fd)

    def is_seen_cold():
        time.sleep(0.01)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return not system.is_cached(fd, 50_000)

    # Asking starts a read, which on a busy machine can end before the answer is given.
    assert any(is_seen_cold() for _ in range(200))


def test_available_memory_is_some_of_what_there_is():
    psutil = pytest.importorskip("psutil")
    assert 0 < system.available_memory() <= psutil.virtual_memory().total


@linux_only
@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "used_line"),
    [
        ("0::/pod/app", "", "memory.max", "anon"),
        ("4:memory:/pod/app", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_available_memory_minds_every_cgroup_level(
    tmp_path, membership, folder, limit_file, used_line
):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/cgroup": f"1:cpu:/\n{membership}\n",
        f"sys/fs/cgroup/{folder}/pod/app/{limit_file}": "max\n",
        f"sys/fs/cgroup/{folder}/pod/{limit_file}": "5000\n",
        f"sys/fs/cgroup/{folder}/pod/memory.stat": f"file 3000\n{used_line} 1200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.available_memory(tmp_path) == 3800
    shutil.rmtree(tmp_path / "sys")
    assert system.available_memory(tmp_path) == 8000 * 1024
