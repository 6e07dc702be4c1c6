"""Giving a value from `--set` the type that GGUF and llama.cpp need for its key."""

import json
import re
import struct
from typing import Any

from ..sources.gguf.codes import ALIGNMENT_KEY, NUMBERS, ValueType

_FORMATS = dict(NUMBERS.values())  # a type's name: its code for struct
# llama.cpp refuses a key of another type than it expects, and "500000" does not show which it is.
_USUAL_TYPES = {
    "u32": re.compile(r".*(_count(_kv)?|_length|_token_id|\.count|file_type|quantization_version)"),
    "string[]": re.compile(r"general\.(tags|languages|datasets)"),
    "f32": re.compile(
        r".*(freq_base(_swa)?|epsilon|factor|[._]scale|softcapping|_beta_(fast|slow))"
        r"|general\.sampling\.(temp|top_p|min_p|penalty_repeat)"
    ),
    "i32": re.compile(r"general\.sampling\.(top_k|penalty_last_n)"),
    "string": re.compile(r"general\..*|tokenizer\.(chat_template(\..*)?|ggml\.(pre|model))"),
}


def gguf_value(key: str, value: Any, kind: ValueType | None) -> tuple[Any, ValueType]:
    """Give the value and its type. `kind` is the type that the key has now, if it exists."""
    if key == ALIGNMENT_KEY or key.startswith("split."):
        raise ValueError(f"--set {key}: this key describes the file's layout and cannot be set")
    kind = kind or next((name for name, keys in _USUAL_TYPES.items() if keys.fullmatch(key)), None)
    if isinstance(value, str):
        value = str(value) if kind == "string" else _parsed(value)
    kind = kind or _type_of(value)
    try:
        return _checked(value, kind), kind
    except (TypeError, ValueError, OverflowError, struct.error):
        raise ValueError(f"--set {key}: GGUF needs a {kind} here, not {value!r:.60}") from None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return str(text)


def _type_of(value: Any) -> str:
    if isinstance(value, list):
        kinds = {_type_of(item) for item in value} or {"string"}
        return next((k for k in ("f32", "i64", "i32") if k in kinds), min(kinds)) + "[]"
    if type(value) is int:
        return "u32" if 0 <= value < 1 << 32 else "i32" if -(1 << 31) <= value < 0 else "i64"
    return {bool: "bool", float: "f32"}.get(type(value), "string")


def _checked(value: Any, kind: ValueType) -> Any:
    if isinstance(kind, list) or kind.endswith("[]") != isinstance(value, list):
        raise TypeError
    if isinstance(value, list):
        return [_checked(item, kind.removesuffix("[]")) for item in value]
    if kind == "bool" and value in (0, 1):
        return bool(value)
    if kind == "string" and isinstance(value, str | int | float):
        return str(value)
    if kind in ("bool", "string") or isinstance(value, bool):
        raise TypeError
    layout = f"<{_FORMATS[kind]}"
    return struct.unpack(layout, struct.pack(layout, value))[0]  # checks the range, and rounds
