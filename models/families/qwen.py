"""Qwen 2 and 3, dense and as mixtures."""

from collections.abc import Iterator
from dataclasses import replace

from ..family import FULL, SLIDING, Architecture, Config, Family, Json, Shapes
from ..ops import Layer
from ..ops.attention import Attention
from ..ops.feed_forward import FeedForward
from ..ops.mixture import Mixture
from ..roles import QKV
from ..values import Values
from .meta import (
    DEFAULTS,
    HEAD_NORMS,
    NAMES,
    classes,
    dense_layers,
    ignoring_window,
    in_layers,
    sizes,
    stacked_experts,
)


def _window_layers(config: Values) -> int:
    if type(config.table["max_window_layers"]) is not int:
        raise config.wrong("max_window_layers", "a whole number")
    return int(config.table["max_window_layers"])


def _late_layers_slide(config: Values, layer: int) -> str:
    return SLIDING if "sliding_window" in config and layer >= _window_layers(config) else FULL


def _early_even_layers_slide(config: Values, layer: int) -> str:
    slides = "sliding_window" in config and layer % 2 == 0 and layer < _window_layers(config)
    return SLIDING if slides else FULL


def _dense_layers_of(config: Values) -> set[int]:
    """Return the layers of a mixture that have one feed-forward network in place of experts."""
    listed, step = config.numbers_from_0("mlp_only_layers"), config.count("decoder_sparse_step")
    layers = range(config.count("num_hidden_layers"))
    return {layer for layer in layers if layer in listed or (layer + 1) % step}


def _mixture_layers(config: Config) -> Iterator[Layer]:
    dense = _dense_layers_of(config)
    for layer in range(len(config.layer_types)):
        yield Attention.of(config, layer), (FeedForward if layer in dense else Mixture).of(config)


def _read_mixture(keys: Values, shapes: Shapes) -> Json:
    """GGUF has no key for the dense layers, and early files have none for the experts' widths."""
    inner, layers = keys.count("feed_forward_length"), range(keys.count("block_count"))
    usual = inner // keys.count("expert_used_count")
    return {
        **ignoring_window(keys, shapes),
        "mlp_only_layers": [n for n in layers if f"blk.{n}.ffn_down.weight" in shapes],
        "moe_intermediate_size": keys.get("expert_feed_forward_length") or usual,
        "shared_expert_intermediate_size": keys.get("expert_shared_feed_forward_length") or inner,
    }


def _dense_layer_caveat(config: Config) -> list[str]:
    caveat = (
        "llama.cpp does not load a Qwen mixture that has dense layers ('mlp_only_layers' or "
        "'decoder_sparse_step'); llama-convert runs the file, and converts it back"
    )
    return [caveat] if _dense_layers_of(config) else []


_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_DENSE_AMONG_EXPERTS = {"decoder_sparse_step": 1, "mlp_only_layers": None}
_EXPERTS = in_layers(
    ROUTER="mlp.gate",
    EXPERT_GATE="mlp.experts.{expert}.gate_proj",
    EXPERT_UP="mlp.experts.{expert}.up_proj",
    EXPERT_DOWN="mlp.experts.{expert}.down_proj",
)
_SHARED_EXPERT = in_layers(
    SHARED_ROUTER="mlp.shared_expert_gate",
    SHARED_GATE="mlp.shared_expert.gate_proj",
    SHARED_UP="mlp.shared_expert.up_proj",
    SHARED_DOWN="mlp.shared_expert.down_proj",
)

QWEN2 = Family(
    "qwen2",
    classes("Qwen2"),
    Architecture("qwen2", free_head_width=False, read=ignoring_window),
    NAMES,
    DEFAULTS
    | sizes(151_936, 4096, 22_016, 32, 32, 32, 32_768)
    | _WINDOW
    | {"max_window_layers": 28, "layer_types": None},
    dense_layers,
    layer_type=_late_layers_slide,
    biases=QKV,
)
QWEN3 = Family(
    "qwen3",
    classes("Qwen3"),
    Architecture("qwen3", read=ignoring_window),
    NAMES | HEAD_NORMS,
    {**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    dense_layers,
    layer_type=_late_layers_slide,
)
QWEN2_MOE = Family(
    "qwen2_moe",
    classes("Qwen2Moe"),
    Architecture(
        "qwen2moe",
        head="required",
        free_head_width=False,
        read=_read_mixture,
        caveats=_dense_layer_caveat,
    ),
    NAMES | _EXPERTS | _SHARED_EXPERT,
    {
        **QWEN2.defaults,
        **sizes(151_936, 2048, 5632, 24, 16, 16, 32_768),
        **_DENSE_AMONG_EXPERTS,
        "qkv_bias": True,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "norm_topk_prob": False,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
    _mixture_layers,
    config_keys={"num_local_experts": ("num_local_experts", "num_experts")},
    layer_type=_early_even_layers_slide,
    bias_keys={"qkv_bias": QKV},
    stacked_names=stacked_experts("mlp"),
)
QWEN3_MOE = Family(
    "qwen3_moe",
    classes("Qwen3Moe"),
    replace(
        QWEN2_MOE.gguf,
        name="qwen3moe",
        head="optional",
        free_head_width=True,
        assumes={"norm_topk_prob": True},
    ),
    NAMES | _EXPERTS | HEAD_NORMS,
    {
        **DEFAULTS,
        **sizes(151_936, 2048, 6144, 24, 32, 4, 32_768),
        **_WINDOW,
        **_DENSE_AMONG_EXPERTS,
        "attention_bias": False,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "moe_intermediate_size": 768,
    },
    _mixture_layers,
    config_keys=QWEN2_MOE.config_keys,
    layer_type=lambda config, layer: SLIDING,
    stacked_names=QWEN2_MOE.stacked_names,
)
FAMILIES = (QWEN2, QWEN3, QWEN2_MOE, QWEN3_MOE)
