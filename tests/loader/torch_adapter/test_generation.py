import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from llama_convert.format import FormatError
from llama_convert.loader import load_state, save_state
from llama_convert.loader.torch import load_generation, load_model, save_generation
from support.running import TOKENS, pretrained, rewritten
from support.tiny_models import SHAPE, save_tiny

RESUME = """
import sys
from llama_convert.loader.torch import load_generation, load_model
model = load_model(sys.argv[1], layout="ssse3")
tokens, cache = load_generation(model, sys.argv[2])
options = {"do_sample": True, "max_new_tokens": 12, "eos_token_id": None}
print(model.generate(tokens, cache=cache, **options).tolist())
"""


def sample(model, tokens, count, **options):
    options |= {"do_sample": True, "eos_token_id": None, "return_dict_in_generate": True}
    return model.generate(tokens, max_new_tokens=count, **options)


def interrupted(model, target):
    """Save after 8 tokens, and give the 20 of an unbroken run."""
    torch.manual_seed(1)
    first = sample(model, TOKENS[:1], 8)
    save_generation(model, target, first.sequences, first.cache)
    torch.manual_seed(1)
    return sample(model, TOKENS[:1], 20).sequences


def test_a_new_process_with_another_layout_goes_on_the_same(llama, converted, tmp_path):
    path = converted(llama, "q8_0")
    wanted = interrupted(load_model(path), tmp_path / "state")
    command = [sys.executable, "-c", RESUME, path, tmp_path / "state"]
    environment = os.environ | {"LLAMA_CONVERT_ISA": "portable"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == str(wanted.tolist())


def test_a_sliding_window_in_bfloat16_through_a_buffer(tmp_path, converted):
    folder = save_tiny(tmp_path, "MistralForCausalLM", SHAPE | {"sliding_window": 8})
    model, buffer = load_model(converted(folder, "bf16")), bytearray(1 << 16)
    wanted = interrupted(model, buffer)
    for _ in range(2):
        tokens, cache = load_generation(model, buffer)
        assert cache.get_seq_length() == tokens.shape[1] - 1
        assert torch.equal(sample(model, tokens, 12, cache=cache).sequences, wanted)


def test_an_encoder_and_decoder(tmp_path, converted):
    settings = {"vocab_size": 320, "d_model": 64, "d_ff": 64, "num_layers": 2}
    folder = save_tiny(
        tmp_path, "T5ForConditionalGeneration", settings | {"decoder_start_token_id": 0}
    )
    model = load_model(converted(folder, "q8_0"))
    wanted = interrupted(model, tmp_path / "state")
    tokens, cache = load_generation(model, tmp_path / "state")
    assert cache.cross_attention_cache.get_seq_length() == TOKENS.shape[1]
    resumed = sample(model, TOKENS[:1], 12, decoder_input_ids=tokens, cache=cache)
    assert torch.equal(resumed.sequences, wanted)


def test_the_random_state_can_be_left_alone(llama, converted, tmp_path):
    model = load_model(converted(llama))
    interrupted(model, tmp_path / "state")
    before = torch.get_rng_state()
    load_generation(model, tmp_path / "state", restore_rng=False)
    assert torch.equal(torch.get_rng_state(), before)


def test_state_that_does_not_belong_is_refused(llama, converted, tmp_path):
    model, state = load_model(converted(llama)), tmp_path / "state"
    interrupted(model, state)
    with pytest.raises(FormatError, match="another model"):
        load_generation(load_model(converted(llama, "q8_0")), state)
    with pytest.raises(FormatError, match=r"computed in torch\.float32"):
        load_generation(load_model(converted(llama), dtype=torch.bfloat16), state)
    with pytest.raises(TypeError, match="from load_model"):
        load_generation(pretrained(llama), state)
    save_state({"tokens": np.zeros(2)}, state, model=model.content_id)
    with pytest.raises(FormatError, match="save_generation did not write"):
        load_generation(model, state)
    with pytest.raises(TypeError, match="cannot save a StaticCache"):
        save_generation(model, state, TOKENS, transformers.StaticCache(model.config, 8))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "factor"),
        ({"rms_norm_eps": 0.01}, "rms_norm_eps"),
        ({"eos_token_id": 7, "attention_dropout": 0.1, "note": "tuned"}, None),
    ],
)
def test_state_belongs_to_the_settings_that_shape_it(llama, converted, tmp_path, change, named):
    path = rewritten(converted(llama), tmp_path / "a.bin")
    model, state = load_model(path), tmp_path / "state"
    wanted = interrupted(model, state)
    other = load_model(rewritten(path, tmp_path / "b.bin", config=change))
    assert other.content_id == model.content_id
    if named:
        with pytest.raises(FormatError, match=f"computed with .*{named}"):
            load_generation(other, state)
    else:
        assert torch.equal(load_generation(other, state).tokens, wanted[:, :-12])


def test_state_without_settings_still_loads(llama, converted, tmp_path):
    model, older = load_model(converted(llama)), tmp_path / "older"
    wanted = interrupted(model, tmp_path / "state")
    state = load_state(tmp_path / "state")
    del state.metadata["settings"]
    save_state(state, older, model=model.content_id, metadata=state.metadata)
    tokens, cache = load_generation(model, older)
    assert torch.equal(sample(model, tokens, 12, cache=cache).sequences, wanted)
