"""JSON that comes with a model."""

import json
from pathlib import Path
from typing import Any

from ..format.errors import FormatError


def parse_json_object(content: bytes, path: Path, what: str) -> dict[str, Any]:
    """Parse the part of `path` that messages call `what`, in any encoding that JSON allows."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FormatError(
            f"{path}: {what} is not valid JSON ({error}); mend it or download it again"
        ) from None
    if not isinstance(value, dict):
        raise FormatError(f"{path}: {what} is not a JSON object; mend it or download it again")
    return value
