"""Mistral and Mixtral, which GGUF stores as Llamas, and Ministral 3."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..family import FULL, SLIDING, Config, Family
from ..ops import Layer
from ..ops.attention import Attention
from ..ops.feed_forward import FeedForward
from ..roles import FEED_FORWARD
from ..rope import ORIGINAL_CONTEXT, YARN_STRENGTH_KEY, yarn_magnitude
from ..values import Values
from .meta import (
    DEFAULTS,
    LLAMA,
    NAMES,
    classes,
    dense_layers,
    experts,
    mixture_layers,
    sizes,
    stacked_experts,
    without,
)

MISTRAL = Family(
    "mistral",
    (*classes("Mistral"), "Mistral3ForConditionalGeneration"),
    LLAMA.gguf,
    NAMES,
    DEFAULTS
    | sizes(32_000, 4096, 14_336, 32, 32, 8, 131_072)
    | {"sliding_window": 4096, "layer_types": None},
    dense_layers,
    layer_type=lambda config, layer: SLIDING,
    other_parts=("vision_tower", "multi_modal_projector"),
    multimodal_types=("mistral3",),
)
MIXTRAL = Family(
    "mixtral",
    classes("Mixtral"),
    replace(LLAMA.gguf, claims=lambda keys: True),
    without(NAMES, *FEED_FORWARD) | experts("block_sparse_moe", "w1", "w3", "w2"),
    {
        **without(MISTRAL.defaults, "layer_types"),
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    mixture_layers,
    layer_type=MISTRAL.layer_type,
    stacked_names=stacked_experts("mlp"),
)

_TEMPERATURE = "llama_4_scaling_beta"


def _tempered_layers(config: Config) -> Iterator[Layer]:
    temperature = config.optional_number(_TEMPERATURE) or 0.0
    length = config.ropes[FULL].original_context or config.count("max_position_embeddings")
    for layer in range(len(config.layer_types)):
        attention = Attention.of(config, layer, temperature=temperature, temperature_length=length)
        yield attention, FeedForward.of(config)


def _mend_yarn(keys: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp's converter states YaRN's magnitude by the strength of its divisor."""
    stated = Values(keys, "the metadata")
    if strength := stated.optional_number(YARN_STRENGTH_KEY):
        factor = stated.number("rope.scaling.factor", 1)
        magnitude = yarn_magnitude(factor) / yarn_magnitude(factor, strength)
        return without(keys, YARN_STRENGTH_KEY) | {"rope.scaling.yarn_attn_factor": magnitude}
    return keys


MINISTRAL3 = replace(
    MISTRAL,
    model_type="ministral3",
    classes=classes("Ministral3"),
    gguf=replace(
        LLAMA.gguf,
        name="mistral3",
        keys={_TEMPERATURE: "attention.temperature_scale"},
        assumes={_TEMPERATURE: 0.0},
        mend=_mend_yarn,
    ),
    defaults={
        **DEFAULTS,
        **sizes(131_072, 4096, 14_336, 34, 32, 8, 262_144),
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        _TEMPERATURE: None,
        ORIGINAL_CONTEXT: None,
    },
    layers=_tempered_layers,
    usual_rope={
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        ORIGINAL_CONTEXT: 16_384,
        "attention_factor": 1.0,
        _TEMPERATURE: 0.1,
    },
    rope_keys=(_TEMPERATURE, ORIGINAL_CONTEXT),
)
FAMILIES = (MISTRAL, MIXTRAL, MINISTRAL3)
