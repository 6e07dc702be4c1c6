"""The system calls on Windows."""

import ctypes
import errno
import mmap
import msvcrt
import ntpath
import os
import shutil
import struct
import sys
import time
from collections.abc import Iterator
from ctypes.wintypes import DWORD

from . import win32
from .buffers import address_of, count_fragments, whole_pages

assert sys.platform == "win32"  # tells type checkers on other systems to skip the rest

StrPath = str | os.PathLike[str]

POPULATE_COPIES = False
CHARGES_COPY_ON_WRITE = True
_VERBATIM, _DEVICE, _NETWORK = "\\\\?\\", "\\\\.\\", "\\\\"
_LOCKED_BYTE = 1 << 62  # beyond any data, because Windows enforces locks on reads and writes
_IN_USE = (win32.ERROR_ACCESS_DENIED, win32.ERROR_SHARING_VIOLATION, win32.ERROR_USER_MAPPED_FILE)
# In seconds, about 15 in all: a virus scanner holds a new file until it has read it.
_REPLACE_PAUSES = (0.01, 0.05, 0.2, *[0.5] * 30)
_WORKING_SET_SLACK = 1 << 20  # for page tables, which count against the quota
_RETRIEVAL_HEADER = struct.Struct("=I4xq")  # extents found, first cluster in the file
_RETRIEVAL_EXTENT = struct.Struct("=qq")  # next cluster in the file, cluster on the disk
_EXTENTS_A_CALL = 512
_BASIC_INFO = struct.Struct("=24xq8x")  # the time of the last change, in units of 100 ns
_NS_FROM_1601_TO_1970 = 11_644_473_600 * 10**9


def long_path(path: StrPath) -> str:
    # Windows takes a prefixed path as it stands, so "..", "." and "/" are resolved first.
    absolute = ntpath.abspath(path)
    if absolute.startswith((_VERBATIM, _DEVICE)):
        return absolute
    if absolute.startswith(_NETWORK):
        return f"{_VERBATIM}UNC\\{absolute.removeprefix(_NETWORK)}"
    return _VERBATIM + absolute


def _last_error(path: StrPath | None = None) -> OSError:
    code = ctypes.get_last_error()
    return OSError(None, ctypes.FormatError(code).strip(), path and os.fspath(path), code)


def _open(path: StrPath, access: int, disposition: int, flags: int) -> int:
    # os.open cannot share deletion, so its files cannot be renamed or removed while open.
    handle = win32.CreateFile(
        long_path(path), access, win32.FILE_SHARE_ALL, None, disposition, flags, None
    )
    if handle == win32.INVALID_HANDLE_VALUE:
        raise _last_error(path)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def open_read(path: StrPath, *, uncached: bool = False) -> int:
    if os.path.isdir(path):  # Windows would only say that access is denied
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    flags = win32.FILE_FLAG_NO_BUFFERING if uncached else win32.FILE_ATTRIBUTE_NORMAL
    return _open(path, win32.GENERIC_READ, win32.OPEN_EXISTING, flags)


def open_reader(fd: int, *, uncached: bool = False) -> int:
    # Reads on one handle take turns, even if each gives its own offset.
    flags = win32.FILE_FLAG_NO_BUFFERING if uncached else 0
    handle = win32.ReOpenFile(
        msvcrt.get_osfhandle(fd), win32.GENERIC_READ, win32.FILE_SHARE_ALL, flags
    )
    if handle == win32.INVALID_HANDLE_VALUE:
        return fd
    other = msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    if os.path.sameopenfile(other, fd):  # Wine goes by the name, which may be another file's by now
        return other
    os.close(other)
    return fd


def open_write(path: StrPath, *, create: bool, mode: int = 0o666) -> int:
    access = win32.GENERIC_READ | win32.GENERIC_WRITE
    disposition = win32.CREATE_NEW if create else win32.OPEN_EXISTING
    return _open(path, access, disposition, win32.FILE_ATTRIBUTE_NORMAL)


def set_mode(fd: int, mode: int) -> None:
    """A file inherits its folder's access list."""


def set_owner(fd: int, owner: int, group: int) -> None:
    """A file inherits its folder's access list."""


def has_access_list(path: StrPath) -> bool:
    return False


def identity(fd: int) -> tuple[int, int, int, int, int]:
    # Python's st_ctime is the time of creation here.
    status, info = os.fstat(fd), ctypes.create_string_buffer(_BASIC_INFO.size)
    changed = status.st_mtime_ns
    if win32.GetFileInformation(msvcrt.get_osfhandle(fd), win32.FILE_BASIC_INFO, info, len(info)):
        (ticks,) = _BASIC_INFO.unpack(info.raw)
        changed = ticks * 100 - _NS_FROM_1601_TO_1970 if ticks else changed  # FAT keeps none
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed


def free_space(folder: StrPath) -> int | None:
    usage = shutil.disk_usage(long_path(folder))
    return usage.free if usage.total else None


def read_some(fd: int, view: memoryview, offset: int) -> int:
    if view.readonly:
        raise TypeError("cannot read into a read-only buffer")
    done, position = DWORD(), win32.Overlapped(offset=offset)
    succeeded = win32.ReadFile(
        msvcrt.get_osfhandle(fd), address_of(view), len(view), done, position
    )
    if not succeeded and ctypes.get_last_error() != win32.ERROR_HANDLE_EOF:
        raise _last_error()
    return done.value


