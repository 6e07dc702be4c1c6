"""Publishing a file whole or not at all.

Work goes into a hidden partial file beside the target, which its writer keeps locked. The lock
dies with the writer, so the next one can tell debris from work in progress and remove it.

Several files are replaced through a scratch folder, whose subfolders tell how far that got. The
next writer completes or undoes such an exchange before it removes anything.
"""

import errno
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..native import system
from .access import OWNER_ONLY, PUBLIC, Access
from .checked import vouching
from .container import StrPath

PARTIAL_SUFFIX = ".llama-partial"
_FOLDER_SUFFIX = ".d"
# In a scratch folder: the files to move in, those moved out, and the same once they all are.
STAGED, _SET_ASIDE, _SUPERSEDED = "new", "old", "superseded"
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


def exchange(scratch: Path, outgoing: Sequence[str], incoming: Sequence[str]) -> None:
    """Replace files of the folder that holds `scratch` with those in its STAGED subfolder.

    All the old ones leave before a new one arrives, so the two sets never mix. After an error the
    old ones are put back as the scratch folder is removed.
    """
    folder, staged = scratch.parent, scratch / STAGED
    aside, superseded = scratch / _SET_ASIDE, scratch / _SUPERSEDED
    aside.mkdir(0o700)  # a file may have been private only by its subfolder
    _move(outgoing, folder, aside)
    try:
        system.replace(aside, superseded)
        system.flush_folder(scratch)
        _move(incoming, staged, folder)
    except BaseException:
        if superseded.exists():
            _move([name for name in incoming if not (staged / name).exists()], folder, staged)
            system.replace(superseded, aside)
        raise


def _move(names: Sequence[str], origin: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        system.replace(origin / name, target / name)
    system.flush_folder(target)


def _settle(scratch: Path) -> None:
    """Undo or complete an exchange. OSError means that `scratch` may hold the only copy."""

    def fail(error: OSError) -> None:
        raise error

    folder = scratch.parent.resolve()
    scratch = folder / scratch.name
    parts = os.listdir(scratch)
    if _SUPERSEDED not in parts and _SET_ASIDE not in parts:
        return
    hidden = scratch / (STAGED if _SUPERSEDED in parts else _SET_ASIDE)
    if hidden.name not in parts:  # it was emptied, and its removal had begun
        return
    names = [
        os.path.relpath(os.path.join(parent, name), hidden)
        for parent, _, files in os.walk(hidden, onerror=fail)
        for name in files
    ]
    for name in names:
        parents = (hidden / name).parent, (folder / name).parent
        if os.path.lexists(folder / name) or any(path.resolve() != path for path in parents):
            raise FileExistsError(
                errno.EEXIST, "a file or a link is in the way", str(folder / name)
            )
    _move(names, hidden, folder)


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
    """Remove what killed writers left in `folder`, having made whole what they were replacing."""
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
    if os.path.lexists(scratch := f"{partial}{_FOLDER_SUFFIX}"):
        _settle(Path(scratch))
        shutil.rmtree(scratch, ignore_errors=True)
    partial.unlink(missing_ok=True)


@contextmanager
def _partial(target: Path, *, private: bool = False) -> Iterator[Partial]:
    remove_debris(target.parent)
    while True:
        name = f".{target.name[:_NAME_CHARACTERS]}.{os.urandom(6).hex()}{PARTIAL_SUFFIX}"
        path = Path(system.long_path(target.with_name(name)))
        with ExitStack() as closing:
            try:
                with _naming(target):
                    fd = system.open_write(path, create=True, mode=OWNER_ONLY if private else 0o666)
                closing.enter_context(kept_from_children(fd))
                # Another writer may have taken it for debris in the instant before this lock.
                if system.try_lock(fd) is not False and path.exists():
                    yield Partial(path, fd)
                    return
            finally:
                with suppress(OSError):
                    _remove(path)


@contextmanager
def kept_from_children(fd: int) -> Iterator[None]:
    """Close `fd` after the block, and at once in a forked child, which would share its lock."""
    _lockable.add(fd)
    try:
        yield
    finally:
        if fd in _lockable:
            _lockable.remove(fd)
            os.close(fd)


def _close_lockable() -> None:
    while _lockable:
        os.close(_lockable.pop())


_lockable: set[int] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_lockable)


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
