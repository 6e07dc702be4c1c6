"""LFM2 and 3, which have short convolutions in place of most of their attention."""

from collections.abc import Iterator
from dataclasses import replace

from ..family import FULL, SLIDING, Architecture, Config, Family, Json, Shapes
from ..ops import Block, Layer
from ..ops.attention import Attention, read_windows
from ..ops.feed_forward import FeedForward
from ..ops.mixture import SIGMOID_KEYS, Mixture, read_sigmoid
from ..ops.short_convolution import ShortConvolution
from ..roles import ATTENTION, Role
from ..rope import PARTIAL
from ..values import Values
from .meta import (
    DEFAULTS,
    HEAD_NORMS,
    NAMES,
    classes,
    experts,
    in_layers,
    parameters,
    sizes,
    stacked_experts,
    without,
)

_CONVOLUTION, _KV_HEADS = "conv", "attention.head_count_kv"


def _settle(config: Values) -> Json:
    """Work out the true feed-forward width."""
    inner = config.count("intermediate_size")
    if config.get("block_auto_adjust_ff_dim"):
        inner = int(2 * inner / 3)
        if "block_ffn_dim_multiplier" in config:
            multiple = config.count("block_multiple_of")
            inner = int(config.number("block_ffn_dim_multiplier") * inner)
            inner = -(-inner // multiple) * multiple
    return {"intermediate_size": inner, "block_auto_adjust_ff_dim": False}


def _layer_type(config: Values, layer: int) -> str:
    attends = "full_attn_idxs" not in config or layer in config.numbers_from_0("full_attn_idxs")
    return FULL if attends else _CONVOLUTION


def _layers(config: Config) -> Iterator[Layer]:
    gate = "by_head" if config.get("use_attention_gate") else "none"
    for layer, kind in enumerate(config.layer_types):
        is_convolution = kind == _CONVOLUTION
        mixer = (
            ShortConvolution.of(config)
            if is_convolution
            else Attention.of(config, layer, gate=gate)
        )
        is_dense = Role.ROUTER not in config.family.roles or layer < config.whole(
            "first_k_dense_replace", 0
        )
        has_bias = bool(config.get("use_expert_bias"))
        network = (
            FeedForward.of(config) if is_dense else Mixture.of(config, has_choice_bias=has_bias)
        )
        after = config.get("use_sandwich_norm")
        yield [Block(op, op.NORMS[0], op.NORMS[1] if after else None) for op in (mixer, network)]


def _read(keys: Values, shapes: Shapes) -> Json:
    """A layer without key heads is a convolution."""
    heads, has_heads = keys.count_by_layer(_KV_HEADS, keys.count("block_count"))
    return {
        "num_key_value_heads": heads,
        "layer_types": [FULL if each else _CONVOLUTION for each in has_heads],
        "block_auto_adjust_ff_dim": False,
    }


def _write(config: Config) -> Json:
    heads = config.count("num_key_value_heads")
    return {_KV_HEADS: [0 if kind == _CONVOLUTION else heads for kind in config.layer_types]}


_CONVOLUTIONS = in_layers(
    SHORT_CONVOLUTION_IN="conv.in_proj",
    SHORT_CONVOLUTION="conv.conv",
    SHORT_CONVOLUTION_OUT="conv.out_proj",
)
LFM2 = Family(
    "lfm2",
    classes("Lfm2"),
    Architecture(
        "lfm2",
        modules={Role.FINAL_NORM: "token_embd_norm"},
        free_head_width=False,
        read=_read,
        write=_write,
    ),
    NAMES
    | _CONVOLUTIONS
    | in_layers(
        ATTENTION_NORM="operator_norm",
        QUERY_NORM="self_attn.q_layernorm",
        KEY_NORM="self_attn.k_layernorm",
        ATTENTION_OUTPUT="self_attn.out_proj",
        FEED_FORWARD_NORM="ffn_norm",
        GATE="feed_forward.w1",
        UP="feed_forward.w3",
        DOWN="feed_forward.w2",
    )
    | {Role.FINAL_NORM: "embedding_norm.weight"},
    {
        **without(DEFAULTS, "hidden_act"),
        **sizes(65_536, 2560, 12_288, 32, 32, 8, 128_000),
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "full_attn_idxs": None,
        "layer_types": None,
    },
    _layers,
    config_keys={
        "rms_norm_eps": ("norm_eps",),
        "intermediate_size": ("block_ff_dim", "intermediate_size"),
        "tie_word_embeddings": ("tie_embedding", "tie_word_embeddings"),
    },
    settle=_settle,
    layer_types=(FULL, _CONVOLUTION),
    layer_type=_layer_type,
    bias_keys={"conv_bias": frozenset(_CONVOLUTIONS)},
)
_NOT_ADJUSTED = without(
    LFM2.defaults, *(key for key in LFM2.defaults if key.startswith(("block_", "full_")))
)


def _read_mixture(keys: Values, shapes: Shapes) -> Json:
    read_sigmoid(keys, LFM2_MOE)
    return _read(keys, shapes)


LFM2_MOE = replace(
    LFM2,
    model_type="lfm2_moe",
    classes=classes("Lfm2Moe"),
    gguf=replace(
        LFM2.gguf,
        name="lfm2moe",
        assumes={"first_k_dense_replace": 0, "routed_scaling_factor": 1.0},
        read=_read_mixture,
        write=lambda config: {**_write(config), **SIGMOID_KEYS, "expert_weights_scale": None},
    ),
    names={
        **LFM2.names,
        **experts("feed_forward", "w1", "w3", "w2"),
        **parameters(CHOICE_BIAS="feed_forward.expert_bias"),
    },
    defaults={
        **_NOT_ADJUSTED,
        **sizes(65_536, 2048, 7168, 32, 32, 8, 128_000),
        "moe_intermediate_size": 1792,
        "first_k_dense_replace": 2,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    config_keys={
        **without(LFM2.config_keys, "intermediate_size"),
        "num_local_experts": ("num_experts",),
        "first_k_dense_replace": ("num_dense_layers",),
    },
    settle=lambda config: {},
    stacked_names=stacked_experts("feed_forward"),
)


def _read_lfm3(keys: Values, shapes: Shapes) -> Json:
    read, slides = _read(keys, shapes), read_windows(keys, LFM3.gguf, keys.count("block_count"))
    if SLIDING not in slides["layer_types"]:
        raise keys.unsupported("attention.sliding_window_pattern", "llama.cpp's LFM3")
    pairs = zip(read["layer_types"], slides["layer_types"], strict=True)
    return {
        **read,
        "layer_types": [kind if kind == _CONVOLUTION else window for kind, window in pairs],
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in shapes,
    }


LFM3 = replace(
    LFM2,
    model_type="lfm3",
    classes=classes("Lfm3"),
    gguf=Architecture(
        "lfm3",
        rope_tensors=("proportional",),
        window_period=4,
        lists_windows=True,
        read=_read_lfm3,
        write=_write,
    ),
    names={
        **LFM2.names,
        **HEAD_NORMS,
        **in_layers(
            ATTENTION_GATE="self_attn.gate_proj",
            ATTENTION_OUTPUT="self_attn.o_proj",
            POST_ATTENTION_NORM="post_operator_norm",
            POST_FEED_FORWARD_NORM="post_ffn_norm",
        ),
    },
    stacked_names=in_layers(ATTENTION_GATE="self_attn.g_proj"),
    defaults={
        **_NOT_ADJUSTED,
        **sizes(128_000, 2048, 7680, 24, 16, 4, 128_000),
        **dict.fromkeys(("use_sandwich_norm", "use_attention_gate"), True),
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "attention_bias": False,
    },
    config_keys={"rms_norm_eps": ("rms_norm_eps", "norm_eps")},
    settle=lambda config: {},
    layer_types=(FULL, SLIDING, _CONVOLUTION),
    layer_type=lambda config, n: (
        FULL if n % 4 == 2 else SLIDING if n and n % 4 == 0 else _CONVOLUTION
    ),
    local_rope="rope_theta",
    usual_rope={
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, PARTIAL: 0.5},
    },
    bias_keys={**LFM2.bias_keys, "attention_bias": ATTENTION},
)
FAMILIES = (LFM2, LFM2_MOE, LFM3)
