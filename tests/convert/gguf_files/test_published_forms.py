"""Checkpoints as their makers publish them, which transformers does not save them as."""

import json
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import load_file, save_file

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.loader import load
from llama_convert.models.config import spec_from_config
from llama_convert.runtime import Decoder
from support.gguf_llamas import read_gguf
from support.oracle import llama_cpp_output, relative_error, skip_before_1_0, transformers_output
from support.round_trips import assert_same_model, edit_config, exported, imported, rewrite_gguf
from support.tiny_models import (
    PROSE,
    WITH_MTP,
    WRAPPED_ROWS,
    add_mtp_layer,
    tiny_family,
    tiny_multimodal,
)

IDS = list(range(2, 32))
pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp rounds", "ignore:the file keeps")


def our_logits(path, **options):
    with Decoder(path, **options) as decoder:
        return decoder.context().feed(IDS, all_logits=True)


def rewrite(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def gguf_tensors(path):
    return {name: tensor.data.tobytes() for name, tensor in read_gguf(path)[1].items()}


@pytest.mark.parametrize("model_type", WITH_MTP)
def test_an_mtp_layer_is_kept_and_changes_no_logit(llama_cpp, tmp_path, model_type):
    folder = tiny_family(tmp_path / "m", model_type)
    edit_config(folder, mtp_num_hidden_layers=1, num_nextn_predict_layers=1)  # as fine-tunes have
    assert not any("nextn" in key for key in read_gguf(exported(folder))[0])
    wanted = our_logits(folder.with_suffix(".gguf"))
    _, theirs = llama_cpp_output(llama_cpp, folder.with_suffix(".gguf"), PROSE[:60])

    path = folder.with_suffix(".gguf")
    warnings = convert(add_mtp_layer(folder), path, force=True).warnings
    needs_1_0 = model_type in ("qwen3_next", "deepseek_v3", "glm4_moe_lite")
    assert needs_1_0 == any("1.0 and later" in warning for warning in warnings)
    assert (our_logits(path) == wanted).all()
    old, new = (load_file(place / "model.safetensors") for place in (folder, imported(path)))
    assert old.keys() == new.keys()
    for name in old:
        np.testing.assert_allclose(new[name], old[name], atol=3e-7)
    if needs_1_0:
        skip_before_1_0(llama_cpp)
    assert relative_error(llama_cpp_output(llama_cpp, path, PROSE[:60])[1], theirs) < 1e-6


@pytest.mark.parametrize("model_type", WRAPPED_ROWS)
def test_the_text_of_a_multimodal_model(llama_cpp, tmp_path, model_type):
    folder = tiny_multimodal(tmp_path / "m", model_type)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)

    def expected(ids):
        with torch.no_grad():
            return model(torch.tensor([ids])).logits[0].numpy()

    convert(folder, tmp_path / "m.bin")
    path = exported(folder, partial=True)
    for found in (our_logits(tmp_path / "m.bin"), our_logits(path)):
        assert relative_error(found, expected(IDS)) < 0.005
    for projector in tmp_path.glob("mmproj*"):
        projector.unlink()
    back = imported(path)
    if model_type == "muse_glimmer_text":  # it has no class without a tower
        found = type(model).from_pretrained(back, config=model.config)(torch.tensor([IDS]))
        assert relative_error(found.logits[0].detach().numpy(), expected(IDS)) < 1e-4
        assert gguf_tensors(exported(back)).keys() == gguf_tensors(path).keys()
        assert relative_error(our_logits(back.with_suffix(".gguf")), expected(IDS)) < 0.005
    else:
        assert relative_error(transformers_output(back, IDS), expected(IDS)) < 1e-4
    ids, logits = llama_cpp_output(llama_cpp, path, PROSE[:60])
    assert relative_error(logits, expected(ids)[-1]) < 0.01


def test_muse_glimmer_from_llama_cpps_converter(llama_cpp_convert, tmp_path):
    folder = tiny_multimodal(tmp_path / "m", "muse_glimmer_text")
    theirs, ours = llama_cpp_convert(folder), exported(folder, partial=True)
    assert gguf_tensors(theirs) == gguf_tensors(ours)
    assert (our_logits(theirs) == our_logits(ours)).all()
    name = "blk.3.attn_k_norm.weight"
    with pytest.raises(FormatError, match=name):
        our_logits(rewrite_gguf(ours, tensors=lambda old: old | {name: old[name] * 2}))


def test_qwen3_vls_experts_either_way_round(tmp_path):
    folder = tiny_multimodal(tmp_path / "m", "qwen3_vl_moe_text")
    before = gguf_tensors(exported(folder, partial=True))
    rewrite(
        folder, lambda old: {n: t.swapaxes(1, 2) if ".experts." in n else t for n, t in old.items()}
    )
    assert gguf_tensors(exported(folder, partial=True, force=True)) == before


