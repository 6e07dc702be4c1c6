"""Mistral and Mixtral, which GGUF stores as Llamas."""

from dataclasses import replace

from ..family import SLIDING, Family
from ..roles import FEED_FORWARD
from .meta import (
    DEFAULTS,
    LLAMA,
    NAMES,
    classes,
    dense_layers,
    in_layers,
    mixture_layers,
    sizes,
    stacked_experts,
    without,
)

MISTRAL = Family(
    "mistral",
    classes("Mistral"),
    LLAMA.gguf,
    NAMES,
    DEFAULTS
    | sizes(32_000, 4096, 14_336, 32, 32, 8, 131_072)
    | {"sliding_window": 4096, "layer_types": None},
    dense_layers,
    layer_type=lambda config, layer: SLIDING,
)
MIXTRAL = Family(
    "mixtral",
    classes("Mixtral"),
    replace(LLAMA.gguf, claims=lambda keys: True),
    without(NAMES, *FEED_FORWARD)
    | in_layers(
        ROUTER="block_sparse_moe.gate",
        EXPERT_GATE="block_sparse_moe.experts.{expert}.w1",
        EXPERT_UP="block_sparse_moe.experts.{expert}.w3",
        EXPERT_DOWN="block_sparse_moe.experts.{expert}.w2",
    ),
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
FAMILIES = (MISTRAL, MIXTRAL)
