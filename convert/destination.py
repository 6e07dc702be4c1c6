"""Guarding and publishing the output."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..format.atomic import Partial, publishing
from ..format.header import MAGIC
from .targets.blueprint import Blueprint
from .tensors import Source


def check_destination(path: Path, source: Source, *, force: bool) -> None:
    """Refuse to replace what is not ours, so that swapped arguments destroy nothing."""
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder; create it first", str(path.parent))
    if force or not path.exists():
        return
    if any(path.samefile(used) for used in (source.path, *(file.path for file in source.files))):
        problem = "the output is the input"
    elif _is_ours(path) or (path.is_dir() and not os.listdir(path)):
        return
    else:
        problem = "it exists and is not a llama-convert file"
    remedy = "choose another name, or add --force to replace it"
    raise FileExistsError(errno.EEXIST, f"{problem}; {remedy}", str(path))


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


@contextmanager
def publishing_output(path: Path, blueprint: Blueprint) -> Iterator[Partial]:
    """Give the file to fill; the output appears at `path` only if the block succeeds."""
    with publishing(path, blueprint.size) as partial:
        yield partial
