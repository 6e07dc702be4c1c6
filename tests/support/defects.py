"""One file for each rule of the format, and what each reader must say of it.

Each is a golden file with one thing wrong and, unless the checksums are the point, signed again.
"""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

from support import golden
from support.editing import Editor, resign
from support.spec_reader import NONE, STACKED, TRANSPOSED, SpecFile

PLAIN, PACKED, EXPERTS = "plain", "packed-avx2", "experts"
ALPHA = "intgemm8shiftedAlpha"
FIRST, EXPERT = "layers.0.experts.0.up.weight", "layers.0.experts.1.up.weight"
STACK, BIAS_STACK = "layers.1.experts.up_proj", "layers.1.experts.up_proj_bias"
NO_EXPERT = {"expert_layer": NONE, "expert_number": NONE}


class Defect(NamedTuple):
    status: str  # the C reader's, less LCV_; OK where it does not check this
    message: str  # a pattern for the Python reader's
    base: str
    edit: Callable[[bytes], bytes]

    def tobytes(self):
        return self.edit(golden.read(self.base))


def edit(change):
    return lambda data: change(Editor(data)).tobytes()


def header(**fields):
    return edit(lambda e: e.set_header(**fields))


def header_plus(field, step):
    return edit(lambda e: e.set_header(**{field: getattr(e.header, field) + step}))


def record(name, **fields):
    return edit(lambda e: e.set_record(name, **fields))


def record_plus(name, field, step):
    return edit(lambda e: e.set_record(name, **{field: getattr(e.record(name), field) + step}))


def borrow(name, field, other):
    return edit(lambda e: e.set_record(name, **{field: getattr(e.record(other), field)}))


def form(name, **fields):
    return edit(lambda e: e.set_form(name, **fields))


def rename(name, encoded):
    return edit(lambda e: e.rename(name, encoded))


def flip(locate):
    """Flip a bit of the byte that `locate` finds in the parsed file, and sign nothing."""

    def change(data):
        at = locate(SpecFile(data))
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    return change


def _unterminate_names(data):
    end = SpecFile(data).index_end
    return resign(data[: end - 1] + b"x" + data[end:])


def _add_trailing_padding(data):
    return resign(data[:64] + struct.pack("<Q", len(data) + 1) + data[72:] + b"\1")


def _metadata(text):
    return edit(lambda e: e.set_metadata(text))


def _group(status, message, base, edits):
    return {name: Defect(status, message, base, change) for name, change in edits.items()}


