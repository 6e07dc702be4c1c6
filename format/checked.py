"""Remembering which files have been checked, so that each is checked once.

A record is an empty file in the cache folder. Its name is a digest of the checked file's identity
and header, so it shows no path, and it stops matching as soon as the file changes.
"""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from xxhash import xxh3_128_hexdigest

from ..native import system
from .header import HEADER_BYTES, MAGIC

WHOLE, DENSE = "", "-dense"  # what a record covers: every tensor, or all but the experts
MOST_RECORDS = 1024  # beyond this the oldest go, which costs their files one more check
_OUR_NAME = re.compile(r"[0-9a-f]{32}(-dense)?\.checked")
_SECOND_NS = 10**9
# How long a filesystem can go on giving writes the same time: a tick of the kernel's clock or,
# where times are whole seconds, FAT's two seconds.
_TICK_NS, _COARSE_TICK_NS = _SECOND_NS // 50, 2 * _SECOND_NS
_WORTH_A_TICK_BYTES = 8 << 20  # a smaller file is checked again sooner than a tick passes

_unwritten: set[str] = set()  # records that last only as long as this process
_private_cache: ContextVar[str | None] = ContextVar("private_cache", default=None)


def cache_folder(given: str | os.PathLike[str] | None = None) -> str:
    """Return the cache's folder. It starts with "~" if it needs a home and the user has none."""
    given = given or _private_cache.get() or os.environ.get("LLAMA_CONVERT_CACHE")
    return os.path.expanduser(given or _default_folder())


@contextmanager
def caching_in(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Keep what this thread caches in the block out of the user's cache."""
    token = _private_cache.set(os.fspath(folder))
    try:
        yield
    finally:
        _private_cache.reset(token)


def _default_folder() -> str:
    # Importing platformdirs for this would take as long as fifty loads.
    if sys.platform == "win32":
        local = os.environ.get("LOCALAPPDATA") or os.path.join("~", "AppData", "Local")
        return os.path.join(local, "llama-convert", "Cache")
    if not os.path.isabs(caches := os.environ.get("XDG_CACHE_HOME", "")):
        caches = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return f"{caches}/llama-convert"


class Record:
    """The record that would mark an open file, in its present state, as checked."""

    def __init__(self, fd: int, header: bytes, folder: str, *, in_memory: bool = False) -> None:
        self._identity = system.identity(fd)
        self._folder, self._in_memory = folder, in_memory
        digest = xxh3_128_hexdigest(b"%d %d %d %d %d" % self._identity + header)
        self._stem = f"{folder}{os.sep}{digest}"

    def exists(self, scope: str = WHOLE) -> bool:
        path = f"{self._stem}{scope}.checked"
        found = path in _unwritten or os.access(path, os.F_OK)
        return found or (scope != WHOLE and self.exists())

    def is_settled(self) -> bool:
        """Return whether any write from now on would change the identity. Ask before checking.

        A write in the same tick as the one before it leaves the file's times as they were.
        """
        _, _, size, modified, changed = self._identity
        age = abs(time.time_ns() - max(modified, changed))
        if not changed % _SECOND_NS:
            return age > _COARSE_TICK_NS + _TICK_NS
        if age < _TICK_NS and size > _WORTH_A_TICK_BYTES:
            time.sleep(_TICK_NS / _SECOND_NS)
            return True
        return age >= _TICK_NS

    def keep(self, scope: str = WHOLE) -> None:
        path = f"{self._stem}{scope}.checked"
        if not self._in_memory and self._folder.partition(os.sep)[0] != "~":
            with suppress(OSError):  # the folder is read-only, or another process was quicker
                os.makedirs(self._folder, exist_ok=True)
                os.close(system.open_write(path, create=True))
                prune_records(self._folder, MOST_RECORDS)
        if not os.access(path, os.F_OK):
            _unwritten.add(path)

    def drop(self) -> None:
        for scope in (WHOLE, DENSE):
            _unwritten.discard(path := f"{self._stem}{scope}.checked")
            with suppress(OSError):
                os.unlink(path)


@contextmanager
def vouching(fd: int, path: str | os.PathLike[str], folder: str | None) -> Iterator[None]:
    """Record a file of our format that this process wrote, once the block has renamed it.

    Its mtime is first set back by the smallest step that the filesystem has. A later write then
    changes it, even in the same tick. Without a `folder`, nothing is recorded.
    """
    header, stamp = bytearray(HEADER_BYTES), None
    with suppress(OSError):
        if folder and system.read_at(fd, header, 0) and header.startswith(MAGIC):
            status = os.fstat(fd)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns - 1))
            if (earlier := os.fstat(fd).st_mtime_ns) < status.st_mtime_ns:
                stamp = earlier
    yield
    if folder and stamp is not None:
        with suppress(OSError):
            record = Record(fd, bytes(header), folder)
            if os.fstat(fd).st_mtime_ns == stamp:
                record.keep()


def prune_records(folder: str, most: int) -> None:
    """Where there are more than `most` records, remove the oldest, down to half as many."""
    with suppress(OSError), os.scandir(folder) as entries:
        records = [entry for entry in entries if _OUR_NAME.fullmatch(entry.name)]
        if len(records) > most:
            records.sort(key=lambda entry: entry.stat().st_mtime_ns, reverse=True)
            for record in records[most // 2 :]:
                with suppress(OSError):  # another user's, in a sticky folder
                    os.unlink(record)
