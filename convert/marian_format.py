"""What Marian's names mean, and the structure of its .bin files.

A file is a version and an item count, a header for each item, all the names, all the shapes,
padding, and the items' data. An intgemm item's shape says (inputs, outputs), but its integers
are (outputs, inputs), and one f32 multiplier follows them.

There are two dialects: upstream's and that of the Bergamot fork.
"""

import re
import struct
from collections.abc import Collection
from typing import NamedTuple

from ..format.dtypes import DTYPES, DType
from .source import Source

CONFIG = "special:model.yml"
ALPHA_SUFFIX = "_QuantMultA"
# The fork's name for the output layer's alpha once a shortlist has picked its columns.
SHORTLIST_ALPHA = "none" + ALPHA_SUFFIX

INTGEMM8, INTGEMM16, INTGEMM8_ALPHA = (
    DTYPES[name] for name in ("intgemm8", "intgemm16", "intgemm8shiftedAlpha")
)

VERSION = 1
PREAMBLE = struct.Struct("<2Q")  # version, item count
ITEM_HEADER = struct.Struct("<4Q")  # name length with its NUL, type code, rank, data length
PADDING_LENGTH = struct.Struct("<Q")
MULTIPLIER = struct.Struct("<f")
ITEM_ALIGNMENT = 256


class ItemType(NamedTuple):
    dtype: DType
    layout: str = "portable"
    fork: bool = False  # set only where the dialects differ


ITEM_TYPES = {
    # The low byte of a code is the size of an element.
    **{0x100 + size: ItemType(DTYPES[f"i{8 * size}"]) for size in (1, 2, 4, 8)},
    **{0x200 + size: ItemType(DTYPES[f"u{8 * size}"]) for size in (1, 2, 4, 8)},
    **{0x400 + size: ItemType(DTYPES[f"f{8 * size}"]) for size in (2, 4, 8)},
    0x4101: ItemType(INTGEMM8, fork=True),
    0x4102: ItemType(INTGEMM16, fork=True),
    0x10001: ItemType(INTGEMM8),
    0x18001: ItemType(INTGEMM8, "ssse3"),
    0x11001: ItemType(INTGEMM8, "avx2"),
    0x12001: ItemType(INTGEMM8, "avx512"),
    0x13001: ItemType(INTGEMM8, "avx512"),  # VNNI, which Marian also chooses for the code above
    0x10002: ItemType(INTGEMM16),
    0x14002: ItemType(INTGEMM16, "ssse3"),
    0x11002: ItemType(INTGEMM16, "avx2"),
    0x12002: ItemType(INTGEMM16, "avx512"),
}

_TELLTALE = re.compile(r"Wemb|(encoder|decoder)[0-9]*_(\w+_)?W(emb|\w?)")
_TILE_OUTPUTS = 8
_WIDEST_REGISTER = 64  # bytes


def padding_after(header_bytes: int) -> int:
    """Count the zeros between the padding's length and the first item's data: never none."""
    return ITEM_ALIGNMENT - (header_bytes + PADDING_LENGTH.size) % ITEM_ALIGNMENT


def has_marian_names(names: Collection[str]) -> bool:
    return any(map(_TELLTALE.fullmatch, names))


def is_weight(name: str) -> bool:
    """Marian's test for a matrix to quantise: at most one character follows the first `_W`."""
    _, found, rest = name.partition("_W")
    return bool(found) and len(rest) <= 1


def is_embedding(name: str) -> bool:
    """The fork's test for what it stores untransposed. It catches Wemb_QuantMultA too."""
    return "Wemb" in name


def has_row_per_word(name: str) -> bool:
    """Whether a matrix is (vocabulary, width), where the others are (inputs, outputs)."""
    return is_embedding(name) or name.endswith("_Wt")


def alpha_names(weight: str) -> tuple[str, ...]:
    """Name the items that may hold a weight's activation multiplier, the likeliest first."""
    is_output = weight in ("Wemb", "decoder_Wemb")
    return (weight + ALPHA_SUFFIX, SHORTLIST_ALPHA) if is_output else (weight + ALPHA_SUFFIX,)


def fits_tiles(dtype: DType, shape: tuple[int, ...], run: int = 0) -> bool:
    """Whether (outputs, inputs) fills tiles whose runs are `run` bytes, or those of every CPU."""
    if len(shape) != 2:
        return False
    outputs, row_bytes = shape[0], shape[1] * dtype.block_bytes
    return not (outputs % _TILE_OUTPUTS or row_bytes % (run or _WIDEST_REGISTER))


def is_marian(source: Source) -> bool:
    return (
        source.format.startswith("Marian")
        or CONFIG in source.assets
        or has_marian_names(source.tensors)
    )
