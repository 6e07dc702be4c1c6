"""Linux."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator

from . import posix
from .extents import count_fragments
from .linux_limits import available_memory, cpu_quota
from .linux_residency import is_cached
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
