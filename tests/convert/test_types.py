"""Which type each tensor gets, and the values that it then holds."""

import json
from fractions import Fraction

import gguf
import ml_dtypes
import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.loader import PackedTensor, load, matmul

BF16 = ml_dtypes.bfloat16


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.fixture
def converted(tmp_path):
    def run(tensors, assets=None, **options):
        save(tensors, tmp_path / "in.bin", assets=assets)
        summary = convert(tmp_path / "in.bin", tmp_path / "out.bin", **options)
        return load(tmp_path / "out.bin", reorder="memory", verify=True), summary

    return run


def dtypes(summary):
    return {name: dtype for name, (dtype, _) in summary.tensors.items()}


@pytest.mark.parametrize("layout", ["portable", "ssse3", "avx2", "avx512"])
@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
@pytest.mark.parametrize("source", [np.float32, np.float16, BF16, np.float64])
def test_quantised_values_are_ggufs(converted, dtype, layout, source):
    # Several pieces with a ragged last one, rows that need padding, and a stack.
    weights = {
        "large": normal(2100, 1056, dtype=source),
        "odd": normal(5, 32, dtype=source),
        "mlp.experts.up": normal(3, 18, 64, dtype=source),
    }
    model, _ = converted(weights, dtype=dtype, layout=layout)
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    assert model.dtype == dtype
    for name, weight in weights.items():
        expected = gguf.dequantize(gguf.quantize(weight.astype(np.float32), kind), kind)
        assert model[name].dequantize().tobytes() == expected.tobytes()


def test_only_weight_matrices_are_quantised(converted):
    kept = {
        "layers.0.input_layernorm.weight": (normal(64), "norm"),
        "layers.0.self_attn.q_norm.weight": (normal(4, 64), "norm"),
        "layers.0.mlp.gate.weight": (normal(8, 64), "router"),
        "blk.0.ffn_gate_inp.weight": (normal(9, 64), "router"),
        "layers.0.mlp.experts.up_proj_bias": (normal(3, 64), "bias"),
        "layers.0.ragged.weight": (normal(8, 48), "shape does not fit"),
        "conv.weight": (normal(8, 4, 32), "not a matrix"),
        "ids": (np.arange(64).reshape(2, 32), "not floating point"),
        "small.weight": (normal(8, 32, dtype=ml_dtypes.float8_e4m3fn), "float8"),
    }
    matrices = {
        "layers.0.mlp.gate_proj.weight": normal(16, 64),
        "blk.0.ffn_gate.weight": normal(7, 64),
    }
    model, summary = converted({n: a for n, (a, _) in kept.items()} | matrices, dtype="q8_0")
    assert summary.unquantized == {name: reason for name, (_, reason) in kept.items()}
    for name, (array, _) in kept.items():
        assert (model[name].dtype, model[name].tobytes()) == (array.dtype, array.tobytes())
    assert all(isinstance(model[name], PackedTensor) for name in matrices)


@pytest.mark.parametrize(
    ("head", "embedding_type"), [("own", "q4_0"), ("tied", "q8_0"), ("absent", "q8_0")]
)
def test_q4_0_keeps_the_output_head_in_q8_0(converted, head, embedding_type):
    embedding = normal(40, 64)
    weights = {"model.embed_tokens.weight": embedding, "blk.0.attn_output.weight": normal(8, 64)}
    if head != "absent":
        weights["lm_head.weight"] = embedding if head == "tied" else -embedding
    model, summary = converted(weights, dtype="q4_0")
    expected = {"model.embed_tokens.weight": embedding_type, "blk.0.attn_output.weight": "q4_0"}
    assert dtypes(summary) == expected | ({} if head == "absent" else {"lm_head.weight": "q8_0"})
    assert model.dtype == "q4_0"
    if head == "tied":
        assert np.shares_memory(
            model["lm_head.weight"].data, model["model.embed_tokens.weight"].data
        )


def test_patterns_override_and_the_last_wins(converted):
    weights = {
        f"layers.{i}.{part}.weight": normal(8 + i, 64) + len(part)
        for i in (0, 1)
        for part in ("up", "down")
    }
    weights["layers.0.norm.weight"] = normal(64)
    patterns = {"layers.0.*": "q8_0", "*.down.*": "f16", "layers.1.down.weight": "keep"}
    _, summary = converted(weights, dtype="q4_0", tensor_types=patterns)
    assert dtypes(summary) == {
        "layers.0.up.weight": "q8_0",
        "layers.0.down.weight": "f16",
        "layers.0.norm.weight": "f32",
        "layers.1.up.weight": "q4_0",
        "layers.1.down.weight": "f32",
    }


