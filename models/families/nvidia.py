"""Nemotron-H, whose layers each have one block: Mamba-2, attention, a network or a mixture."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..family import FULL, RECURRENT, Architecture, Config, Family, Json, Shapes
from ..ops import Block, Layer
from ..ops.attention import Attention
from ..ops.feed_forward import FeedForward
from ..ops.mamba2 import UNLIMITED_STEPS, Mamba2
from ..ops.mixture import Mixture, read_sigmoid
from ..roles import ATTENTION, Role
from ..values import Values
from .deepseek import ROUTED_EXPERTS, ROUTER_ASSUMES, ROUTER_KEYS, router_defaults
from .ibm import OLD_LAYER_TYPES, mamba_names
from .meta import DEFAULTS, classes, experts, in_layers, parameters, shared_expert, sizes, without

_DENSE, _MIXTURE = "mlp", "moe"
_LETTERS = {"M": RECURRENT, "*": FULL, "-": _DENSE, "E": _MIXTURE}
_SHARED_WIDTH = "shared_expert_intermediate_size"


def _layer_types(config: Json) -> list[str]:
    stated = config.get("layers_block_type") or config.get("layer_types")
    stated = stated or config.get("hybrid_override_pattern") or "ME*-"
    kinds = map(str, stated if isinstance(stated, list | str) else [stated])
    return [(_LETTERS | OLD_LAYER_TYPES).get(kind, kind) for kind in kinds]


def _mend(config: Values) -> Json:
    kinds = _layer_types(config.table)
    return {"layers_block_type": kinds, "num_hidden_layers": len(kinds)}


def _layers(config: Config) -> Iterator[Layer]:
    ops = {
        RECURRENT: Mamba2.of,
        FULL: partial(Attention.of, layer=None),
        _DENSE: FeedForward.of,
        _MIXTURE: Mixture.of,
    }
    for kind in config.layer_types:
        yield [Block(ops[kind](config), Role.ATTENTION_NORM)]  # type: ignore[operator]


def _read(keys: Values, shapes: Shapes) -> Json:
    """Zeros in two lists say what each layer is."""
    layers, network = keys.count("block_count"), _MIXTURE if keys.get("expert_count") else _DENSE
    heads, attends = keys.count_by_layer("attention.head_count_kv", layers)
    inner, is_network = keys.count_by_layer("feed_forward_length", layers)
    pairs = zip(attends, is_network, strict=True)
    for unused in ("rope.dimension_count", "rope.freq_base", "expert_shared_count"):
        keys.get(unused)
    read_sigmoid(keys, NEMOTRON_H)
    return {
        "num_key_value_heads": heads,
        "intermediate_size": inner,
        "layer_types": [network if wide else FULL if each else RECURRENT for each, wide in pairs],
        "mamba_d_head": keys.count("ssm.inner_size") // keys.count("ssm.time_step_rank"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", keys.get(_EPSILON_KEY)),
    }


def _write(config: Config) -> Json:
    kinds, heads = config.layer_types, config.count("num_key_value_heads")
    inner = config.count("moe_intermediate_size", config.count("intermediate_size"))
    return {
        "attention.head_count_kv": [heads * (kind == FULL) for kind in kinds],
        "feed_forward_length": [inner * (kind in (_DENSE, _MIXTURE)) for kind in kinds],
        "ssm.inner_size": config.count("mamba_n_heads") * config.count("mamba_d_head"),
        _EPSILON_KEY: config.number("rms_norm_eps"),
    }


_EPSILON_KEY = "attention.layer_norm_epsilon"
NEMOTRON_H = Family(
    "nemotron_h",
    classes("NemotronH"),
    Architecture(
        "nemotron_h",
        biases=ATTENTION | {Role.SSM_CONVOLUTION, Role.UP, Role.DOWN},
        read=_read,
        write=_write,
    ),
    {
        Role.EMBEDDING: "embeddings.weight",
        **mamba_names("mixer"),
        **in_layers(
            ATTENTION_NORM="norm",
            QUERY="mixer.q_proj",
            KEY="mixer.k_proj",
            VALUE="mixer.v_proj",
            ATTENTION_OUTPUT="mixer.o_proj",
            UP="mixer.up_proj",
            DOWN="mixer.down_proj",
        ),
        Role.FINAL_NORM: "norm_f.weight",
        Role.HEAD: "lm_head.weight",
    },
    {
        **without(DEFAULTS, "rope_theta"),
        **sizes(131_072, 4096, 21_504, 4, 32, 8, 4096),
        **dict.fromkeys(("mlp_bias", "use_bias"), False),
        "head_dim": 128,
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-5,
        "layer_types": None,
        "mamba_n_heads": 128,
        "mamba_d_head": 64,
        "mamba_n_groups": 8,
        "mamba_d_state": 128,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
    },
    _layers,
    config_keys={
        "hidden_act": ("mlp_hidden_act",),
        "rms_norm_eps": ("layer_norm_epsilon",),
        "layer_types": ("layers_block_type",),
        "mamba_n_heads": ("mamba_num_heads",),
        "mamba_d_head": ("mamba_head_dim",),
        "mamba_n_groups": ("mamba_n_groups", "n_groups"),
        "mamba_d_state": ("ssm_state_size",),
        "mamba_d_conv": ("mamba_d_conv", "conv_kernel"),
        "mamba_conv_bias": ("mamba_conv_bias", "use_conv_bias"),
    },
    fixed={
        **UNLIMITED_STEPS,
        "mamba_dt_limit": UNLIMITED_STEPS["time_step_limit"],
        "mamba_hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
    },
    fits=lambda config: _MIXTURE not in _layer_types(config),
    mend=_mend,
    layer_types=(FULL, RECURRENT, _DENSE),
    bias_keys={
        "mlp_bias": frozenset({Role.UP, Role.DOWN}),
        "use_bias": frozenset({Role.SSM_IN, Role.SSM_OUT}),
        "mamba_conv_bias": frozenset({Role.SSM_CONVOLUTION}),
    },
    prefix="backbone.",
    other_parts=("mtp",),
)
_NEMOTRON_H_MOE = replace(
    NEMOTRON_H,
    gguf=replace(NEMOTRON_H.gguf, name="nemotron_h_moe", keys=ROUTER_KEYS, assumes=ROUTER_ASSUMES),
    names={
        **NEMOTRON_H.names,
        **without(
            experts("mixer") | shared_expert("mixer.shared_experts"),
            Role.EXPERT_GATE,
            Role.SHARED_GATE,
        ),
        **in_layers(
            EXPERT_LATENT_DOWN="mixer.fc1_latent_proj", EXPERT_LATENT_UP="mixer.fc2_latent_proj"
        ),
        **parameters(CHOICE_BIAS="mixer.gate.e_score_correction_bias"),
    },
    defaults={
        **without(NEMOTRON_H.defaults, "mlp_bias"),
        **without(router_defaults(8, 2, 7688, 1.0), "n_shared_experts"),
        _SHARED_WIDTH: 7688,
        "moe_latent_size": None,
    },
    config_keys={
        **NEMOTRON_H.config_keys,
        **ROUTED_EXPERTS,
        _SHARED_WIDTH: (f"moe_{_SHARED_WIDTH}",),
    },
    fixed={**NEMOTRON_H.fixed, "mlp_bias": (False,)},
    fits=lambda config: True,
    layer_types=(FULL, RECURRENT, _DENSE, _MIXTURE),
    stacked_names=parameters(
        EXPERT_UP="mixer.experts.up_proj", EXPERT_DOWN="mixer.experts.down_proj"
    ),
)
FAMILIES = (NEMOTRON_H, _NEMOTRON_H_MOE)
