"""Other tools' weights stay bit for bit, become what they stand for, or are refused."""

import json
import pickle
import zipfile
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from llama_convert.convert import convert
from llama_convert.convert.arrays.lazy import Constant
from llama_convert.convert.arrays.reader import Reader
from llama_convert.convert.steps.prequantized.arrays import Grid, Reshaped, Scaled, Unpacked
from llama_convert.format import FormatError
from llama_convert.loader import load
from support.adapters import edit_json, save_adapter
from support.prequantized import (
    WEIGHTS,
    assert_expands,
    awq,
    edit_weights,
    float8,
    gptq,
    packed,
    save_quantized,
)
from support.running import outputs, pretrained, relative_error
from support.tiny_models import tiny_family

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "weight_block_size": [24, 48]}
ALL = 1000  # a tile that is longer than any axis
DOWN = "model.layers.0.mlp.down_proj"
SAMPLES = {
    "gptq": (gptq, GPTQ),
    "gptq asymmetric": (partial(gptq, symmetric=False), GPTQ),
    "gptq v2": (partial(gptq, version=2, symmetric=False), GPTQ | {"checkpoint_format": "gptq_v2"}),
    "gptq desc_act": (partial(gptq, scattered=True), GPTQ | {"desc_act": True}),
    "gptq 3 bits": (partial(gptq, bits=3, size=48), GPTQ | {"bits": 3, "group_size": 48}),
    "gptq 8 bits, rows": (partial(gptq, bits=8, size=ALL), GPTQ | {"bits": 8, "group_size": -1}),
    "gptq dynamic": (partial(gptq, bits=2), GPTQ | {"dynamic": {".*": {"bits": 2}}}),
    "awq": (partial(awq, symmetric=False), AWQ),
    "fp8 partial blocks": (partial(float8, tile=(24, 48), name="weight_scale_inv"), FP8),
    "fp8 tensor, undeclared": (partial(float8, tile=(ALL, ALL), shape=()), None),
    "fp8 rows, undeclared": (partial(float8, tile=(1, ALL), shape=(-1,)), None),
    "fp8 blocks, undeclared": (partial(float8, tile=(16, 16)), None),
}


@pytest.fixture
def sample(base, tmp_path):
    """Return a function that writes the named sample to `tmp_path / "in"`."""
    return lambda name: save_quantized(base, tmp_path / "in", *SAMPLES[name])


def raw(path):
    tensors = load_file(path)
    return {
        n: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for n, t in tensors.items()
    }


@pytest.mark.parametrize("name", SAMPLES)
def test_kept_without_a_type_and_expanded_with_one(sample, tmp_path, name):
    wanted = sample(name)
    convert(tmp_path / "in", tmp_path / "kept.bin")
    convert(tmp_path / "kept.bin", tmp_path / "kept", to="hf")
    assert raw(tmp_path / "kept" / WEIGHTS) == raw(tmp_path / "in" / WEIGHTS)
    config = json.loads((tmp_path / "kept" / "config.json").read_text())
    assert config.get("quantization_config") == SAMPLES[name][1]
    assert_expands(tmp_path / "kept.bin", wanted)


def test_a_narrower_type_is_rounded_from_f32(sample, tmp_path):
    wanted = sample("fp8 partial blocks")[f"{DOWN}.weight"]
    convert(tmp_path / "in", tmp_path / "out.safetensors", dtype="f16")
    assert torch.equal(load_file(tmp_path / "out.safetensors")[f"{DOWN}.weight"], wanted.half())


@pytest.mark.parametrize(
    ("name", "dtype", "stored", "notice"),
    [
        ("gptq", "q4_0", "Q4_0", "repacked 7 weights as q4_0 exactly"),
        ("gptq", "q8_0", "Q8_0", "repacked"),
        ("gptq", None, "Q4_0", "repacked"),
        ("gptq v2", None, "Q5_0", "repacked"),
        ("awq", "q5_0", "Q5_0", "repacked"),
        ("gptq 8 bits, rows", None, "Q8_0", "repacked"),
        ("awq", "q4_0", "Q4_0", "a second time; q5_0 would hold them exactly"),
        ("gptq desc_act", "q4_0", "Q4_0", "a second time"),
        ("gptq 3 bits", None, "BF16", "expanded"),
    ],
)
def test_repacking(sample, tmp_path, name, dtype, stored, notice):
    wanted = sample(name)[f"{DOWN}.weight"].numpy()
    summary = convert(tmp_path / "in", tmp_path / "out.gguf", dtype=dtype)
    tensors = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    down = next(tensor for tensor in tensors if "ffn_down" in tensor.name)
    found = gguf.dequantize(down.data, down.tensor_type)
    assert down.tensor_type.name == stored and notice in str(summary.notices)
    assert np.array_equal(found, wanted) == notice.startswith("repacked")
    assert np.linalg.norm(found - wanted) < 0.15 * np.linalg.norm(wanted)


