"""A GGUF file or a folder is the model that was given, or the difference is named."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from llama_convert.convert import convert
from llama_convert.format import FormatError
from support.gguf_bytes import STRING, gguf_bytes, plain, written
from support.gguf_llamas import read_gguf, write_files
from support.oracle import llama_cpp_output, relative_error, transformers_output
from support.round_trips import edit_config, edit_weights, exported, imported
from support.tiny_models import PROSE, tiny_family

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def notices_of(folder, **options):
    return " ".join(convert(folder, folder.with_suffix(".gguf"), **options).notices)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("qwen2_moe", {"norm_topk_prob": True}, "'norm_topk_prob': True as False"),
        ("qwen3_moe", {"norm_topk_prob": False}, "'norm_topk_prob': False as True"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("gemma2", {"query_pre_attn_scalar": 256}, "'query_pre_attn_scalar': 256 as 32"),
        ("gemma2", {"attn_logit_softcapping": None}, "'attn_logit_softcapping': None as 50"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma3_text", {"layer_types": [FULL] + [SLIDING] * 5}, "layer_types"),
        ("smollm3", {"no_rope_layer_interval": 2}, r"'no_rope_layers': \[1, 0, 1, 0\]"),
        ("qwen3", {"attention_bias": True}, "'attention_bias': True as False"),
        ("qwen2", {"head_dim": 32}, "'head_dim' is 32"),
        ("qwen2", {"rope_scaling": LLAMA3}, "'rope_type': 'llama3' as 'default'"),
        ("qwen2", {"rope_scaling": YARN | {"truncate": False}}, "'truncate': False"),
        ("gpt2", {"activation_function": "silu"}, "'activation_function': 'silu' as 'gelu_new'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ],
)
def test_settings_that_llama_cpp_fixes_are_refused_by_name(tmp_path, model_type, settings, message):
    folder = tiny_family(tmp_path / "m", model_type, **settings)
    with pytest.raises(FormatError, match=message):
        exported(folder)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("phi3", {"sliding_window": 16}, "sliding window.*up to 16 tokens"),
        ("gemma2", {"layer_types": [FULL, SLIDING]}, "sliding window.*up to 8 tokens"),
        ("gemma3_text", {"num_hidden_layers": 2}, "every layer has the sliding window"),
        ("mixtral", {"sliding_window": 16}, "sliding window.*written as 16"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1},
            "sliding window.*written as 16",
        ),
        ("gpt2", {"activation_function": "gelu"}, "form of GELU"),
        ("bert", {}, "--pooling"),
    ],
)
def test_bounded_differences_get_a_notice(tmp_path, model_type, settings, message):
    assert re.search(message, notices_of(tiny_family(tmp_path / "m", model_type, **settings)))


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gemma3_text", "phi3", "granitemoe"])
def test_a_model_that_llama_cpp_runs_exactly_gets_none(tmp_path, model_type):
    assert not notices_of(tiny_family(tmp_path / "m", model_type))


@pytest.mark.parametrize("place", [{"rope_theta": None}, {"rope_parameters": {"rope_theta": None}}])
def test_a_null_rope_theta_is_not_the_default(tmp_path, place):
    folder = tiny_family(tmp_path / "m", "llama")
    edit_config(folder, ["rope_parameters"], **place)
    with pytest.raises(FormatError, match="'rope_theta', found null"):
        exported(folder)


def test_every_missing_extra_and_misshapen_tensor_is_listed(tmp_path):
    folder = tiny_family(tmp_path / "m", "qwen3")
    missing = ["model.layers.0.self_attn.k_norm.weight", "model.layers.1.mlp.up_proj.weight"]
    added = ["model.layers.0.mlp.up_proj.bias", "value_head.weight", "model.norm.weight"]
    edit_weights(
        folder,
        lambda weights: (
            {name: array for name, array in weights.items() if name not in missing}
            | dict.fromkeys(added, np.ones(3, "f4"))
        ),
    )
    with pytest.raises(FormatError, match=r"2 missing.*2 extra.*1 misshapen") as refusal:
        exported(folder)
    assert all(name in str(refusal.value) for name in missing + added)


def test_hundreds_of_missing_tensors_are_listed_as_ranges(tmp_path):
    folder = tiny_family(tmp_path / "m", "mixtral")
    edit_config(folder, num_hidden_layers=32)
    names = r"570 missing.*'model.layers.\{2..31\}.block_sparse_moe.experts.\{0..3\}.w2.weight'\)"
    with pytest.raises(FormatError, match=names):
        exported(folder)


def test_experts_of_several_types_cannot_be_stacked(tmp_path):
    folder = tiny_family(tmp_path / "m", "mixtral")
    with pytest.raises(FormatError, match=r"experts.2.w1.weight' but not .* one type"):
        exported(folder, tensor_types={"*.experts.2.*": "q8_0"})


def test_gemmas_norms_gain_one_in_f32_whatever_the_type(tmp_path):
    folder = tiny_family(tmp_path / "m", "gemma2")
    stored = read_gguf(exported(folder, dtype="bf16"))[1]["output_norm.weight"].data
    original = load_file(folder / "model.safetensors")["model.norm.weight"]
    np.testing.assert_array_equal(stored, original + 1)
    narrow = load_file(imported(folder.with_suffix(".gguf"), dtype="f16") / "model.safetensors")
    np.testing.assert_array_equal(narrow["model.norm.weight"], (stored - 1).astype("f2"))


def sentence_model(folder, pooling="mean_tokens", after=("Normalize",)):
    kinds = ["Transformer", "Pooling", *after]
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    switches = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    files = {"modules.json": modules, "1_Pooling/config.json": switches}
    files["sentence_bert_config.json"] = {"max_seq_length": 100}
    files |= {"2_Dense/config.json": {}} if "Dense" in after else {}
    return write_files(tiny_family(folder, "bert"), files)


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_llama_cpp_pools_as_the_sentence_model_does(llama_cpp, tmp_path, pooling):
    folder = sentence_model(tmp_path / "m", pooling)
    options = ("--embedding", "--embd-normalize", -1)
    ids, vector = llama_cpp_output(llama_cpp, exported(folder), PROSE[:90], *options)
    states = transformers_output(folder, ids)
    assert relative_error(vector, states[0] if pooling == "cls_token" else states.mean(0)) < 0.01


@pytest.mark.parametrize("after", [(), ("Normalize",)])
def test_a_sentence_models_modules_return(tmp_path, after):
    folder = sentence_model(tmp_path / "m", "cls_token", after)
    assert ("--embd-normalize" in notices_of(folder)) == (not after)
    back = imported(tmp_path / "m.gguf")
    modules, pooling, options = (
        json.loads((back / name).read_text())
        for name in ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
    )
    assert [module["type"].split(".")[-1] for module in modules[2:]] == list(after)
    assert [key for key, value in pooling.items() if value is True] == [
        "include_prompt",
        "pooling_mode_cls_token",
    ]
    assert options == {"max_seq_length": 100}


@pytest.mark.parametrize(
    ("pooling", "after", "message"),
    [("max_tokens", (), "'pooling': 'max'"), ("mean_tokens", ("Dense",), "Dense")],
)
def test_modules_that_llama_cpp_lacks_are_refused(tmp_path, pooling, after, message):
    with pytest.raises(FormatError, match=message):
        exported(sentence_model(tmp_path / "m", pooling, after))


def test_an_unknown_architecture_gets_the_known_ones(tmp_path):
    tensors = [plain("token_embd.weight", np.ones((2, 2), "f4"))]
    content = gguf_bytes(tensors, [("general.architecture", STRING, "mamba")])
    with pytest.raises(
        FormatError, match=r"mamba.*nearest is \w+.*llama, .*qwen2.*bert.*still converts"
    ):
        imported(written(tmp_path / "m.gguf", content))


def test_a_file_that_transformers_would_run_differently_is_refused(tmp_path):
    path = exported(
        tiny_family(tmp_path / "m", "qwen2"), metadata={"qwen2.rope.dimension_count": 8}
    )
    with pytest.raises(FormatError, match="transformers' qwen2 would run"):
        imported(path)


def test_import_writes_the_configs_also_from_one_of_our_files(tmp_path):
    folder = tiny_family(tmp_path / "m", "llama", rope_scaling=dict(LLAMA3))
    write_files(folder, {"chat_template.jinja": b"{{ messages }}"})
    convert(exported(folder, metadata={"general.sampling.temp": 0.7}), tmp_path / "m.bin")
    back = imported(tmp_path / "m.bin")
    assert json.loads((back / "config.json").read_text())["rope_scaling"] == LLAMA3
    assert json.loads((back / "generation_config.json").read_text()) == {
        "bos_token_id": 0,
        "eos_token_id": 1,
        "temperature": 0.7,
        "do_sample": True,
    }
    assert (back / "chat_template.jinja").read_text() == "{{ messages }}"
    assert not (back / "gguf_types.json").exists()
