"""The index's fixed-size records, and what they mean."""

import functools
import struct
from typing import NamedTuple

import numpy as np

from .dtypes import dtype_named
from .errors import UPGRADE
from .header import DIGEST_BYTES, Header, decode_label
from .layouts import Tiling
from .specs import MAX_RANK, TensorSpec

MAX_RECORDS = 1 << 21
MAX_INDEX_BYTES = 1 << 28
MAX_NAME_BYTES = 4096
MAX_METADATA_BYTES = 1 << 27
PROVENANCE_ASSET = "llama-convert/provenance.json"  # not one of the model's own files
UNSET = 0xFFFFFFFF

RECORD = np.dtype(
    [
        ("offset", "<u8"),
        ("size", "<u8"),
        ("name_offset", "<u4"),
        ("spec", "<u4"),
        ("first_piece", "<u4"),
        ("owner", "<u4"),  # the record that these bytes were stored for: itself unless tied
        ("expert_layer", "<u4"),
        ("expert_number", "<u4"),
        ("multiplier", "<f4"),
        ("activation_multiplier", "<f4"),
        ("reserved", "<u8", 2),
    ]
)
# dtype, rank, flags, tile rows, tile run, reserved, axes
SPEC = struct.Struct(f"<24s4B4x{MAX_RANK}Q")
_TRANSPOSED, _STACKED = 1, 2


class Expert(NamedTuple):
    layer: int
    number: int | None  # None for a stack, which holds every expert of the layer


class Entry(NamedTuple):
    """What the index says about a tensor, apart from its offset."""

    name: str
    spec: TensorSpec
    multiplier: float = 0.0  # intgemm types: integer = real value * multiplier
    activation_multiplier: float = 0.0  # Alpha types
    tied_to: str | None = None  # an earlier tensor whose bytes this one shares
    expert: Expert | None = None


def section_ends(header: Header) -> tuple[int, int, int, int]:
    """Give where the records, forms, checksums and names end, counted from the index's start."""
    records = header.record_count * RECORD.itemsize
    specs = records + header.spec_count * SPEC.size
    checksums = specs + header.piece_count * DIGEST_BYTES
    return records, specs, checksums, checksums + header.names_size


def encode_spec(spec: TensorSpec) -> bytes:
    flags = _TRANSPOSED * spec.transposed | _STACKED * spec.stacked
    axes = spec.shape + (0,) * (MAX_RANK - len(spec.shape))
    return SPEC.pack(spec.dtype.name.encode("ascii"), len(spec.shape), flags, *spec.tiling, *axes)


@functools.lru_cache(maxsize=1024)  # a model and its variant, opened together, share most forms
def decode_spec(encoded: bytes, layout: str) -> TensorSpec | str:
    """Decode a form (a type, shape and tiling), or give text that says what is wrong."""
    label, rank, flags, tile_rows, tile_run, *axes = SPEC.unpack(encoded)
    name = decode_label(label)
    dtype = dtype_named(name)
    if not dtype:
        return f"unknown dtype '{name}'; {UPGRADE}" if name else "its dtype is not a label"
    if flags & ~(_TRANSPOSED | _STACKED):
        return f"unknown tensor flags {flags:#x}; {UPGRADE}"
    if rank > MAX_RANK or any(axes[rank:]):
        return f"rank {rank} is over the limit of {MAX_RANK} or disagrees with the shape"
    tiling = Tiling(tile_rows, tile_run)
    spec = TensorSpec(
        dtype, tuple(axes[:rank]), tiling, bool(flags & _TRANSPOSED), bool(flags & _STACKED)
    )
    if spec.in_layout(layout) is not spec:
        return f"tiling {tuple(tiling)} is not that of {dtype} in the {layout} layout"
    return spec.defect() or spec
