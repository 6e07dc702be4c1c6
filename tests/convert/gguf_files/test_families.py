"""Every family to GGUF and back, against llama.cpp and transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from llama_convert.convert import convert
from llama_convert.models.families import FAMILIES
from llama_convert.runtime import Decoder
from support.gguf_llamas import AWKWARD_TEXT, read_gguf
from support.oracle import llama_cpp_ids, llama_cpp_output, relative_error, transformers_output
from support.round_trips import IDS, assert_same_model, edit_config, exported, imported
from support.sentence_models import ENCODER_ROWS
from support.tiny_models import (
    DECODERS,
    FAMILY_ROWS,
    GEMMA4_MIXTURE,
    PROSE,
    UNRUN_ROWS,
    WRAPPED_ROWS,
    tiny_family,
)

TEXT = PROSE[:90]  # about 40 tokens, which is past every window here
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def long_rope(pairs):
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.2, 1.5))
    return {"rope_type": "longrope", "short_factor": short, "long_factor": long}


ROPES = {
    "linear": ("qwen2", {"rope_type": "linear", "factor": 4.0}, {}),
    "linear on global layers": ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, {}),
    "llama3": ("llama", LLAMA3 | ORIGINAL, {}),
    "llama3 with other bounds": ("granite", LLAMA3 | ORIGINAL | {"high_freq_factor": 2.5}, {}),
    "yarn": ("qwen3", YARN, {}),
    "yarn on global layers": ("gemma3_text", YARN, {}),
    "yarn with its own magnitude": ("llama", YARN | {"attention_factor": 1.4}, {}),
    "longrope": ("phi3", long_rope(8), ORIGINAL),
    "longrope in a llama": ("llama", long_rope(8) | ORIGINAL | {"factor": 4.0}, {}),
    "partial": ("phi3", None, {"partial_rotary_factor": 0.5}),
    "partial longrope": ("phi3", long_rope(6), ORIGINAL | {"partial_rotary_factor": 0.75}),
}
VARIANTS = {
    "tied where llama.cpp needs a head": ("olmo2", {"tie_word_embeddings": True}),
    "untied gemma 3": ("gemma3_text", {"tie_word_embeddings": False}),
    "no sliding layers": ("gemma3_text", {"layer_types": ["full_attention"] * 6}),
    "another period": ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 3}),
    "another period in gemma 2": (
        "gemma2",
        {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
    ),
    "no sliding layers in gemma 2": ("gemma2", {"layer_types": ["full_attention"] * 2}),
    "biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "gemma 4 as a mixture": ("gemma4_text", GEMMA4_MIXTURE),
    "latent attention with yarn": (
        "deepseek_v3",
        {"rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "one matrix for queries": ("deepseek_v3", {"q_lora_rank": None}),
    "yarn on global layers only": ("olmo3", {"rope_scaling": YARN}),
    "a dense hybrid": ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    "nemotron without experts": ("nemotron_h", {"hybrid_override_pattern": "M-*-"}),
    "latent experts": ("nemotron_h", {"moe_latent_size": 32}),
    "one expert": ("mixtral", {"num_local_experts": 1, "num_experts_per_tok": 1}),
}


def assert_llama_cpp_agrees(llama_cpp, path, folder, text=TEXT):
    ids, logits = llama_cpp_output(llama_cpp, path, text)
    assert relative_error(logits, transformers_output(folder, ids)[-1]) < 0.01


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Return a function from a family to its folder and its GGUF file."""
    made = {}

    def make(model_type):
        if model_type not in made:
            folder = tiny_family(tmp_path_factory.mktemp(model_type) / "m", model_type)
            made[model_type] = folder, exported(folder)
        return made[model_type]

    return make


def test_every_family_has_a_row():
    assert {*FAMILY_ROWS, *WRAPPED_ROWS, *UNRUN_ROWS, *ENCODER_ROWS} == FAMILIES.keys()


@pytest.mark.parametrize("model_type", DECODERS)
def test_llama_cpp_gives_the_logits_of_transformers(llama_cpp, family, model_type):
    folder, path = family(model_type)
    assert_llama_cpp_agrees(llama_cpp, path, folder)
    text = f"{AWKWARD_TEXT}</s>  <s>"
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert llama_cpp_ids(llama_cpp, path, text) == expected


