"""Publishing a file whole or not at all.

Work goes into a hidden partial file beside the target, which its writer keeps locked. The lock
dies with the writer, so the next one can tell debris from work in progress and remove it.
"""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..native import system
from .access import OWNER_ONLY, PUBLIC, Access
from .checked import vouching
from .container import StrPath

PARTIAL_SUFFIX = ".llama-partial"
_FOLDER_SUFFIX = ".d"
_NAME_CHARACTERS = 40  # of the target's name; at 4 bytes each, the whole stays under 255
_UNLOCKABLE_DEBRIS_SECONDS = 24 * 3600  # without locks, only age tells that a writer is gone


class Partial(NamedTuple):
    path: Path
    fd: int


@contextmanager
def publishing(
    target: StrPath,
    size: int,
    *,
    access: Access | None = None,
    limit: Access = PUBLIC,
    record_in: str | None = None,
) -> Iterator[Partial]:
    """Give a zeroed, preallocated file that durably replaces `target` if the block succeeds.

    From its first byte it has `access`, or else that of the file which it replaces, but no
    reader that `limit` lacks. If it is of our format, it is recorded as checked in the cache folder
    `record_in`.
    """
    target = Path(target)
    if target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "not a regular file; choose another name", str(target))
    with suppress(OSError):  # there may be no earlier file
        access = access or Access.of(target)
    if limit != PUBLIC:
        access = (access or _usual_access(target)).within(limit)
    with _partial(target, private=access is not None) as partial, _naming(target):
        if access:
            access.apply(partial.fd)
        check_space(target, size)
        system.preallocate(partial.fd, size)
        yield partial
        with vouching(partial.fd, partial.path, record_in):
            system.flush(partial.fd)
            system.replace(partial.path, target)
    system.flush_folder(target.parent)


def _usual_access(target: Path) -> Access:
    """Return what a new file would get. The umask cannot be read without changing it."""
    with _partial(target) as empty:
        return Access.of(empty.fd)


def move_into_place(
    finished: Path, target: Path, *, access: Access | None = None, record_in: str | None = None
) -> None:
    """Rename a file out of a scratch folder. The options are those of `publishing`."""
    with suppress(OSError):  # there may be no earlier file
        access = access or Access.of(target)
    fd = system.open_read(finished)
    try:
        if access:
            access.apply(fd)
        with vouching(fd, finished, record_in):
            system.replace(finished, target)
    finally:
        os.close(fd)


@contextmanager
def scratch_folder(beside: Path, *, private: bool = False) -> Iterator[Path]:
    """Give a hidden folder that is removed afterwards or, after a kill, by the next writer."""
    with _partial(beside) as partial:
        folder = Path(f"{partial.path}{_FOLDER_SUFFIX}")
        folder.mkdir(0o700 if private else 0o777)
        yield folder


def check_space(target: Path, size: int) -> None:
    free = system.free_space(target.parent)
    if free is not None and size > free:
        raise OSError(
            errno.ENOSPC,
            f"not enough disk space: {size:,} bytes are needed and {free:,} are free; "
            "free some or write elsewhere",
            str(target),
        )


def remove_debris(folder: StrPath) -> None:
    """Remove what killed writers left in `folder`."""
    folder = system.long_path(folder)
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(".") and name.endswith(PARTIAL_SUFFIX):
                with suppress(OSError):  # private to another user, or just published
                    _remove_if_abandoned(Path(folder, name))


def _remove_if_abandoned(path: Path) -> None:
    fd = system.open_read(path)  # another user's debris may not be writable
    try:
        abandoned = system.try_lock(fd, shared=True)
        if abandoned is None:
            abandoned = time.time() - os.fstat(fd).st_mtime > _UNLOCKABLE_DEBRIS_SECONDS
        if abandoned:
            _remove(path)
    finally:
        os.close(fd)


def _remove(partial: Path) -> None:
    shutil.rmtree(f"{partial}{_FOLDER_SUFFIX}", ignore_errors=True)
    partial.unlink(missing_ok=True)


@contextmanager
def _partial(target: Path, *, private: bool = False) -> Iterator[Partial]:
    remove_debris(target.parent)
    while True:
        name = f".{target.name[:_NAME_CHARACTERS]}.{os.urandom(6).hex()}{PARTIAL_SUFFIX}"
        path, fd = Path(system.long_path(target.with_name(name))), None
        try:
            with _naming(target):
                fd = system.open_write(path, create=True, mode=OWNER_ONLY if private else 0o666)
            # Another writer may have taken it for debris in the instant before this lock.
            if system.try_lock(fd) is not False and path.exists():
                yield Partial(path, fd)
                return
        finally:
            with suppress(OSError):
                _remove(path)
            if fd is not None:
                os.close(fd)


@contextmanager
def _naming(target: Path) -> Iterator[None]:
    """Make an OS error name the file that the user asked for rather than the partial one."""
    try:
        yield
    except OSError as error:
        if error.errno and (not error.filename or str(error.filename).endswith(PARTIAL_SUFFIX)):
            error.filename = str(target)
            del error.filename2
        raise
