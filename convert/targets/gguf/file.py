"""Laying out a GGUF file: version 3, little-endian, in one part."""

import struct
from typing import Any

import numpy as np

from ....format.specs import round_up
from ...running.tasks import Copy
from ...sources.gguf.codes import (
    ALIGNMENT_KEY,
    ARRAY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    NUMBERS,
    STRING,
    TENSOR_TYPES,
    ValueType,
)
from ...tensors import Tensor
from ..output_plan import OutputPlan
from .content import Content, RefusalError, well_formed

_VERSION = 3
_VALUE_CODES = {name: code for code, (name, _) in NUMBERS.items()} | {"string": STRING}
_TENSOR_CODES = {dtype: code for code, dtype in TENSOR_TYPES.items()}
_LENGTH = struct.Struct("<Q")


def plan_file(content: Content) -> OutputPlan:
    fields, tensors = content.fields, content.tensors
    alignment = fields[ALIGNMENT_KEY][0] if ALIGNMENT_KEY in fields else DEFAULT_ALIGNMENT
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
    return OutputPlan(
        start + end, tensors, tasks, lambda sink: sink.write(0, header), notices=content.notices
    )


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
        return b"".join(map(_string, values))
    if name.startswith("f"):
        values = [float(value) for value in values]  # NaN and the infinities are held as text
    elif name == "bool" and not all(isinstance(value, bool) for value in values):
        raise TypeError("it is not true or false")  # struct would take anything
    return struct.pack(f"<{len(values)}{NUMBERS[_VALUE_CODES[name]][1]}", *values)


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return _LENGTH.pack(len(encoded)) + encoded
