"""Reading PyTorch's zip checkpoints, without torch: a pickle, and a member for each storage."""

import functools
import io
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....format.errors import A_FEW, FETCH_AGAIN, FormatError, listed
from ....format.inputs import InputFile, Region
from ...arrays.reader import Reader
from ...source import Source
from ..archive import Archive
from ..bad_input import note_unread
from ..keys import with_key_advice
from ..limits import pickle_limit
from . import unpickling
from .find_model import Tree, find_model
from .tensors import Rebuilder, storage_id

_PICKLE = "data.pkl"
# The members that torch.save writes besides the storages.
_RECORDS = (
    *(_PICKLE, "byteorder", "version", ".format_version", ".storage_alignment"),
    *(".data/version", ".data/serialization_id"),
)
_SCAN_BYTES = 1 << 20


class Checkpoint(NamedTuple):
    loaded: unpickling.Loaded
    rebuilder: Rebuilder  # works while the archive is open
    folder: str  # the prefix of its members
    storages: list[str]  # the members that the pickle refers to
    has_crcs: bool  # for its storages


def _folders(archive: Archive) -> list[str]:
    """Return the prefix of each checkpoint's members; a re-zipped one may have none."""
    names = archive.members
    return [n.removesuffix(_PICKLE) for n in names if n.rpartition("/")[2] == _PICKLE]


def holds_checkpoint(archive: Archive) -> bool:
    return bool(_folders(archive))


def read_zip(archive: Archive, key: str | None) -> Source:
    checkpoint = open_checkpoint(archive)
    source = source_of(archive.file, "PyTorch zip", checkpoint.loaded, checkpoint.rebuilder, key)
    if not checkpoint.has_crcs:
        _check_has_data(archive, checkpoint.storages, source)
    note_unused_parts(source, archive, checkpoint)
    return source


def open_checkpoint(archive: Archive, *, keep_numbers: bool = False) -> Checkpoint:
    file = archive.file
    if not holds_checkpoint(archive):
        raise file.error(f"its archive has no {_PICKLE}; {FETCH_AGAIN}")
    folder, *others = _folders(archive)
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
    else:  # that record's name may be damaged, which reading each member's header detects
        for name in archive.members:
            if not name.startswith(folder + "data/"):
                archive.region(name)
    if byte_order not in (b"little", b"big"):
        raise file.error(f"its byteorder record is neither little nor big; {FETCH_AGAIN}")

    content = archive.read(folder + _PICKLE, pickle_limit(file))
    stream = io.BytesIO(content)
    loaded = unpickling.load(stream, file, len(content), keep_numbers=keep_numbers)
    if stream.read(1):
        raise file.error(f"{_PICKLE} goes on after the end of its pickle; {FETCH_AGAIN}")
    storages = {
        storage.key: member
        for storage in map(storage_id, loaded.references)
        if storage and (member := f"{folder}data/{storage.key}") in archive.members
    }
    has_crcs = any(archive.members[member].CRC for member in storages.values())

    @functools.cache
    def find_storage(storage_key: str) -> Region | None:
        if storage_key not in storages:
            return None
        region = archive.region(storages[storage_key])
        # Storages that were reserved under skip_data and filled in later have no CRCs.
        return region if has_crcs else replace(region, crc32=None)

    rebuilder = Rebuilder(file, find_storage, big_endian=byte_order == b"big")
    return Checkpoint(loaded, rebuilder, folder, list(storages.values()), has_crcs)


def note_unused_parts(source: Source, archive: Archive, checkpoint: Checkpoint) -> None:
    used = {*checkpoint.storages, *(checkpoint.folder + name for name in _RECORDS)}
    if others := [name for name in archive.members if name not in used]:
        source.left_out.append(f"{listed(others)} in {archive.file.path.name}")
    note_unread(source, archive.file, archive.unread())


def _check_has_data(archive: Archive, members: list[str], source: Source) -> None:
    """Refuse a checkpoint without CRCs whose storages are all zeros: its data was skipped."""
    regions = [region for region in map(archive.region, members) if region.size]
    if not regions or any(region.compressed for region in regions):
        return
    block = np.empty(_SCAN_BYTES, np.uint8)
    with Reader() as reader:
        for region in regions:
            for start in range(0, region.size, _SCAN_BYTES):
                reader.read(region, start, part := block[: region.size - start])
                if part.any():
                    return
    raise archive.file.error(
        "it was saved without its data, as under torch.serialization.skip_data: its tensors "
        f"({listed(source.tensors, A_FEW)}) are all zeros and have no CRCs; save it again outside "
        "skip_data, with CRCs on"
    )


def source_of(
    file: InputFile,
    format_name: str,
    loaded: unpickling.Loaded,
    rebuilder: Rebuilder,
    key: str | None,
) -> Source:
    model = find_model(Tree(file, loaded), key)
    source = Source(file.path, format_name, [file], {}, left_out=model.left_out)
    for name, value in model.tensors.items():
        try:
            source.tensors[name] = rebuilder.tensor(name, value)
        except FormatError as error:
            raise with_key_advice(error, name, model.tensors, model.key) from None
    if rebuilder.dequantized:
        source.notices.warn(
            f"{file.path}: quantised tensors are read as f32: {listed(rebuilder.dequantized)}"
        )
    return source
