"""Parsing one GGUF file's metadata and table of tensors."""

import math
import re
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..dtypes import DType
from ..errors import FETCH_AGAIN, UPGRADE
from ..inputs import LIFT, InputFile, allowed, gaps
from ..specs import round_up
from .codes import (
    ALIGNMENT_KEY,
    ARRAY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    NUMBERS,
    STRING,
    ValueType,
    tensor_type,
)
from .cursor import MAX_TENSORS, Cursor, as_json_numbers

MAX_NESTING = 16
MAX_KEYS = 1 << 16
MAX_ARRAYS = 1 << 20
_VERSIONS = (1, 2, 3)
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
PART_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class Placed(NamedTuple):
    name: str
    dtype: DType
    blocks: tuple[int, ...]  # the shape, with its last axis counting blocks
    offset: int  # from the start of the data

    @property
    def shape(self) -> tuple[int, ...]:
        return (
            (*self.blocks[:-1], self.blocks[-1] * self.dtype.block_elements) if self.blocks else ()
        )

    @property
    def size(self) -> int:
        return math.prod(self.blocks) * self.dtype.block_bytes


@dataclass(frozen=True)
class Header:
    file: InputFile
    version: int
    big_endian: bool
    metadata: dict[str, Any]
    types: dict[str, ValueType]
    tensors: list[Placed]
    data_start: int
    unread: list[range]  # bytes that are neither header, tensor nor padding


def read_header(file: InputFile) -> Header:
    with file.path.open("rb") as stream:
        return _Parser(Cursor(file, stream)).header()


class _Parser:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        if cursor.take(len(MAGIC)) != MAGIC:
            raise cursor.damaged("it is not a GGUF file")
        # Nothing but the version's own bytes tells the byte order.
        version = cursor.take(4)
        big_endian = version[:2] == b"\0\0"
        cursor.order = ">" if big_endian else "<"
        self._version = int.from_bytes(version, "big" if big_endian else "little")
        if self._version not in _VERSIONS:
            raise cursor.file.error(
                f"GGUF version {self._version} is unknown; unless the file is damaged, {UPGRADE}"
            )
        self._count_letter = "I" if self._version == 1 else "Q"
        self._arrays = 0

    def header(self) -> Header:
        cursor = self._cursor
        tensor_count, key_count = cursor.numbers(self._count_letter, 2)
        self._check_limit(tensor_count, MAX_TENSORS, "tensors")
        self._check_limit(key_count, MAX_KEYS, "metadata keys")
        metadata: dict[str, Any] = {}
        types: dict[str, ValueType] = {}
        for _ in range(key_count):
            (key,) = cursor.strings(self._count_letter, 1)
            if key in metadata:
                raise cursor.damaged(f"the metadata key '{key:.200}' appears twice")
            metadata[key], types[key] = self._value(key)
        tensors = [self._tensor() for _ in range(tensor_count)]

        alignment = metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise cursor.damaged(f"{ALIGNMENT_KEY} is {alignment!r:.40}, not a positive integer")
        start = round_up(cursor.position, alignment)
        stored = [tensor for tensor in tensors if tensor.size]
        self._check_places(stored, start, alignment)
        spans = [range(start + t.offset, start + t.offset + t.size) for t in stored]
        unread = gaps([range(cursor.position), *spans], cursor.file.size, padding=alignment - 1)
        file, big_endian = cursor.file, cursor.order == ">"
        return Header(file, self._version, big_endian, metadata, types, tensors, start, unread)

    def _check_limit(self, count: int, limit: int, what: str) -> None:
        if count > allowed(limit):
            raise self._cursor.file.error(
                f"it claims {count} {what} and the limit is {limit}; {LIFT}"
            )

    def _value(self, key: str) -> tuple[Any, ValueType]:
        code = self._cursor.integer()
        if code == ARRAY:
            return self._array(key, depth=1)
        (value,), name = self._scalars(key, code, 1)
        return value, name

    def _array(self, key: str, depth: int) -> tuple[list[Any], ValueType]:
        self._arrays += 1
        self._check_limit(self._arrays, MAX_ARRAYS, "arrays")
        if depth > MAX_NESTING:
            raise self._cursor.damaged(
                f"it claims {depth} levels of arrays in '{key:.200}' and the limit is {MAX_NESTING}"
            )
        code, count = self._cursor.integer(), self._cursor.integer(self._count_letter)
        if code != ARRAY:
            values, name = self._scalars(key, code, count)
            return values, f"{name}[]"
        self._check_limit(count, MAX_ARRAYS, "arrays")
        inner = [self._array(key, depth + 1) for _ in range(count)]
        return [values for values, _ in inner], [kind for _, kind in inner]

    def _scalars(self, key: str, code: int, count: int) -> tuple[list[Any], str]:
        cursor = self._cursor
        if code == STRING:
            cursor.expect(count, struct.calcsize(self._count_letter))
            return cursor.strings(self._count_letter, count), "string"
        if code not in NUMBERS:
            raise cursor.damaged(f"the metadata key '{key:.200}' has the unknown type {code}")
        name, letter = NUMBERS[code]
        cursor.expect(count, struct.calcsize(letter))
        values = cursor.numbers(letter, count)
        return (as_json_numbers(values) if name.startswith("f") else list(values)), name

    def _tensor(self) -> Placed:
        cursor = self._cursor
        name = cursor.tensor_name(cursor.integer(self._count_letter))
        shape = cursor.shape(self._count_letter, cursor.integer())
        dtype = tensor_type(cursor.integer(), name, cursor.file)
        return Placed(name, dtype, cursor.in_blocks(name, dtype, shape), cursor.integer("Q"))

    def _check_places(self, tensors: list[Placed], start: int, alignment: int) -> None:
        cursor = self._cursor
        previous = None
        for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
            if tensor.offset % alignment:
                raise cursor.damaged(f"tensor '{tensor.name}' is not aligned to {alignment} bytes")
            if previous and tensor.offset < previous.offset + previous.size:
                is_tied = tensor._replace(name=previous.name) == previous
                if not is_tied:
                    raise cursor.damaged(f"tensors '{previous.name}' and '{tensor.name}' overlap")
            previous = tensor
        if previous and (end := start + previous.offset + previous.size) > cursor.file.size:
            raise cursor.file.truncated(end)


