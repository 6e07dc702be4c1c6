"""Laying out a GGUF file: version 3, little-endian, whole or in parts."""

import io
import re
import struct
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ....format.dtypes import F32, DType
from ....format.gguf import (
    ALIGNMENT_KEY,
    ARRAY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    NUMBERS,
    STRING,
    TENSOR_TYPES,
    ValueType,
)
from ....format.specs import round_up
from ....models.values import parse_json_object, raising_if_malformed
from ...quantizing.mixes import FILE_TYPE_KEY
from ...running.tasks import Copy
from ...source import Notices, Source
from ...tensors import Tensor
from ..output_plan import OutputPlan, PlannedFile, Request, shard_name, shard_pattern, split_by_size

QUANTIZATION_KEY = "general.quantization_version"

Fields = dict[str, tuple[Any, ValueType]]

_VERSION = 3
_MAX_PARTS = 0xFFFF  # split.count is a u16
_VALUE_CODES = {name: code for code, (name, _) in NUMBERS.items()} | {"string": STRING}
_TENSOR_CODES = {dtype: code for code, dtype in TENSOR_TYPES.items()}
_LENGTH = struct.Struct("<Q")


class RefusalError(Exception):
    """GGUF cannot hold the model, or llama.cpp would run it wrongly."""


def json_asset(source: Source, name: str) -> dict[str, Any]:
    """Parse an asset; one that is absent is empty."""
    return parse_json_object(source.assets.get(name, b"{}"), source.path, name)


well_formed = partial(raising_if_malformed, RefusalError)


def type_fields(tensors: Iterable[Tensor]) -> Fields:
    """Announce the type that most of the matrices have."""
    import gguf

    counts: Counter[DType] = Counter(tensor.dtype for tensor in tensors if len(tensor.shape) > 1)
    narrow = [dtype for dtype, _ in counts.most_common() if dtype != F32]
    name = narrow[0].name.upper() if narrow else ""
    known = gguf.LlamaFileType.__members__
    labels = (f"MOSTLY_{name}", f"MOSTLY_{name}_M") if narrow else ("ALL_F32",)
    file_type = next((known[label] for label in labels if label in known), known["GUESSED"])
    return {
        FILE_TYPE_KEY: (int(file_type), "u32"),
        QUANTIZATION_KEY: (gguf.GGML_QUANT_VERSION, "u32"),
    }


def plan_file(
    fields: Fields, tensors: dict[str, Tensor], request: Request, notices: Notices
) -> OutputPlan:
    alignment = fields[ALIGNMENT_KEY][0] if ALIGNMENT_KEY in fields else DEFAULT_ALIGNMENT
    whole = _plan_part(fields, tensors, alignment)
    if request.max_shard_size is None or whole.size <= request.max_shard_size:
        return OutputPlan(tensors, [whole])

    def part_fields(number: int, count: int) -> Fields:
        """Only the first part has the model's metadata, but each states its own alignment."""
        shared = {key: field for key, field in fields.items() if not number or key == ALIGNMENT_KEY}
        return shared | {
            "split.no": (number, "u16"),
            "split.count": (count, "u16"),
            "split.tensors.count": (len(tensors), "i32"),
        }

    sizes = {
        name: round_up(tensor.nbytes, alignment) + len(_tensor_entry(name, tensor, 0))
        for name, tensor in tensors.items()
    }
    overheads = (_plan_part(part_fields(n, 2), {}, alignment).size + alignment for n in (0, 1))
    shards = split_by_size(notices, sizes, request.max_shard_size, *overheads)
    if len(shards) == 1:
        return OutputPlan(tensors, [whole])
    if len(shards) > _MAX_PARTS:
        raise RefusalError(f"it would take over {_MAX_PARTS} parts; raise --max-shard-size")
    stem, files = re.sub(r"(?i)\.gguf$", "", Path(request.label).name), []
    for number, names in enumerate(shards):
        part = {name: tensors[name] for name in names}
        files.append(_plan_part(part_fields(number, len(shards)), part, alignment))
        files[-1].name = shard_name(stem, number, len(shards), ".gguf")
    earlier = shard_pattern(stem, ".gguf").fullmatch
    return OutputPlan(tensors, files, supersedes=earlier)


def _plan_part(fields: Fields, tensors: dict[str, Tensor], alignment: int) -> PlannedFile:
    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(fields))]
    parts += [_field(key, value, kind) for key, (value, kind) in fields.items()]
    offsets, end = {}, 0
    for name, tensor in tensors.items():
        parts.append(_tensor_entry(name, tensor, end))
        offsets[name] = end
        end += round_up(tensor.nbytes, alignment)  # llama.cpp wants the last one padded too
    header = np.frombuffer(b"".join(parts), np.uint8)
    start = round_up(header.size, alignment)
    tasks = [Copy(name, tensor.array, start + offsets[name]) for name, tensor in tensors.items()]
    return PlannedFile(start + end, tasks, lambda sink: sink.write(0, header))


def _tensor_entry(name: str, tensor: Tensor, offset: int) -> bytes:
    if tensor.dtype not in _TENSOR_CODES:
        raise RefusalError(
            f"tensor '{name}' is {tensor.dtype}, which GGUF lacks; export to another format"
        )
    rank, code = len(tensor.shape), _TENSOR_CODES[tensor.dtype]
    return _string(name) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], code, offset)


def _field(key: str, value: Any, kind: ValueType) -> bytes:
    with well_formed(f"the {kind!s:.40} value of '{key}'"):
        if isinstance(kind, list) or kind.endswith("[]"):
            return _string(key) + struct.pack("<I", ARRAY) + _array(value, kind)
        return _string(key) + struct.pack("<I", _VALUE_CODES[kind]) + _scalars([value], kind)


def _array(values: Any, kind: ValueType) -> bytes:
    if not isinstance(values, list):
        raise TypeError("it is not a list")
    if isinstance(kind, list):
        code, body = ARRAY, b"".join(_array(*pair) for pair in zip(values, kind, strict=True))
    else:
        name = kind.removesuffix("[]")
        code, body = _VALUE_CODES[name], _scalars(values, name)
    return struct.pack("<IQ", code, len(values)) + body


def _scalars(values: list[Any], name: str) -> bytes:
    if name == "string":
        joined = io.BytesIO()  # `join` would take 100 bytes more for each of a tokenizer's merges
        joined.writelines(map(_string, values))
        return joined.getvalue()
    if name.startswith("f"):
        values = [float(value) for value in values]  # NaN and the infinities are held as text
    elif name == "bool" and not all(isinstance(value, bool) for value in values):
        raise TypeError("it is not true or false")  # struct would take anything
    return struct.pack(f"<{len(values)}{NUMBERS[_VALUE_CODES[name]][1]}", *values)


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return _LENGTH.pack(len(encoded)) + encoded
