"""Who may use a file: its owner, its group and its permission bits."""

import os
import stat
from contextlib import suppress
from typing import NamedTuple, Self

from ..native import system

OWNER_ONLY = stat.S_IRUSR | stat.S_IWUSR
_UNCHANGED = -1  # as chown takes it
_CLASS_BITS = 3  # the group's permissions lie this far above everyone's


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
