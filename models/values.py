"""Reading settings from JSON or from metadata, where any value may be of the wrong kind."""

import json
import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..format.errors import FormatError

_LARGEST = 1 << 63

_REMEDY = "mend it or download it again"

_SYMPTOMS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


class UnsupportedModelError(FormatError):
    """The model's family is unknown, or it has a setting that the records do not cover."""


class IncompleteModelError(FormatError):
    """Tensors that the model's settings call for are missing, or have other shapes."""


@dataclass(frozen=True)
class Values:
    table: Mapping[str, Any]
    what: str  # for messages: "config.json"
    asked: set[str] = field(default_factory=set, compare=False)  # the keys that were looked up
    spellings: Mapping[str, str] = field(default_factory=dict)  # where the file has another key

    def __contains__(self, key: str) -> bool:
        self.asked.add(key)
        return self.table.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.table[key] if key in self else default

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            raise self.wrong(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.get(key) else None

    def count(self, key: str, default: int | None = None, *, limit: int = _LARGEST) -> int:
        value = self.number(key, default)
        if not value.is_integer():
            raise self.wrong(key, "a whole number")
        if value > limit:
            raise self.wrong(key, f"at most {limit}")
        return int(value)

    def whole(self, key: str, default: int) -> int:
        """Return a count that may be 0."""
        return self.count(key) if self.get(key) else 0 if key in self else default

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.items(key, length)
        if not all(type(value) in (int, float) and 0 < value < math.inf for value in values):
            raise self.wrong(key, "positive numbers")
        return tuple(map(float, values))

    def numbers_from_0(self, key: str) -> list[int]:
        """Return a list of any length, such as of layers. Null is an empty one."""
        values = self.get(key, [])
        if not isinstance(values, list) or any(type(n) is not int or n < 0 for n in values):
            raise self.wrong(key, "a list of whole numbers")
        return values

    def count_by_layer(self, key: str, layers: int) -> tuple[int | None, list[bool]]:
        """Read a count, or a list of one count and zeros. Return it, and which layers have it."""
        if not isinstance(self.get(key), list):
            return self.count(key), [True] * layers
        self.items(key, layers)
        counts = self.numbers_from_0(key)
        if len(set(counts) - {0}) > 1:
            raise self.wrong(key, "the same number for each layer that has any")
        return max(counts) or None, list(map(bool, counts))

    def items(self, key: str, length: int) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != length:
            raise self.wrong(key, f"a list of {length}")
        return values

    def section(self, key: str) -> "Values":
        section = self.get(key) or {}
        if not isinstance(section, dict):
            raise self.wrong(key, "an object")
        return Values(section, self.what)

    def wrong(self, key: str, expected: str) -> FormatError:
        found = "null" if self.table.get(key, 0) is None else repr(self.table.get(key))
        key = self.spellings.get(key, key)
        return FormatError(f"{self.what} needs {expected} as '{key}', found {found:.40}; mend it")

    def unsupported(self, key: str, family: object, value: Any = None) -> UnsupportedModelError:
        value = self.table.get(key) if value is None else value
        return UnsupportedModelError(
            f"'{self.spellings.get(key, key):.200}': {value!r:.80} in {self.what} is not supported "
            f"for {family}"
        )


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < _LARGEST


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


@contextmanager
def raising_if_malformed(refusal: type[Exception], what: str) -> Iterator[None]:
    """Raise `refusal`, blaming `what`, when the block meets a missing or mistyped member."""
    try:
        yield
    except FormatError:
        raise
    except Exception as error:
        # The tokenizers library raises plain Exception.
        if not isinstance(error, _SYMPTOMS) and type(error) is not Exception:
            raise
        raise refusal(
            f"{what} is malformed ({type(error).__name__}: {error!s:.200}); "
            "mend it or download it again"
        ) from None