def test_scales_that_f16_lacks_are_rounded_but_codes_are_not(sample, tmp_path):
    wanted = sample("gptq")[f"{DOWN}.weight"] * 1.0001
    edit_weights(
        tmp_path / "in", lambda t: t | {f"{DOWN}.scales": t[f"{DOWN}.scales"].float() * 1.0001}
    )
    summary = convert(tmp_path / "in", tmp_path / "out.bin", dtype="q4_0")
    assert "1 weight as q4_0 with the same codes" in str(summary.notices)
    with load(tmp_path / "out.bin") as model:
        np.testing.assert_allclose(model[f"{DOWN}.weight"].dequantize(), wanted, rtol=2**-11)


@pytest.mark.parametrize("dtype", ["f32", "q4_0"])
def test_conv1d_is_turned_back(tmp_path, dtype):
    base = tiny_family(tmp_path / "base", "gpt2", num_hidden_layers=1)
    wanted = save_quantized(base, tmp_path / "in", gptq, GPTQ, conv1d=True)
    convert(tmp_path / "in", tmp_path / "out.bin", dtype=dtype, tensor_types={"*.w?e.*": "keep"})
    assert_expands(tmp_path / "out.bin", wanted)


def test_an_adapter_merges_into_a_quantised_base(base, sample, tmp_path):
    assert_expands(tmp_path / "in", sample("awq"))
    attached = save_adapter(tmp_path / "expanded", tmp_path / "adapter")
    convert(tmp_path / "in", tmp_path / "out", to="hf", adapters=[tmp_path / "adapter"])
    assert {t.dtype for t in load_file(tmp_path / "out" / WEIGHTS).values()} == {torch.bfloat16}
    model = pretrained(tmp_path / "out", dtype=torch.float32)
    assert relative_error(outputs(model), outputs(attached)) < 0.02


def test_an_old_gptq_folder(sample, tmp_path):
    """It has its settings in a file of their own, no g_idx, biases of zeros, and is rezipped."""
    wanted, folder = sample("gptq asymmetric"), tmp_path / "in"
    tensors = {k: v for k, v in load_file(folder / WEIGHTS).items() if "up_proj.g_idx" not in k}
    torch.save(tensors | {f"{DOWN}.bias": torch.zeros(64)}, tmp_path / "stored.pth")
    with (
        zipfile.ZipFile(tmp_path / "stored.pth") as stored,
        zipfile.ZipFile(folder / "pytorch_model.bin", "w", zipfile.ZIP_DEFLATED) as deflated,
    ):
        for name in stored.namelist():
            deflated.writestr(name, stored.read(name))
    (folder / WEIGHTS).unlink()
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}', "utf-8-sig")
    assert f"{DOWN}.bias" in str(assert_expands(folder, wanted).left_out)
    assert not (tmp_path / "expanded" / "quantize_config.json").exists()


def changed(suffix, change):
    name = f"{DOWN}.{suffix}"
    return lambda tensors: tensors | {name: change(tensors.get(name)).contiguous()}


def without(suffix):
    return lambda tensors: {k: v for k, v in tensors.items() if k != f"{DOWN}.{suffix}"}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq", without("qzeros"), "qzeros' is missing"),
        ("gptq", without("qweight"), "come with .*qzeros"),
        ("gptq desc_act", without("g_idx"), "no g_idx"),
        ("gptq", changed("g_idx", lambda t: t - 1), "outside the 4"),
        ("gptq", changed("g_idx", lambda t: t[:96]), "not 96 codes"),
        ("gptq", changed("scales", lambda t: t[:, :8]), "scales has shape"),
        ("gptq", changed("qweight", lambda t: t.half()), "qweight is f16"),
        ("gptq", changed("weight", lambda _: torch.ones(64, 128)), "also has"),
        ("awq", changed("qweight", lambda t: t.T), "codes of 4 bits"),
        ("fp8 partial blocks", without("weight_scale_inv"), "come with .*down_proj.weight"),
        ("fp8 partial blocks", changed("weight_scale_inv", lambda t: t[:2]), "unclear how"),
        (
            "fp8 rows, undeclared",
            changed("pre_quant_scale", lambda _: torch.ones(128)),
            "pre_quant",
        ),
    ],
)
def test_damage_is_refused(sample, tmp_path, name, change, message):
    sample(name)
    edit_weights(tmp_path / "in", change)
    with pytest.raises(FormatError, match=message):
        convert(tmp_path / "in", tmp_path / "out.bin", dtype="bf16")
    assert not (tmp_path / "out.bin").exists()


