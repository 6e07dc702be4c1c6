"""Parsing GGUF's metadata and table of tensors, without trusting any size in them."""

import math
import re
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from .dtypes import DTYPES, DType
from .errors import FETCH_AGAIN, UPGRADE, FormatError
from .index import MAX_METADATA_BYTES, MAX_NAME_BYTES
from .inputs import LIFT, InputFile, allowed, gaps
from .specs import MAX_ELEMENTS, MAX_RANK, round_up

MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32
# The asset that holds what JSON metadata cannot: each key's exact type, and each tensor's first.
TYPES_ASSET = "gguf_types.json"

STRING, ARRAY = 8, 9
# code: (name, struct's letter)
NUMBERS = {
    0: ("u8", "B"),
    1: ("i8", "b"),
    2: ("u16", "H"),
    3: ("i16", "h"),
    4: ("u32", "I"),
    5: ("i32", "i"),
    6: ("f32", "f"),
    7: ("bool", "?"),
    10: ("u64", "Q"),
    11: ("i64", "q"),
    12: ("f64", "d"),
}
# "u32", "string", "f32[]" and the like; an array of arrays lists the type of each.
ValueType = str | list["ValueType"]

_TENSOR_TYPE_NAMES = {
    0: "f32",
    1: "f16",
    2: "q4_0",
    3: "q4_1",
    6: "q5_0",
    7: "q5_1",
    8: "q8_0",
    10: "q2_K",
    11: "q3_K",
    12: "q4_K",
    13: "q5_K",
    14: "q6_K",
    15: "q8_K",
    16: "iq2_xxs",
    17: "iq2_xs",
    18: "iq3_xxs",
    19: "iq1_s",
    20: "iq4_nl",
    21: "iq3_s",
    22: "iq2_s",
    23: "iq4_xs",
    24: "i8",
    25: "i16",
    26: "i32",
    27: "i64",
    28: "f64",
    29: "iq1_m",
    30: "bf16",
    34: "tq1_0",
    35: "tq2_0",
    39: "mxfp4",
    40: "nvfp4",
    41: "q1_0",
    42: "q2_0",
    43: "f8_e4m3fn",
}
TENSOR_TYPES = {code: DTYPES[name] for code, name in _TENSOR_TYPE_NAMES.items()}
_NOT_FOR_FILES = {
    4: "q4_2",
    5: "q4_3",
    9: "q8_1",
    31: "q4_0_4_4",
    32: "q4_0_4_8",
    33: "q4_0_8_8",
    36: "iq4_nl_4_4",
    37: "iq4_nl_4_8",
    38: "iq4_nl_8_8",
}

# Real models have a few thousand tensors, and about a million values with their vocabulary.
MAX_TENSORS = 1 << 18
MAX_VALUES = 1 << 23

MAX_NESTING = 16
MAX_KEYS = 1 << 16
MAX_ARRAYS = 1 << 20
_MANY_STRINGS, _BUFFER_BYTES = 256, 1 << 16
_VERSIONS = (1, 2, 3)
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
PART_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def tensor_type(code: int, name: str, file: InputFile) -> DType:
    if code in _NOT_FOR_FILES:
        raise file.error(
            f"tensor '{name}' is {_NOT_FOR_FILES[code]}, which llama.cpp has withdrawn from "
            "model files; start from another release of the model"
        )
    if code not in TENSOR_TYPES:
        raise file.error(
            f"tensor '{name}' has the unknown type {code}; unless the file is damaged or from a "
            f"fork of llama.cpp, {UPGRADE}"
        )
    return TENSOR_TYPES[code]


class Cursor:
    """Reads numbers and strings in turn, within the file's size and the limits."""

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
        unpack, width = length.unpack_from, length.size
        found: list[str] = []
        while len(found) < count:
            found.append(as_text(self.take(unpack(self.take(width))[0])))
            if count - len(found) < _MANY_STRINGS:
                continue
            # A vocabulary is parsed a buffer at a time, which is three times as fast.
            content, end = self._stream.read(min(_BUFFER_BYTES, self._bytes_allowed)), 0
            size = len(content)
            for _ in range(count - len(found)):
                start = end + width
                if start > size or (stop := start + unpack(content, end)[0]) > size:
                    break
                found.append(content[start:stop].decode("utf-8", "surrogateescape"))
                end = stop
            self._bytes_allowed -= end
            self.skip_to(self.position + end)
        return found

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
        """Return the shape with its last axis counting blocks."""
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
    """Decode UTF-8. Other bytes, as in some vocabularies, survive as lone surrogates."""
    return content.decode("utf-8", "surrogateescape")


def as_json_numbers(values: tuple[Any, ...]) -> list[Any]:
    """JSON has no NaN or infinity, so those become the text that `float` reads back."""
    return [value if math.isfinite(value) else str(value) for value in values]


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
