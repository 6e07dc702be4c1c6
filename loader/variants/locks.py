"""The empty file that lies beside each entry of the cache.

Whoever builds the entry holds a lock on it. Its mtime records the entry's last use: touching the
entry itself would drop that from other NFS clients' page caches.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ...format.access import Access
from ...format.atomic import kept_from_children
from ...native import system

_POLL_SECONDS = 0.02
_USE_RESOLUTION_SECONDS = 60  # spares a crowd of workers a write each
# A builder that takes longer than this, at a slow network mount's rate, is taken to be stuck.
_PATIENCE_SECONDS, _SLOWEST_BYTES_A_SECOND = 30, 5e6
_READ_AND_WRITE = 0o666


def last_use(lock: str) -> float:
    try:
        return os.stat(lock).st_mtime
    except OSError:
        return 0


def note_use(lock: str) -> None:
    if time.time() - last_use(lock) > _USE_RESOLUTION_SECONDS:
        with suppress(OSError):  # a read-only cache still serves what it has
            os.close(_open(lock))
            os.utime(lock)


def is_in_use(path: str) -> bool:
    """Whether a builder or a reader holds a lock on a file."""
    fd = system.open_read(path)
    try:
        return system.is_locked(fd)
    finally:
        os.close(fd)


@contextmanager
def turn_to_build(lock: str, entry: str, size: int) -> Iterator[None]:
    """Wait until nobody else is building `entry`, and keep others waiting."""
    deadline = time.monotonic() + _PATIENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND
    with ExitStack() as stack:
        with suppress(OSError):  # locks only save work, so go on without
            fd = _open(lock)
            stack.enter_context(kept_from_children(fd))
            # A builder may have overtaken one that is stuck, so watch for the result too.
            before, published = _identity(entry), False
            while system.try_lock(fd) is False and not published:
                published = _identity(entry) != before or time.monotonic() > deadline
                time.sleep(_POLL_SECONDS)
        yield


def _open(lock: str) -> int:
    with suppress(FileExistsError):
        return _create(lock)
    try:
        return system.open_write(lock, create=False)
    except PermissionError:  # made before the folder was shared
        if is_in_use(lock):
            raise
        os.unlink(lock)
        return _create(lock)


def _create(lock: str) -> int:
    """Make a lock file that anyone who may write its folder can take."""
    folder = Access.of(os.path.dirname(lock))
    fd = system.open_write(lock, create=True)
    folder._replace(mode=folder.mode & _READ_AND_WRITE).apply(fd)
    return fd


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
