"""Asking Linux whether a byte of a file is in the page cache."""

import ctypes
import errno
import mmap
import os

from . import posix

_RWF_NOWAIT = 8
_TMPFS_MAGIC = 0x01021994
_STATFS_WORDS = 32  # more than struct statfs has; the first is the filesystem's type
_MAP_FAILED = ctypes.c_void_p(-1).value
_PAST_THE_END = 1 << 30  # further than any huge page that holds a file's last byte

_PROBED_BYTE = ctypes.c_char()  # never looked at, so threads can share it
_PROBE = (ctypes.c_size_t * 2)(ctypes.addressof(_PROBED_BYTE), 1)  # a struct iovec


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
