"""Reading Marian's .bin files, upstream's and the Bergamot fork's."""

import math
import struct
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple

import numpy as np

from ...format.dtypes import U8, Array
from ...format.errors import FETCH_AGAIN, UPGRADE, FormatError
from ...format.index import MAX_NAME_BYTES
from ...format.inputs import InputFile, Region
from ...format.pieces import Box
from ...format.specs import MAX_RANK, ROW_MAJOR, TensorSpec, tiling_for
from .. import marian_format as marian
from ..alphas import as_alpha, holds_alpha
from ..arrays.lazy import Derived, LazyArray
from ..arrays.reader import Reader
from ..arrays.strided import Untiled, strided
from ..marian_format import ITEM_ALIGNMENT, ITEM_HEADER, PADDING_LENGTH, PREAMBLE, ItemType
from ..source import Source
from ..tensors import Tensor, as_floats

MAX_ITEMS = 100_000  # the deepest real models have about a thousand
MAX_CONFIG_BYTES = 1 << 24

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
    """Marian has no magic number, so check that the first fields are plausible."""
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


def read(file: InputFile) -> Source:
    with file.path.open("rb") as stream:
        items = _read_items(file, stream)
        tensors = {item.name: _tensor(item, stream) for item in items}
    is_fork = any(item.type.fork for item in items)
    source = Source(file.path, "Marian (Bergamot)" if is_fork else "Marian", [file], tensors)
    with Reader() as reader:
        if marian.CONFIG in tensors:
            config = tensors.pop(marian.CONFIG)
            check_config(file, config)
            source.assets[marian.CONFIG] = config_text(_read_whole(config, reader).tobytes())
        _attach_alphas(source, reader)
    packed = {tensor.dtype for tensor in tensors.values() if tensor.dtype.in_planes}
    if packed:
        source.dtype = max(packed, key=lambda dtype: (dtype.has_alpha, dtype.block_bytes)).name
    return source


def _has_padding_at(file: InputFile, offset: int) -> bool:
    length = marian.padding_after(offset)
    expected = PADDING_LENGTH.pack(length) + bytes(length)
    if offset + len(expected) > file.size:
        return False
    with file.path.open("rb") as stream:
        stream.seek(offset)
        return stream.read(len(expected)) == expected


def _damaged(file: InputFile, problem: str) -> FormatError:
    return file.error(f"damaged Marian model: {problem}; {FETCH_AGAIN}")


def _read_items(file: InputFile, stream: BinaryIO) -> list[Item]:
    """Return the items, having checked that they account for the whole file."""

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
        raise _damaged(file, f"it lists {count} items and the limit is {MAX_ITEMS}")
    headers = list(ITEM_HEADER.iter_unpack(take(count * ITEM_HEADER.size)))
    for number, (name_length, _, rank, _) in enumerate(headers):
        if not 0 < name_length <= MAX_NAME_BYTES + 1 or rank > MAX_RANK:
            raise _damaged(file, f"item {number} has a name of {name_length} bytes and {rank} axes")
    names = [_decode_name(file, take(name_length)) for name_length, *_ in headers]
    shapes = [struct.unpack(f"<{rank}i", take(rank * _AXIS_BYTES)) for _, _, rank, _ in headers]
    (padding,) = PADDING_LENGTH.unpack(take(PADDING_LENGTH.size))
    if padding > ITEM_ALIGNMENT or any(take(padding)):
        raise _damaged(file, "its header does not end in padding")

    offset = stream.tell()
    end = offset + sum(length for *_, length in headers)
    if end > file.size:
        raise file.truncated(end)
    if end < file.size:
        raise _damaged(file, f"its items end at byte {end}, but it has {file.size} bytes")
    items: dict[str, Item] = {}
    for name, shape, (_, code, _, length) in zip(names, shapes, headers, strict=True):
        if name in items:
            raise _damaged(file, f"two items are named '{name}'")
        items[name] = Item(name, _item_type(file, name, code), shape, file.region(offset, length))
        _check_size(file, items[name])
        offset += length
    return list(items.values())


