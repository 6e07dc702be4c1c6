"""Guarding the output's path, and publishing one file, a folder or a set of shards there."""

import errno
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from pathlib import Path

import numpy as np

from ...format.atomic import (
    STAGED,
    Access,
    Partial,
    check_space,
    exchange,
    publishing,
    remove_debris,
    scratch_folder,
)
from ...format.checked import cache_folder
from ...format.container import StrPath
from ...format.errors import listed, printable
from ...format.header import MAGIC
from ...format.pieces import FileSink
from ...native import system
from ..running.pipeline import Pipeline
from ..source import Source
from .output_plan import OutputPlan, PlannedFile

_ADD_FORCE = "choose another name, or add --force to replace it"


def recover(*paths: StrPath) -> None:
    """Make whole what a killed run was replacing at these paths, before anything looks at them."""
    for path in paths:
        remove_debris(Path(path).parent)
        remove_debris(path)


def check_destination(path: Path, source: Source, *, force: bool) -> None:
    """Refuse to replace what is not ours, so that swapped arguments destroy nothing."""
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder; create it first", str(path.parent))
    if force or not path.exists():
        return
    if any(path.samefile(used) for used in (source.path, *(file.path for file in source.files))):
        problem = "the output is the input"
    elif path.is_dir():
        if not os.listdir(path):
            return
        problem = "it is a folder that is not empty"
    elif _is_ours(path):
        return
    else:
        problem = "it exists and is not a llama-convert file"
    raise FileExistsError(errno.EEXIST, f"{problem}; {_ADD_FORCE}", str(path))


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def check_room(path: Path, planned: OutputPlan, *, force: bool) -> list[str]:
    """Refuse an output that cannot be published; give a notice of files that it removes."""
    if planned.files[0].name is None:
        if path.exists() and not path.is_file():
            problem = "not a regular file; choose another name"
            raise FileExistsError(errno.EEXIST, problem, str(path))
        return []
    folder, names = _folder_of(path, planned), _names(planned)
    _check_names(folder, names)
    earlier = _earlier_files(folder, planned)
    if earlier and not force:
        raise FileExistsError(errno.EEXIST, f"it exists; {_ADD_FORCE}", str(folder / earlier[0]))
    removed = [name for name in earlier if name not in names]
    if not removed:
        return []
    return [f"removed what an earlier model left in {folder}: {printable(listed(removed))}"]


def check_output_space(path: Path, planned: OutputPlan, most: int | None) -> int:
    """Refuse an output that does not fit its disk; return its bytes, or `most` if that is less."""
    size = min(planned.size, most or planned.size)
    is_inside = planned.is_folder and path.is_dir()  # which may be a mount point
    check_space(path / str(planned.files[0].name) if is_inside else path, size)
    return size


def write_output(path: Path, planned: OutputPlan, pipeline: Pipeline) -> None:
    """Run the plan. The output appears at `path` only if all of it, and every input, was sound."""
    folder = _folder_of(path, planned)
    readers = pipeline.readers(folder)

    def write(file: PlannedFile, opened: AbstractContextManager[Partial]) -> None:
        with opened as partial:
            title = f"converting {file.name}" if len(planned.files) > 1 else "converting"
            pipeline.run(title, file.tasks, file.consume, partial.path)
            if file is planned.files[-1]:
                pipeline.check_inputs()
            file.finish(FileSink(partial.fd))

    if planned.files[0].name is None:
        size = planned.files[0].size
        write(planned.files[0], publishing(path, size, limit=readers, record_in=cache_folder()))
        return

    # A file keeps the access of the one that it replaces. A new name is as private as all of them.
    earlier = (folder / name for name in _earlier_files(folder, planned))
    replaced = {file: Access.of(file) for file in earlier if file.exists()}
    newcomers = reduce(Access.within, replaced.values(), readers)

    def stage(name: str, size: int) -> AbstractContextManager[Partial]:
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        access = replaced.get(folder / name)
        return publishing(
            staged / name, size, access=access, limit=readers if access else newcomers
        )

    with _staging(folder, planned) as staged:
        check_space(staged, planned.size)
        for name, content in planned.companions.items():
            with stage(name, len(content)) as partial:
                FileSink(partial.fd).write(0, np.frombuffer(content, np.uint8))
        for file in planned.files:
            write(file, stage(str(file.name), file.size))


def _folder_of(path: Path, planned: OutputPlan) -> Path:
    return path if planned.is_folder else path.parent


def _names(planned: OutputPlan) -> list[str]:
    """List the output's files. The first shard is last, since no reader opens a set without it."""
    return [*planned.companions, *(str(file.name) for file in reversed(planned.files))]


def _earlier_files(folder: Path, planned: OutputPlan) -> list[str]:
    """List what the output replaces or supersedes in `folder`, looking one level into a folder."""
    patterns = ("*", "*/*") if planned.is_folder else ("*",)
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    ours = (path for path in paths if path.parent == folder or not path.parent.is_symlink())
    found = (path.relative_to(folder).as_posix() for path in ours if not path.is_dir())
    replaced = (name for name in _names(planned) if os.path.lexists(folder / name))
    return sorted({*filter(planned.supersedes, found), *replaced})


@contextmanager
def _staging(folder: Path, planned: OutputPlan) -> Iterator[Path]:
    """Return a hidden folder to fill. It becomes `folder` or, if there, is emptied into it."""
    is_new = not folder.exists()
    # An existing folder may be a mount point, and a rename cannot cross into one.
    with scratch_folder(folder if is_new else folder / str(planned.files[0].name)) as scratch:
        staged = scratch / STAGED
        staged.mkdir()
        try:
            yield staged
            if is_new:
                system.replace(staged, folder)
            else:
                exchange(scratch, _earlier_files(folder, planned), _names(planned))
        except OSError as error:
            if error.filename and Path(error.filename).is_relative_to(staged):
                error.filename = str(folder / Path(error.filename).relative_to(staged))
                del error.filename2
            raise
    system.flush_folder(folder.parent if is_new else folder)


def _check_names(folder: Path, names: list[str]) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        problem = "it is a file and the output is a folder; choose another name"
        raise FileExistsError(errno.EEXIST, problem, str(folder))
    for name in names:
        for parent in (folder / part for part in Path(name).parents[:-1]):
            if parent.is_symlink() or parent.is_file():
                problem = "the output needs a real folder here; move this away"
                raise FileExistsError(errno.EEXIST, problem, str(parent))
        if (folder / name).is_dir():
            problem = "the output needs a file here; move this folder away"
            raise FileExistsError(errno.EEXIST, problem, str(folder / name))
