"""Importing what llama.cpp's own converter writes."""

import pytest

from llama_convert.convert.reports.gguf_checks import check_gguf
from support.gguf_llamas import sentencepiece_model
from support.round_trips import assert_same_model, edit_config, exported, imported
from support.tiny_models import FAMILY_ROWS, VOCABULARY, WITH_MTP, add_mtp_layer, tiny_family

PADDED = VOCABULARY + 8  # transformers adds tokens to some families' tokenizers
ORIGINAL = {"original_max_position_embeddings": 32}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [3.0] * 6}
SETTINGS = {
    "llama": {
        "rope_scaling": ORIGINAL
        | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "qwen2": {"rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "beta_fast": 2.0}},
    "qwen3": {
        "rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.5}
    },
    "gemma3_text": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "nemotron_h": {"mamba_head_dim": 32},  # it takes the heads together for a multiple of 64
    "hunyuan_v1_dense": {"rope_parameters": None},  # it takes only the published sizes with alpha
    "glm4_moe": {"num_nextn_predict_layers": 0},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "gemma4_text": dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY + 2),
    "gemma4_unified_text": {"vocab_size": VOCABULARY + 2},
    "gpt2": {"n_ctx": 256},  # the converter reads this old key
    "phi3": ORIGINAL | {"rope_scaling": LONG_ROPE, "partial_rotary_factor": 0.75},
}
SENTENCEPIECE = {"gemma2", "gemma3_text", "phi3"}  # the converter expects a tokenizer.model


@pytest.mark.parametrize("model_type", FAMILY_ROWS)
def test_its_file_is_sound_and_returns_as_the_original_model(
    llama_cpp_convert, tmp_path, model_type
):
    settings = SETTINGS.get(model_type, {})
    folder = tiny_family(tmp_path / "m", model_type, **{"vocab_size": PADDED} | settings)
    ours = exported(folder)
    if model_type in SENTENCEPIECE:
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(vocab_size=VOCABULARY))
    if model_type == "phi3":  # it would add this file's tokens again, and llama.cpp would abort
        (folder / "tokenizer.json").unlink()
    if model_type in WITH_MTP and "qwen" in model_type:  # it fails on those without one
        add_mtp_layer(folder)
    if model_type == "gemma4_unified_text":  # it knows no class of the text model
        edit_config(folder, architectures=["Gemma4UnifiedForConditionalGeneration"])
    if model_type == "granitemoehybrid":  # it knows only the names that IBM publishes
        edit_config(folder, layer_types=["mamba", "attention", "mamba"])
    theirs = llama_cpp_convert(folder)
    assert_same_model(folder, imported(theirs))
    for verdict in map(check_gguf, (ours, theirs)):
        assert (verdict.findings, list(verdict.unchecked)) == ([], ["template"])
