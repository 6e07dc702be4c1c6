"""Finding the model in a folder, amid whatever else lies there."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ....format.errors import FormatError
from ....format.inputs import InputFile
from ....format.wording import listed
from .. import container
from ..bad_input import read_head
from ..gguf.reader import is_imatrix
from .assets import Folder
from .names import WEIGHTS_SUFFIXES, choose_weights

_SEARCHED_BELOW = ("*/*", "snapshots/*/*")  # training runs and pipelines; a download cache


def find_weights(folder: Path, format_of: Callable[[InputFile], ModuleType | None]) -> Path | None:
    names = sorted(name for name in os.listdir(folder) if not (folder / name).is_dir())

    def found_format(name: str) -> ModuleType | None:
        return format_of(InputFile.at(folder / name)) if (folder / name).is_file() else None

    names = [n for n in names if not (n.endswith(".gguf") and _is_imatrix(folder / n))]

    name = (
        # One of our own files is more likely an earlier conversion's output than the model.
        choose_weights(folder, names, lambda name: found_format(name) not in (None, container))
        or choose_weights(folder, names, lambda name: found_format(name) is container)
        # Opening what is only named like a model says what is wrong with it.
        or choose_weights(folder, names, lambda name: name.endswith(WEIGHTS_SUFFIXES))
    )
    return Folder(folder / name).file(name).path if name else None


def no_weights(folder: Path) -> FormatError:
    below = {
        path.parent.relative_to(folder).as_posix()
        for pattern in _SEARCHED_BELOW
        for path in folder.glob(pattern)
        if path.name.endswith((*WEIGHTS_SUFFIXES, ".distcp"))
    }
    remedy = f"give one of its folders: {listed(sorted(below))}" if below else "download them first"
    return FormatError(f"{folder}: this folder holds no model weights; {remedy}")


def _is_imatrix(path: Path) -> bool:
    return path.is_file() and is_imatrix(read_head(InputFile.at(path)))