# fmt: off
_HEADER = (
    _group("TRUNCATED", "empty", PLAIN, {"empty file": lambda data: b""})
    | _group("TRUNCATED", "truncated", PLAIN, {
        "cut in the magic": lambda data: data[:5],
        "cut in the header": lambda data: data[:255],
        "cut in the index": lambda data: data[:300],
        "cut in the data": lambda data: data[:-1],
        "huge file size": header(file_size=2**64 - 1)})
    | _group("TRAILING_BYTES", "trailing", PLAIN, {"trailing byte": lambda data: data + b"\0"})
    | _group("BAD_MAGIC", "not a llama-convert file", PLAIN, {"zip": header(magic=b"PK\3\4")})
    | _group("BAD_MAGIC", "text-mode", PLAIN, {
        "CR LF to LF": lambda data: data.replace(b"\r\n", b"\n"),
        "LF to CR LF": lambda data: data.replace(b"\n", b"\r\n")})
    | _group("BAD_VERSION", "header is damaged", PLAIN, {"version 0": header(version=0)})
    | _group("BAD_LABEL", "not a label", PLAIN, {
        "empty kind": header(kind=b""),
        "layout with bytes after its NUL": header(layout=b"avx2\0x"),
        "main dtype that is not ASCII": header(dtype=b"f32\xff"),
        "dtype with a control code": form("f32", dtype=b"\x1b[2J"),
        "dtype with a space": form("f32", dtype=b"f32 ")})
    | _group("BAD_INDEX", "index's place or size", PLAIN, {
        "index elsewhere": header(index_offset=320),
        "index size": header_plus("index_size", 1),
        "tensor count": header_plus("tensor_count", 1),
        "asset count": header_plus("asset_count", -1),
        "form count": header_plus("form_count", 1),
        "piece count": header(piece_count=NONE),
        "huge names size": header(names_size=2**64 - 1),
        "index past the file's end": lambda data: header(file_size=300)(data)[:300]})
    | _group("BAD_INDEX", "index's place or size", "state", {
        "more forms than records": edit(lambda e: e.add_form("keys"))})
)
_NEWER = (
    _group("UPGRADE_VERSION", "version 2", PLAIN, {
        "newer version": header(version=2),
        "newer version with another header": lambda data: data[:8] + b"\2\0\0\0" + b"\xee" * 244})
    | _group("UPGRADE_FLAG", "required flags", PLAIN, {"required flag": header(flags=1 << 31)})
    | _group("UPGRADE_DTYPE", "unknown dtype 'q3_new'", PLAIN, {
        "newer main dtype": header(dtype=b"q3_new"),
        "newer dtype": form("f32", dtype=b"q3_new"),
        "newer dtype in an unused form": edit(lambda e: e.add_form("f32", dtype=b"q3_new"))})
    | _group("UPGRADE_DTYPE", "unknown dtype", PLAIN, {
        "dtype that fills its field": form("f32", dtype=b"q" * 24),
        "numpy's objects": form("f64", dtype=b"O"),
        "element over the limit": form("S3", dtype=b"U262145")})
    | _group("UPGRADE_LAYOUT", "layout 'amx'", PACKED, {"newer layout": header(layout=b"amx")})
    | _group("UPGRADE_KIND", "'adapters'", PLAIN, {"newer kind": header(kind=b"adapters")})
    | _group("UPGRADE_FORM_FLAG", "flags 0x4", PLAIN, {"newer form flag": form("f32", flags=4)})
)
_LIMITS = (
    _group("OVER_LIMIT", "over the limit", PLAIN, {
        "too many records": header(tensor_count=1 << 21),
        "counts that wrap": header(tensor_count=NONE, asset_count=NONE),
        "index too large": header(index_size=(1 << 28) + 1),
        "name too long": rename("f32", b"n" * 4097),
        "rank 17": form("f32", rank=17),
        "too many elements": form("f32", shape=(1 << 21, (1 << 21) + 1)),
        "elements that wrap to 6": form("f32", shape=(2**63 + 3, 2)),
        "too many elements beside an empty axis": form("empty", shape=(0, 1 << 43))})
    | _group("OVER_LIMIT", "rows of up to", PACKED, {
        "packed row too long": form("q8_0", shape=(1, 131072 + 32))})
)
_FORMS = (
    _group("BAD_SHAPE", "disagrees with the shape", PLAIN, {"extra axis": form("f32", rank=1)})
    | _group("BAD_SHAPE", "empty or 0-d", PACKED, {
        "packed scalar": form("q8_0", shape=()),
        "packed and empty": form("q8_0", shape=(0, 32))})
    | _group("BAD_SHAPE", "multiple of", PACKED, {
        "part of a block": form("q4_0", shape=(20, 80)),
        "part of an opaque block": form("norm", dtype=b"q4_K")})
    | _group("BAD_FORM_FLAGS", "transposed", PACKED, {
        "transposed floats": form("norm", flags=TRANSPOSED, shape=(1, 7)),
        "transposed vector": form("q8_0", flags=TRANSPOSED, shape=(96,))})
    | _group("BAD_FORM_FLAGS", "stack of experts", EXPERTS, {
        "stacked vector": form(BIAS_STACK, shape=(3,)),
        "stack of no experts": form(BIAS_STACK, shape=(0, 20)),
        "stacked packed matrix": form(EXPERT, flags=STACKED),
        "packed stack of rank 4": form(STACK, shape=(3, 1, 20, 32))})
    | _group("BAD_TILING", "tiling", PACKED, {
        "tiling of another layout": header(layout=b"avx512"),
        "tile run": form("intgemm8", tile_run=16),
        "no tile rows": form("q8_0", tile_rows=0),
        "tiled floats": form("norm", tile_rows=8, tile_run=4),
        "tiling of an unused form": edit(lambda e: e.add_form("q8_0", tile_run=0))})
    | _group("BAD_FORM", "out of range", PLAIN, {"no such form": record("f32", form=NONE)})
    | _group("BAD_FORM", "not a run of bytes", PLAIN, {
        "asset of signed bytes": form("extra/bytes", dtype=b"i8"),
        "asset of rank 2": form("extra/bytes", shape=(16, 16)),
        "metadata of signed bytes": form("metadata", dtype=b"i8")})
)
_NAMES = (
    _group("BAD_NAME", "name offset", PLAIN, {
        "first name offset": record("bool", name_offset=1),
        "name offset": record_plus("f32", "name_offset", 1),
        "huge name offset": record("f32", name_offset=NONE)})
    | _group("BAD_NAME", "one name for each", PLAIN, {
        "NUL in a name": rename("f32", b"a\0b"),
        "spare name": rename("metadata", b"metadata\0more"),
        "last name without NUL": _unterminate_names})
    | _group("BAD_NAME", "UTF-8", PLAIN, {
        "Latin-1 name": rename("f32", b"gr\xf6\xdfe"),
        "overlong UTF-8": rename("f32", b"\xc0\xaf"),
        "surrogate": rename("f32", b"\xed\xa0\x80"),
        "code point past Unicode": rename("f32", b"\xf4\x90\x80\x80"),
        "unfinished UTF-8": rename("f32", b"\xe2\x9c")})
    | _group("OK", "duplicate", PLAIN, {
        "duplicate tensor": rename("f32", b"f16"),
        "duplicate asset": rename("extra/bytes", b"config.json")})
)
_RECORDS = (
    _group("BAD_SIZE", "'f32': its size", PLAIN, {
        "size": record_plus("f32", "size", 4),
        "huge shape in a small file": form("f32", shape=(1 << 21, 1 << 21))})
    | _group("BAD_ALIGNMENT", "64-byte", PLAIN, {"unaligned": record_plus("f16", "offset", 8)})
    | _group("BAD_OFFSET", "past the file's end", PLAIN, {
        "offset past the end": record("f16", offset=1 << 20),
        "empty tensor past the end": record("empty", offset=1 << 20),
        "end past the end": record_plus("metadata", "offset", 64),
        "end that wraps": record("extra/bytes", offset=2**64 - 64)})
    | _group("BAD_OFFSET", "overlaps", PLAIN, {
        "tensor in the index": record("bool", offset=256),
        "two tensors in one place": borrow("i16", "offset", "i8")})
    | _group("BAD_PIECES", "checksums", PLAIN, {
        "first digest": record("bool", first_piece=1),
        "misplaced digest": record_plus("f16", "first_piece", -1),
        "spare digest": edit(Editor.add_digest)})
    | _group("BAD_TIE", "tied", PLAIN, {
        "tied to nothing": record("alias", owner=NONE),
        "tied to a later tensor": borrow("f16", "owner", "scalar"),
        "tied asset": edit(lambda e: e.tie("blank", "config.json")),
        "tie at another offset": record_plus("alias", "offset", 64),
        "tie with another digest": record_plus("alias", "first_piece", 1),
        "tie with another form": borrow("alias", "form", "i32")})
    | _group("BAD_TIE", "tied", PACKED, {
        "tied to a tied tensor": edit(lambda e: e.tie("norm", "alias")),
        "tie with another multiplier": edit(
            lambda e: e.tie(ALPHA, "intgemm8").set_record(ALPHA, multiplier=3))})
    | _group("BAD_MULTIPLIER", "its multiplier", PACKED, {
        "no multiplier": record("intgemm8", multiplier=0),
        "negative multiplier": record("intgemm16", multiplier=-1),
        "infinite multiplier": record("intgemm8", multiplier=math.inf),
        "NaN multiplier": record("intgemm8", multiplier=math.nan),
        "multiplier on floats": record("norm", multiplier=1),
        "negative zero on floats": record("norm", multiplier=-0.0)})
    | _group("BAD_MULTIPLIER", "activation multiplier", PACKED, {
        "no alpha": record(ALPHA, activation_multiplier=0),
        "alpha on another type": record("intgemm8shifted", activation_multiplier=1)})
    | _group("BAD_EXPERT", "expert fields", EXPERTS, {
        "expert without a number": record(EXPERT, expert_number=NONE),
        "expert without a layer": record(EXPERT, expert_layer=NONE),
        "stack with a number": record(STACK, expert_number=0),
        "stack without a layer": record(STACK, expert_layer=NONE),
        "metadata as an expert": record("metadata", expert_layer=0, expert_number=0)})
    | _group("BAD_ALIGNMENT", "4096-byte", EXPERTS, {
        "unaligned expert": record_plus(EXPERT, "offset", 64)})
    | _group("BAD_TIE", "expert cannot be tied", EXPERTS, {
        "tied expert": edit(lambda e: e.tie(EXPERT, FIRST).set_record(FIRST, **NO_EXPERT)),
        "tied to an expert": edit(lambda e: e.tie(EXPERT, FIRST).set_record(EXPERT, **NO_EXPERT))})
)
_CHECKSUMS = (
    _group("BAD_HEADER_CHECKSUM", "header is damaged", PLAIN, {"header": flip(lambda f: 112)})
    | _group("BAD_INDEX_CHECKSUM", "index does not match", PLAIN, {"index": flip(lambda f: 310)})
)
# These are found by reading all the data, and not by opening.
DATA_DEFECTS = (
    _group("BAD_DATA_CHECKSUM", "'q4_0' is damaged", PACKED, {
        "data plane": flip(lambda f: f.tensors["q4_0"].record.offset),
        "side plane": flip(lambda f: f.tensors["q4_0"].record.offset + 32 * 48)})
    | _group("BAD_DATA_CHECKSUM", "'plain' is damaged .* piece 1", "pieces", {
        "second piece": flip(lambda f: f.tensors["plain"].record.offset + (1 << 20))})
    | _group("BAD_DATA_CHECKSUM", "metadata is damaged", PLAIN, {"metadata": flip(lambda f: -2)})
    | _group("BAD_PADDING", "padding", EXPERTS, {
        "padding after the index": flip(lambda f: f.index_end),
        "padding between slabs": flip(lambda f: f.tensors[STACK].record.offset + 4095),
        "padding at the end": _add_trailing_padding})
    | _group("OK", "not a JSON object", PLAIN, {
        "metadata that is a list": _metadata(b"[1]"),
        "metadata that is not JSON": _metadata(b"{'a': 1}"),
        "metadata that is not UTF-8": _metadata(b'{"\xff": 1}'),
        "metadata nested too deep": _metadata(b'{"a":' * 100_000)})
)
# fmt: on
INDEX_DEFECTS = _HEADER | _NEWER | _LIMITS | _FORMS | _NAMES | _RECORDS | _CHECKSUMS
DEFECTS = INDEX_DEFECTS | DATA_DEFECTS
