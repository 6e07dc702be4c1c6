"""Reading the fields of a GGUF or ggml file in order, without trusting any length."""

import math
import struct
from typing import Any, BinaryIO

from ..dtypes import DType
from ..errors import FETCH_AGAIN, FormatError
from ..inputs import LIFT, InputFile, allowed
from ..records import MAX_METADATA_BYTES, MAX_NAME_BYTES
from ..specs import MAX_ELEMENTS, MAX_RANK

# Real models have a few thousand tensors, and about a million values with their vocabulary.
MAX_TENSORS = 1 << 18
MAX_VALUES = 1 << 23


class Cursor:
    def __init__(self, file: InputFile, stream: BinaryIO) -> None:
        self.file = file
        self.order = "<"
        self.position = 0
        self._stream = stream
        self._bytes_allowed = MAX_METADATA_BYTES
        self._values_allowed = allowed(MAX_VALUES)

    def damaged(self, problem: str) -> FormatError:
        return self.file.error(f"{problem}; {FETCH_AGAIN}")

    def expect(self, count: int, least_bytes: int) -> None:
        """Refuse a count of values before anything is allocated for them."""
        self._check_room(count * least_bytes)
        self._values_allowed -= count
        if self._values_allowed < 0:
            raise self.file.error(f"its metadata is over the limit of {MAX_VALUES} values; {LIFT}")

    def take(self, size: int) -> bytes:
        self._check_room(size)
        content = self._stream.read(size)
        if len(content) < size:
            raise self.file.changed()
        self.position += size
        self._bytes_allowed -= size
        return content

    def skip_to(self, position: int) -> None:
        self.position = self._stream.seek(position)

    def numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        content = self.take(count * struct.calcsize(self.order + letter))
        return struct.unpack(f"{self.order}{count}{letter}", content)

    def integer(self, letter: str = "I") -> int:
        return int(self.numbers(letter, 1)[0])

    def strings(self, length_letter: str, count: int) -> list[str]:
        length = struct.Struct(self.order + length_letter)
        take, unpack, width = self.take, length.unpack, length.size
        return [as_text(take(unpack(take(width))[0])) for _ in range(count)]

    def tensor_name(self, size: int) -> str:
        if size > MAX_NAME_BYTES:
            raise self.damaged(f"a name of {size} bytes is over the limit of {MAX_NAME_BYTES}")
        try:
            return self.take(size).decode()
        except UnicodeDecodeError as error:
            raise self.damaged(f"the tensor name {error.object!r:.200} is not UTF-8") from None

    def shape(self, letter: str, rank: int) -> tuple[int, ...]:
        """Read axes that are stored innermost first."""
        if rank > MAX_RANK:
            raise self.damaged(f"a tensor has {rank} axes and the limit is {MAX_RANK}")
        return self.numbers(letter, rank)[::-1]

    def in_blocks(self, name: str, dtype: DType, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Give the shape with its last axis counting blocks."""
        if math.prod(length or 1 for length in shape) > MAX_ELEMENTS:
            raise self.damaged(f"tensor '{name}' has the impossible shape {shape}")
        blocks, rest = divmod(shape[-1] if shape else 1, dtype.block_elements)
        if rest:
            raise self.damaged(
                f"tensor '{name}' has shape {shape}, but {dtype} needs rows of a multiple of "
                f"{dtype.block_elements}"
            )
        return (*shape[:-1], blocks) if shape else ()

    def _check_room(self, size: int) -> None:
        if self.position + size > self.file.size:
            raise self.file.truncated(f"at least {self.position + size}")
        if size > self._bytes_allowed:
            raise self.damaged(f"its metadata is over the limit of {MAX_METADATA_BYTES} bytes")


def as_text(content: bytes) -> str:
    """Bytes that are not UTF-8, as in some vocabularies, survive as lone surrogates."""
    return content.decode("utf-8", "surrogateescape")


def as_json_numbers(values: tuple[Any, ...]) -> list[Any]:
    """JSON has no NaN or infinity, so those become the text that `float` reads back."""
    return [value if math.isfinite(value) else str(value) for value in values]
