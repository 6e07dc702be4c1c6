"""The intgemm types from a float model to a product, and the rules for choosing them."""

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.loader import load, matmul
from support import marian_files as marian
from support.marian_files import MATRICES, toy_weights

WEIGHT, SECOND = "encoder_l1_ffn_W1", "encoder_l1_ffn_W2"
LAYOUTS = ("portable", "ssse3", "avx2", "avx512")


def converted(folder, tensors, **options):
    save(tensors, folder / "in.bin")
    return convert(folder / "in.bin", folder / "out.bin", **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("name", [WEIGHT, SECOND])
@pytest.mark.parametrize("stored", ["portable", "avx2"])
def test_data_is_what_intgemm_prepares(tmp_path, name, bits, layout, stored):
    weights = marian.sample_weights(name)
    converted(tmp_path, {name: weights}, dtype=f"intgemm{bits}", layout=stored)
    w = load(tmp_path / "out.bin", layout=layout)[name]
    rows, multiplier = marian.sample_integers(name, bits)
    assert w.multiplier == multiplier
    if layout == "avx512":  # there is no sample of this order
        assert w.data.tobytes() == marian.tiled(rows, layout)
    else:
        assert w.data.tobytes() == marian.sample_integers(name, bits, layout)[0].tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bits", [8, 16])
def test_outputs_are_padded_with_zeros(tmp_path, bits, layout):
    weights = marian.sample_weights(SECOND)[:, :24]
    converted(tmp_path, {SECOND: weights}, dtype=f"intgemm{bits}")
    w = load(tmp_path / "out.bin", layout=layout)[SECOND]
    rows = np.pad(marian.quantize(weights.T, bits)[0], [(0, 8), (0, 0)])
    assert w.data.tobytes() == marian.tiled(rows, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_intgemm16_rounds_as_intgemm_does_and_refuses_to_clamp(tmp_path, layout):
    weights, limit = marian.sample_weights(SECOND, "edges"), 32767 / 1024
    with pytest.raises(FormatError, match=f"'{SECOND}' has a weight beyond intgemm16's ±32"):
        converted(tmp_path, {SECOND: weights}, dtype="intgemm16")
    converted(tmp_path, {SECOND: weights.clip(-limit, limit)}, dtype="intgemm16")
    w = load(tmp_path / "out.bin", layout=layout)[SECOND]
    rows, _ = marian.sample_integers(SECOND, 16, model="edges")
    assert w.data.tobytes() == marian.tiled(rows.clip(-32767), layout)


def test_intgemm8_rounds_as_intgemm_does(tmp_path):
    converted(tmp_path, {WEIGHT: marian.sample_weights(WEIGHT, "edges")}, dtype="intgemm8")
    w = load(tmp_path / "out.bin", layout="portable")[WEIGHT]
    np.testing.assert_array_equal(w.data, marian.sample_integers(WEIGHT, 8, model="edges")[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["intgemm8", "intgemm8shifted", "intgemm8shiftedAlpha"])
def test_products_are_the_exact_ones(tmp_path, dtype, layout):
    a, b = (operand.astype(np.float32) for operand in marian.saturating_operands())
    converted(tmp_path, {WEIGHT: b, f"{WEIGHT}_QuantMultA": np.ones(1, np.float32)}, dtype=dtype)
    w = load(tmp_path / "out.bin", layout=layout)[WEIGHT]
    assert w.dtype == dtype
    np.testing.assert_array_equal(matmul(a, w), a.astype(int) @ b.astype(int))
    if dtype != "intgemm8":
        np.testing.assert_array_equal(w.row_sums[:8], b.sum(0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "dtype", ["intgemm16", "intgemm8", "intgemm8shifted", "intgemm8shiftedAlpha"]
)
def test_only_marians_weights_are_quantised(tmp_path, dtype):
    weights = toy_weights(alphas=True)
    summary = converted(tmp_path, weights, dtype=dtype)
    assert set(summary.unquantized) == set(weights) - set(MATRICES)
    model = load(tmp_path / "out.bin")
    assert model.dtype == dtype
    for name in summary.unquantized:
        np.testing.assert_array_equal(model[name], weights[name], strict=True)
    x = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    product = matmul(x, model[WEIGHT], model["encoder_l1_ffn_b1"])
    np.testing.assert_allclose(product, x @ weights[WEIGHT] + weights["encoder_l1_ffn_b1"], atol=1)


def test_block_types_take_the_embedding_too_and_spare_the_output_layer(tmp_path):
    types = converted(tmp_path, toy_weights(), dtype="q4_0").tensors
    assert (types["Wemb"], types[WEIGHT]) == (("q8_0", (48, 64)), ("q4_0", (128, 64)))


def test_a_transposed_output_layer_stays_float(tmp_path):
    tensors = {"decoder_ff_logit_out_Wt": np.ones((64, 64), np.float32)}
    summary = converted(tmp_path, tensors, dtype="intgemm8", to="marian")
    assert summary.unquantized == {"decoder_ff_logit_out_Wt": "transposed output layer"}


def test_zeros_are_safe(tmp_path):
    converted(tmp_path, {WEIGHT: np.zeros((64, 16), np.float32)}, dtype="intgemm8")
    product = matmul(np.ones((1, 64)), load(tmp_path / "out.bin")[WEIGHT])
    np.testing.assert_array_equal(product, np.zeros((1, 16)))


def test_nan_is_refused(tmp_path):
    with pytest.raises(FormatError, match=f"'{WEIGHT}' holds NaN"):
        converted(tmp_path, {WEIGHT: np.full((64, 16), np.nan, np.float32)}, dtype="intgemm8")


def test_an_odd_shape_is_padded_in_our_file_and_left_float_in_marians(tmp_path):
    weights = np.random.default_rng(0).standard_normal((70, 10), np.float32)
    (notice,) = converted(tmp_path, {WEIGHT: weights}, dtype="intgemm8").notices
    assert f"'{WEIGHT}', from (10, 70) to (16, 128)" in notice
    rounded = np.divide(*marian.quantize(weights, 8))
    np.testing.assert_array_equal(marian.values(tmp_path / "out.bin")[WEIGHT], rounded)

    summary = convert(tmp_path / "in.bin", tmp_path / "a.bin", to="marian", dtype="intgemm8")
    assert summary.unquantized == {WEIGHT: "shape does not fit"}
    assert marian.parse(tmp_path / "a.bin") == {WEIGHT: marian.floats(weights)}
    summary = convert(tmp_path / "out.bin", tmp_path / "b.bin", to="marian")
    assert "dequantised" in summary.notices[0]
    assert marian.parse(tmp_path / "b.bin") == {WEIGHT: marian.floats(rounded)}


def test_other_models_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="not a Marian model.*q8_0"):
        converted(tmp_path, {"up.weight": np.ones((16, 64), np.float32)}, dtype="intgemm8")
    assert not load(tmp_path / "out.bin")["up.weight"].transposed
