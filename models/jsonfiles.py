"""JSON that comes with a model."""

import json
from pathlib import Path
from typing import Any

from ..format.errors import FormatError

_REMEDY = "mend it or download it again"


def parse_json_object(content: bytes, path: object, what: str) -> dict[str, Any]:
    """Parse the part of `path` that messages call `what`, in any encoding that JSON allows."""
    if not content:
        raise FormatError(f"{path}: {what} is empty; {_REMEDY}")
    try:
        value = json.loads(content, object_pairs_hook=_unambiguous)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path}: {what} is not valid JSON ({error}); {_REMEDY}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{path}: {what} is not a JSON object; {_REMEDY}")
    return value


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if result[key] is not value and result[key] != value:
                raise ValueError(f"duplicate key '{key:.200}' has two different values")
    return result


def as_plain_utf8(content: bytes, path: Path) -> bytes:
    """Re-encode text as transformers and tokenizers need it: UTF-8 without a byte-order mark."""
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError as error:
        raise FormatError(f"{path}: not Unicode text ({error}); save it as UTF-8") from None