def all_parts(given: Header) -> list[Header]:
    """Return every part of a split model, in order, given any of them."""
    parts, names = _parts(given), set()
    for part in parts:
        for name, *_ in part.tensors:
            if name in names:
                raise part.file.error(f"tensor '{name}' appears twice; {FETCH_AGAIN}")
            names.add(name)
    return parts


def _parts(given: Header) -> list[Header]:
    file = given.file
    number, count, total = map(given.metadata.get, SPLIT_KEYS)
    if count in (None, 0, 1):  # merging leaves a count of 0 behind
        return [given]
    if type(number) is not int or type(count) is not int or not 0 <= number < count:
        raise file.error(f"it claims to be part {number!r:.20} of {count!r:.20}; {FETCH_AGAIN}")
    name = PART_NAME.fullmatch(file.path.name)
    if not name or (int(name[2]), int(name[3])) != (number + 1, count):
        raise file.error(
            f"it is part {number + 1} of {count} of a split model, whose parts are found by name; "
            f"call it NAME-{number + 1:05}-of-{count:05}.gguf and put the others beside it"
        )
    paths = [
        file.path.with_name(f"{name[1]}-{n + 1:05}-of-{name[3]}{name[4]}") for n in range(count)
    ]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise file.error(
            f"{len(missing)} of its {count} parts are missing, starting with {missing[0]}; "
            "download them into the same folder"
        )
    parts = [given if n == number else read_header(InputFile.at(p)) for n, p in enumerate(paths)]
    for n, part in enumerate(parts):
        if tuple(map(part.metadata.get, SPLIT_KEYS)) != (n, count, total):
            raise part.file.error(
                f"it is not part {n + 1} of the same model as {file.path.name}; {FETCH_AGAIN}"
            )
    found = sum(len(part.tensors) for part in parts)
    if total not in (None, found):
        raise file.error(
            f"its parts should hold {total!r:.20} tensors but hold {found}; "
            "download all of them again from one release"
        )
    return parts
