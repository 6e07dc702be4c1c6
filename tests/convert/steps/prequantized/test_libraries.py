"""Each layout against the library that defines it, on tensors that the library wrote.

make_samples.py wrote samples/. The tests marked `peers` call their library: `make test-peers`.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llama_convert.convert import convert
from support.adapters import edit_json
from support.prequantized import SAMPLED, WEIGHTS, assert_expands, save_quantized
from support.running import outputs, pretrained, relative_error
from support.tiny_models import tiny_family

F16_STEP, BF16_STEP, F32_STEPS = 2.0**-10, 2.0**-7, 1e-6


def sample(name):
    with np.load(Path(__file__).parent / "samples" / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(array) for key, array in arrays.items()}


def save_sample(base, folder, parts, settings):
    """Put the sample in place of its matrix, and give every tensor that the model stands for."""
    shutil.copytree(base, folder)
    stored = load_file(base / WEIGHTS) | {f"{SAMPLED}.{key}": parts[key] for key in parts}
    del stored[f"{SAMPLED}.weight"], stored[f"{SAMPLED}.expanded"]
    save_file(stored, folder / WEIGHTS)
    edit_json(folder / "config.json", quantization_config=settings)
    return load_file(base / WEIGHTS) | {f"{SAMPLED}.weight": parts["expanded"]}


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_auto_gptq(base, tmp_path, bits):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": True}
    wanted = save_sample(base, tmp_path / "in", sample(f"auto_gptq-{bits}"), settings)
    assert_expands(tmp_path / "in", wanted)


@pytest.mark.parametrize("form", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodel(base, tmp_path, bits, form):
    parts = sample(f"gptqmodel-{bits}")
    zeros = {"gptq": parts["qzeros"], "gptq_v2": parts.pop("qzeros_v2")}
    settings = {"quant_method": "gptq", "bits": bits, "checkpoint_format": form}
    settings["meta"] = {"quantizer": ["gptqmodel:7.6.0"]}
    wanted = save_sample(base, tmp_path / "in", parts | {"qzeros": zeros[form]}, settings)
    assert_expands(tmp_path / "in", wanted, F16_STEP)


def test_autoawq(base, tmp_path):
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    assert_expands(tmp_path / "in", save_sample(base, tmp_path / "in", sample("awq-4"), settings))


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_transformers_fp8(base, tmp_path, scale_format):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt=scale_format)
    quantizer = SimpleNamespace(quantization_config=config)

    def write(weight):
        codes, scales = Fp8Quantize(quantizer).convert({"m.weight": weight}).values()
        expanded = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes, "weight_scale_inv": scales}, expanded

    assert_expands(tmp_path / "in", save_quantized(base, tmp_path / "in", write, config.to_dict()))


def test_transformers_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 10, 4, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(100, 140, (3, 10, 4), dtype=torch.uint8, generator=generator)
    name = "mlp.experts.down_proj"
    save_file({f"{name}_blocks": blocks, f"{name}_scales": scales}, tmp_path / WEIGHTS)
    convert(tmp_path / WEIGHTS, tmp_path / "out.safetensors", dtype="bf16")
    found = load_file(tmp_path / "out.safetensors")
    assert list(found) == [name]
    assert torch.equal(found[name], convert_moe_packed_tensors(blocks, scales))


GROUPS = {"strategy": "group", "group_size": 32}
FLOAT8 = {"num_bits": 8, "type": "float"}
SCHEMES = {
    "int4": {"num_bits": 4, **GROUPS},
    "int4 asymmetric": {"num_bits": 4, "symmetric": False, **GROUPS},
    "int3 asymmetric rows": {"num_bits": 3, "symmetric": False, "strategy": "channel"},
    "int6": {"num_bits": 6, **GROUPS},
    "fp8 tensor": FLOAT8 | {"strategy": "tensor"},
    "fp8 partial blocks": FLOAT8 | {"strategy": "block", "block_structure": [24, 48]},
    **{name: name for name in ("W8A8", "FP8", "NVFP4A16", "MXFP4A16", "MXFP8A16")},
}


def save_compressed(base, folder, scheme):
    """Return the tensors that compressed-tensors expands its own files into."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    if isinstance(scheme, str):
        groups = {scheme: ["Linear"]}
    else:
        groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    model = pretrained(base)
    names = list(model.state_dict())
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            ends = 0.2 + 0.2 * torch.rand((2, *module.weight_scale.shape), generator=generator)
            overall = getattr(module, "weight_global_scale", None)
            if overall is not None:
                overall.data.fill_(3000)
            scales, zeros = calculate_qparams(-ends[0], ends[1], scheme.weights, overall)
            module.weight_scale.data.copy_(scales)
            module.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder.mkdir()
    for path in base.glob("*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    save_file({k: v.contiguous() for k, v in model.state_dict().items()}, folder / WEIGHTS)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: model.state_dict()[name] for name in names}


@pytest.mark.peers
@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(base, tmp_path, scheme):
    wanted = save_compressed(base, tmp_path / "in", SCHEMES[scheme])
    summary = assert_expands(tmp_path / "in", wanted, BF16_STEP)
    assert ("input_scale" in str(summary.left_out)) == (scheme == "FP8")


@pytest.mark.peers
@pytest.mark.parametrize(
    ("scheme", "block_type"),
    [("int4", "Q4_0"), ("int4 asymmetric", "Q5_0"), ("W8A8", "Q8_0"), ("MXFP4A16", "MXFP4")],
)
def test_compressed_tensors_are_repacked(base, tmp_path, scheme, block_type):
    import gguf

    save_compressed(base, tmp_path / "in", SCHEMES[scheme])
    convert(tmp_path / "in", tmp_path / "blocks.gguf")
    convert(tmp_path / "in", tmp_path / "floats.gguf", dtype="f32")
    blocks, floats = (gguf.GGUFReader(tmp_path / f"{n}.gguf").tensors for n in ("blocks", "floats"))
    assert [tensor.tensor_type.name for tensor in blocks].count(block_type) == 7
    for found, wanted in zip(blocks, floats, strict=True):
        assert (gguf.dequantize(found.data, found.tensor_type) == wanted.data).all()


@pytest.mark.peers
@pytest.mark.parametrize(
    ("kind", "nested", "size", "storage"),
    [
        ("nf4", False, 64, torch.uint8),
        ("nf4", True, 64, torch.bfloat16),
        ("fp4", False, 256, torch.float32),
        ("fp4", True, 64, torch.uint8),
    ],
)
def test_bitsandbytes_4bit(base, tmp_path, kind, nested, size, storage):
    from bitsandbytes import functional

    def write(weight):
        options = {"compress_statistics": nested, "quant_type": kind, "quant_storage": storage}
        codes, state = functional.quantize_4bit(weight.float(), blocksize=size, **options)
        parts = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        return parts | {"weight": codes}, functional.dequantize_4bit(codes, state)

    wanted = save_quantized(base, tmp_path / "in", write, {"quant_method": "bitsandbytes"})
    assert_expands(tmp_path / "in", wanted, F32_STEPS)


@pytest.mark.peers
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_through_transformers(tmp_path, family, bits):
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    folder = tiny_family(tmp_path / "base", family, num_hidden_layers=1)
    pretrained(folder, quantization_config=config, device_map="cpu").save_pretrained(
        tmp_path / "in"
    )
    convert(tmp_path / "in", tmp_path / "out", to="hf", dtype="f32")
    wanted = pretrained(tmp_path / "in", device_map="cpu").dequantize()
    assert relative_error(outputs(pretrained(tmp_path / "out")), outputs(wanted)) < 1e-5


@pytest.mark.peers
def test_mlx_is_never_cast(base, tmp_path):
    import mlx.core as mlx

    def write(weight):
        parts = mlx.quantize(mlx.array(weight.half().numpy()), 32, 4)
        names = ("weight", "scales", "biases")
        return dict(zip(names, (torch.from_numpy(np.array(p)) for p in parts), strict=True)), weight

    save_quantized(base, tmp_path / "in", write, None)
    convert(tmp_path / "in", tmp_path / "out.safetensors", dtype="bf16")
    stored, found = load_file(tmp_path / "in" / WEIGHTS), load_file(tmp_path / "out.safetensors")
    assert {name: (t.dtype, t.tolist()) for name, t in found.items()} == {
        name: (t.dtype, t.tolist()) for name, t in stored.items()
    }
