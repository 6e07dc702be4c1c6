"""The system calls on macOS, as xnu's sys/fcntl.h and fcntl(2) document them."""

import errno
import fcntl
import os
import struct
import sys
from collections.abc import Iterator

from . import posix
from .buffers import count_fragments
from .posix import (
    CHARGES_COPY_ON_WRITE,
    StrPath,
    allocate,
    available_memory,
    cpu_quota,
    flush_folder,
    has_access_list,
    identity,
    is_cached,
    is_locked,
    is_rotational,
    lock_memory,
    long_path,
    map_file,
    open_reader,
    open_write,
    populate,
    prefer_huge_pages,
    read_some,
    replace,
    set_mode,
    set_owner,
    start_writeback,
    try_lock,
    write_some,
)

__all__ = [
    "CHARGES_COPY_ON_WRITE",
    "allocate",
    "available_memory",
    "cpu_quota",
    "flush_folder",
    "has_access_list",
    "identity",
    "is_cached",
    "is_locked",
    "is_rotational",
    "lock_memory",
    "long_path",
    "map_file",
    "open_reader",
    "open_write",
    "populate",
    "prefer_huge_pages",
    "read_some",
    "replace",
    "set_mode",
    "set_owner",
    "start_writeback",
    "try_lock",
    "write_some",
]

# From macOS 15.4, MADV_WILLNEED write-faults a writable mapping (xnu's vm_map_willneed).
POPULATE_COPIES = True

_F_PREALLOCATE = 42
_F_NOCACHE = 48
_F_FULLFSYNC = 51
_F_LOG2PHYS_EXT = 65
_F_ALLOCATECONTIG = 2
_F_ALLOCATEALL = 4
_F_PEOFPOSMODE = 3  # count from the end of what is already allocated
_FSTORE = struct.Struct("=Iiqqq")  # flags, mode, offset, length, bytes allocated
_LOG2PHYS = struct.Struct("=Iqq")  # flags, length, offset; packed to 4 bytes


def open_read(path: StrPath, *, uncached: bool = False) -> int:
    fd = posix.open_read(path)
    if uncached:
        try:
            fcntl.fcntl(fd, _F_NOCACHE, 1)
        except OSError:
            os.close(fd)
            raise
    return fd


def free_space(folder: StrPath) -> int | None:
    # Older Pythons call statvfs, whose block counts wrap at 32 bits (python/cpython#87804).
    # `preallocate` still finds a full disk.
    return posix.free_space(folder) if sys.version_info >= (3, 13) else None


def preallocate(fd: int, size: int) -> None:
    missing = size - os.fstat(fd).st_size
    if missing > 0:
        try:
            _reserve(fd, missing, _F_ALLOCATECONTIG | _F_ALLOCATEALL)
        except OSError:  # no single free region is that large
            try:
                _reserve(fd, missing, _F_ALLOCATEALL)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
    os.ftruncate(fd, size)


def _reserve(fd: int, size: int, flags: int) -> None:
    fcntl.fcntl(fd, _F_PREALLOCATE, _FSTORE.pack(flags, _F_PEOFPOSMODE, 0, size, 0))


def flush(fd: int) -> None:
    try:
        fcntl.fcntl(fd, _F_FULLFSYNC)  # fsync alone stops at the drive's cache
    except OSError as error:
        if error.errno not in posix.UNSUPPORTED:
            raise
        os.fsync(fd)


def count_extents(path: StrPath) -> int | None:
    try:
        with open(path, "rb") as file:
            return count_fragments(_extents(file.fileno()))
    except OSError:
        return None


def _extents(fd: int) -> Iterator[tuple[int, int]]:
    start, size = 0, os.fstat(fd).st_size
    while start < size:
        answer = fcntl.fcntl(fd, _F_LOG2PHYS_EXT, _LOG2PHYS.pack(0, size - start, start))
        _, length, on_disk = _LOG2PHYS.unpack(answer)
        if length <= 0:
            return
        yield on_disk, length
        start += length
