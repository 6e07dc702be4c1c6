import contextlib
import json
import struct
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf.scripts.gguf_convert_endian import byteswap_tensors

from llama_convert.convert import convert
from llama_convert.convert.sources import open_source
from llama_convert.format import FormatError
from llama_convert.format import gguf as gguf_cursor
from llama_convert.format.gguf import TENSOR_TYPES
from support.gguf_bytes import (
    ARRAY,
    BOOL,
    F32,
    STRING,
    U32,
    U64,
    floats,
    gguf_bytes,
    imported,
    plain,
    written,
)

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
ONE = [plain("w", MATRIX)]
FIELDS = [
    ("general.architecture", STRING, "no-such-model"),
    ("small", 1, -3),
    ("large", U64, 2**64 - 1),
    ("flag", BOOL, True),
    ("limits", ARRAY, (F32, [0.5, float("-inf"), float("nan")])),
    ("none", ARRAY, (3, [])),
    ("tokens", ARRAY, (STRING, ["é", b"\xff\xc3", ""])),
    ("nested", ARRAY, (ARRAY, [(0, [1, 2]), (ARRAY, [(STRING, ["x"])]), (ARRAY, [])])),
]


def random_blocks(kind, rows=3):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    # Below 0x3C, any two bytes make a finite f16.
    return np.random.default_rng(0).integers(0, 0x3C, (rows, 2 * size), np.uint8)