@pytest.mark.parametrize(
    ("model_type", "wrapper"),
    [
        ("qwen3_5_moe_text", "qwen3_5_moe"),
        ("gemma4_text", "gemma4"),
        ("ministral3", "mistral3"),
        ("mistral", "mistral3"),
    ],
)
def test_a_text_model_inside_a_multimodal_one(tmp_path, model_type, wrapper):
    folder = tiny_family(tmp_path / "m", model_type, fused=True)
    before, text = gguf_tensors(exported(folder)), json.loads((folder / "config.json").read_text())
    del text["architectures"]
    (folder / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": text}))
    rewrite(
        folder,
        lambda old: {n.replace("model.", "model.language_model."): t for n, t in old.items()},
    )
    assert gguf_tensors(exported(folder, force=True, partial=True)) == before


def test_gemma_4_with_the_keys_and_values_that_it_does_not_use(tmp_path):
    folder = tiny_family(tmp_path / "m", "gemma4_text")
    before = gguf_tensors(exported(folder))
    edit_config(folder, ["per_layer_config"], global_head_dim=32)
    rewrite(
        folder,
        lambda old: (
            old | {n.replace(".1.", ".3."): t for n, t in old.items() if ".1.self_attn.k_" in n}
        ),
    )
    assert gguf_tensors(exported(folder, force=True)) == before


E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize("dtype", [None, "q8_0", "q4_k_m"])
def test_gpt_oss_keeps_its_mxfp4_experts(llama_cpp, tmp_path, dtype):
    import gguf

    folder, random, values = tiny_family(tmp_path / "m", "gpt_oss"), np.random.default_rng(0), {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = random.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
            scales = random.integers(120, 123, codes.shape[:-1], np.uint8)
            tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = scales
            scaled = np.ldexp(E2M1[codes], scales[..., None].astype(int) - 127)
            values[name] = scaled.reshape(experts, outputs, inputs).swapaxes(1, 2)
        return tensors

    floats = tiny_family(tmp_path / "floats", "gpt_oss")
    rewrite(folder, pack)
    rewrite(floats, lambda old: old | values)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    path = exported(folder, dtype=dtype)
    up = read_gguf(path)[1]["blk.1.ffn_up_exps.weight"]
    assert up.tensor_type.name == "MXFP4"
    wanted = values["model.layers.1.mlp.experts.gate_up_proj"][..., 1::2].swapaxes(1, 2)
    np.testing.assert_array_equal(gguf.dequantize(up.data, up.tensor_type), wanted)
    if dtype == "q8_0":
        convert(folder, tmp_path / "m.bin", dtype=dtype)
        assert load(tmp_path / "m.bin")["model.layers.0.mlp.experts.down_proj"].dtype == "mxfp4"
        expected = transformers_output(floats, IDS)
        for file in (path, tmp_path / "m.bin"):
            found = our_logits(file)
            assert np.median(list(map(relative_error, found, expected))) < 0.06
            assert (our_logits(file, expert_budget="1M") == found).all()
        ids, logits = llama_cpp_output(llama_cpp, path, PROSE[:60])
        assert relative_error(logits, transformers_output(floats, ids)[-1]) < 0.08


def test_nemotrons_limit_of_steps_as_the_largest_number_in_json(tmp_path):
    folder = tiny_family(tmp_path / "m", "nemotron_h")
    before = gguf_tensors(exported(folder))
    edit_config(folder, time_step_limit=[0.0, 1e308])
    assert gguf_tensors(exported(folder, force=True)) == before
    edit_config(folder, time_step_limit=[0.0, 0.1])
    with pytest.raises(FormatError, match="time_step_limit"):
        exported(folder, force=True)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "deepseek_v3", "minimax_m2"])
def test_fp8_with_a_scale_for_each_tile(tmp_path, model_type):
    folder, floats = (tiny_family(tmp_path / name, model_type) for name in ("m", "floats"))
    tensors, values = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for name, weight in list(tensors.items()):
        if weight.ndim == 2 and re.search(r"proj|\.w[123]", name):
            scales = 2.0 ** torch.randint(-8, -5, [-(-size // 32) for size in weight.shape])
            spread = scales.kron(torch.ones(32, 32))[: len(weight), : weight.shape[1]]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            values[name] = (tensors[name].float() * spread).numpy()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    rewrite(floats, lambda old: old | values)
    assert gguf_tensors(exported(folder, dtype="q8_0")) == gguf_tensors(
        exported(floats, dtype="q8_0")
    )


def test_a_global_head_of_absurd_width_is_refused_before_its_rope_is_worked_out():
    with pytest.raises(FormatError, match="at most 65536 as 'global_head_dim'"):
        spec_from_config({"model_type": "gemma4_text", "global_head_dim": 1 << 20})


@pytest.mark.parametrize("experts", [0, 4])
def test_a_granite_4_with_only_attention(llama_cpp, llama_cpp_convert, tmp_path, experts):
    settings = {"num_local_experts": experts, "num_experts_per_tok": experts // 2}
    settings |= {"intermediate_size": 96}  # as wide as the shared network, as IBM's are
    settings |= {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"}
    folder = tiny_family(tmp_path / "m", "granitemoehybrid", **settings)
    edit_config(folder, layer_types=["attention"] * 3)
    ids, logits = llama_cpp_output(llama_cpp, ours := exported(folder), PROSE[:60])
    assert relative_error(logits, transformers_output(folder, ids)[-1]) < 0.01
    for path in (ours, llama_cpp_convert(folder)):
        assert_same_model(folder, imported(path, force=True))


@pytest.mark.parametrize("model_type", ["gemma4_text", "granitemoehybrid", "nemotron_h"])
def test_a_piece_of_a_model_whose_layers_differ_is_refused(tmp_path, model_type):
    dense = {"num_local_experts": 0} if model_type == "granitemoehybrid" else {}
    folder = tiny_family(tmp_path / "m", model_type, **dense)
    convert(folder, tmp_path / "whole.bin")
    rewrite(folder, lambda old: {name: t for name, t in old.items() if ".layers.1." not in name})
    with pytest.raises(FormatError, match=r"missing .*layers\.1\."):
        convert(folder, tmp_path / "piece.bin")
