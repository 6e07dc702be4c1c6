"""Granite: a Llama with four multipliers, dense or as a mixture."""

import math
from dataclasses import replace

from ..family import Family, Json, Shapes
from ..roles import FEED_FORWARD
from ..values import Values
from .meta import (
    LLAMA,
    NAMES,
    classes,
    dense_layers,
    in_layers,
    mixture_layers,
    stacked_experts,
    without,
)


def _settle(config: Values) -> Json:
    """A multiplier that is null, or that a GGUF file lacks, is a Llama's."""
    llamas = {**_MULTIPLIERS, "attention_multiplier": 1 / math.sqrt(config.count("head_dim"))}
    return {key: config.number(key, usual) for key, usual in llamas.items()}


def _read(keys: Values, shapes: Shapes) -> Json:
    if not keys.get("rope.scaling.finetuned", True):  # in Granite's files, false means no RoPE
        raise keys.unsupported("rope.scaling.finetuned", GRANITE)
    return {}


_MULTIPLIERS = dict.fromkeys(
    ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"), 1.0
)
GRANITE = Family(
    "granite",
    classes("Granite"),
    replace(LLAMA.gguf, name="granite", claims=lambda keys: True, read=_read),
    NAMES,
    {**LLAMA.defaults, **_MULTIPLIERS},
    dense_layers,
    settle=_settle,
)
GRANITE_MOE = Family(
    "granitemoe",
    classes("GraniteMoe"),
    replace(GRANITE.gguf, name="granitemoe"),
    without(NAMES, *FEED_FORWARD)
    | in_layers(
        ROUTER="block_sparse_moe.router.layer",
        EXPERT_GATE_UP="block_sparse_moe.input_linear",
        EXPERT_DOWN="block_sparse_moe.output_linear",
    ),
    without(GRANITE.defaults, "mlp_bias") | {"num_local_experts": 8, "num_experts_per_tok": 2},
    mixture_layers,
    settle=_settle,
    stacked_names=stacked_experts("block_sparse_moe", "router"),
)

FAMILIES = (GRANITE, GRANITE_MOE)