def write_with_package(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(7)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


# From ggml's own headers: Q2_0 and F8_E4M3, as weights and bytes a block.
NEWER_THAN_THE_PACKAGE = {42: (64, 18), 43: (1, 1)}


@pytest.mark.parametrize(("code", "name"), [(42, "q2_0"), (43, "f8_e4m3fn")])
def test_the_newest_types_are_carried(tmp_path, code, name):
    weights, size = NEWER_THAN_THE_PACKAGE[code]
    content = gguf_bytes([("w", code, (2, 64), bytes(range(128 // weights * size)))])
    assert open_source(written(tmp_path / "in", content)).tensors["w"].dtype.name == name
    convert(tmp_path / "in", tmp_path / "imported.bin")
    convert(tmp_path / "imported.bin", tmp_path / "back.gguf")
    assert (tmp_path / "back.gguf").read_bytes() == content


def test_a_vocabulary_without_tensors(tmp_path):
    content = gguf_bytes([], FIELDS)
    source = open_source(written(tmp_path / "in", content))
    assert (source.tensors, source.left_out, source.metadata["small"]) == ({}, [], -3)
    convert(tmp_path / "in", tmp_path / "imported.bin")
    assert open_source(tmp_path / "imported.bin").metadata == source.metadata
    convert(tmp_path / "imported.bin", tmp_path / "back.gguf")
    assert open_source(tmp_path / "back.gguf").metadata == source.metadata


def test_the_table_of_types_is_the_gguf_packages():
    ours = {c: (t.name.upper(), t.block_elements, t.block_bytes) for c, t in TENSOR_TYPES.items()}
    theirs = {t.value: (t.name, *size) for t, size in gguf.GGML_QUANT_SIZES.items()}
    del theirs[Type.Q8_1]
    for code, facts in NEWER_THAN_THE_PACKAGE.items():
        assert ours.pop(code)[1:] == facts
        theirs.pop(code, None)
    assert ours.items() <= theirs.items()
    assert theirs.keys() - ours.keys() <= set(range(max(ours) + 1, 256))


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("order", ["<", ">"])
def test_every_version_and_byte_order_gives_one_model(tmp_path, version, order):
    def content(version, order):
        tensors = [plain("w", MATRIX.astype(order + "f4")), plain("h", MATRIX.astype(order + "f2"))]
        tensors += [("scalar", 26, (), struct.pack(order + "i", -7)), ("empty", 0, (0, 4), b"")]
        return gguf_bytes(tensors, FIELDS, version=version, order=order)

    with imported(written(tmp_path / "in", content(version, order))) as model:
        assert model["w"].tolist() == model["h"].tolist() == MATRIX.tolist()
        assert (model["scalar"].tolist(), model["empty"].shape) == (-7, (0, 4))
        assert json.loads(json.dumps(dict(model.metadata), allow_nan=False)) == {
            "general.architecture": "no-such-model",
            "small": -3,
            "large": 2**64 - 1,
            "flag": True,
            "limits": [0.5, "-inf", "nan"],
            "none": [],
            "tokens": ["é", "\udcff\udcc3", ""],
            "nested": [[1, 2], [["x"]], []],
        }
    convert(tmp_path / "imported.bin", tmp_path / "back.gguf")
    assert (tmp_path / "back.gguf").read_bytes() == content(3, "<")


@pytest.mark.parametrize(
    "code",
    [
        c
        for c, t in TENSOR_TYPES.items()
        if t.block_elements > 1 and c not in NEWER_THAN_THE_PACKAGE
    ],
)
def test_block_types_keep_their_values_and_bytes(tmp_path, code):
    kind = Type(code)
    blocks = random_blocks(kind)
    shape = gguf.quants.quant_shape_from_byte_shape(blocks.shape, kind)
    content = gguf_bytes([("w", code, shape, blocks.tobytes())])
    with imported(written(tmp_path / "in", content)) as model:
        assert (str(model["w"].dtype).upper(), model["w"].shape) == (kind.name, shape)
        if kind in gguf.quants._type_traits:
            np.testing.assert_array_equal(floats(model["w"]), gguf.quants.dequantize(blocks, kind))
    convert(tmp_path / "imported.bin", tmp_path / "back.gguf")
    assert (tmp_path / "back.gguf").read_bytes() == content


@pytest.mark.parametrize("kind", byteswap_tensors, ids=lambda kind: kind.name)
def test_big_endian_blocks_are_those_of_the_packages_converter(tmp_path, kind):
    blocks = random_blocks(kind)
    shape = gguf.quants.quant_shape_from_byte_shape(blocks.shape, kind)
    swapped = gguf.ReaderTensor("w", kind, shape, 0, 0, 0, blocks.flatten(), None)
    for start in range(0, blocks.size, gguf.GGML_QUANT_SIZES[kind][1]):
        byteswap_tensors[kind](swapped, start)
    big = gguf_bytes([("w", kind, shape, swapped.data.tobytes())], order=">")
    convert(written(tmp_path / "in", big), tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == gguf_bytes(
        [("w", kind, shape, blocks.tobytes())]
    )


@pytest.mark.parametrize(("alignment", "kept"), [(8, True), (256, True), (24, False)])
def test_alignment_returns_if_llama_cpp_takes_it(tmp_path, alignment, kept):
    tensors = [*ONE, plain("v", MATRIX + 1)]
    content = gguf_bytes(tensors, [("general.alignment", U32, alignment)], alignment=alignment)
    convert(written(tmp_path / "in", content), tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == (content if kept else gguf_bytes(tensors))


def test_shared_data_and_empty_block_tensors(tmp_path):
    tensors = [*ONE, ("tied", 0, (2, 3), b""), ("empty", Type.Q8_0, (0, 32), b"")]
    with imported(written(tmp_path / "in", gguf_bytes(tensors, offsets=[0, 0, 0]))) as model:
        assert np.shares_memory(model["w"], model["tied"])
        assert model["empty"].shape == (0, 32)


def test_reading_needs_no_gguf_package_and_writing_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with imported(written(tmp_path / "in", gguf_bytes(ONE))) as model:
        assert model["w"].tolist() == MATRIX.tolist()
    with pytest.raises(ImportError, match=r"llama-convert\[gguf\]"):
        convert(tmp_path / "in", tmp_path / "out.gguf")


@pytest.fixture
def parts(tmp_path):
    tensors = {f"t{n}": MATRIX + n for n in range(5)}
    write_with_package(tmp_path / "whole.gguf", tensors)
    write_with_package(tmp_path / "m.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    return sorted(tmp_path.glob("m-*.gguf"))


@pytest.mark.parametrize("number", range(4))
def test_any_part_gives_the_whole_model(tmp_path, parts, number):
    convert(parts[number], tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda parts: parts[2].unlink(), "missing, starting with m-00003-of-00004.gguf"),
        (lambda parts: written(parts[2], parts[1].read_bytes()), "not part 3 of the same model"),
        (lambda parts: written(parts[3], parts[3].read_bytes()[:-16]), "00004.gguf: truncated"),
        (lambda parts: written(parts[1], b"<html>"), "not a GGUF file"),
        (lambda parts: written(parts[0], parts[1].read_bytes()), "call it NAME-00002-of-00004"),
    ],
)
def test_every_part_is_checked_first(parts, harm, message):
    harm(parts)
    with pytest.raises(FormatError, match=message):
        open_source(parts[0])


def nested(depth):
    return (ARRAY, [nested(depth - 1)]) if depth else (0, [])


def huge_array(code):
    head = gguf_bytes(ONE, [("k", ARRAY, (code, []))])
    return head.replace(
        struct.pack("<IIQ", ARRAY, code, 0), struct.pack("<IIQ", ARRAY, code, 2**60)
    )


DAMAGED = {
    "version 4 is unknown": gguf_bytes(ONE, version=4),
    "'w' appears twice": gguf_bytes(ONE * 2),
    "'k' appears twice": gguf_bytes(ONE, [("k", U32, 1)] * 2),
    "'k' has the unknown type 13": gguf_bytes(ONE, [("k", 13, 1)]),
    "'w' has the unknown type 99.*upgrade": gguf_bytes([("w", 99, (1,), b"1234")]),
    "q4_0_4_4.*withdrawn": gguf_bytes([("w", 31, (32,), bytes(18))]),
    "multiple of 32": gguf_bytes([("w", 8, (2, 33), bytes(68))]),
    "impossible shape": gguf_bytes([("w", 0, (0, 2**63, 2**63), b"")]),
    "17 axes": gguf_bytes([("w", 0, (1,) * 17, bytes(4))]),
    "not UTF-8": gguf_bytes([(b"\xff", 0, (1,), bytes(4))]),
    "name of 5000 bytes": gguf_bytes([("w" * 5000, 0, (1,), bytes(4))]),
    "alignment is 0": gguf_bytes(ONE, [("general.alignment", U32, 0)]),
    "not aligned": gguf_bytes(ONE, offsets=[4]),
    "overlap": gguf_bytes([*ONE, plain("v", MATRIX[0])], offsets=[0, 0]),
    "truncated: expected 120 bytes, found 100": gguf_bytes(ONE)[:100],
    "truncated: expected at least 46": huge_array(U32),
    "truncated: expected at least 92": huge_array(STRING),
    "arrays and the limit": huge_array(ARRAY),
    "levels of arrays": gguf_bytes(ONE, [("k", ARRAY, nested(20))]),
    "tensors and the limit": b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0),
    "keys and the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**40),
    "no agreed big-endian form": gguf_bytes([("w", Type.Q5_0, (32,), bytes(22))], order=">"),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named(tmp_path, message):
    with pytest.raises(FormatError, match=message):
        open_source(written(tmp_path / "in", DAMAGED[message]))


@pytest.mark.parametrize("limit", ["MAX_VALUES", "MAX_METADATA_BYTES"])
def test_metadata_is_limited(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(gguf_cursor, limit, 500)
    with pytest.raises(FormatError, match="over the limit of 500"):
        open_source(written(tmp_path / "in", gguf_bytes(ONE, [("k", ARRAY, (0, [0] * 501))])))


def test_no_cut_or_changed_byte_escapes_as_another_error(tmp_path):
    content = gguf_bytes([("q", 8, (1, 32), bytes(34)), plain("w", np.ones(8, "f4"))], FIELDS)
    for at in range(len(content)):
        with pytest.raises(FormatError):
            open_source(written(tmp_path / f"{at}", content[:at]))
        for byte in (b"\0", b"\x09", b"\xff"):
            with contextlib.suppress(FormatError):
                changed = content[:at] + byte + content[at + 1 :]
                open_source(written(tmp_path / f"{at}-{byte.hex()}", changed))