def _decode_name(file: InputFile, encoded: bytes) -> str:
    if encoded.find(b"\0") != len(encoded) - 1:
        raise _damaged(file, "an item's name disagrees with its length")
    try:
        return encoded[:-1].decode()
    except UnicodeDecodeError:
        raise _damaged(file, "an item's name is not UTF-8") from None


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
        raise _damaged(file, f"tensor '{item.name}' has the impossible shape {item.shape}")
    needed = item.nbytes + (marian.MULTIPLIER.size if item.type.dtype.in_planes else 0)
    if needed > item.region.size:
        raise _damaged(
            file, f"tensor '{item.name}' needs {needed} bytes and has {item.region.size}"
        )
    if defect := TensorSpec(U8, item.shape).defect():
        raise _damaged(file, f"tensor '{item.name}': {defect}")


def check_config(file: InputFile, config: Tensor) -> None:
    if config.dtype.name not in ("i8", "u8") or config.nbytes > MAX_CONFIG_BYTES:
        raise _damaged(file, f"'{marian.CONFIG}' is not text of at most {MAX_CONFIG_BYTES} bytes")


def config_text(content: bytes) -> bytes:
    """Cut off the NUL that ends the settings, and any padding."""
    return content.partition(b"\0")[0]


def _read_whole(tensor: Tensor, reader: Reader) -> Array:
    return tensor.array.read_flat(0, math.prod(tensor.shape), reader)


def _tensor(item: Item, stream: BinaryIO) -> Tensor:
    name, dtype, file = item.name, item.type.dtype, item.region.file
    if not dtype.in_planes:
        return Tensor(dtype, strided(name, item.region, dtype.array_dtype, item.shape))

    transposed = not (item.type.fork and marian.is_embedding(name))
    shape = item.shape[::-1] if transposed else item.shape
    tiling = tiling_for(dtype, item.type.layout)
    fits = tiling == ROW_MAJOR or marian.fits_tiles(dtype, shape, tiling.run)
    if len(shape) != 2 or 0 in shape or not fits:
        raise _damaged(file, f"tensor '{name}' has shape {item.shape}, which its type cannot hold")
    array: LazyArray
    if tiling == ROW_MAJOR:
        array = strided(name, item.region, dtype.array_dtype, shape)
    else:
        plane = strided(name, item.region, U8.array_dtype, (shape[0], item.nbytes // shape[0]))
        array = Untiled(plane, tiling, dtype.array_dtype, shape)

    stream.seek(item.region.offset + item.nbytes)
    stored = stream.read(marian.MULTIPLIER.size)
    if len(stored) < marian.MULTIPLIER.size:
        raise file.changed()
    (multiplier,) = marian.MULTIPLIER.unpack(stored)
    if multiplier == math.inf:  # Marian's 127 / 0 for a matrix of zeros, whose integers are junk
        return Tensor(dtype, _Zeros(array), transposed, 1.0)
    if not multiplier >= np.finfo(np.float32).tiny:
        raise _damaged(file, f"tensor '{name}' has the impossible multiplier {multiplier}")
    return Tensor(dtype, array, transposed, multiplier)


@dataclass(frozen=True)
class _Zeros(Derived):
    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = 0


def _attach_alphas(source: Source, reader: Reader) -> None:
    """Retype each 8-bit matrix that has an alpha item as Alpha. The alpha items are kept."""
    tensors = source.tensors
    for name, tensor in tensors.items():
        item = next((item for item in marian.alpha_names(name) if item in tensors), None)
        if tensor.dtype is not marian.INTGEMM8 or item is None:
            continue
        alpha = None
        if holds_alpha(tensors[item]):
            with np.errstate(over="ignore"):
                alpha = as_alpha(float(_read_whole(as_floats(tensors[item]), reader)[0]))
        if alpha:
            tensors[name] = replace(
                tensor, dtype=marian.INTGEMM8_ALPHA, activation_multiplier=alpha
            )
        else:
            source.notices.warn(
                f"{source.path}: '{item}' is not one positive number, so '{name}' stays intgemm8"
            )
