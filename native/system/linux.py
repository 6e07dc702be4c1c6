"""The system calls on Linux."""

import contextlib
import ctypes
import errno
import fcntl
import math
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import posix
from .buffers import count_fragments
from .posix import (
    CHARGES_COPY_ON_WRITE,
    POPULATE_COPIES,
    StrPath,
    flush,
    flush_folder,
    free_space,
    identity,
    long_path,
    open_read,
    open_reader,
    open_write,
    read_some,
    replace,
    set_mode,
    set_owner,
    write_some,
)

__all__ = [
    "CHARGES_COPY_ON_WRITE",
    "POPULATE_COPIES",
    "available_memory",
    "cpu_quota",
    "flush",
    "flush_folder",
    "free_space",
    "identity",
    "is_cached",
    "long_path",
    "open_read",
    "open_reader",
    "open_write",
    "read_some",
    "replace",
    "set_mode",
    "set_owner",
    "write_some",
]

# From the kernel's headers; many builds of Python, conda's among them, have no names for these.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_MADV_POPULATE_READ = 22
_MAP_NORESERVE = 0x4000
_MLOCK_ONFAULT = 1
_SYNC_FILE_RANGE_WRITE = 2
_FS_IOC_FIEMAP = 0xC020660B
_FIEMAP_FLAG_SYNC = 1
_FIEMAP = struct.Struct("=QQIII4x")  # start, length, flags, extents found, capacity
_FIEMAP_EXTENT = struct.Struct("=QQQ32x")  # offset in the file, offset on the disk, length
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_EXTENTS_A_CALL = 512
_LOCKED_BYTE = 1 << 62  # beyond any data, because SMB mounts enforce locks on reads and writes

# By cgroup version: the files that hold a limit, and the lines of memory.stat that count what
# cannot be reclaimed. Shared memory is such, although the kernel counts it as page cache.
_MEMORY_LIMITS = {1: ("memory.limit_in_bytes",), 2: ("memory.max", "memory.high")}
_MEMORY_IN_USE = {1: ("total_rss", "total_shmem"), 2: ("anon", "shmem")}
# Together these hold the CPU time allowed in each period, then the period.
_CPU_QUOTA = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
_MEMINFO_UNIT = 1024
# A container sees only some levels of the tree, and a level without a limit says "max".
_NO_LIMIT = (OSError, ValueError)

_RWF_NOWAIT = 8
_TMPFS_MAGIC = 0x01021994
_STATFS_WORDS = 32  # more than struct statfs has; the first is the filesystem's type
_MAP_FAILED = ctypes.c_void_p(-1).value
_PAST_THE_END = 1 << 30  # further than any huge page that holds a file's last byte

_PROBED_BYTE = ctypes.c_char()  # never looked at, so threads can share it
_PROBE = (ctypes.c_size_t * 2)(ctypes.addressof(_PROBED_BYTE), 1)  # a struct iovec


def has_access_list(path: StrPath) -> bool:
    try:
        return bool(os.getxattr(path, "system.posix_acl_access"))
    except OSError:
        return False


def preallocate(fd: int, size: int) -> None:
    # Not posix_fallocate: where the filesystem has no support, glibc writes to every block.
    while size and posix.libc().fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        code = ctypes.get_errno()
        if code in posix.UNSUPPORTED:
            break
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    os.ftruncate(fd, size)


def start_writeback(fd: int, offset: int, size: int) -> None:
    if size:  # 0 would mean the rest of the file
        posix.libc().sync_file_range(
            fd, ctypes.c_int64(offset), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE
        )


def try_lock(fd: int, *, shared: bool = False) -> bool | None:
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    try:
        fcntl.fcntl(fd, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, _LOCKED_BYTE, 1, 0))
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True


def is_locked(fd: int) -> bool:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, _LOCKED_BYTE, 1, 0)
    try:
        return bool(_FLOCK.unpack(fcntl.fcntl(fd, _F_OFD_GETLK, query))[0] != fcntl.F_UNLCK)
    except OSError:
        return False


def count_extents(path: StrPath) -> int | None:
    try:
        with open(path, "rb") as file:
            return count_fragments(_extents(file.fileno()))
    except OSError:
        return None


def _extents(fd: int) -> Iterator[tuple[int, int]]:
    request = bytearray(_FIEMAP.size + _EXTENTS_A_CALL * _FIEMAP_EXTENT.size)
    start, size = 0, os.fstat(fd).st_size
    while start < size:
        _FIEMAP.pack_into(request, 0, start, size - start, _FIEMAP_FLAG_SYNC, 0, _EXTENTS_A_CALL)
        fcntl.ioctl(fd, _FS_IOC_FIEMAP, request)
        _, _, _, found, _ = _FIEMAP.unpack_from(request)
        if not found:
            return
        table = request[_FIEMAP.size :][: found * _FIEMAP_EXTENT.size]
        for in_file, on_disk, length in _FIEMAP_EXTENT.iter_unpack(table):
            yield on_disk, length
            start = in_file + length