@pytest.mark.parametrize(
    ("pattern", "message"), [("typo*", "no tensor matches 'typo"), ("w", "'w' .* cannot be q8_0")]
)
def test_a_pattern_that_would_do_nothing_is_an_error(converted, pattern, message):
    with pytest.raises(FormatError, match=message):
        converted({"w": normal(4, 33)}, tensor_types={pattern: "q8_0"})


@pytest.mark.parametrize(
    ("value", "dtype", "problem", "sufficient"),
    [
        (np.nan, "q8_0", "NaN or infinity", "f32"),
        (-np.inf, "q4_0", "NaN or infinity", "f32"),
        (1e8, "q8_0", "overflows", "bf16"),
        (1e5, "f16", "overflows f16", "bf16"),
        (3.4e38, "bf16", "overflows bf16", "f32"),
        (3.4e38, "f16", "overflows f16", "f32"),
        (3.4e38, "q4_0", "overflows", "f32"),
        (1e39, "f32", "overflows f32", "keep"),
    ],
)
def test_values_that_do_not_fit_name_a_type_that_does(
    converted, tmp_path, value, dtype, problem, sufficient
):
    weight = normal(8, 64, dtype=np.float64)
    weight[3, 5] = value
    with pytest.raises(FormatError, match=f"in.bin: tensor 'w' .*{problem}.*'w={sufficient}'"):
        converted({"w": weight}, dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["in.bin"]
    converted({"w": weight}, dtype=dtype, tensor_types={"w": sufficient})


@pytest.mark.parametrize(
    ("dtype", "scalar"), [("f16", np.float16), ("bf16", BF16), ("f32", np.float32)]
)
def test_casts_round_to_nearest_even_and_keep_infinities(converted, dtype, scalar):
    values = np.append(
        normal(1000), np.float32([np.inf, -np.inf, -0.0, 1e-42, 1 + 2**-8, 1 + 2**-11])
    )
    model, _ = converted({"w": values, "count": np.arange(3), "scalar": np.float32(2)}, dtype=dtype)
    assert model["w"].tobytes() == values.astype(scalar).tobytes()
    assert (model["scalar"].shape, model["scalar"].dtype) == ((), scalar)
    assert model["count"].dtype == np.arange(3).dtype


@pytest.mark.parametrize(("dtype", "bits"), [("bf16", 7), ("f16", 10)])
def test_doubles_are_rounded_once(converted, dtype, bits):
    # Rounding to f32 first would make a tie of each, and then round the wrong way.
    step, nudge = Fraction(1, 2**bits), Fraction(1, 2**40)
    values = [1 + step / 2 + nudge, 1 + 3 * step / 2 - nudge]
    model, _ = converted({"w": np.array([float(v) for v in values])}, dtype=dtype)
    assert model["w"].astype(np.float64).tolist() == [1 + step, 1 + step]


def test_conv1d_weights_are_packed_as_outputs_by_inputs(converted, tmp_path):
    name, weight, x = "h.0.mlp.c_fc.weight", normal(64, 80), normal(2, 64)
    assets = {"config.json": json.dumps({"model_type": "gpt2"}).encode()}
    model, _ = converted({name: weight}, assets, dtype="q8_0")
    assert (model[name].shape, model[name].transposed) == ((80, 64), True)
    np.testing.assert_allclose(matmul(x, model[name]), x @ weight, atol=0.3)
    convert(tmp_path / "out.bin", tmp_path / "back.bin", dtype="f32")
    assert np.array_equal(load(tmp_path / "back.bin")[name], model[name].dequantize().T)


def test_the_header_follows_the_patterns(converted):
    model, _ = converted({"w": normal(64, 64), "norm": normal(64)}, tensor_types={"w": "q8_0"})
    assert model.dtype == "q8_0"


def test_quantising_twice_is_noted(converted, tmp_path):
    converted({"w": normal(8, 64)}, dtype="q8_0")
    summary = convert(tmp_path / "out.bin", tmp_path / "q4.bin", dtype="q4_0")
    assert "quantised already" in summary.notices[0]
