"""Granite: a Llama with four multipliers, dense or as a mixture, and from 4.0 on with Mamba-2."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..family import (
    FULL,
    RECURRENT,
    Architecture,
    Config,
    Family,
    Json,
    Shapes,
)
from ..ops import Layer
from ..ops.attention import Attention
from ..ops.feed_forward import FeedForward
from ..ops.mamba2 import UNLIMITED_STEPS, Mamba2
from ..ops.mixture import Mixture
from ..roles import ATTENTION, FEED_FORWARD, Role
from ..values import Values
from .meta import (
    LLAMA,
    NAMES,
    classes,
    dense_layers,
    in_layers,
    mixture_layers,
    parameters,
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
    for key in keys.table:  # llama.cpp's converter writes these for a Granite 4 without Mamba too
        if key.startswith("ssm."):
            keys.get(key)
    heads = "attention.head_count_kv"
    is_listed = isinstance(keys.get(heads), list)
    layers = keys.count("block_count")
    return {"num_key_value_heads": keys.count_by_layer(heads, layers)[0]} if is_listed else {}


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


_POSITIONS, _HAS_ROPE_KEY = "position_embedding_type", "rope.scaling.finetuned"
_SHARED_WIDTH, _SHARED_KEY = "shared_expert_intermediate_size", "expert_shared_feed_forward_length"
OLD_LAYER_TYPES = {"mamba": RECURRENT, "attention": FULL}


def _mend_hybrid(config: Values) -> Json:
    kinds = config.get("layer_types", config.get("layers_block_type"))
    is_list = isinstance(kinds, list)
    return {
        "layer_types": [OLD_LAYER_TYPES.get(str(kind), kind) for kind in kinds]
        if is_list
        else kinds
    }


def _settle_hybrid(config: Values) -> Json:
    inner = config.count("mamba_expand") * config.count("hidden_size")
    return {**_settle(config), "mamba_d_head": inner // config.count("mamba_n_heads")}


def _hybrid_layers(config: Config) -> Iterator[Layer]:
    turning = {} if config.get(_POSITIONS) == "rope" else {"rope": None}
    network = (Mixture if Role.ROUTER in config.family.roles else FeedForward).of(config)
    for layer, kind in enumerate(config.layer_types):
        yield (
            Mamba2.of(config) if kind == RECURRENT else Attention.of(config, layer, **turning),
            network,
        )


def _read_hybrid(keys: Values, shapes: Shapes) -> Json:
    heads, attends = keys.count_by_layer("attention.head_count_kv", keys.count("block_count"))
    if keys.count("ssm.inner_size") != 2 * keys.count("embedding_length"):
        raise keys.unsupported("ssm.inner_size", "llama.cpp's Granite, whose 'mamba_expand' is 2")
    keys.get(_SHARED_KEY)  # without experts, it restates the dense width
    return {
        "num_key_value_heads": heads,
        "layer_types": [FULL if each else RECURRENT for each in attends],
        _POSITIONS: "rope" if keys.get(_HAS_ROPE_KEY, True) else None,
    }


def _write_hybrid(config: Config) -> Json:
    heads = config.count("num_key_value_heads")
    return {
        "attention.head_count_kv": [heads * (kind == FULL) for kind in config.layer_types],
        "ssm.inner_size": config.count("mamba_n_heads") * config.count("mamba_d_head"),
        _HAS_ROPE_KEY: config.get(_POSITIONS) == "rope",
    }


def mamba_names(block: str) -> dict[Role, str]:
    modules = {
        "SSM_IN": "in_proj",
        "SSM_CONVOLUTION": "conv1d",
        "SSM_NORM": "norm",
        "SSM_OUT": "out_proj",
    }
    others = {"SSM_STEP_BIAS": "dt_bias", "SSM_A": "A_log", "SSM_D": "D"}
    return in_layers(**{role: f"{block}.{name}" for role, name in modules.items()}) | parameters(
        **{role: f"{block}.{name}" for role, name in others.items()}
    )


_MAMBA = {
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}
GRANITE_MOE_HYBRID = Family(
    "granitemoehybrid",
    classes("GraniteMoeHybrid"),
    replace(
        GRANITE.gguf,
        name="granitehybrid",
        biases=ATTENTION | {Role.SSM_CONVOLUTION},
        claims=lambda keys: bool(keys.get("expert_count")),
        read=_read_hybrid,
        write=_write_hybrid,
    ),
    {
        **GRANITE_MOE.names,
        **mamba_names("mamba"),
        **in_layers(
            SHARED_GATE_UP="shared_mlp.input_linear", SHARED_DOWN="shared_mlp.output_linear"
        ),
    },
    {**GRANITE_MOE.defaults, **_MAMBA, _SHARED_WIDTH: 1024, _POSITIONS: None, "layer_types": None},
    _hybrid_layers,
    config_keys={_SHARED_WIDTH: ("shared_intermediate_size",)},
    fixed={**UNLIMITED_STEPS, "hidden_act": ("silu", "swish")},
    fits=lambda config: config.get("num_local_experts") != 0,
    mend=_mend_hybrid,
    settle=_settle_hybrid,
    layer_types=(FULL, RECURRENT),
    layer_type=lambda config, layer: RECURRENT,
    bias_keys={
        "attention_bias": ATTENTION,
        "mamba_conv_bias": frozenset({Role.SSM_CONVOLUTION}),
        "mamba_proj_bias": frozenset({Role.SSM_IN, Role.SSM_OUT}),
    },
    stacked_names=GRANITE_MOE.stacked_names,
)
# Without experts, the shared network is the whole feed-forward block.
_DENSE_HYBRID = replace(
    GRANITE_MOE_HYBRID,
    gguf=replace(GRANITE_MOE_HYBRID.gguf, claims=lambda keys: True),
    names={
        **without(NAMES, *FEED_FORWARD),
        **mamba_names("mamba"),
        **in_layers(GATE_UP="shared_mlp.input_linear", DOWN="shared_mlp.output_linear"),
    },
    defaults=without(
        GRANITE_MOE_HYBRID.defaults, _SHARED_WIDTH, "num_local_experts", "num_experts_per_tok"
    )
    | {"intermediate_size": 1024},
    config_keys={"intermediate_size": ("shared_intermediate_size",)},
    fits=lambda config: True,
    spell=lambda config: {"num_local_experts": 0, "num_experts_per_tok": 0},
    stacked_names={},
)


def _without_mamba(hybrid: Family, architecture: Architecture) -> Family:
    """Some of Granite 4 has only attention. llama.cpp aborts on that as a hybrid."""

    def fits(config: Json) -> bool:
        kinds = _mend_hybrid(Values(config, "config.json"))["layer_types"]
        return hybrid.fits(config) and isinstance(kinds, list) and RECURRENT not in kinds

    return replace(
        hybrid,
        gguf=replace(architecture, assumes={_POSITIONS: "rope"}),
        names=without(hybrid.names, *mamba_names("")),
        defaults=without(hybrid.defaults, *_MAMBA),
        bias_keys={"attention_bias": ATTENTION},
        fits=fits,
        settle=_settle,
    )


_SHARING = replace(GRANITE_MOE.gguf, claims=lambda keys: bool(keys.get(_SHARED_KEY)))
FAMILIES = (
    GRANITE,
    _without_mamba(GRANITE_MOE_HYBRID, _SHARING),
    GRANITE_MOE,
    GRANITE_MOE_HYBRID,
    _without_mamba(_DENSE_HYBRID, GRANITE.gguf),
    _DENSE_HYBRID,
)
