"""Guarding and publishing the output."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ...format.atomic import Partial, publishing, remove_debris, scratch_folder
from ...format.errors import FormatError
from ...format.filenames import stays_inside
from ...format.header import MAGIC
from ...format.sinks import FileSink
from ...native import system
from ..targets.output_plan import OutputPlan
from ..tensors import Source


def check_destination(path: Path, source: Source, *, force: bool) -> None:
    """Refuse to replace what is not ours, so that swapped arguments destroy nothing."""
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder; create it first", str(path.parent))
    if force or not path.exists():
        return
    if any(path.samefile(used) for used in (source.path, *(file.path for file in source.files))):
        problem = "the output is the input"
    elif path.is_dir():
        remove_debris(path)
        if not os.listdir(path):
            return
        problem = "it is a folder that is not empty"
    elif _is_ours(path):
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
def publishing_output(path: Path, planned: OutputPlan) -> Iterator[Partial]:
    """Give the file to fill; the output appears at `path` only if the block succeeds."""
    if planned.member is None:
        with publishing(path, planned.size) as partial:
            yield partial
        return
    with _publishing_folder(path, planned.member, list(planned.companions)) as staged:
        _write_files(staged, planned.companions)
        with publishing(staged / planned.member, planned.size) as partial:
            yield partial


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with publishing(folder / name, len(content)) as partial:
            FileSink(partial.fd).write(0, np.frombuffer(content, np.uint8))


@contextmanager
def _publishing_folder(path: Path, weights: str, companions: list[str]) -> Iterator[Path]:
    """Give a hidden folder to fill. It becomes `path` or, if that exists, is emptied into it."""
    names = [*companions, weights]  # the weights last: a folder without them opens for no one
    _check_folder(path, names)
    is_new = not path.exists()
    # An existing folder may be a mount point, and a rename cannot cross into one.
    with scratch_folder(path if is_new else path / weights) as staged:
        try:
            yield staged
            if is_new:
                system.replace(staged, path)
            else:
                for name in names:
                    (path / name).parent.mkdir(exist_ok=True)
                    system.replace(staged / name, path / name)
                _remove_shards(path, weights)
        except OSError as error:
            if error.filename and Path(error.filename).is_relative_to(staged):
                error.filename = str(path / Path(error.filename).relative_to(staged))
                del error.filename2
            raise
    system.flush_folder(path.parent if is_new else path)


def _check_folder(path: Path, names: list[str]) -> None:
    if os.path.lexists(path) and not path.is_dir():
        problem = "it is a file and the output is a folder; choose another name"
        raise FileExistsError(errno.EEXIST, problem, str(path))
    for name in names:
        if not stays_inside(name):
            raise FormatError(f"{path}: '{name}' is not a safe name for a file in it")
        parent = (path / name).parent
        if parent != path and (parent.is_symlink() or parent.is_file()):
            problem = "the output needs a real folder here; move this away"
            raise FileExistsError(errno.EEXIST, problem, str(parent))
        if (path / name).is_dir():
            problem = "the output needs a file here; move this folder away"
            raise FileExistsError(errno.EEXIST, problem, str(path / name))


def _remove_shards(folder: Path, weights: str) -> None:
    """Remove an earlier, sharded copy of the file `weights`, which readers would prefer to it."""
    stem, suffix = map(re.escape, os.path.splitext(weights))
    stale = re.compile(rf"{stem}(-[0-9]+-of-[0-9]+{suffix}|{suffix}\.index\.json)")
    # In reverse order the index goes first, so that it never lists a missing shard.
    for name in sorted(filter(stale.fullmatch, os.listdir(folder)), reverse=True):
        (folder / name).unlink(missing_ok=True)
