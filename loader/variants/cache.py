"""The folder of variants, and of converted copies, that all processes share.

Readers hold a shared lock on an entry for as long as they use it, so that eviction passes it by.
Locks only save work. Entries are published atomically and checked when opened.
"""

import errno
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, TypeVar

from ...format.atomic import Access, kept_from_children, remove_debris
from ...format.checked import cache_folder, prune_records
from ...format.container import StrPath
from ...format.errors import FormatError
from ...format.inputs import parse_size
from ...format.validation import check_data
from ...native import system
from ..file_bytes import MappedFile
from ..model import VariantTensors
from ..prefetch import check_whole
from .variant import Variant

Opened = tuple[MappedFile, VariantTensors]
Entry = TypeVar("Entry")

DEFAULT_LIMIT = "128G"
_VARIANT_SUFFIX, _LOCK_SUFFIX = ".variant", ".lock"
# Nothing else in the folder is ever removed: the user may have pointed us at any folder.
_OUR_NAME = r"([0-9a-f]{32}-\w+-v[0-9]+(?:-\w+)*)\.(?:variant|lock)"
_OTHER_READERS = stat.S_IRGRP | stat.S_IROTH

_POLL_SECONDS = 0.02
_USE_RESOLUTION_SECONDS = 60  # spares a crowd of workers a write each
# A builder that takes longer than this, at a slow network mount's rate, is taken to be stuck.
_PATIENCE_SECONDS, _SLOWEST_BYTES_A_SECOND = 30, 5e6
_READ_AND_WRITE = 0o666


class Cached(NamedTuple):
    key: str
    path: str
    size: int
    last_used: float


def size_limit() -> int:
    try:
        return parse_size(os.environ.get("LLAMA_CONVERT_CACHE_SIZE") or DEFAULT_LIMIT)
    except ValueError as error:
        raise ValueError(f"LLAMA_CONVERT_CACHE_SIZE: {error}") from None


class Cache:
    def __init__(self, folder: StrPath | None = None) -> None:
        self.folder = cache_folder(folder)

    def fetch(
        self, variant: Variant, io: str, *, writable: bool, verify: bool, reads_ahead: bool
    ) -> Opened:
        """Open a variant, first building it if it is missing or damaged.

        OSError means that the cache cannot.
        """
        path = self.path(key := self.own_key(variant.key))

        def attempt() -> Opened | None:
            with suppress(OSError, FormatError), ExitStack() as opened:
                file = MappedFile(path, io, writable=writable, cache=self.folder)
                opened.callback(file.close)
                reordered = variant.locate(file.container)
                system.try_lock(file.fd, shared=True)  # the mapping keeps a duplicate of `fd` open
                allowed = variant.access_in(self.folder)
                if has_more_readers(file, allowed) and variant.built(file.container):
                    allowed.apply(file.fd)
                if verify:
                    file.fill(file.spans())
                    check_data(file.container)
                else:
                    check_whole(file, if_cold=reads_ahead)
                opened.pop_all()
                return file, reordered
            return None

        if opened := attempt():
            self.note_use(key)
            return opened
        plan = variant.plan()
        return self.add(key, plan.size, lambda path: variant.write(plan, path), attempt)

    def add(
        self, key: str, size: int, write: Callable[[str], None], attempt: Callable[[], Entry | None]
    ) -> Entry:
        """Make room for an entry, `write` it unless another process does, and open it."""
        if size > (limit := size_limit()):
            raise OSError(
                errno.EFBIG, f"{size:,} bytes exceed LLAMA_CONVERT_CACHE_SIZE ({limit:,})"
            )
        os.makedirs(self._usable_folder(), exist_ok=True)
        with turn_to_build(self._lock(key), self.path(key), size):
            if opened := attempt():
                return opened
            self.prune(limit - size)
            write(self.path(key))
            if opened := attempt():
                return opened
        raise OSError(errno.EIO, "the variant could not be read back")

    def own_key(self, key: str) -> str:
        """Return `key`, or one for this user alone if that entry is private to another."""
        path = self.path(key)
        if not os.access(path, os.R_OK) and os.path.exists(path) and hasattr(os, "getuid"):
            return f"{key}-user{os.getuid()}"
        return key

    def path(self, key: str) -> str:
        return os.path.join(self._usable_folder(), key + _VARIANT_SUFFIX)

    def note_use(self, key: str) -> None:
        note_use(self._lock(key))

    def contents(self) -> list[Cached]:
        """List the variants, the most recently used first."""
        found = []
        for key in self._keys():
            path = self.path(key)
            with suppress(OSError):  # only its lock is there
                status = os.stat(path)
                last_used = max(status.st_mtime, last_use(self._lock(key)))
                found.append(Cached(key, path, status.st_size, last_used))
        return sorted(found, key=lambda cached: cached.last_used, reverse=True)

    def prune(self, limit: int) -> list[Cached]:
        """Remove debris, then the least recently used idle variants until `limit` bytes remain."""
        remove_debris(self._usable_folder())
        if not limit:
            prune_records(self.folder, 0)
        contents = self.contents()
        for key in self._keys() - {cached.key for cached in contents}:
            self._remove_if_idle(key)
        total, removed = sum(cached.size for cached in contents), []
        for cached in reversed(contents):
            if total > limit and self._remove_if_idle(cached.key):
                total -= cached.size
                removed.append(cached)
        return removed

    def _usable_folder(self) -> str:
        if self.folder.partition(os.sep)[0] == "~":  # left unexpanded
            raise OSError(errno.ENOENT, "this user has no home folder")
        return self.folder

    def _lock(self, key: str) -> str:
        return os.path.join(self.folder, key + _LOCK_SUFFIX)

    def _keys(self) -> set[str]:
        folder = self._usable_folder()
        try:
            names = os.listdir(folder)
        except FileNotFoundError:
            return set()
        return {match[1] for name in names if (match := re.fullmatch(_OUR_NAME, name))}

    def _remove_if_idle(self, key: str) -> bool:
        present = list(filter(os.path.exists, (self.path(key), self._lock(key))))
        try:
            if any(map(is_in_use, present)):
                return False
            for path in present:
                os.unlink(path)
        except OSError:  # private to another user, or another process was quicker
            return not os.path.exists(self.path(key))
        return True


def has_more_readers(entry: MappedFile, allowed: Access) -> bool:
    """Return whether an entry's source was made more private after the entry was built."""
    return bool(os.fstat(entry.fd).st_mode & ~allowed.mode & _OTHER_READERS)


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
