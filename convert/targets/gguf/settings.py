"""A Llama's hyperparameters, from config.json, Meta's params.json or a legacy ggml header."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....models.meta import has_meta_names, hugging_face_config
from ...tensors import Source
from .content import OTHER_CONVERTER, RefusalError, json_asset, well_formed

_MODEL_TYPES = ("llama", "mistral")
_CLASSES = ("llamaforcausallm", "llamamodel", "mistralforcausallm", "mistralmodel")
# Settings that GGUF's llama has no key for, each with the values that change nothing.
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "rope_interleaved": (False,),
}
# What transformers assumes where config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    },
}
_LLAMA1_EPSILON = 1e-6


@dataclass(frozen=True)
class Settings:
    vocabulary: int
    width: int
    feed_forward: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    context: int
    epsilon: float


def number(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if settings.get(key) is None else settings[key]
    if not isinstance(value, int | float) or isinstance(value, bool) or not 0 < value < 1 << 63:
        raise RefusalError(f"config.json needs a positive number as '{key}', found {value!r:.40}")
    return value


def count(settings: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = number(settings, key, default)
    if value != math.floor(value):
        raise RefusalError(f"config.json needs a whole number as '{key}', found {value}")
    return int(value)


def llama_config(source: Source, notices: list[str]) -> dict[str, Any]:
    """Give the model's settings under Hugging Face's names, unless it is no plain Llama."""
    is_legacy = "ggml.n_embd" in source.metadata
    if has_meta_names(source.tensors) and (is_legacy or "params.json" in source.assets):
        params = json_asset(source, "params.json") or _legacy_params(source, notices)
        shapes = {name: tensor.model_shape for name, tensor in source.tensors.items()}
        config, assumed = hugging_face_config(params, shapes, source.path)
        notices += assumed
        # The tokenizer's own file knows the special ids, which params.json does not.
        config = {key: value for key, value in config.items() if not key.endswith("_token_id")}
        return config | {"sliding_window": params.get("sliding_window")}
    if "config.json" not in source.assets:
        raise RefusalError(
            "its architecture is unknown without config.json or params.json; "
            "convert the model's whole folder"
        )
    config = json_asset(source, "config.json")
    with well_formed("config.json"):
        _check_architecture(config)
    if config["model_type"] == "llama":
        config.pop("sliding_window", None)  # transformers' Llama has none, whatever is stated
    return _DEFAULTS[config["model_type"]] | config


def _check_architecture(config: dict[str, Any]) -> None:
    model_type, classes = config.get("model_type"), config.get("architectures") or []
    if model_type not in _MODEL_TYPES or any(name.lower() not in _CLASSES for name in classes):
        named = f" ({', '.join(classes)})" if classes else ""
        raise RefusalError(
            f"the architecture is {model_type}{named}, and only Llama and Mistral language "
            f"models are supported; {OTHER_CONVERTER}"
        )
    for key, harmless in _FIXED.items():
        if config.get(key) not in (None, *harmless):
            raise RefusalError(
                f"llama.cpp would ignore '{key}': {config[key]!r:.80} in config.json; "
                f"{OTHER_CONVERTER}"
            )


def _legacy_params(source: Source, notices: list[str]) -> dict[str, Any]:
    notices.append(
        "ggml files do not store the norms' epsilon or RoPE's base; using LLaMA 1's. "
        "For a later model, put its params.json beside the file"
    )
    header = source.metadata
    with well_formed("the ggml header"):
        key_rows = source.tensors["layers.0.attention.wk.weight"].model_shape[0]
        return {
            "dim": header["ggml.n_embd"],
            "n_layers": header["ggml.n_layer"],
            "n_heads": header["ggml.n_head"],
            "n_kv_heads": key_rows * header["ggml.n_head"] // header["ggml.n_embd"],
            "norm_eps": _LLAMA1_EPSILON,
            "max_seq_len": _DEFAULTS["llama"]["max_position_embeddings"],
        }


def read_settings(config: Mapping[str, Any], notices: list[str]) -> Settings:
    width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    kv_heads = count(config, "num_key_value_heads", heads)
    head_width = count(config, "head_dim", width // heads)
    if heads % kv_heads or head_width % 2:
        raise RefusalError(
            f"{heads} heads of width {head_width} cannot share {kv_heads} key heads with RoPE; "
            "mend config.json"
        )
    context = count(config, "max_position_embeddings")
    window = count(config, "sliding_window", context)
    if window < context:
        notices.append(
            f"llama.cpp has no sliding window for this architecture, so the context length is "
            f"written as {window}, up to which the two agree, and not {context}"
        )
    return Settings(
        vocabulary=count(config, "vocab_size"),
        width=width,
        feed_forward=count(config, "intermediate_size"),
        layers=count(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        context=min(context, window),
        epsilon=float(number(config, "rms_norm_eps")),
    )
