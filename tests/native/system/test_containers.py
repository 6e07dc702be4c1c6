"""Linux as a container shows it: cgroups, in a mock tree, and filesystems without RWF_NOWAIT."""

import ctypes
import errno
import os
import subprocess
import sys
import tempfile

import pytest

from llama_convert.native import system
from support.users import ALICE, acting_as, as_root

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
GIB = 1 << 30


def tree(root, membership, cgroup_files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
    files["proc/meminfo"] = f"MemAvailable: {64 * GIB // 1024} kB"
    files["proc/self/cgroup"] = f"9:name=systemd:/\n3:cpuset:/pod\n{membership}"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
        (
            "2:cpu,cpuacct:/docker/unseen",
            {"cpu,cpuacct/cpu.cfs_quota_us": 200000, "cpu,cpuacct/cpu.cfs_period_us": 50000},
            4,
        ),
        (
            "2:cpuacct,cpu:/pod",
            {"cpu/pod/cpu.cfs_quota_us": 100000, "cpu/pod/cpu.cfs_period_us": 100000},
            1,
        ),
    ],
)
def test_the_cpu_quota(tmp_path, membership, files, cores):
    assert system.cpu_quota(tree(tmp_path, membership, files)) == cores


def test_the_quota_bounds_the_default_thread_count():
    program = """
import importlib
from llama_convert import native
from llama_convert.format.parallel import workers_for
from llama_convert.native import system
system.cpu_quota = lambda: 1
importlib.reload(native)
print(native.usable_cores(), workers_for(1 << 40, 1))
"""
    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("there is only one core to begin with")
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"1", b"1"]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "max", "memory.high": GIB, "memory.stat": "anon 0"}),
        ("0::/", {"memory.max": 2 * GIB, "memory.high": 9 * GIB, "memory.stat": f"anon {GIB}"}),
        ("0::/", {"memory.max": 8 * GIB, "memory.stat": f"anon 0\nshmem {7 * GIB}"}),
        (
            "4:memory:/",
            {
                "memory/memory.limit_in_bytes": 8 * GIB,
                "memory/memory.stat": f"total_rss {GIB}\ntotal_shmem {6 * GIB}",
            },
        ),
    ],
)
def test_available_memory_minds_both_limits_and_shared_memory(tmp_path, membership, files):
    assert system.available_memory(tree(tmp_path, membership, files)) == GIB


@pytest.fixture
def on_overlayfs(tmp_path, monkeypatch):
    """A descriptor of a cached file whose filesystem refuses reads that must not wait."""
    from llama_convert.native.system import linux, posix

    def refuse(*_):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    monkeypatch.setattr(posix.libc(), "preadv2", refuse, raising=False)
    (tmp_path / "a").write_bytes(bytes(100_000))
    (tmp_path / "a").chmod(0o644)
    with open(tmp_path / "a", "rb") as file:
        if linux._is_on_tmpfs(file.fileno()):
            pytest.skip("the temporary folder is in memory, so no file in it is ever cold")
        yield file.fileno()


def evict(fd):
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def test_residency_without_nowait_reads(on_overlayfs):
    assert system.is_cached(on_overlayfs, 50_000)
    evict(on_overlayfs)
    assert not system.is_cached(on_overlayfs, 50_000)


@as_root
def test_another_users_cold_file_does_not_pass_for_resident(on_overlayfs):
    evict(on_overlayfs)
    with acting_as(ALICE):
        assert not system.is_cached(on_overlayfs, 50_000)


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_a_file_on_tmpfs_is_resident():
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(100_000)  # a hole, which mincore calls absent
        assert system.is_cached(file.fileno(), 50_000)
