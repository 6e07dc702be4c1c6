"""Who may use a file: its owner, its group and its permission bits."""

import os
import stat
from contextlib import suppress
from typing import NamedTuple, Self

from ..native import system

OWNER_ONLY = stat.S_IRUSR | stat.S_IWUSR
_UNCHANGED = -1  # as chown takes it
_CLASS_BITS = 3  # the group's permissions lie this far above everyone's
_ENTER, _ENTER_TO_READ = stat.S_IXGRP | stat.S_IXOTH, 2


class Access(NamedTuple):
    """The default is private to this process's user."""

    mode: int = OWNER_ONLY
    owner: int = _UNCHANGED
    group: int = _UNCHANGED

    @classmethod
    def of(cls, file: int | str | os.PathLike[str]) -> Self:
        status = os.stat(file)
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)

    def for_copy(self) -> Self:
        """Give the same readers, and let only the owner write."""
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

        The folders above `origin` count, but for those that shut the same users out of the folder
        `destination`. Without a destination, none does.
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
        """Give an open file this access, as far as this process and the filesystem allow."""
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
