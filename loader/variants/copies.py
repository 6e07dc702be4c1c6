"""Keeping a converted copy of another format's file in the cache, so that it converts once."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import xxhash

from ...format.access import Access
from ...format.atomic import move_into_place, scratch_folder
from ...format.container import StrPath
from ...format.errors import FormatError
from ...format.validation import check_attachments
from ...native import system
from ..memory.file_bytes import MappedFile
from ..memory.prefetch import check_whole
from .cache import Cache, has_more_readers

_VERSION = 1  # of the conversion; raising it retires every copy


@contextmanager
def cached_conversion(source: StrPath, build: Callable[[Path], object]) -> Iterator[Path]:
    """Give the path of the file that `build` makes of `source`, and keep it from eviction.

    The copy belongs to the source's path, size and times. A damaged one is built again. OSError
    means that the cache cannot hold it, unless `build` raised it.
    """
    cache, status = Cache(), os.stat(source)
    identity = os.path.realpath(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    digest = xxhash.xxh3_128_hexdigest(ascii(identity).encode())
    key = cache.own_key(f"{digest}-converted-v{_VERSION}")
    access = Access.of(source).for_copy().as_private_as(source, cache.folder)

    def attempt() -> MappedFile | None:
        with suppress(OSError, FormatError), ExitStack() as opened:
            file = MappedFile(cache.path(key), "mmap", writable=False)
            opened.callback(file.close)
            system.try_lock(file.fd, shared=True)
            if has_more_readers(file, access):
                access.apply(file.fd)
            check_whole(file, if_cold=True)
            check_attachments(file.container)
            opened.pop_all()
            return file
        return None

    def write(path: str) -> None:
        with scratch_folder(Path(path), private=True) as folder:
            build(folder / "copy.bin")
            move_into_place(folder / "copy.bin", Path(path), access=access, record_in=cache.folder)

    with closing(attempt() or cache.add(key, status.st_size, write, attempt)):
        cache.note_use(key)
        yield Path(cache.path(key))
