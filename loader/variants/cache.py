"""The folder of variants that all processes share.

Beside each variant lies an empty lock file. Its builder holds that, and its mtime records the
last use: touching the variant itself would drop it from other NFS clients' page caches. Readers
hold a shared lock on the variant for as long as it is mapped, so that eviction passes it by.
Locks only save work. Variants are published atomically and checked when opened.
"""

import errno
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from ...format.atomic import remove_debris
from ...format.container import StrPath
from ...format.errors import FormatError
from ...format.validation import check_data
from ...native import system
from ..memory.file_bytes import MappedFile
from ..memory.sizes import parse_size
from ..views import VariantTensors
from .variant import Variant

Opened = tuple[MappedFile, VariantTensors]

DEFAULT_LIMIT = "128G"
_VARIANT_SUFFIX, _LOCK_SUFFIX = ".variant", ".lock"
# Nothing else in the folder is ever removed: the user may have pointed us at any folder.
_OUR_NAME = r"([0-9a-f]{32}-\w+-v[0-9]+(?:-dense)?)\.(?:variant|lock)"
_POLL_SECONDS = 0.02
_USE_RESOLUTION_SECONDS = 60  # spares a crowd of workers a write each
# A builder that takes longer than this, at a slow network mount's rate, is taken to be stuck.
_PATIENCE_SECONDS, _SLOWEST_BYTES_A_SECOND = 30, 5e6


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
        folder = folder or os.environ.get("LLAMA_CONVERT_CACHE")
        if not folder:
            import platformdirs

            folder = platformdirs.user_cache_dir("llama-convert", appauthor=False)
        self.folder = os.path.expanduser(folder)

    def fetch(self, variant: Variant, io: str, *, writable: bool, verify: bool) -> Opened:
        """Open a variant, first building it if need be. OSError means that the cache cannot."""
        path = self._path(variant.key, _VARIANT_SUFFIX)

        def attempt() -> Opened | None:
            return _open_if_sound(path, variant, io, writable, verify)

        if opened := attempt():
            self._note_use(variant.key)
            return opened
        plan, limit = variant.plan(), size_limit()
        if plan.size > limit:
            raise OSError(
                errno.EFBIG, f"{plan.size:,} bytes exceed LLAMA_CONVERT_CACHE_SIZE ({limit:,})"
            )
        os.makedirs(self.folder, exist_ok=True)
        with self._turn_to_build(variant.key, plan.size):
            if opened := attempt():
                return opened
            self.prune(limit - plan.size)
            variant.write(plan, path)
            if opened := attempt():
                return opened
        raise OSError(errno.EIO, "the variant could not be read back")

    def contents(self) -> list[Cached]:
        """List the variants, the most recently used first."""
        found = []
        for key in self._keys():
            path = self._path(key, _VARIANT_SUFFIX)
            with suppress(OSError):  # only its lock is there
                status = os.stat(path)
                last_used = max(status.st_mtime, self._lock_time(key))
                found.append(Cached(key, path, status.st_size, last_used))
        return sorted(found, key=lambda cached: cached.last_used, reverse=True)

    def prune(self, limit: int) -> list[Cached]:
        """Remove debris, then the least recently used idle variants until `limit` bytes remain."""
        remove_debris(self.folder)
        contents = self.contents()
        for key in self._keys() - {cached.key for cached in contents}:
            self._remove_if_idle(key)
        total, removed = sum(cached.size for cached in contents), []
        for cached in reversed(contents):
            if total > limit and self._remove_if_idle(cached.key):
                total -= cached.size
                removed.append(cached)
        return removed

    def _path(self, key: str, suffix: str) -> str:
        return os.path.join(self.folder, key + suffix)

    def _keys(self) -> set[str]:
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return set()
        return {match[1] for name in names if (match := re.fullmatch(_OUR_NAME, name))}

    def _lock_time(self, key: str) -> float:
        try:
            return os.stat(self._path(key, _LOCK_SUFFIX)).st_mtime
        except OSError:
            return 0

    def _note_use(self, key: str) -> None:
        if time.time() - self._lock_time(key) > _USE_RESOLUTION_SECONDS:
            with suppress(OSError):  # a read-only cache still serves what it has
                os.close(self._open_lock(key))
                os.utime(self._path(key, _LOCK_SUFFIX))

    def _open_lock(self, key: str) -> int:
        path = self._path(key, _LOCK_SUFFIX)
        try:
            return system.open_write(path, create=True)
        except FileExistsError:
            return system.open_write(path, create=False)

    @contextmanager
    def _turn_to_build(self, key: str, size: int) -> Iterator[None]:
        """Wait until nobody else is building this variant, and keep others waiting."""
        path = self._path(key, _VARIANT_SUFFIX)
        deadline = time.monotonic() + _PATIENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND
        with ExitStack() as stack:
            with suppress(OSError):  # another user's lock, perhaps: go on without
                fd = self._open_lock(key)
                stack.callback(os.close, fd)
                # A child forked during the build keeps the lock, so watch for the result too.
                before, published = _identity(path), False
                while system.try_lock(fd) is False and not published:
                    published = _identity(path) != before or time.monotonic() > deadline
                    time.sleep(_POLL_SECONDS)
            yield

    def _remove_if_idle(self, key: str) -> bool:
        paths = [self._path(key, suffix) for suffix in (_VARIANT_SUFFIX, _LOCK_SUFFIX)]
        present = list(filter(os.path.exists, paths))
        try:
            with ExitStack() as stack:
                for path in present:
                    fd = system.open_write(path, create=False)
                    stack.callback(os.close, fd)
                    if system.try_lock(fd) is False:
                        return False
                for path in present:
                    os.unlink(path)
        except OSError:  # another user's, or another process was quicker
            return not os.path.exists(paths[0])
        return True


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _open_if_sound(
    path: str, variant: Variant, io: str, writable: bool, verify: bool
) -> Opened | None:
    with suppress(OSError, FormatError):
        image = MappedFile(path, io, writable=writable)
        try:
            moved = variant.locate(image.container)
            system.try_lock(image.fd, shared=True)  # the mapping keeps a duplicate of `fd` open
            if verify:
                image.fill(image.spans())
                check_data(image.container)
        except BaseException:
            image.close()
            raise
        return image, moved
    return None
