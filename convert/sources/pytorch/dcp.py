"""Reading the folders of torch.distributed.checkpoint.

`.metadata` is a pickle that gives each tensor's shape and its chunks, which are boxes on any axes.
Each chunk is a whole torch.save archive at some range of a rank's `.distcp` file.
"""

import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ....format.dtypes import DType
from ....format.errors import FormatError, counted, listed
from ....format.inputs import InputFile, gaps
from ...arrays.lazy import Constant
from ...source import Source
from ...tensors import Tensor
from ..archive import SIGNATURE, Archive
from ..bad_input import check_not_stand_in, note_unread, read_head
from ..folders.assets import Folder, check_inside
from ..limits import MAX_NESTING
from . import unpickling
from .assembling import ALL_RANKS, Chunk, from_chunks
from .find_model import Tree, find_model
from .tensors import stand_in_tensor, torch_dtype
from .unpickling import Fields, Object
from .zip_checkpoint import open_checkpoint

METADATA = ".metadata"
# Saved with use_collectives=False, each rank describes its own chunks.
_RANK_METADATA = re.compile(r"__([0-9]{1,6})\.metadata")
_RANK_DATA = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp")


class _Place(NamedTuple):
    file: str
    span: range


@dataclass
class _Entry:
    """A value of the state dict, under its flattened name."""

    path: list[Any]  # its keys, from the top of the state dict
    shape: tuple[int, ...] | None = None  # None unless it is a tensor
    dtype: Any = None  # as the pickle names it
    chunks: dict[tuple[int, ...], tuple[int, ...]] = field(default_factory=dict)  # corner: shape
    places: dict[tuple[int, ...], _Place] = field(default_factory=dict)  # by corner


def is_part(name: str) -> bool:
    return name == METADATA or bool(_RANK_METADATA.fullmatch(name) or _RANK_DATA.fullmatch(name))


def holds_checkpoint(folder: Path, names: list[str]) -> bool:
    """Other programs also leave a `.metadata`, so alone it must be a pickle."""
    if any(name != METADATA and is_part(name) for name in names):
        return True
    path = folder / METADATA
    return path.is_file() and read_head(InputFile.at(path)).startswith(pickle.PROTO)


def read(path: Path, key: str | None) -> Source:
    folder = Folder(path / METADATA)
    descriptions = [folder.file(name) for name in _metadata_names(folder)]
    data_bytes = sum(folder.file(n).size for n in folder.names() if _RANK_DATA.fullmatch(n))
    entries: dict[str, _Entry] = {}
    spans: dict[str, list[range]] = {}
    for file in descriptions:
        _add_entries(file, data_bytes, entries, spans)
    if missing := sorted(name for name in spans if not folder.has(name)):
        raise FormatError(f"{path}: a rank is missing: it lacks {listed(missing)}; {ALL_RANKS}")
    files = {name: folder.file(name) for name in sorted(spans)}

    ranks = {rank[1] for rank in map(_RANK_DATA.fullmatch, files) if rank}
    label = f"PyTorch distributed checkpoint from {counted(len(ranks), 'rank')}"
    source = Source(path, label, [*descriptions, *files.values()], {})
    for name, file in files.items():
        check_not_stand_in(file, read_head(file))
        file.region(0, max(span.stop for span in spans[name]))
    loaded, names = _state_dict(entries)
    model = find_model(Tree(descriptions[0], loaded), key)
    source.left_out = model.left_out
    for name, stand_in in model.tensors.items():
        source.tensors[name] = _tensor(source, name, entries[names[id(stand_in)]], files)
    for name, file in files.items():
        note_unread(source, file, gaps(spans[name], file.size))
    return source


def _metadata_names(folder: Folder) -> list[str]:
    if folder.has(METADATA):
        return [METADATA]
    names = folder.names()
    if not any(map(_RANK_METADATA.fullmatch, names)):
        raise FormatError(
            f"{folder.path}: this distributed checkpoint has no {METADATA}, a hidden file that "
            "`cp *` leaves behind and that an interrupted save never writes; copy it too"
        )
    found = (_RANK_METADATA.fullmatch(name) or _RANK_DATA.fullmatch(name) for name in names)
    wanted = [f"__{n}{METADATA}" for n in range(1 + max(int(rank[1]) for rank in found if rank))]
    if missing := sorted(set(wanted) - set(names)):
        raise FormatError(
            f"{folder.path}: a rank is missing: it lacks {listed(missing)}; {ALL_RANKS}"
        )
    return wanted


