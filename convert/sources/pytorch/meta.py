"""Reading Meta's LLaMA releases, in which every shard holds a slice of every matrix."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ....format.dtypes import Array
from ....format.errors import FormatError, listed
from ....format.inputs import Region
from ....format.pieces import Box
from ....models.meta import FIRST_QUERY
from ....models.values import parse_json_object
from ...arrays.lazy import Concatenated, Derived, LazyArray
from ...arrays.reader import Reader
from ...source import Source
from ...tensors import Tensor
from ..folders.assets import Folder, add_assets, embed
from ..folders.huggingface import ReadFile
from ..folders.names import META_SHARD

_SPLIT_BY_ROWS = re.compile(r"(.*\.(attention\.w[qkv]|feed_forward\.w[13])|output)\.(weight|bias)")
_SPLIT_BY_COLUMNS = re.compile(r".*\.(attention\.wo|feed_forward\.w2)\.weight")
_KEY_OR_VALUE = re.compile(r".*\.attention\.w[kv]\.(weight|bias)")
_EMBEDDING = "tok_embeddings.weight"
_TOKENIZER, _PARAMS = "tokenizer.model", "params.json"
_SIZES = ("dim", "n_heads", "n_kv_heads", "head_dim")
_FEWEST_KEY_HEADS = 8  # of any release; more shards may repeat them, which only params.json tells
_ONE_RELEASE = "download all the shards again, from one release"


@dataclass(frozen=True)
class Replicated(Derived):
    """What several shards hold whole. Reading compares the copies, which exposes a stray shard."""

    copies: tuple[LazyArray, ...]
    name: str

    def regions(self) -> Iterator[Region]:
        for array in (self.inner, *self.copies):
            yield from array.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        values = self.inner.read(box, reader)
        for copy in self.copies:
            if copy.read(box, reader).tobytes() != values.tobytes():
                files = dict.fromkeys(
                    str(r.file.path) for a in (self.inner, copy) for r in a.regions()
                )
                raise FormatError(
                    f"{' and '.join(files)}: mismatched shards: they differ in '{self.name}', "
                    f"which LLaMA does not split; {_ONE_RELEASE}"
                )
        out[...] = values


def read(shard: Path, read_file: ReadFile) -> Source:
    folder = Folder(shard)
    last = max(int(found[1]) for found in map(META_SHARD.fullmatch, folder.names()) if found)
    parts = [read_file(folder.file(_shard_name(number)), None) for number in range(last + 1)]
    files = [file for part in parts for file in part.files]
    source = replace(parts[0], format=f"Meta LLaMA ({parts[0].format})", files=files)
    add_assets(source, shard)
    # LLaMA 1 and 2 keep one tokenizer above the folders of all their sizes.
    above = Path(os.path.abspath(folder.path)).parent / _TOKENIZER
    if _TOKENIZER not in source.assets and _PARAMS in source.assets and above.is_file():
        embed(source, [(_TOKENIZER, Folder(above.parent / folder.path.name).file(_TOKENIZER))])
    sizes = _sizes(source)
    if len(parts) > _FEWEST_KEY_HEADS and "n_heads" not in sizes:
        raise FormatError(
            f"{shard}: merging {len(parts)} shards needs {_PARAMS}; put it beside them"
        )
    if len(parts) > 1:
        _check_alike(parts)
        source.tensors = {name: _merge(name, parts, sizes) for name in parts[0].tensors}
    _check_whole(source, sizes, len(parts))
    return source


def _shard_name(number: int) -> str:
    return f"consolidated.{number:02}.pth"


def _check_alike(parts: list[Source]) -> None:
    first = parts[0].tensors
    for part in parts[1:]:
        differing = sorted(first.keys() ^ part.tensors.keys()) or [
            name
            for name, tensor in part.tensors.items()
            if (tensor.dtype, tensor.shape) != (first[name].dtype, first[name].shape)
        ]
        if differing:
            raise FormatError(
                f"{part.path}: this shard does not match {parts[0].path.name} in "
                f"{listed(differing)}; {_ONE_RELEASE}"
            )


def _sizes(source: Source) -> dict[str, int]:
    """Return what params.json says of the sizes that merging depends on."""
    path = source.path.with_name(_PARAMS)
    params = parse_json_object(source.assets.get(_PARAMS, b"{}"), path, "it")
    stated = {name: params[name] for name in _SIZES if params.get(name) is not None}
    for name, value in stated.items():
        if type(value) not in (int, float) or not 0 < value < 1 << 32 or value % 1:
            raise FormatError(f"{path}: {name} must be a whole number, not {value!r:.40}; mend it")
    return {name: int(value) for name, value in stated.items()}


def _width(tensors: dict[str, Tensor], sizes: dict[str, int]) -> int | None:
    """Return the model's `dim`, which no shard splits in a norm or in a query's columns."""
    whole = tensors.get("norm.weight") or tensors.get(FIRST_QUERY)
    return whole.shape[-1] if whole and whole.shape else sizes.get("dim")


def _merge(name: str, parts: list[Source], sizes: dict[str, int]) -> Tensor:
    first = parts[0].tensors[name]
    arrays = [part.tensors[name].array for part in parts]
    if name == _EMBEDDING:  # LLaMA 1 and 2 split its columns, Llama 3 its rows
        width = _width(parts[0].tensors, sizes)
        if width is None:
            raise FormatError(f"{parts[0].path}: params.json is needed to merge '{name}'")
        axis = 0 if first.shape[-1:] == (width,) else 1
    elif _SPLIT_BY_ROWS.fullmatch(name):
        axis = 0
    elif _SPLIT_BY_COLUMNS.fullmatch(name):
        axis = 1
    else:
        return replace(first, array=Replicated(arrays[0], tuple(arrays[1:]), name))
    if axis >= len(first.shape):
        raise FormatError(f"{parts[0].path}: tensor '{name}' is not a matrix; {_ONE_RELEASE}")
    if _KEY_OR_VALUE.fullmatch(name):
        arrays = _without_repeated_heads(name, arrays, _width(parts[0].tensors, sizes), sizes)
    return replace(first, array=Concatenated(tuple(arrays), axis))


def _without_repeated_heads(
    name: str, arrays: list[LazyArray], width: int | None, sizes: dict[str, int]
) -> list[LazyArray]:
    """With more shards than key heads, neighbouring shards hold the same head."""
    heads, key_heads = sizes.get("n_heads"), sizes.get("n_kv_heads")
    if not (width and heads and key_heads) or len(arrays) % key_heads or len(arrays) == key_heads:
        return arrays
    if arrays[0].shape[0] != (sizes.get("head_dim") or width // heads):
        return arrays
    step = len(arrays) // key_heads
    groups = (arrays[start : start + step] for start in range(0, len(arrays), step))
    return [Replicated(group[0], tuple(group[1:]), name) for group in groups]


def _check_whole(source: Source, sizes: dict[str, int], shards: int) -> None:
    """Detect missing last shards by the matrices' sizes, since nothing states their number."""
    width, stated = _width(source.tensors, sizes), sizes.get("dim")
    if stated not in (None, width):
        raise FormatError(
            f"{source.path}: params.json does not match the weights: it has dim {stated} and "
            f"they have {width}; use the one from their release"
        )
    heads, head_width = sizes.get("n_heads"), sizes.get("head_dim")
    query_rows = heads * head_width if heads and head_width else width
    for name, axis, expected in ((FIRST_QUERY, 0, query_rows), (_EMBEDDING, 1, width)):
        shape = source.tensors[name].shape if name in source.tensors else ()
        if not expected or len(shape) != 2:
            continue
        found = f"'{name}' has {shape[axis]} {('rows', 'columns')[axis]}, not {expected}"
        if shape[axis] < expected:
            raise FormatError(
                f"{source.path}: {_shard_name(shards)} is missing, and any after it: {found}; "
                "download every shard into this folder"
            )
        if shape[axis] > expected and shards > 1:
            raise FormatError(f"{source.path}: mismatched shards: {found}; {_ONE_RELEASE}")