def map_file(fd: int, size: int, *, offset: int = 0, copy_on_write: bool = False) -> mmap.mmap:
    if not copy_on_write:
        return posix.map_file(fd, size, offset=offset)
    # Without MAP_NORESERVE, a writable mapping larger than memory and swap is refused.
    return mmap.mmap(fd, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE, offset=offset)


def allocate(size: int, *, huge_pages: bool = True) -> mmap.mmap:
    memory = posix.allocate(size)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return memory


def prefer_huge_pages(view: memoryview) -> None:
    posix.call_on_pages("madvise", view, mmap.MADV_HUGEPAGE)


def populate(view: memoryview) -> None:
    if posix.call_on_pages("madvise", view, _MADV_POPULATE_READ) == errno.EINVAL:  # before 5.14
        posix.populate(view)


def is_rotational(fd: int) -> bool:
    device = os.fstat(fd).st_dev
    folder = f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"
    if os.path.basename(os.path.realpath(folder)).startswith(("vd", "xvd")):
        return False  # virtual disks claim to spin, whatever lies behind them
    for disk in (folder, f"{folder}/.."):  # a partition has no queue of its own
        with contextlib.suppress(OSError), open(f"{disk}/queue/rotational", "rb") as flag:
            return flag.read(1) == b"1"
    return False


def lock_memory(view: memoryview) -> None:
    # Plain mlock would give this process its own copy of every copy-on-write page, so a writable
    # view gets it only where the kernel has no mlock2.
    if view.readonly or posix.call_on_pages("mlock2", view, _MLOCK_ONFAULT):
        posix.lock_memory(view)
    else:
        bytes(view[:: mmap.PAGESIZE])  # reads each page, which locks it


def available_memory(root: Path = Path("/")) -> int:
    try:
        amounts = [int(_fields(root / "proc/meminfo")["MemAvailable:"]) * _MEMINFO_UNIT]
    except (OSError, KeyError):
        return posix.available_memory()
    for version, folder in _cgroups(root, "memory"):
        for name in _MEMORY_LIMITS[version]:
            with suppress(*_NO_LIMIT):
                limit, used = int((folder / name).read_text()), _fields(folder / "memory.stat")
                amounts.append(limit - sum(int(used.get(n, 0)) for n in _MEMORY_IN_USE[version]))
    return max(0, min(amounts))


def cpu_quota(root: Path = Path("/")) -> int | None:
    cores = []
    for version, folder in _cgroups(root, "cpu"):
        with suppress(*_NO_LIMIT):
            text = " ".join((folder / name).read_text() for name in _CPU_QUOTA[version])
            allowed, period = map(int, text.split())
            if allowed > 0:  # version 1 says -1 for no limit
                cores.append(math.ceil(allowed / period))
    return min(cores, default=None)


def _cgroups(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """Return the version and folder of this process's group, and of each group above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        # Version 2 has one tree. Version 1 mounts one for each list, such as "cpu,cpuacct".
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for mount in {controllers, controllers and controller}:
                for level in (group, *group.parents):
                    yield 1 if controllers else 2, root / "sys/fs/cgroup" / mount / level


def _fields(path: Path) -> dict[str, str]:
    return dict(line.split()[:2] for line in path.read_text().splitlines())


def is_cached(fd: int, offset: int) -> bool | None:
    if read := getattr(posix.libc(), "preadv2", None):  # musl has it only from 1.2.5
        count = read(fd, _PROBE, 1, ctypes.c_int64(offset), _RWF_NOWAIT)
        if count >= 0 or ctypes.get_errno() == errno.EAGAIN:
            return bool(count == 1)
    # overlayfs and tmpfs refuse such a read.
    if _is_on_tmpfs(fd):
        return True
    # To a caller that neither owns the file nor may write it, mincore calls every page resident,
    # even one that does not exist.
    is_resident = _in_core(fd, offset)
    return (
        None if is_resident and _in_core(fd, os.fstat(fd).st_size + _PAST_THE_END) else is_resident
    )


def _is_on_tmpfs(fd: int) -> bool:
    status = (ctypes.c_long * _STATFS_WORDS)()
    return not posix.libc().fstatfs(fd, status) and status[0] == _TMPFS_MAGIC


def _in_core(fd: int, offset: int) -> bool:
    libc, size = posix.libc(), ctypes.c_size_t(mmap.PAGESIZE)
    libc.mmap.restype = ctypes.c_void_p  # Python's mmap refuses to map past the end
    start = ctypes.c_int64(offset - offset % mmap.PAGESIZE)
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, start)
    if address == _MAP_FAILED:
        return False
    page, flags = ctypes.c_void_p(address), ctypes.c_ubyte()
    try:
        return not libc.mincore(page, size, ctypes.byref(flags)) and bool(flags.value & 1)
    finally:
        libc.munmap(page, size)
