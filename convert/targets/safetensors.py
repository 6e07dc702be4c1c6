"""Writing safetensors: a header's length, the JSON header, then the tensors end to end."""

import json
import struct
from dataclasses import replace
from functools import partial
from typing import Any

from ...format.errors import FormatError
from ...format.specs import ALIGNMENT, round_up
from ..running.tasks import Copy
from ..source import Source
from ..sources.limits import MAX_HEADER_BYTES
from ..sources.safetensors import SAFETENSORS_DTYPES
from ..tensors import Tensor
from .output_plan import (
    OutputPlan,
    PlannedFile,
    Request,
    split_by_size,
    storable_tensors,
    tell_omissions,
    unusable_name,
    write_bytes,
)

_LABELS = {dtype: label for label, dtype in SAFETENSORS_DTYPES.items()}
_METADATA = "__metadata__"
_LENGTH = struct.Struct("<Q")


def plan(source: Source, request: Request) -> OutputPlan:
    tensors = storable(source)
    tell_omissions(source, "safetensors", list(source.assets), metadata=False)
    source = replace(source, metadata={**source.metadata, **request.metadata})
    return OutputPlan(tensors, [plan_file(source, tensors)])


def storable(source: Source) -> dict[str, Tensor]:
    if _METADATA in source.tensors:
        raise unusable_name(source, _METADATA, "safetensors")
    return storable_tensors(source, "safetensors", _holds)


def plan_file(source: Source, tensors: dict[str, Tensor], name: str | None = None) -> PlannedFile:
    """Plan one file with these tensors and the source's metadata."""
    # The format allows no gaps, so only putting the widest elements first aligns every tensor.
    entries, size = {}, 0
    for key in sorted(tensors, key=lambda key: -tensors[key].dtype.block_bytes):
        entries[key] = _entry(source, key, tensors[key], size)
        size += tensors[key].nbytes
    header = _header(source, entries)
    tasks = [
        Copy(key, tensors[key].array, len(header) + entry["data_offsets"][0])
        for key, entry in entries.items()
    ]
    return PlannedFile(len(header) + size, tasks, partial(write_bytes, {0: header}), name=name)


def split(source: Source, tensors: dict[str, Tensor], limit: int) -> list[list[str]]:
    """Return the names in each shard. No offset has more digits than the limit."""
    sizes = {
        name: tensor.nbytes + len(json.dumps({name: _entry(source, name, tensor, limit)}))
        for name, tensor in tensors.items()
    }
    overhead = len(_header(source, {})) + ALIGNMENT
    return split_by_size(source.notices, sizes, limit, overhead, overhead)


def _holds(name: str, tensor: Tensor) -> bool:
    return tensor.dtype in _LABELS


def _entry(source: Source, name: str, tensor: Tensor, start: int) -> dict[str, Any]:
    label, shape = _LABELS[tensor.dtype], list(tensor.shape)
    if label == "F4":  # its shape counts single values where ours counts pairs
        if not shape:
            raise FormatError(
                f"{source.path}: tensor '{name}' is a 0-d {tensor.dtype}, which safetensors cannot "
                "hold; choose another output format"
            )
        shape[-1] *= 2
    return {"dtype": label, "shape": shape, "data_offsets": [start, start + tensor.nbytes]}


def _header(source: Source, entries: dict[str, Any]) -> bytes:
    """Return all that precedes the data, padded with spaces."""
    metadata = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in source.metadata.items()
    }
    table = ({_METADATA: metadata} if metadata else {}) | entries
    try:
        text = json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise FormatError(
            f"{source.path}: its metadata is not valid Unicode, which safetensors needs; "
            "choose another output format"
        ) from None
    length = round_up(_LENGTH.size + len(text), ALIGNMENT) - _LENGTH.size
    if length > MAX_HEADER_BYTES:
        raise FormatError(
            f"{source.path}: the safetensors header would be over its limit of "
            f"{MAX_HEADER_BYTES} bytes; choose another output format"
        )
    return _LENGTH.pack(length) + text.ljust(length)
