"""Acting as other users, which takes root."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

ALICE, BOB, STAFF = 61001, 61002, 61003  # ids that no account has
as_root = pytest.mark.skipif(
    not hasattr(os, "setresuid") or os.getuid() != 0, reason="only root can act as other users"
)


@contextmanager
def acting_as(user, groups=()):
    """Be `user`, in a group of the same number. Modules that are needed must be imported first."""
    before, umask = os.getgroups(), os.umask(0o022)
    os.setgroups(groups)
    os.setresgid(user, user, 0)
    os.setresuid(user, user, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups(before)
        os.umask(umask)


@contextmanager
def folder_for_everyone():
    """pytest's own folders are private."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def access(path):
    status = os.stat(path)
    return status.st_mode & 0o777, status.st_uid, status.st_gid
