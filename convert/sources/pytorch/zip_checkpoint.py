"""Reading PyTorch's zip checkpoints, without torch: a pickle, and a member for each storage."""

import functools
import io
from collections.abc import Callable

from ....format.errors import FETCH_AGAIN
from ....format.wording import listed
from ...arrays.inputs import InputFile, Region
from ...tensors import Source
from ..archive import Archive
from ..limits import pickle_limit
from . import unpickling
from .find_model import find_model
from .tensors import Rebuilder
from .tree import Tree

_PICKLE = "data.pkl"


def _folders(archive: Archive) -> list[str]:
    """Give the prefix of each checkpoint's members; a re-zipped one may have none."""
    names = archive.members
    return [n.removesuffix(_PICKLE) for n in names if n.rpartition("/")[2] == _PICKLE]


def holds_checkpoint(archive: Archive) -> bool:
    return bool(_folders(archive))


def read_zip(archive: Archive, key: str | None) -> Source:
    file, (folder, *others) = archive.file, _folders(archive)
    if others:
        raise file.error(f"it holds several checkpoints ({listed([folder, *others])}); unzip it")
    if folder + "constants.pkl" in archive.members:
        raise file.error(
            "a TorchScript archive, which is not supported; save its weights with "
            "torch.save(torch.jit.load(path).state_dict(), new_path)"
        )
    byte_order = b"little"
    if folder + "byteorder" in archive.members:
        byte_order = archive.read(folder + "byteorder", len("little\r\n")).strip()
    else:  # unless it is the name of that record that is damaged
        for name in archive.members:
            if not name.startswith(folder + "data/"):
                archive.region(name)
    if byte_order not in (b"little", b"big"):
        raise file.error(f"its byteorder record is neither little nor big; {FETCH_AGAIN}")

    @functools.cache
    def find_storage(storage_key: str) -> Region | None:
        member = f"{folder}data/{storage_key}"
        return archive.region(member) if member in archive.members else None

    content = archive.read(folder + _PICKLE, pickle_limit(file))
    loaded = unpickling.load(io.BytesIO(content), file, len(content))
    return source_of(file, "PyTorch zip", loaded, find_storage, key, byte_order == b"big")


def source_of(
    file: InputFile,
    format_name: str,
    loaded: unpickling.Loaded,
    find_storage: Callable[[str], Region | None],
    key: str | None,
    big_endian: bool = False,
) -> Source:
    model = find_model(Tree(file, loaded), key)
    rebuilder = Rebuilder(file, find_storage, big_endian=big_endian)
    tensors = {name: rebuilder.tensor(name, value) for name, value in model.tensors.items()}
    source = Source(file.path, format_name, [file], tensors, left_out=model.left_out)
    if rebuilder.dequantized:
        source.warnings.append(
            f"{file.path}: quantised tensors are read as f32: {listed(rebuilder.dequantized)}"
        )
    return source
