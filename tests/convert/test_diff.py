"""`diff` compares whole models, and its exit status says how that went."""

import pytest
import torch

from llama_convert.convert import convert
from support.round_trips import edit_config, exported, rewrite_gguf
from support.tiny_models import tiny_family, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}),
        ("mistral", {}),
        ("olmo2", {"tie_word_embeddings": True}),
        ("gemma3_text", {"dtype": torch.bfloat16}),
    ],
)
def test_a_folder_equals_its_lossless_gguf(cli, tmp_path, family, settings):
    folder = tiny_family(tmp_path / "m", family, **settings)
    result = cli("diff", folder, exported(folder))
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"llama.rope.freq_base": 5.0}, "setting 'rope_theta': 10000.0 as 5.0"),
        ({"tokenizer.ggml.eos_token_id": 7}, "'stop tokens': [1] as [7]"),
        ({"tokenizer.chat_template": "{{ messages }}"}, "chat template 'default'"),
        ({"tokenizer.ggml.pre": "qwen2"}, "'pre_tokenizer': 'gpt-2' as 'qwen2'"),
        ({"tokenizer.ggml.add_bos_token": True}, "'first token': None as 0"),
        ({"general.sampling.penalty_repeat": 1.5}, "'repetition_penalty': None as 1.5"),
        ({"tokenizer.ggml.tokens": None}, "has one"),
    ],
)
def test_the_same_tensors_do_not_make_the_same_model(cli, tmp_path, keys, words):
    path = exported(folder := tiny_llama(tmp_path / "m"))
    for first in (folder, path):
        result = cli("diff", first, rewrite_gguf(path, keys))
        assert (result.exit_code, "21 tensors identical" in result.stdout) == (1, True)
        assert words in result.stdout


def test_an_unknown_familys_config_is_compared_key_by_key(cli, tmp_path):
    edit_config(folder := tiny_llama(tmp_path / "m"), model_type="novel")
    convert(folder, tmp_path / "a.bin")
    edit_config(folder, transformers_version="0")
    assert cli("diff", folder, tmp_path / "a.bin").exit_code == 0
    edit_config(folder, rope_parameters={"rope_theta": 5})
    assert "'rope_parameters.rope_theta'" in cli("diff", folder, tmp_path / "a.bin").stdout


def test_bare_tensors_are_compared_as_such_and_an_error_exits_2(cli, tmp_path):
    convert(folder := tiny_llama(tmp_path / "m"), tmp_path / "bare.safetensors")
    result = cli("diff", folder, tmp_path / "bare.safetensors")
    assert (result.exit_code, "only tensors" in result.stdout) == (0, True)
    assert cli("diff", folder, tmp_path / "absent").exit_code == 2
