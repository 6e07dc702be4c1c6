"""Parsing the table of items that opens a Marian .bin file."""

import math
import struct
from typing import BinaryIO, NamedTuple

from ....format.dtypes import U8
from ....format.errors import FETCH_AGAIN, UPGRADE, FormatError
from ....format.inputs import InputFile, Region
from ....format.records import MAX_NAME_BYTES
from ....format.specs import MAX_RANK, TensorSpec
from ...marian import layout as marian
from ...marian.layout import ITEM_ALIGNMENT, ITEM_HEADER, PADDING_LENGTH, PREAMBLE, ItemType

MAX_ITEMS = 100_000  # the deepest real models have about a thousand

_ENCRYPTED_VERSION = 2
_FBGEMM_TYPES = {0x802: "packed16", 0x1801: "packed8avx2", 0x2801: "packed8avx512"}
_FIELD_BYTES = 8
_AXIS_BYTES = 4
# The values that the count and the first item's name length, type and rank can have.
_OPENING_FIELDS = (
    range(1, 1 << 32),
    range(1, MAX_NAME_BYTES + 2),
    range(0x101, 1 << 20),
    range(MAX_RANK + 1),
)


class Item(NamedTuple):
    name: str
    type: ItemType
    shape: tuple[int, ...]  # as the header has it
    region: Region

    @property
    def nbytes(self) -> int:
        """The size of its elements, without a multiplier or padding."""
        return math.prod(self.shape) * self.type.dtype.block_bytes


def recognises(file: InputFile, head: bytes) -> bool:
    """There is no magic number, so each of the first fields that is there must be plausible."""
    count = min(len(head) // _FIELD_BYTES, 1 + len(_OPENING_FIELDS))
    if not count:
        return False
    version, *fields = struct.unpack_from(f"<{count}Q", head)
    if version == _ENCRYPTED_VERSION and fields:
        return _has_padding_at(file, PREAMBLE.size + fields[0])  # after the cipher text
    if version != marian.VERSION:
        return False
    if fields[:1] == [0]:
        return _has_padding_at(file, PREAMBLE.size)
    return all(field in allowed for field, allowed in zip(fields, _OPENING_FIELDS, strict=False))


def _has_padding_at(file: InputFile, offset: int) -> bool:
    length = marian.padding_after(offset)
    expected = PADDING_LENGTH.pack(length) + bytes(length)
    if offset + len(expected) > file.size:
        return False
    with file.path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(len(expected)) == expected


def damaged(file: InputFile, problem: str) -> FormatError:
    return file.error(f"damaged Marian model: {problem}; {FETCH_AGAIN}")


def read_items(file: InputFile, stream: BinaryIO) -> list[Item]:
    """Give the items, having checked that they account for the whole file."""

    def take(size: int) -> bytes:
        file.region(stream.tell(), size)
        content = stream.read(size)
        if len(content) < size:
            raise file.changed()
        return content

    version, count = PREAMBLE.unpack(take(PREAMBLE.size))
    if version == _ENCRYPTED_VERSION:
        raise file.error("this Marian model is encrypted; convert an unencrypted copy")
    if count > MAX_ITEMS:
        raise damaged(file, f"it lists {count} items and the limit is {MAX_ITEMS}")
    headers = list(ITEM_HEADER.iter_unpack(take(count * ITEM_HEADER.size)))
    for number, (name_length, _, rank, _) in enumerate(headers):
        if not 0 < name_length <= MAX_NAME_BYTES + 1 or rank > MAX_RANK:
            raise damaged(file, f"item {number} has a name of {name_length} bytes and {rank} axes")
    names = [_decode_name(file, take(name_length)) for name_length, *_ in headers]
    shapes = [struct.unpack(f"<{rank}i", take(rank * _AXIS_BYTES)) for _, _, rank, _ in headers]
    (padding,) = PADDING_LENGTH.unpack(take(PADDING_LENGTH.size))
    if padding > ITEM_ALIGNMENT or any(take(padding)):
        raise damaged(file, "its header does not end in padding")

    offset = stream.tell()
    end = offset + sum(length for *_, length in headers)
    if end > file.size:
        raise file.truncated(end)
    if end < file.size:
        raise damaged(file, f"its items end at byte {end}, but it has {file.size} bytes")
    items: dict[str, Item] = {}
    for name, shape, (_, code, _, length) in zip(names, shapes, headers, strict=True):
        if name in items:
            raise damaged(file, f"two items are named '{name}'")
        items[name] = Item(name, _item_type(file, name, code), shape, file.region(offset, length))
        _check_size(file, items[name])
        offset += length
    return list(items.values())


def _decode_name(file: InputFile, encoded: bytes) -> str:
    if encoded.find(b"\0") != len(encoded) - 1:
        raise damaged(file, "an item's name disagrees with its length")
    try:
        return encoded[:-1].decode()
    except UnicodeDecodeError:
        raise damaged(file, "an item's name is not UTF-8") from None


def _item_type(file: InputFile, name: str, code: int) -> ItemType:
    if code in _FBGEMM_TYPES:
        raise file.error(
            f"tensor '{name}' has Marian's FBGEMM type {_FBGEMM_TYPES[code]}, which only FBGEMM "
            "can unpack; convert the float model that it was made from"
        )
    if code not in marian.ITEM_TYPES:
        raise file.error(
            f"tensor '{name}' has the unknown Marian type {code:#x}; {UPGRADE}, or {FETCH_AGAIN}"
        )
    return marian.ITEM_TYPES[code]


def _check_size(file: InputFile, item: Item) -> None:
    if min(item.shape, default=0) < 0:
        raise damaged(file, f"tensor '{item.name}' has the impossible shape {item.shape}")
    needed = item.nbytes + (marian.MULTIPLIER.size if item.type.dtype.in_planes else 0)
    if needed > item.region.size:
        raise damaged(file, f"tensor '{item.name}' needs {needed} bytes and has {item.region.size}")
    if defect := TensorSpec(U8, item.shape).defect():
        raise damaged(file, f"tensor '{item.name}': {defect}")
