"""Families that are a Llama with a few switches: ERNIE, EXAONE, Seed-OSS, Hunyuan and Arcee."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..family import FULL, SLIDING, Architecture, Config, Family, Json, Shapes
from ..ops import Layer
from ..ops.attention import Attention, read_windows
from ..ops.feed_forward import FeedForward
from ..roles import ATTENTION, FEED_FORWARD, QKV, Role
from ..values import Values
from .meta import (
    DEFAULTS,
    HEAD_NORMS,
    LLAMA,
    NAMES,
    POST_NORMS,
    classes,
    dense_layers,
    in_layers,
    sizes,
    without,
)

ERNIE4_5 = Family(
    "ernie4_5",
    (*classes("Ernie4_5"), "Ernie4_5_ForCausalLM"),
    Architecture("ernie4_5", biases=ATTENTION),
    NAMES,
    DEFAULTS
    | sizes(103_424, 1024, 3072, 18, 16, 2, 131_072)
    | {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    | {"tie_word_embeddings": True, "use_bias": False},
    partial(dense_layers, interleaved=True),
    bias_keys={"use_bias": ATTENTION | FEED_FORWARD},
)


def _exaone_layers(config: Config) -> Iterator[Layer]:
    """In a model with windows, only the layers that slide have RoPE."""
    for layer in range(len(config.layer_types)):
        attention = Attention.of(config, layer)
        is_plain = "sliding_window" in config and not attention.window
        yield replace(attention, rope=None) if is_plain else attention, FeedForward.of(config)


def _exaone_layer_type(config: Values, layer: int) -> str:
    slides = "sliding_window" in config and (layer + 1) % config.count("sliding_window_pattern")
    return SLIDING if slides else FULL


def _read_exaone(keys: Values, shapes: Shapes) -> Json:
    """llama.cpp gives windows to the model of 64 layers alone."""
    if (layers := keys.count("block_count")) == 64:
        return read_windows(keys, replace(EXAONE4.gguf, assumes={"sliding_window": 4096}), layers)
    return {"sliding_window": None, "layer_types": [FULL] * layers}


EXAONE4 = Family(
    "exaone4",
    classes("Exaone4"),
    Architecture(
        "exaone4",
        rope_tensors=("llama3",),
        window_period=4,
        free_head_width=False,
        read=_read_exaone,
    ),
    without(NAMES, Role.ATTENTION_NORM, Role.FEED_FORWARD_NORM) | HEAD_NORMS | POST_NORMS,
    DEFAULTS
    | sizes(102_400, 4096, 16_384, 32, 32, 32, 2048)
    | {
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
        "layer_types": None,
    },
    _exaone_layers,
    layer_type=_exaone_layer_type,
)
SEED_OSS = Family(
    "seed_oss",
    classes("SeedOss"),
    Architecture("seed_oss", modules={Role.FEED_FORWARD_NORM: "post_attention_norm"}),
    NAMES,
    {
        **LLAMA.defaults,
        **sizes(155_136, 4096, 27_648, 64, 80, 8, 524_288),
        "head_dim": 128,
        "attention_bias": True,
        "attention_out_bias": False,
    },
    dense_layers,
    bias_keys={
        "attention_bias": QKV,
        "attention_out_bias": ATTENTION - QKV,
        "mlp_bias": FEED_FORWARD,
    },
)


def _mend_hunyuans_rope(parameters: Values, width: int) -> Json:
    """What the config calls dynamic scaling is a larger base."""
    if parameters.get("rope_type", parameters.get("type")) != "dynamic" or not parameters.get(
        "alpha"
    ):
        return {}
    growth = parameters.number("alpha") ** (width / max(width - 2, 1))
    return {
        "rope_type": "default",
        "rope_theta": float(f"{parameters.number('rope_theta') * growth:.9g}"),
    }


HUNYUAN = Family(
    "hunyuan_v1_dense",
    classes("HunYuanDenseV1"),
    Architecture("hunyuan-dense"),
    NAMES | in_layers(QUERY_NORM="self_attn.query_layernorm", KEY_NORM="self_attn.key_layernorm"),
    DEFAULTS | {"vocab_size": 290_943, "rms_norm_eps": 1e-5, "attention_bias": False},
    partial(dense_layers, norms_follow_rope=True),
    fixed={"use_qk_norm": (True,), "use_cla": (False,)},
    mend_rope=_mend_hunyuans_rope,
)
ARCEE = Family(
    "arcee",
    classes("Arcee"),
    Architecture("arcee", reorders=(Attention,), rope_tensors=("llama3",)),
    without(NAMES, Role.GATE),
    {
        **LLAMA.defaults,
        **sizes(32_000, 2560, 18_432, 32, 32, None, 4096),
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-5,
    },
    dense_layers,
)
FAMILIES = (ERNIE4_5, EXAONE4, SEED_OSS, HUNYUAN, ARCEE)