def _add_entries(
    file: InputFile, data_bytes: int, entries: dict[str, _Entry], spans: dict[str, list[range]]
) -> None:
    """Add what one metadata file says of each value, and the ranges that it gives each file."""
    check_not_stand_in(file, read_head(file))
    with file.path.open("rb") as stream:
        loaded = unpickling.load(stream, file, file.size, describes_bytes=data_bytes)
    fields = Fields(file)
    metadata = fields.table(loaded.value, "description of the checkpoint")
    paths = fields.table(metadata.get("planner_data") or Object(), "planner_data")
    for name, value in fields.table(metadata.get("state_dict_metadata"), "list of values").items():
        path = fields.items(paths.get(name, [name]), f"path of '{name}'")
        if not 0 < len(path) <= MAX_NESTING or not all(map(_is_key, path)):
            raise fields.malformed(f"path of '{name}'")
        entry = entries.setdefault(name, _Entry(path))
        if not (isinstance(value, Object) and value.maker.endswith(".BytesStorageMetadata")):
            _describe_tensor(fields, name, value, entry)

    for index, storage in fields.pairs(metadata.get("storage_data"), "storage_data"):
        index, storage = (fields.table(value, "storage_data") for value in (index, storage))
        fqn, relative_path = index.get("fqn"), storage.get("relative_path")
        if not (isinstance(fqn, str) and fqn in entries and isinstance(relative_path, str)):
            raise fields.malformed("storage_data")
        if storage.get("transform_descriptors"):
            raise file.error(
                "its chunks went through a stream transform, such as compression, which is not "
                "supported; load it with torch and save it again without `_extensions`"
            )
        if relative_path not in spans:
            check_inside(relative_path, file.path)
        offset, length = fields.sizes([storage.get("offset"), storage.get("length")], "range")
        place = _Place(relative_path, range(offset, offset + length))
        spans.setdefault(relative_path, []).append(place.span)
        corner = fields.sizes(index.get("offset") or (), f"chunk of '{fqn}'")
        entries[fqn].places.setdefault(corner, place)  # replicas are equal


def _is_key(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, int) and 0 <= key < 1 << 60)


def _describe_tensor(fields: Fields, name: str, value: Any, entry: _Entry) -> None:
    what = f"description of tensor '{name}'"
    described = fields.table(value, what)
    shape = fields.sizes(described.get("size"), what)
    if entry.shape not in (None, shape):
        raise fields.file.error(f"the ranks disagree on the shape of '{name}'; {ALL_RANKS}")
    match described.get("properties"):
        case Object(state=(dtype, *_)):
            entry.shape, entry.dtype = shape, dtype
        case properties:  # before torch 2.3
            entry.shape, entry.dtype = shape, fields.table(properties, what).get("dtype")
    for chunk in fields.items(described.get("chunks"), what):
        box = fields.table(chunk, what)
        corner, sizes = (fields.sizes(box.get(k), what, len(shape)) for k in ("offsets", "sizes"))
        if 0 not in sizes and entry.chunks.setdefault(corner, sizes) != sizes:
            raise fields.malformed(what)


def _state_dict(entries: dict[str, _Entry]) -> tuple[unpickling.Loaded, dict[int, str]]:
    """Nest stand-ins for the values as they were saved, and return each one's flattened name."""
    root, names = Object(), {}
    levels: dict[tuple[int, Any], Object] = {}  # by the parent's identity and the key in it
    for name, entry in entries.items():
        parent = root
        for key in entry.path[:-1]:
            if (id(parent), key) not in levels:
                levels[id(parent), key] = parent[key] = Object()
            parent = levels[id(parent), key]
        parent[entry.path[-1]] = value = (
            None if entry.shape is None else stand_in_tensor(entry.shape)
        )
        names[id(value)] = name
    # Its size sets the budget of the walk: each name is visited a few times, at each level.
    steps = sum(len(name) + len(entry.path) for name, entry in entries.items())
    return unpickling.Loaded(root, [], {stand_in_tensor(()).maker}, steps), names


def _tensor(source: Source, name: str, entry: _Entry, files: dict[str, InputFile]) -> Tensor:
    dtype, shape = torch_dtype(entry.dtype), entry.shape or ()
    if not dtype:
        raise FormatError(f"{source.path}: tensor '{name}' has an unsupported dtype")
    if 0 in shape:
        return Tensor(dtype, Constant(b"", dtype.array_dtype, shape))
    chunks = [
        Chunk(corner, _chunk(name, files[place.file], place.span, dtype, sizes).array)
        for corner, sizes in entry.chunks.items()
        if (place := entry.places.get(corner))
    ]
    array = from_chunks(chunks, shape)
    if array is None:
        raise FormatError(
            f"{source.path}: a rank is missing, or from another save: the chunks of tensor "
            f"'{name}' do not make up its shape {shape}; {ALL_RANKS}"
        )
    return Tensor(dtype, array)


def _chunk(name: str, file: InputFile, span: range, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    with file.path.open("rb", buffering=0) as stream:
        stream.seek(span.start)
        if stream.read(len(SIGNATURE)) != SIGNATURE:
            raise file.error(
                f"byte {span.start} does not start a chunk of tensor '{name}': the file is from "
                f"another save, or was not written in torch.save's format; {ALL_RANKS}"
            )
    with Archive(file, span) as archive:
        checkpoint = open_checkpoint(archive)
        tensor = checkpoint.rebuilder.tensor(name, checkpoint.loaded.value)
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise file.error(
            f"a chunk of tensor '{name}' is {tensor.dtype} {tensor.shape}, where the metadata has "
            f"{dtype} {shape}; {ALL_RANKS}"
        )
    return tensor