COMPRESSED = {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised by 'hqq'"),
        ({"quantization_config": None, "quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"quantization_config": GPTQ | {"checkpoint_format": "marlin"}}, "format = marlin"),
        ({"quantization_config": AWQ | {"version": "gemv"}}, "version = gemv"),
        ({"quantization_config": COMPRESSED | {"transform_config": {"u": 1}}}, "transform_config"),
        ({"quantization_config": COMPRESSED | {"config_groups": {"a": {"format": "x"}}}}, "= x"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
    ],
)
def test_other_layouts_are_refused_only_if_they_must_change(sample, tmp_path, config, message):
    sample("gptq")
    edit_json(tmp_path / "in" / "config.json", **config)
    for out, dtype in (("out.bin", "f16"), ("out.gguf", None)):
        with pytest.raises(FormatError, match=message):
            convert(tmp_path / "in", tmp_path / out, dtype=dtype)
    convert(tmp_path / "in", tmp_path / "out.safetensors")
    assert raw(tmp_path / "out.safetensors") == raw(tmp_path / "in" / WEIGHTS)


@pytest.mark.parametrize(
    "leaves",
    [
        {"weight": torch.int32, "scales": torch.float16, "biases": torch.float16},
        {"weight": torch.float32, "scales": torch.float32, "biases": torch.float32},
        {"qweight": torch.float32, "scales": torch.float16, "qzeros": torch.float16},
        {"W_q": torch.float16, "scale": torch.float16, "zero": torch.float16},
        {"codes": torch.int16, "codebooks": torch.float16},
        {
            "weight": torch.float16,
            "weight.absmax": torch.float32,
            "weight.quant_map": torch.float32,
        },
        {
            "weight": torch.uint8,
            "weight_scale": torch.float8_e4m3fn,
            "weight_scale_2": torch.float32,
        },
        {"weight": torch.float8_e4m3fn, "scale_weight": torch.float32},
    ],
    ids=lambda leaves: "+".join(leaves),
)
@pytest.mark.parametrize("options", [{"dtype": "q8_0"}, {"tensor_types": {"*": "bf16"}}])
def test_undeclared_packed_weights_are_never_cast(tmp_path, leaves, options):
    tensors = {f"a.{leaf}": torch.ones(32, 32).to(dtype) for leaf, dtype in leaves.items()}
    save_file(tensors | {"b.weight": torch.ones(32, 32)}, tmp_path / WEIGHTS)
    plain = convert(tmp_path / WEIGHTS, tmp_path / "out.bin", dry_run=True).tensors
    summary = convert(tmp_path / WEIGHTS, tmp_path / "out.bin", **options)
    assert [name for name in plain if summary.tensors[name] != plain[name]] == ["b.weight"]


@given(st.integers(1, 8), st.integers(1, 70), st.data())
def test_any_box_of_any_width(bits, side, data):
    random = np.random.default_rng(0)
    codes = random.integers(1 << bits, size=(6, 160))
    scales = random.standard_normal((2, -(-160 // side)), np.float32)
    unpacked = Unpacked(Constant.of(packed(torch.from_numpy(codes), bits).numpy()), bits, 160)
    weight = Scaled(unpacked, Grid(Constant.of(scales), (4, side)))
    array = pickle.loads(pickle.dumps(Reshaped(weight, (4, 3, 80))))
    wanted = codes.astype(np.float32) * scales.repeat(4, 0).repeat(side, 1)[:6, :160]
    starts = [data.draw(st.integers(0, length - 1)) for length in array.shape]
    box = tuple(
        slice(start, data.draw(st.integers(start + 1, length)))
        for start, length in zip(starts, array.shape, strict=True)
    )
    assert np.array_equal(array.read(box, Reader()), wanted.reshape(array.shape)[box])
