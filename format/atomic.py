"""Publishing a file whole or not at all.

Work goes into a hidden partial file beside the target, which its writer keeps locked. The lock
dies with the writer, so the next one can tell debris from work in progress and remove it.

Several files are replaced through a scratch folder, whose subfolders tell how far that got. The
next writer completes or undoes such an exchange before it removes anything.
"""

import errno
import os
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, Self

from ..native import system
from .checked import vouching
from .container import StrPath

OWNER_ONLY = stat.S_IRUSR | stat.S_IWUSR
_UNCHANGED = -1  # as chown takes it
_CLASS_BITS = 3  # the group's permissions lie this far above everyone's
_ENTER, _ENTER_TO_READ = stat.S_IXGRP | stat.S_IXOTH, 2

PARTIAL_SUFFIX = ".llama-partial"
_FOLDER_SUFFIX = ".d"
# In a scratch folder: the files to move in, those moved out, and the same once they all are.
STAGED, _SET_ASIDE, _SUPERSEDED = "new", "old", "superseded"
_NAME_CHARACTERS = 40  # of the target's name; at 4 bytes each, the whole stays under 255
_UNLOCKABLE_DEBRIS_SECONDS = 24 * 3600  # without locks, only age tells that a writer is gone

_MAX_NAME_BYTES = 255
_CONSOLES = ("CONIN$", "CONOUT$")  # Windows devices that pathvalidate does not list


class Access(NamedTuple):
    """A file's mode, owner and group. The default is private to this process's user."""

    mode: int = OWNER_ONLY
    owner: int = _UNCHANGED
    group: int = _UNCHANGED

    @classmethod
    def of(cls, file: int | str | os.PathLike[str]) -> Self:
        status = os.stat(file)
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)

    def for_copy(self) -> Self:
        """Return the same readers, and let only the owner write."""
        return self._replace(mode=self.mode & (stat.S_IRGRP | stat.S_IROTH) | OWNER_ONLY)

    def within(self, limit: "Access") -> Self:
        """Return this access less the readers that `limit` lacks. The owner stays."""
        if limit.mode & stat.S_IROTH:
            return self
        mode = self.mode & ~stat.S_IRWXO
        if limit.mode & stat.S_IRGRP and self.group == limit.group:
            return self._replace(mode=mode)
        mode &= ~stat.S_IRWXG
        if limit.mode & stat.S_IRGRP and self.mode & stat.S_IROTH:
            return self._replace(mode=mode | stat.S_IRGRP, group=limit.group)
        return self._replace(mode=mode)

    def as_private_as(
        self, origin: str | os.PathLike[str], destination: str | os.PathLike[str] | None
    ) -> Self:
        """Return this access less those who cannot read `origin`, for a file in `destination`.

        A private folder above `origin` narrows the access too, unless `destination` lies in it.
        Without a destination, only the mode of `origin` itself counts.
        """
        access, place = self, os.path.realpath(origin)
        while access.mode & (stat.S_IRGRP | stat.S_IROTH):
            try:
                status = os.stat(place)
            except OSError:  # it is gone, so nothing shows that others could read it
                return access.within(Access())
            is_folder = stat.S_ISDIR(status.st_mode)
            # Who may enter a folder is treated as who may read a file.
            mode = (status.st_mode & _ENTER) << _ENTER_TO_READ if is_folder else status.st_mode
            if not mode & stat.S_IROTH:
                if is_folder and destination and _lies_in(destination, place):
                    break
                if mode & stat.S_IRGRP and system.has_access_list(place):
                    mode = OWNER_ONLY
                access = access.within(Access(mode, group=status.st_gid))
            if not destination or place == (place := os.path.dirname(place)):
                break
        return access

    def apply(self, fd: int) -> None:
        """Set this access on an open file, as far as this process and the filesystem allow."""
        mode = self.mode | stat.S_IWUSR
        with suppress(OSError):  # we are not in that group
            system.set_owner(fd, _UNCHANGED, self.group)
        if os.fstat(fd).st_gid != self.group:  # another group gets only what everyone gets
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << _CLASS_BITS
        with suppress(OSError):
            system.set_mode(fd, mode)
        with suppress(OSError):  # only root may give a file away
            system.set_owner(fd, self.owner, _UNCHANGED)


PUBLIC = Access(OWNER_ONLY | stat.S_IRGRP | stat.S_IROTH)  # as a limit, it takes no reader away


def _lies_in(path: str | os.PathLike[str], real_folder: str) -> bool:
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(real_folder, ""))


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
    """Yield a zeroed, preallocated file that durably replaces `target` if the block succeeds.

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
    """Yield a hidden folder that is removed afterwards or, after a kill, by the next writer."""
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
    """Complete or undo the exchanges of killed writers in `folder`, and remove their files."""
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


def stays_inside(name: str, *, to_read: bool = False) -> bool:
    """Whether this relative path, with `/` between its parts, is an ordinary file in its folder.

    A name to write must be valid on every system, and not hidden. A name `to_read` need only be
    valid on this one.
    """
    from pathvalidate import is_valid_filename  # here, since most commands check no name

    if not name.isprintable() or "\\" in name or PureWindowsPath(name).anchor:
        return False
    parts = name.split("/")
    if to_read:
        return all(
            part == "." or (part != ".." and is_valid_filename(part, platform="auto"))
            for part in parts
        )
    # Windows takes `nul .tar.gz` for a device too, so the text before the first dot is checked.
    stems = [part.partition(".")[0].rstrip() for part in parts]
    return all(
        is_valid_filename(text, max_len=_MAX_NAME_BYTES, additional_reserved_names=_CONSOLES)
        for text in (*parts, *stems)
    )
