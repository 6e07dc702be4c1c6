"""Seeded random models of any family, made without torch and the same on every platform."""

import json

import numpy as np

from llama_convert.convert import convert
from llama_convert.format import save
from llama_convert.models.binding import slots, stored_shape
from llama_convert.models.config import spec_from_config
from llama_convert.models.naming import hugging_face_naming

VOCABULARY = 96
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 640,
}
MIXTURE = {
    "model_type": "qwen2_moe",
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


def random_tensors(config, seed=0):
    spec, rng = spec_from_config(config), np.random.default_rng(seed)
    naming, tensors = hugging_face_naming(spec.family), {}
    for slot in slots(spec, naming, numbered=naming.numbers_experts()):
        # Normal variates go through libm, so they could differ between platforms.
        values = rng.integers(-1000, 1001, stored_shape(spec, naming, slot)) / 4096
        is_scale = spec.weight(slot).kind == "norm" and not slot.bias
        tensors[naming.name(slot)] = np.float32(
            values + (is_scale and not naming.moves(spec, slot))
        )
    return tensors


def save_model(path, config, tensors, **assets):
    save(tensors, path, assets={"config.json": json.dumps(config).encode(), **assets})
    return path


def random_model(path, dtype="q8_0", *, seed=0, **settings):
    """Write one of our files: a Llama, unless `settings` has another `model_type`."""
    config = {"model_type": "llama"} | SHAPE | settings
    source = save_model(path.with_suffix(".f32"), config, random_tensors(config, seed))
    convert(source, path, dtype=dtype)
    return path
