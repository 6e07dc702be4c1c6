"""The folder of variants, and of converted copies, that all processes share.

Readers hold a shared lock on an entry for as long as they use it, so that eviction passes it by.
Locks only save work. Entries are published atomically and checked when opened.
"""

import errno
import os
import re
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple, TypeVar

from ...format.access import Access
from ...format.atomic import remove_debris
from ...format.checked import cache_folder, prune_records
from ...format.container import StrPath
from ...format.errors import FormatError
from ...format.validation import check_data
from ...native import system
from ..memory.file_bytes import MappedFile
from ..memory.prefetch import check_whole
from ..memory.sizes import parse_size
from ..views import VariantTensors
from . import locks
from .variant import Variant

Opened = tuple[MappedFile, VariantTensors]
Entry = TypeVar("Entry")

DEFAULT_LIMIT = "128G"
_VARIANT_SUFFIX, _LOCK_SUFFIX = ".variant", ".lock"
# Nothing else in the folder is ever removed: the user may have pointed us at any folder.
_OUR_NAME = r"([0-9a-f]{32}-\w+-v[0-9]+(?:-\w+)*)\.(?:variant|lock)"
_OTHER_READERS = stat.S_IRGRP | stat.S_IROTH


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
        with locks.turn_to_build(self._lock(key), self.path(key), size):
            if opened := attempt():
                return opened
            self.prune(limit - size)
            write(self.path(key))
            if opened := attempt():
                return opened
        raise OSError(errno.EIO, "the variant could not be read back")

    def own_key(self, key: str) -> str:
        """Give `key`, or one for this user alone if that entry is private to another."""
        path = self.path(key)
        if not os.access(path, os.R_OK) and os.path.exists(path) and hasattr(os, "getuid"):
            return f"{key}-user{os.getuid()}"
        return key

    def path(self, key: str) -> str:
        return os.path.join(self._usable_folder(), key + _VARIANT_SUFFIX)

    def note_use(self, key: str) -> None:
        locks.note_use(self._lock(key))

    def contents(self) -> list[Cached]:
        """List the variants, the most recently used first."""
        found = []
        for key in self._keys():
            path = self.path(key)
            with suppress(OSError):  # only its lock is there
                status = os.stat(path)
                last_used = max(status.st_mtime, locks.last_use(self._lock(key)))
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
            if any(map(locks.is_in_use, present)):
                return False
            for path in present:
                os.unlink(path)
        except OSError:  # private to another user, or another process was quicker
            return not os.path.exists(self.path(key))
        return True


def has_more_readers(entry: MappedFile, allowed: Access) -> bool:
    """Return whether an entry's source was made more private after the entry was built."""
    return bool(os.fstat(entry.fd).st_mode & ~allowed.mode & _OTHER_READERS)
