"""Marian's files in and out, against files written independently."""

import itertools

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.loader import load
from support import marian_files as marian
from support.marian_files import CONFIG, MATRICES, YAML, parse, toy_items, toy_weights, write

LAYOUTS = ("portable", "ssse3", "avx2", "avx512")


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("old, new", list(itertools.product(LAYOUTS, repeat=2)))
def test_any_layout_goes_to_any_other(tmp_path, bits, old, new):
    source = write(tmp_path / "in.bin", toy_items("marian", bits, old))
    convert(source, tmp_path / "ours.bin", layout=old)
    for number, start in enumerate([source, tmp_path / "ours.bin"]):
        convert(start, tmp_path / f"{number}.bin", to="marian", layout=new)
        expected = marian.encode(toy_items("marian", bits, new))
        assert (tmp_path / f"{number}.bin").read_bytes() == expected


@pytest.mark.parametrize("dialect", ["marian", "bergamot"])
@pytest.mark.parametrize("bits", [None, 8, 16])
@pytest.mark.parametrize("saver", [None, np.savez, np.savez_compressed])
def test_floats_are_quantised_as_marian_conv_does(tmp_path, dialect, bits, saver):
    source = tmp_path / "in.npz"
    if saver:
        saver(source, **toy_weights(), **{CONFIG: np.frombuffer(YAML + b"\0\0", np.int8)})
    else:
        write(source, toy_items())
    convert(source, tmp_path / "out.bin", to=dialect, dtype=bits and f"intgemm{bits}")
    assert (tmp_path / "out.bin").read_bytes() == marian.encode(toy_items(dialect, bits))


def test_our_file_has_the_weights_the_settings_and_the_type(tmp_path):
    convert(write(tmp_path / "in.bin", toy_items("marian", 8, "avx2")), tmp_path / "ours.bin")
    with load(tmp_path / "ours.bin") as model:
        assert (model.dtype, dict(model.assets)) == ("intgemm8", {CONFIG: YAML})
        assert model["encoder_l1_ffn_W1"].shape == (128, 64)
        assert model["encoder_l1_ffn_W1"].transposed
    found = marian.values(tmp_path / "ours.bin")
    assert found.keys() == toy_weights().keys()
    for name, weights in toy_weights().items():
        expected = np.divide(*marian.quantize(weights, 8)) if name in MATRICES else weights
        np.testing.assert_array_equal(found[name], expected)


def test_vnni_files_are_read_as_avx512(tmp_path):
    items = toy_items("marian", 8, "avx512")
    items |= {name: items[name]._replace(code=0x13001) for name in MATRICES}
    convert(write(tmp_path / "in.bin", items), tmp_path / "out.bin", to="marian")
    assert parse(tmp_path / "out.bin") == toy_items("marian", 8)


def test_a_fork_file_with_alphas_announces_them_and_comes_back(tmp_path):
    source = write(tmp_path / "in.bin", toy_items("bergamot", 8, alphas=True))
    convert(source, tmp_path / "ours.bin", layout="avx512")
    with load(tmp_path / "ours.bin") as model:
        assert model.dtype == "intgemm8shiftedAlpha"
        for name in (*MATRICES, "Wemb"):
            assert model[name].activation_multiplier == marian.ALPHAS[f"{name}_QuantMultA"]
        assert not model["Wemb"].transposed
    for dtype in (None, "intgemm8", "intgemm8shifted", "intgemm8shiftedAlpha"):
        convert(tmp_path / "ours.bin", tmp_path / "out.bin", to="bergamot", dtype=dtype, force=True)
        assert (tmp_path / "out.bin").read_bytes() == source.read_bytes()


def test_the_forks_embedding_becomes_floats_upstream(tmp_path):
    source = write(tmp_path / "in.bin", toy_items("bergamot", 8, alphas=True))
    summary = convert(source, tmp_path / "out.bin", to="marian")
    expected = toy_items("marian", 8, alphas=True)
    expected["Wemb"] = marian.floats(np.divide(*marian.quantize(toy_weights()["Wemb"], 8)))
    assert parse(tmp_path / "out.bin") == expected
    assert any("dequantised" in notice and "'Wemb'" in notice for notice in summary.notices)


@pytest.mark.parametrize("layout", ["portable", "avx2"])
def test_a_matrix_of_many_steps(tmp_path, layout):
    weights = np.random.default_rng(1).standard_normal((1088, 4104), np.float32)
    source = write(tmp_path / "in.bin", {"encoder_W": marian.floats(weights)})
    integers, multiplier = marian.quantize(weights.T, 8)
    code, data = marian.UPSTREAM[8][layout], marian.tiled(integers, layout)
    expected = {"encoder_W": marian.packed(code, weights.shape, data, multiplier)}
    convert(source, tmp_path / "once.bin", to="marian", dtype="intgemm8", layout=layout)
    convert(tmp_path / "once.bin", tmp_path / "twice.bin", to="marian", layout=layout)
    assert parse(tmp_path / "once.bin") == parse(tmp_path / "twice.bin") == expected


def test_every_plain_type_and_odd_shape_comes_back(tmp_path):
    codes = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
    arrays = {code: np.arange(6).astype(code) for code in codes}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "größe": np.ones((2, 1, 3))}
    save(arrays, tmp_path / "in.bin")
    convert(tmp_path / "in.bin", tmp_path / "marian.bin", to="marian")
    assert parse(tmp_path / "marian.bin")["u2"].code == 0x202
    convert(tmp_path / "marian.bin", tmp_path / "out.bin")
    found = marian.values(tmp_path / "out.bin")
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_block_types_are_written_as_floats_with_a_notice(tmp_path):
    convert(write(tmp_path / "in.bin", toy_items()), tmp_path / "q8.bin", dtype="q8_0")
    summary = convert(tmp_path / "q8.bin", tmp_path / "out.bin", to="marian")
    expected = {name: marian.floats(w) for name, w in marian.values(tmp_path / "q8.bin").items()}
    assert parse(tmp_path / "out.bin") == expected | {CONFIG: marian.config()}
    assert "dequantised from q8_0" in summary.notices[0]


def test_a_type_that_marian_lacks_is_refused_by_name(tmp_path):
    save({"mask": np.ones(3, bool)}, tmp_path / "in.bin")
    with pytest.raises(FormatError, match="'mask' is bool, which Marian cannot hold"):
        convert(tmp_path / "in.bin", tmp_path / "out.bin", to="marian")


@pytest.mark.parametrize(
    ("bits", "layout"), [(None, "portable"), *itertools.product([8, 16], LAYOUTS[:3])]
)
def test_marian_convs_files_come_back_and_are_made_from_its_npz(tmp_path, bits, layout):
    sample = marian.sample_path(bits, layout) if bits else marian.SAMPLES / "model-float32.bin"
    convert(sample, tmp_path / "ours.bin")
    convert(tmp_path / "ours.bin", tmp_path / "back.bin", to="marian", layout=layout)
    assert (tmp_path / "back.bin").read_bytes() == sample.read_bytes()
    options = {"to": "marian", "dtype": bits and f"intgemm{bits}", "layout": layout}
    convert(marian.SAMPLES / "model.npz", tmp_path / "made.bin", **options)
    assert (tmp_path / "made.bin").read_bytes() == sample.read_bytes()
