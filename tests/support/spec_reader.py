"""A second reader, written from docs/format.md, that shares no code with the package.

It is for sound files: it parses, checks digests and padding, works out the content id and gives
values. The structural rules have their second implementation in c/llama_convert.h.
"""

import json
import math
import struct
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_128_digest as digest

MAGIC = bytes.fromhex("894c43560d0a1a0a")
NONE = 0xFFFFFFFF
TRANSPOSED, STACKED = 1, 2

HEADER = struct.Struct("<8sII24s16s8sQQQIIIIQ16s16s16s80s16s")
RECORD = struct.Struct("<QQIIIIIIff16s")
FORM = struct.Struct("<24sBBBB4s128s")
Header = namedtuple(
    "Header",
    "magic version flags dtype layout kind file_size index_offset index_size tensor_count "
    "asset_count form_count piece_count names_size content_id parent_id index_checksum reserved "
    "checksum",
)
Record = namedtuple(
    "Record",
    "offset size name_offset form first_piece owner expert_layer expert_number multiplier "
    "activation_multiplier reserved",
)
Form = namedtuple("Form", "dtype rank flags tile_rows tile_run reserved shape")
Geometry = namedtuple("Geometry", "slabs stride units unit side")

PLAIN_BYTES = {
    name: size
    for size, names in {
        1: "bool i8 u8 f4_e2m1fn_x2 f8_e3m4 f8_e4m3 f8_e4m3b11fnuz f8_e4m3fn f8_e4m3fnuz f8_e5m2 "
        "f8_e5m2fnuz f8_e8m0fnu",
        2: "i16 u16 f16 bf16",
        4: "i32 u32 f32 c32",
        8: "i64 u64 f64 c64",
        16: "c128",
    }.items()
    for name in names.split()
}
# Name: (elements, bytes) of a block.
OPAQUE_BLOCKS = {
    name: (elements, size)
    for elements, sizes in {
        32: {"q4_1": 20, "q5_0": 22, "q5_1": 24, "iq4_nl": 18, "mxfp4": 17},
        64: {"nvfp4": 36},
        128: {"q1_0": 18},
        256: {"q2_K": 84, "q3_K": 110, "q4_K": 144, "q5_K": 176, "q6_K": 210, "q8_K": 292}
        | {"iq1_s": 50, "iq1_m": 56, "iq2_xxs": 66, "iq2_xs": 74, "iq2_s": 82, "iq3_xxs": 98}
        | {"iq3_s": 110, "iq4_xs": 136, "tq1_0": 54, "tq2_0": 66},
    }.items()
    for name, size in sizes.items()
}
EVERY_OPAQUE_BLOCK = OPAQUE_BLOCKS | {"q2_0": (64, 18)}  # with those that the golden files lack
SCALED = ("q8_0", "q4_0")
INTGEMM = ("intgemm16", "intgemm8", "intgemm8shifted", "intgemm8shiftedAlpha")
PACKED = SCALED + INTGEMM
# Layout: the tilings of the scaled types and of the intgemm types.
TILINGS = {
    "portable": ((1, 0), (1, 0)),
    "ssse3": ((4, 4), (8, 16)),
    "avx2": ((8, 4), (8, 32)),
    "avx512": ((16, 4), (8, 64)),
}


class SpecError(Exception):
    """The file is not as the specification says."""


def require(condition, what):
    if not condition:
        raise SpecError(what)


