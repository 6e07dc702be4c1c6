"""Taking values of known kinds from an inert pickle, which may hold anything in their place."""

from typing import Any

from ....format.errors import FETCH_AGAIN, FormatError
from ....format.inputs import InputFile
from ..limits import are_sizes
from ..pytorch.tensors import plain_size
from ..pytorch.unpickling import Object


class Fields:
    """`what` names the value, for the error if it is of another kind."""

    def __init__(self, file: InputFile) -> None:
        self.file = file

    def malformed(self, what: str) -> FormatError:
        return self.file.error(f"its {what:.200} is missing or malformed; {FETCH_AGAIN}")

    def pairs(self, value: Any, what: str) -> list[tuple[Any, Any]]:
        if not isinstance(value, Object):
            raise self.malformed(what)
        return value.entries

    def table(self, value: Any, what: str) -> dict[str, Any]:
        """Give a dict's entries that have text for keys, or an instance's attributes."""
        if isinstance(value, Object) and value.is_instance and not value.entries:
            value = value.state
        return {key: part for key, part in self.pairs(value, what) if isinstance(key, str)}

    def items(self, value: Any, what: str) -> list[Any]:
        if not isinstance(value, list | tuple):
            raise self.malformed(what)
        return list(value)

    def sizes(self, value: Any, what: str, count: int | None = None) -> tuple[int, ...]:
        """Give a shape, or else `count` lengths or offsets."""
        if not are_sizes(value := plain_size(value), count):
            raise self.malformed(what)
        return tuple(value)
