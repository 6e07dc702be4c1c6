"""GGUF files as Ollama, early llama.cpp and other tools write them."""

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.runtime import Decoder
from support.gguf_llamas import read_gguf
from support.round_trips import assert_same_model, exported, imported, rewrite_gguf
from support.tiny_models import tiny_family, tiny_llama

NO_BASES = {"gemma3.rope.freq_base": None, "gemma3.rope.freq_base_swa": None}


@pytest.mark.parametrize(
    "keys",
    [
        {"prism.hadamard.version": 1},
        {"quant.rotation.block_size": 64},
        {"llama.attention.clamp_kqv": 8.0},
        {"llama.attention.max_alibi_bias": 8.0},
    ],
    ids=str,
)
def test_a_key_that_changes_the_arithmetic_is_refused(tmp_path, keys):
    path = rewrite_gguf(exported(tiny_llama(tmp_path / "m")), keys)
    with pytest.raises(FormatError, match=next(iter(keys))):
        imported(path)
    convert(path, tmp_path / "copy.bin")
    with pytest.raises(FormatError, match=next(iter(keys))):
        Decoder(tmp_path / "copy.bin")


def test_keys_that_change_nothing_are_taken(tmp_path):
    keys = {"llama.attention.clamp_kqv": 0.0, "llama.expert_group_count": 1, "maker.note": "a"}
    assert_same_model(m := tiny_llama(tmp_path / "m"), imported(rewrite_gguf(exported(m), keys)))


def test_a_rope_pattern_must_be_the_one_that_llama_cpp_runs(tmp_path):
    path, key = (
        exported(m := tiny_family(tmp_path / "m", "smollm3")),
        "smollm3.attention.rope_pattern",
    )
    for pattern in ([True, False, True, False], [False] * 4):
        with pytest.raises(FormatError, match=key):
            imported(rewrite_gguf(path, {key: pattern}))
    assert_same_model(m, imported(rewrite_gguf(path, {key: [True, True, True, False]})))


def test_yarn_without_truncation(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    path = exported(tiny_llama(tmp_path / "m", rope_scaling=yarn))
    back = imported(rewrite_gguf(path, {"llama.rope.scaling.yarn_truncate": False}))
    assert_same_model(tiny_llama(tmp_path / "n", rope_scaling=yarn | {"truncate": False}), back)


def test_ollamas_names_for_gemma3s_rope(tmp_path):
    bases = {"full_attention": 500.0, "sliding_attention": 20.0}
    ropes = {kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()}
    folder = tiny_family(tmp_path / "m", "gemma3_text", rope_parameters=ropes)
    keys = {"gemma3.rope.global.freq_base": 500.0, "gemma3.rope.local.freq_base": 20.0}
    assert_same_model(folder, imported(rewrite_gguf(exported(folder), NO_BASES | keys)))


def test_ollamas_gemma3_4b_with_its_tower_and_without_its_settings(tmp_path):
    linear = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    ropes = {"full_attention": linear, "sliding_attention": {"rope_theta": 1e4}}
    folder = tiny_family(tmp_path / "m", "gemma3_text", num_hidden_layers=34, rope_parameters=ropes)
    absent = ("attention.layer_norm_rms_epsilon", "rope.scaling.type", "rope.scaling.factor")
    keys = NO_BASES | {f"gemma3.{key}": None for key in absent} | {"gemma3.vision.block_count": 1}
    tower = {"v.blk.0.attn_q.weight": np.ones((4, 4), "f4")}
    path = rewrite_gguf(exported(folder), keys, lambda tensors: tensors | tower)
    assert_same_model(folder, imported(path))


def with_scales(tensors):
    for name in [name for name, array in tensors.items() if "blk" in name and array.ndim > 1]:
        module, stack = name.removesuffix("weight"), tensors[name].shape[:-2]
        scales = np.float32(2) ** np.arange(1, np.prod(stack) + 1, dtype="f4")
        tensors[name] = tensors[name] / scales.reshape(*stack, 1, 1)
        tensors |= {f"{module}scale": scales, f"{module}input_scale": np.ones(1, "f4")}
    return tensors


def test_the_scales_of_fp8_and_nvfp4_files_are_applied(tmp_path):
    folder = tiny_family(tmp_path / "m", "mixtral")
    path = rewrite_gguf(exported(folder), tensors=with_scales)
    assert_same_model(folder, imported(path, dtype="f32"))
    convert(path, tmp_path / "bf16.bin", dtype="bf16")
    found, wanted = (Decoder(p).context().feed(range(9)) for p in (path, tmp_path / "bf16.bin"))
    assert found == pytest.approx(wanted, abs=0.02)
    convert(path, tmp_path / "copy.bin")
    with pytest.raises(FormatError, match="--dtype"):
        Decoder(tmp_path / "copy.bin")


def with_experts_apart(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        for number, expert in enumerate(tensors.pop(name)):
            tensors[name.replace("_exps", f".{number}")] = expert
    return tensors


def test_an_early_mixtrals_experts_are_stacked_for_llama_cpp(tmp_path):
    path = exported(tiny_family(tmp_path / "m", "mixtral"))
    for source, name in ((path, "a"), (rewrite_gguf(path, tensors=with_experts_apart), "b")):
        convert(source, tmp_path / f"{name}.gguf", dtype="q8_0")
    a, b = (read_gguf(tmp_path / f"{name}.gguf")[1] for name in "ab")
    assert {n: t.data.tobytes() for n, t in a.items()} == {
        n: t.data.tobytes() for n, t in b.items()
    }


def test_a_matrix_for_each_head_is_quantised(tmp_path):
    heads = {"blk.0.attn_k_b.weight": np.ones((2, 4, 32), "f4")}
    path = rewrite_gguf(exported(tiny_llama(tmp_path / "m")), tensors=lambda t: t | heads)
    summary = convert(path, tmp_path / "a.gguf", dtype="q8_0")
    assert summary.tensors["blk.0.attn_k_b.weight"][0] == "q8_0"


def test_tensor_types_may_use_ggufs_names(tmp_path):
    types = {"token_embd.weight": "q8_0", "blk.1.ffn_*": "q4_0"}
    found = convert(tiny_llama(tmp_path / "m"), tmp_path / "a.gguf", tensor_types=types).tensors
    assert {name: dtype for name, (dtype, _) in found.items() if dtype != "f32"} == {
        "token_embd.weight": "q8_0",
        **{f"blk.1.ffn_{part}.weight": "q4_0" for part in ("gate", "up", "down")},
    }