def up(value, multiple):
    return -(-value // multiple) * multiple


def label(field):
    return field.rstrip(b"\0").decode("ascii")


def block_of(dtype):
    """Return the elements and the bytes of a plain or an opaque block."""
    if dtype in EVERY_OPAQUE_BLOCK:
        return EVERY_OPAQUE_BLOCK[dtype]
    if dtype in PLAIN_BYTES:
        return 1, PLAIN_BYTES[dtype]
    if dtype[:2] in ("M8", "m8"):
        return 1, 8
    return 1, int(dtype[1:]) * {"S": 1, "U": 4}[dtype[0]]


def geometry_of(dtype, shape, stacked):
    if dtype in PACKED:
        *outer, rows, columns = (1, *shape)
        slabs, units = math.prod(outer), up(rows, 16)
        if dtype in SCALED:
            unit, side = columns // (2 if dtype == "q4_0" else 1), columns // 16
        else:
            unit = up(columns * (2 if dtype == "intgemm16" else 1), 64)
            side = 4 if "shifted" in dtype else 0
    else:
        elements, unit = block_of(dtype)
        slabs, side = shape[0] if stacked else 1, 0
        units = math.prod(shape) // slabs // elements
    alignment = 4096 if stacked else 64 if dtype in PACKED else 1
    return Geometry(slabs, up(units * (unit + side), alignment), units, unit, side)


def untile(plane, rows, run):
    """Put a stored (units, width) plane in row-major order, by the specification's formula."""
    if rows == 1:
        return plane
    units, width = plane.shape
    n, k = np.arange(units)[:, None], np.arange(width)
    return plane.ravel()[
        n // rows * rows * width + k // run * rows * run + n % rows * run + k % run
    ]


@dataclass
class Entry:
    """A tensor, an asset or the metadata."""

    name: str
    record: Record
    form: Form
    stored: np.ndarray

    def __post_init__(self):
        self.dtype = label(self.form.dtype)
        self.shape = struct.unpack("<16Q", self.form.shape)[: self.form.rank]
        self.transposed = bool(self.form.flags & TRANSPOSED)
        self.stacked = bool(self.form.flags & STACKED)
        self.tiling = (self.form.tile_rows, self.form.tile_run)
        self.geometry = geometry_of(self.dtype, self.shape, self.stacked)

    def planes(self, portable):
        """Yield each slab's data and side planes, as (units, bytes) arrays."""
        slabs, stride, units, unit, side = self.geometry
        for slab in self.stored.reshape(slabs, stride):
            data = slab[: units * unit].reshape(units, unit)
            extra = slab[units * unit : units * (unit + side)].reshape(units, side)
            if portable:
                data = untile(data, *self.tiling)
            if portable and self.dtype in SCALED:
                extra = untile(extra, self.form.tile_rows, 2)
            yield data, extra

    def digests(self, portable=False):
        group = 16 if self.dtype in PACKED else 1
        step = max(1, 1048576 // (group * self.geometry.unit)) * group
        return [
            digest(data[start : start + step].tobytes() + side[start : start + step].tobytes())
            for data, side in self.planes(portable)
            for start in range(0, self.geometry.units, step)
        ]

    def tobytes(self):
        """Return the elements or blocks of a plain or an opaque tensor, without padding."""
        return b"".join(data.tobytes() for data, _ in self.planes(portable=True))

    def dequantize(self):
        rows, columns = (1, *self.shape)[-2:]
        slabs = [self._slab_values(*planes) for planes in self.planes(portable=True)]
        for values in slabs:
            require(not values[:, columns:].any(), f"{self.name}: the end of a row is not zero")
        for data, side in self.planes(portable=True):
            require(not data[rows:].any() and not side[rows:].any(), "added rows are not zero")
        return np.stack([values[:rows, :columns] for values in slabs]).reshape(self.shape)

    def _slab_values(self, data, side):
        if self.dtype in INTGEMM:
            integers = data.view("<i2" if self.dtype == "intgemm16" else "i1")
            if side.size:
                require((side.view("<i4")[:, 0] == integers.sum(axis=1)).all(), "row sums")
            return integers.astype(np.float32) / np.float32(self.record.multiplier)
        if self.dtype == "q8_0":
            integers = data.view("i1").reshape(len(data), -1, 32)
        else:
            pairs = data.reshape(len(data), -1, 16)
            integers = np.concatenate([pairs & 15, pairs >> 4], axis=2).astype("i1") - 8
        scales = side.view("<f2").astype(np.float32)
        return (integers * scales[:, :, None]).reshape(len(data), -1)


def split_index(data):
    """Return the header, the records, the forms, the digests and the bytes of the names."""
    header = Header(*HEADER.unpack_from(data))
    forms_at = header.index_offset + RECORD.size * (header.tensor_count + header.asset_count + 1)
    digests_at = forms_at + FORM.size * header.form_count
    names_at = digests_at + 16 * header.piece_count
    return (
        header,
        [Record(*fields) for fields in RECORD.iter_unpack(data[header.index_offset : forms_at])],
        [Form(*fields) for fields in FORM.iter_unpack(data[forms_at:digests_at])],
        [data[at : at + 16] for at in range(digests_at, names_at, 16)],
        data[names_at : names_at + header.names_size],
    )


class SpecFile:
    def __init__(self, data):
        self.data = data = bytes(data)
        require(data.startswith(MAGIC + struct.pack("<II", 1, 0)), "magic, version or flags")
        require(digest(data[:240]) == data[240:256], "header checksum")
        self.header, records, forms, self.digests, names = split_index(data)
        header = self.header
        self.dtype, self.layout, self.kind = map(label, (header.dtype, header.layout, header.kind))
        self.index_end = header.index_offset + header.index_size
        require(digest(data[256 : self.index_end]) == header.index_checksum, "index checksum")
        require(len(data) >= header.file_size, "file size")

        self.entries = [
            Entry(
                names[record.name_offset : names.index(0, record.name_offset)].decode(),
                record,
                forms[record.form],
                np.frombuffer(data, np.uint8)[record.offset : record.offset + record.size],
            )
            for record in records
        ]
        self.tensors = {entry.name: entry for entry in self.entries[: header.tensor_count]}
        self.assets = {e.name: e.tobytes() for e in self.entries[header.tensor_count : -1]}

    @property
    def metadata(self):
        return json.loads(self.entries[-1].tobytes().decode() or "{}")

    def content_id(self):
        parts = []
        for name in sorted(self.tensors, key=str.encode):
            entry = self.tensors[name]
            parts += [
                name.encode() + b"\0",
                FORM.pack(*entry.form._replace(tile_rows=1, tile_run=0, reserved=b"")),
                struct.pack("<ff", entry.record.multiplier, entry.record.activation_multiplier),
                *entry.digests(portable=True),
            ]
        return digest(b"".join(parts))

    def verify(self):
        """Check every digest, the tilings, the padding and the content id; give the file back."""
        padding = np.frombuffer(self.data, np.uint8, self.header.file_size).copy()
        padding[: self.index_end] = 0
        for entry in self.entries:
            slabs, stride, units, unit, side = entry.geometry
            tiling = TILINGS[self.layout][entry.dtype in INTGEMM]
            require(entry.tiling == (tiling if entry.dtype in PACKED else (1, 0)), "tiling")
            found, first = entry.digests(), entry.record.first_piece
            require(found == self.digests[first : first + len(found)], f"digests of {entry.name}")
            region = padding[entry.record.offset :][: entry.record.size]
            region.reshape(slabs, stride)[:, : units * (unit + side)] = 0
        require(not padding.any(), "padding")
        require(self.content_id() == self.header.content_id, "content id")
        return self
