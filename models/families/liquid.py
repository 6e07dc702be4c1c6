"""LFM2, which has short convolutions in place of most of its attention."""

from collections.abc import Iterator

from ..family import FULL, Architecture, Config, Family, Json, Shapes
from ..ops import Layer
from ..ops.attention import Attention
from ..ops.feed_forward import FeedForward
from ..ops.short_convolution import ShortConvolution
from ..roles import Role
from ..values import Values
from .meta import (
    DEFAULTS,
    NAMES,
    classes,
    in_layers,
    sizes,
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
    for layer, kind in enumerate(config.layer_types):
        mixer = ShortConvolution.of(config) if kind == _CONVOLUTION else Attention.of(config, layer)
        yield mixer, FeedForward.of(config)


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
    Architecture("lfm2", modules={Role.FINAL_NORM: "token_embd_norm"}, read=_read, write=_write),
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
FAMILIES = (LFM2,)
