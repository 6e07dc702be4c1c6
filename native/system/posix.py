"""The calls that Linux, macOS and other Unix systems share."""

import ctypes
import errno
import fcntl
import functools
import mmap
import os
import resource
import shutil

from .buffers import whole_pages

StrPath = str | os.PathLike[str]

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY})
POPULATE_COPIES = False
CHARGES_COPY_ON_WRITE = False
_READ_AHEAD_STEP = 128 << 10  # Linux cuts MADV_WILLNEED off at the device's limit, often this


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call_on_pages(function: str, view: memoryview, *arguments: int) -> int:
    """Return the errno, or 0, of a libc call. Unlike mmap's own methods, it releases the GIL."""
    address, size = whole_pages(view)
    failed = getattr(libc(), function)(ctypes.c_void_p(address), ctypes.c_size_t(size), *arguments)
    return ctypes.get_errno() if failed else 0


def open_read(path: StrPath, *, uncached: bool = False) -> int:
    # Without O_NONBLOCK, opening a FIFO waits for a writer. Regular files ignore the flag.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK | (os.O_DIRECT if uncached else 0))


def open_reader(fd: int, *, uncached: bool = False) -> int:
    return fd


def open_write(path: StrPath, *, create: bool, mode: int = 0o666) -> int:
    return os.open(path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0), mode)


def set_mode(fd: int, mode: int) -> None:
    os.fchmod(fd, mode)


def set_owner(fd: int, owner: int, group: int) -> None:
    os.fchown(fd, owner, group)


def has_access_list(path: StrPath) -> bool:
    return False


def identity(fd: int) -> tuple[int, int, int, int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def long_path(path: StrPath) -> str:
    return os.fspath(path)


def free_space(folder: StrPath) -> int | None:
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else None  # some network filesystems report no sizes at all


def read_some(fd: int, view: memoryview, offset: int) -> int:
    return os.preadv(fd, [view], offset)


def write_some(fd: int, view: memoryview, offset: int) -> int:
    return os.pwrite(fd, view, offset)


def preallocate(fd: int, size: int) -> None:
    os.ftruncate(fd, size)


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Only Linux takes this hint."""


def flush(fd: int) -> None:
    os.fsync(fd)


def flush_folder(path: StrPath) -> None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except PermissionError:  # a drop box: it can be written but not opened
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(fd)


def replace(source: StrPath, target: StrPath) -> None:
    os.replace(source, target)


def try_lock(fd: int, *, shared: bool = False) -> bool | None:
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def is_locked(fd: int) -> bool:
    return try_lock(fd) is False


def count_extents(path: StrPath) -> int | None:
    return None


def map_file(fd: int, size: int, *, offset: int = 0, copy_on_write: bool = False) -> mmap.mmap:
    access = mmap.ACCESS_COPY if copy_on_write else mmap.ACCESS_READ
    return mmap.mmap(fd, size, access=access, offset=offset)


def allocate(size: int, *, huge_pages: bool = True) -> mmap.mmap:
    return mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)


def prefer_huge_pages(view: memoryview) -> None:
    """Only Linux takes this hint."""


def populate(view: memoryview) -> None:
    for start in range(0, len(view), _READ_AHEAD_STEP):
        call_on_pages("madvise", view[start : start + _READ_AHEAD_STEP], mmap.MADV_WILLNEED)


def is_cached(fd: int, offset: int) -> bool | None:
    return None


def is_rotational(fd: int) -> bool:
    return False


def available_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def cpu_quota() -> int | None:
    return None


def lock_memory(view: memoryview) -> None:
    if code := call_on_pages("mlock", view):
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        shown = "unlimited" if limit == resource.RLIM_INFINITY else f"{limit:,} bytes"
        raise OSError(
            code,
            f"{os.strerror(code)}; RLIMIT_MEMLOCK is {shown}: raise it with `ulimit -l`, "
            "systemd's LimitMEMLOCK or Docker's --ulimit memlock",
        )
