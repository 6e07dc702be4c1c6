"""Listing the files of a folder or a repository that a conversion does not carry."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from ....format.wording import listed
from ...source import Source
from .names import WEIGHTS_SUFFIXES

# What version control, download tools and file managers keep for themselves.
_HOUSEKEEPING = re.compile(r"\.(git.*|cache|huggingface|DS_Store|_.*)|__pycache__", re.DOTALL)
_MOST_NAMED = 40
_SETTINGS = ("config.json", "params.json")


def note_unused_files(source: Source, folder: Path, remote: Collection[str] = ()) -> None:
    """Name the other weights, then the rest. A subfolder with nothing carried is named once.

    `remote` lists the repository's files, where the folder has only those that were downloaded.
    """
    used = {os.path.relpath(file.path, folder).replace(os.sep, "/") for file in source.files}
    entered = {parent.as_posix() for name in used for parent in Path(name).parents} | {"."}
    names = remote or _entries(folder, entered)
    unused = sorted(filter(None, {_shortened(name, entered) for name in set(names) - used}))
    weights = [name for name in unused if name.endswith(WEIGHTS_SUFFIXES)]
    others = [name for name in unused if not name.endswith(WEIGHTS_SUFFIXES)]
    source.left_out += (listed(group, _MOST_NAMED) for group in (weights, others) if group)


def _entries(folder: Path, entered: Collection[str]) -> Iterable[str]:
    """List only the folders that something was read from: the others may be vast."""
    for inner in entered:
        if ".." not in inner.split("/"):
            for entry in os.scandir(folder / inner):
                name = Path(inner, entry.name).as_posix()
                if name not in entered:
                    yield name + "/" * os.path.isdir(entry)


def _shortened(name: str, entered: Collection[str]) -> str | None:
    parts = name.split("/")
    if any(map(_HOUSEKEEPING.fullmatch, parts)):
        return None
    folders = ("/".join(parts[:depth]) for depth in range(1, len(parts)))
    return next((f"{folder}/" for folder in folders if folder not in entered), name)


def note_unused_config(source: Source) -> None:
    """A config beside a folder, or a file of no standard name, may be another model's."""
    for name in _SETTINGS:
        if not source.assets and os.path.isfile(source.path.parent / name):
            source.left_out.append(f"the {name} beside it (--config with its folder carries it)")
            return