def write_some(fd: int, view: memoryview, offset: int) -> int:
    done, position = DWORD(), win32.Overlapped(offset=offset)
    if not win32.WriteFile(msvcrt.get_osfhandle(fd), address_of(view), len(view), done, position):
        raise _last_error()
    return done.value


def preallocate(fd: int, size: int) -> None:
    handle, length = msvcrt.get_osfhandle(fd), ctypes.c_int64(size)
    value = ctypes.byref(length), ctypes.sizeof(length)
    reserved = win32.SetFileInformation(handle, win32.FILE_ALLOCATION_INFO, *value)
    if not reserved and ctypes.get_last_error() == win32.ERROR_DISK_FULL:
        raise _last_error()
    if not win32.SetFileInformation(handle, win32.FILE_END_OF_FILE_INFO, *value):
        raise _last_error()


def start_writeback(fd: int, offset: int, size: int) -> None:
    """The lazy writer needs no hint."""


def flush(fd: int) -> None:
    os.fsync(fd)


def flush_folder(path: StrPath) -> None:
    """NTFS journals a rename itself."""


def replace(source: StrPath, target: StrPath) -> None:
    pauses = iter(_REPLACE_PAUSES)
    while True:
        try:
            return os.replace(long_path(source), long_path(target))
        except OSError as error:
            error.filename, error.filename2 = os.fspath(source), os.fspath(target)
            if error.winerror not in _IN_USE or os.path.isdir(long_path(target)):
                raise
            if (pause := next(pauses, None)) is not None:
                time.sleep(pause)
                continue
            problem = (
                "Windows cannot replace a file that is mapped, open or read-only; "
                "stop the programs that have it loaded, or write to another name"
                if os.path.exists(long_path(target))
                else "another program, such as a virus scanner, keeps the new file open; "
                "exempt this folder from it, or write elsewhere"
            )
            raise PermissionError(errno.EACCES, problem, os.fspath(target)) from error


def try_lock(fd: int, *, shared: bool = False) -> bool | None:
    flags = win32.LOCKFILE_FAIL_IMMEDIATELY | (0 if shared else win32.LOCKFILE_EXCLUSIVE_LOCK)
    position = win32.Overlapped(offset=_LOCKED_BYTE)
    if win32.LockFile(msvcrt.get_osfhandle(fd), flags, 0, 1, 0, position):
        return True
    return False if ctypes.get_last_error() == win32.ERROR_LOCK_VIOLATION else None


def is_locked(fd: int) -> bool:
    return try_lock(fd) is False


def count_extents(path: StrPath) -> int | None:
    try:
        with open(path, "rb") as file:
            # Wine answers the request without listing any extent.
            return count_fragments(_extents(msvcrt.get_osfhandle(file.fileno()))) or None
    except OSError:
        return None


def _extents(handle: int) -> Iterator[tuple[int, int]]:
    answer = ctypes.create_string_buffer(
        _RETRIEVAL_HEADER.size + _EXTENTS_A_CALL * _RETRIEVAL_EXTENT.size
    )
    cluster, finished = 0, False
    while not finished:
        start = ctypes.c_int64(cluster)
        finished = win32.DeviceIoControl(
            handle,
            win32.FSCTL_GET_RETRIEVAL_POINTERS,
            *(ctypes.byref(start), ctypes.sizeof(start), answer, len(answer), DWORD(), None),
        )
        if not finished and ctypes.get_last_error() != win32.ERROR_MORE_DATA:
            raise _last_error()
        found, cluster = _RETRIEVAL_HEADER.unpack_from(answer)
        table = answer.raw[_RETRIEVAL_HEADER.size :][: found * _RETRIEVAL_EXTENT.size]
        for next_cluster, on_disk in _RETRIEVAL_EXTENT.iter_unpack(table):
            if on_disk >= 0 and next_cluster > cluster:  # a hole lies at -1
                yield on_disk, next_cluster - cluster
            cluster = next_cluster


def map_file(fd: int, size: int, *, offset: int = 0, copy_on_write: bool = False) -> mmap.mmap:
    access = mmap.ACCESS_COPY if copy_on_write else mmap.ACCESS_READ
    return mmap.mmap(fd, size, access=access, offset=offset)


def allocate(size: int, *, huge_pages: bool = True) -> mmap.mmap:
    return mmap.mmap(-1, max(size, 1))


def prefer_huge_pages(view: memoryview) -> None:
    """Windows gives files no large pages."""


def populate(view: memoryview) -> None:
    pages = win32.MemoryRange(*whole_pages(view))
    win32.PrefetchVirtualMemory(win32.GetCurrentProcess(), 1, pages, 0)


def is_cached(fd: int, offset: int) -> bool | None:
    return None


def is_rotational(fd: int) -> bool:
    return False


def available_memory() -> int:
    status = win32.MemoryStatus(length=ctypes.sizeof(win32.MemoryStatus))
    if not win32.GlobalMemoryStatus(status):
        raise _last_error()
    return int(status.available_physical)


def cpu_quota() -> int | None:
    return None


def lock_memory(view: memoryview) -> None:
    address, size = whole_pages(view)
    # A process may lock no more than its minimum working set.
    process, growth = win32.GetCurrentProcess(), size + _WORKING_SET_SLACK
    least, most = ctypes.c_size_t(), ctypes.c_size_t()
    if win32.GetWorkingSetSize(process, least, most):
        win32.SetWorkingSetSize(process, least.value + growth, most.value + growth)
    if not win32.VirtualLock(address, size):
        raise OSError(
            errno.ENOMEM,
            f"{_last_error().strerror} The limit is the minimum working set: "
            'free some memory, or grant "Increase a process working set"',
        )