@pytest.mark.parametrize("model_type", FAMILY_ROWS)
def test_the_round_trip_is_the_same_model(family, model_type):
    folder, path = family(model_type)
    back = imported(path)
    assert_same_model(folder, back)
    old, new = (load_file(place / "model.safetensors") for place in (folder, back))
    assert new.keys() == old.keys()
    for name in new:  # some have been through + 1 and - 1, or exp and log
        np.testing.assert_allclose(
            new[name], old[name], rtol=0, atol=3e-7 * ("norm" in name or "A_log" in name)
        )
    old, new = (Tokenizer.from_file(str(place / "tokenizer.json")) for place in (folder, back))
    assert new.encode(f"{AWKWARD_TEXT}</s>").ids == old.encode(f"{AWKWARD_TEXT}</s>").ids


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "granitemoe"])
def test_experts_may_be_stacked_as_in_transformers_5(tmp_path, model_type):
    paths = [
        exported(tiny_family(tmp_path / str(fused), model_type, fused=fused), dtype="q8_0")
        for fused in (False, True)
    ]
    apart, fused = ({n: t.data.tobytes() for n, t in read_gguf(p)[1].items()} for p in paths)
    assert apart == fused


@pytest.mark.parametrize("model_type", ["qwen2_moe", "granitemoe", "gemma2", "phi3", "gpt2"])
@pytest.mark.filterwarnings("ignore")
def test_a_quantised_file_of_ours_exports_runs_and_returns(llama_cpp, tmp_path, family, model_type):
    folder = family(model_type)[0]
    convert(folder, tmp_path / "m.bin", dtype="q8_0", layout="avx2")
    path = exported(tmp_path / "m.bin")
    assert read_gguf(path)[0]["general.file_type"] == 7
    ids, logits = llama_cpp_output(llama_cpp, path, TEXT)
    expanded = transformers_output(imported(path), ids)[-1]
    assert 0 < relative_error(expanded, transformers_output(folder, ids)[-1]) < 0.05
    assert relative_error(logits, expanded) < 0.05


@pytest.mark.parametrize("name", ROPES)
def test_rope_in_the_old_and_the_new_spelling(llama_cpp, tmp_path, name):
    from transformers import AutoConfig

    model_type, scaling, outer = ROPES[name]
    folder = tiny_family(tmp_path / "old", model_type)
    edit_config(folder, ["rope_parameters"], rope_theta=500.0, rope_scaling=scaling, **outer)
    path = exported(folder)
    # llama.cpp's context is at least 256, so it uses LongRoPE's long factors, as this text does.
    assert_llama_cpp_agrees(llama_cpp, path, folder, PROSE)
    back = imported(path)
    assert_same_model(folder, back)
    assert_same_model(folder, back, IDS * 2)

    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    assert "rope_scaling" not in json.loads((folder / "config.json").read_text())
    before = path.read_bytes()
    assert exported(folder, force=True).read_bytes() == before


@pytest.mark.parametrize("name", VARIANTS)
def test_other_settings_that_llama_cpp_has(llama_cpp, tmp_path, name):
    model_type, settings = VARIANTS[name]
    folder = tiny_family(tmp_path / "m", model_type, **settings)
    path = exported(folder)
    assert_llama_cpp_agrees(llama_cpp, path, folder)
    assert_same_model(folder, imported(path))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("qwen3_moe", {"mlp_only_layers": [1]}), ("qwen2_moe", {"decoder_sparse_step": 2})],
)
def test_dense_layers_in_a_mixture_go_there_and_back(tmp_path, model_type, settings):
    folder, path = tiny_family(tmp_path / "m", model_type, **settings), tmp_path / "m.gguf"
    with pytest.warns(UserWarning, match="does not load a Qwen mixture that has dense layers"):
        convert(folder, path)
    assert_same_model(folder, imported(path))
    with Decoder(path, expert_budget="1M") as decoder:
        found = decoder.context().feed(list(range(20)), all_logits=True)
    assert relative_error(found, transformers_output(folder, list(range(20)))) < 0.005
