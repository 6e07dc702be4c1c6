"""`--set` on GGUF's keys: the type that each needs, and whether anything would read it."""

import json
import re
import struct
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from ...format.errors import FormatError
from ...format.gguf import ALIGNMENT_KEY, NUMBERS, ValueType
from ...format.lazy import needs_extra
from ...models.binding import recognise
from ...models.config import CONFIG_KEYS
from ...models.generation import SUPPRESSED_KEY
from ...models.gguf_metadata import ARCHITECTURE_KEY
from ...models.rope import ROPE_TENSORS
from ...models.sentence import CARRIED, GGUF_PREFIX
from ...models.tokenizers.gguf_keys import ALL_STOPS, CLEAN_SPACES, PREFIX, TEMPLATE
from ..tensors import Tensor

_NEARLY_THE_SAME = 0.88  # by difflib: a letter or two of a key are wrong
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
    "i32[]": re.compile(r".*\.(suppress_tokens|eos_token_ids)"),
    "string": re.compile(r"general\..*|tokenizer\.(chat_template(\..*)?|ggml\.(pre|model))"),
}


def gguf_value(key: str, value: Any, kind: ValueType | None) -> tuple[Any, ValueType]:
    """Return the value and its type. `kind` is the type that the key has now, if it exists."""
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


def check_gguf_edits(
    before: Mapping[str, Any], edited: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Refuse a key that is a slip for another, and a value that leaves the model unusable."""
    architecture = before.get(ARCHITECTURE_KEY)
    for key in edited.keys() - before.keys():
        known = {*before, *_known_keys(str(architecture))}
        own = f"{architecture}.{key.partition('.')[2]}"  # if it has another architecture's prefix
        if key not in known and own in known and not key.startswith("general."):
            raise ValueError(f"--set {key}: nothing reads this key; did you mean {own}?")
        if key in CONFIG_KEYS:
            raise ValueError(
                f"--set {key}: a GGUF file has other names for config.json's keys; "
                "`llama-convert inspect --all` lists them"
            )
        check_spelling(key, known)
    for key, value in edited.items():
        if key.startswith(TEMPLATE) and isinstance(value, str):
            from ...models.tokenizers.chat_template import parse_template  # Jinja2 is slow

            parse_template(value, f"--set {key}: not a Jinja template")
        if key.endswith("_token_id") and value >= len(
            before.get(f"{PREFIX}tokens") or range(1 << 32)
        ):
            raise ValueError(f"--set {key}: the vocabulary has no token {value}")
    shapes = {name: t.model_shape for name, t in tensors.items() if name not in ROPE_TENSORS}

    def problem(metadata: Mapping[str, Any]) -> FormatError | None:
        try:
            recognise(shapes, {}, metadata, "--set", lambda name: [])
        except FormatError as error:
            return error
        return None

    if edited and (error := problem({**before, **edited})) and not problem(before):
        raise error


def check_spelling(key: str, known: Collection[str]) -> None:
    for nearest in () if key in known else get_close_matches(key, known, 1, _NEARLY_THE_SAME):
        raise ValueError(f"--set {key}: nothing reads this key; did you mean {nearest}?")


def _known_keys(architecture: str) -> set[str]:
    with needs_extra("gguf"):
        import gguf
    groups = (group for group in vars(gguf.Keys).values() if isinstance(group, type))
    keys = (key for group in groups for name, key in vars(group).items() if name.isupper())
    ours = (SUPPRESSED_KEY, *(PREFIX + key for key in (CLEAN_SPACES, ALL_STOPS)))
    sentence = (GGUF_PREFIX + key for keys in CARRIED.values() for key in keys)
    return {*ours, *sentence, *(str(key).replace("{arch}", architecture) for key in keys)}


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
