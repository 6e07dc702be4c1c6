"""Keeping a converted copy of another format's file in the cache, so that it converts once."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import xxhash

from ...format.access import Access
from ...format.atomic import move_into_place, scratch_folder
from ...format.container import StrPath
from ...format.errors import FormatError
from ...native import system
from ..memory.file_bytes import MappedFile
from .cache import Cache

_VERSION = 1  # of the conversion; raising it retires every copy


@contextmanager
def cached_conversion(source: StrPath, build: Callable[[Path], object]) -> Iterator[Path]:
    """Give the path of the file that `build` makes of `source`, and keep it from eviction.

    The copy belongs to the source's path, size and times. OSError means that the cache cannot
    hold it, unless `build` raised it.
    """
    cache, status = Cache(), os.stat(source)
    identity = os.path.realpath(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    digest = xxhash.xxh3_128_hexdigest(ascii(identity).encode())
    key = cache.own_key(f"{digest}-converted-v{_VERSION}")

    def attempt() -> MappedFile | None:
        with suppress(OSError, FormatError):
            file = MappedFile(cache.path(key), "mmap", writable=False)
            system.try_lock(file.fd, shared=True)
            return file
        return None

    def write(path: str) -> None:
        with scratch_folder(Path(path), private=True) as folder:
            build(folder / "copy.bin")
            move_into_place(folder / "copy.bin", Path(path), access=Access.of(source).for_copy())

    with closing(attempt() or cache.add(key, status.st_size, write, attempt)):
        cache.note_use(key)
        yield Path(cache.path(key))
