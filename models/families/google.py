"""Gemma 2, 3 and 4."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from ..family import (
    FULL,
    SLIDING,
    Architecture,
    Config,
    Family,
    Json,
    Shapes,
)
from ..ops import Block, Layer, Weight
from ..ops.attention import Attention, read_windows
from ..ops.feed_forward import FeedForward, activation_of
from ..ops.layer_input import LayerInput
from ..ops.mixture import Mixture
from ..roles import Role
from ..rope import PARTIAL
from ..values import Values
from .meta import (
    DEFAULTS,
    HEAD_NORMS,
    NAMES,
    POST_NORMS,
    classes,
    dense_layers,
    in_layers,
    parameters,
    sizes,
    without,
)


def _read_gemma(layers_of_27b: int, keys: Values, shapes: Shapes) -> Json:
    """GGUF has no key for the scale of the scores. llama.cpp tells the 27B's by its layers."""
    share = keys.count("embedding_length") // keys.count("attention.head_count")
    is_27b = keys.count("block_count") == layers_of_27b
    return {"query_pre_attn_scalar": share if is_27b else keys.count("attention.key_length", share)}


def _gemma3_layer_type(config: Values, layer: int) -> str:
    return SLIDING if (layer + 1) % config.count("sliding_window_pattern") else FULL


def _mend_ollamas_gemma3(keys: dict[str, Any]) -> dict[str, Any]:
    """Ollama's files leave out or misstate settings, which its own engine knows by the size."""
    if "rope.freq_base" in keys:
        return keys
    mended = {"attention.layer_norm_rms_epsilon": 1e-6} | keys
    mended["rope.freq_base"] = mended.pop("rope.global.freq_base", 1e6)
    mended.setdefault("rope.freq_base_swa", mended.pop("rope.local.freq_base", 1e4))
    if keys.get("attention.sliding_window") != keys.get("context_length"):
        if keys.get("block_count") == 26:  # 1B
            mended.pop("final_logit_softcapping", None)
        elif keys.get("block_count") in (34, 48, 62):  # 4B, 12B and 27B
            mended.setdefault("rope.scaling.factor", 8.0)
    return mended


GEMMA2 = Family(
    "gemma2",
    classes("Gemma2"),
    Architecture(
        "gemma2",
        window_period=2,
        head="never",
        assumes={
            "sliding_window": 4096,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        read=partial(_read_gemma, 46),
    ),
    NAMES | POST_NORMS | in_layers(FEED_FORWARD_NORM="pre_feedforward_layernorm"),
    {
        **DEFAULTS,
        **sizes(256_000, 2304, 9216, 26, 8, 4, 8192),
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": None,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    dense_layers,
    config_keys={"hidden_act": ("hidden_activation",)},
    fixed={"use_bidirectional_attention": (False,)},
    layer_type=lambda config, layer: FULL if layer % 2 else SLIDING,
    norms_add_one=True,
    scales_embedding=True,
)
GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    classes=(*classes("Gemma3"), "Gemma3TextModel", "Gemma3ForConditionalGeneration"),
    gguf=Architecture(
        "gemma3", window_period=6, mend=_mend_ollamas_gemma3, read=partial(_read_gemma, 62)
    ),
    names={**GEMMA2.names, **HEAD_NORMS},
    defaults={
        **without(GEMMA2.defaults, "attn_logit_softcapping"),
        **sizes(262_208, 2304, 9216, 26, 8, 4, 131_072),
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000.0,
        "sliding_window_pattern": 6,
    },
    fixed={**GEMMA2.fixed, "attn_logit_softcapping": ()},
    layer_type=_gemma3_layer_type,
    local_rope="rope_local_base_freq",
    multimodal_types=("gemma3",),
    other_parts=("vision_tower", "multi_modal_projector", "v", "mm"),  # the last two in GGUF
)


@dataclass(frozen=True)
class _MixtureBesideDense(Mixture):
    """The router, the experts and a dense network each normalise the stream in their own way."""

    SHARED: ClassVar = (Role.GATE, Role.UP, Role.DOWN)

    def tensors(self, width: int) -> dict[Role, Weight]:
        norms = (
            Role.ROUTER_NORM,
            Role.EXPERT_NORM,
            Role.EXPERT_OUTPUT_NORM,
            Role.SHARED_OUTPUT_NORM,
        )
        own = dict.fromkeys(norms, Weight((width,), "norm"))
        return super().tensors(width) | own | {Role.EXPERT_SCALE: Weight((self.experts,), "vector")}


_SHARED_KV, _GLOBAL_KV = "num_kv_shared_layers", "num_global_key_value_heads"


def _mend_gemma4(config: Values) -> Json:
    """transformers 5 saves what sets the global layers apart as an entry for each of them."""
    by_layer = config.section("per_layer_config")
    if not by_layer.table:
        return {}
    kinds = enumerate(config.get("layer_types") or ())
    layers = {layer for layer, kind in kinds if kind == FULL}
    own = by_layer.section(next(iter(by_layer.table))).table
    is_regular = {int(key) if key.isdecimal() else None for key in by_layer.table} == layers
    if (
        not is_regular
        or any(each != own for each in by_layer.table.values())
        or own.keys() - {"head_dim", "num_key_value_heads"}
    ):
        return {}  # so it is refused
    head_width = own.get("head_dim", config.get("head_dim"))
    return {
        "per_layer_config": {},
        "global_head_dim": head_width,
        _GLOBAL_KV: own.get("num_key_value_heads"),
    }


def _settle_gemma4(config: Values) -> Json:
    layers = config.count("num_hidden_layers")
    kinds = [SLIDING if (layer + 1) % 6 else FULL for layer in range(layers)]
    kinds = config.items("layer_types", layers) if "layer_types" in config else kinds
    if config.get("hidden_size_per_layer_input") and config.get(
        "vocab_size_per_layer_input"
    ) != config.get("vocab_size"):
        raise config.wrong("vocab_size_per_layer_input", "the size of the vocabulary")
    own = config.get(_GLOBAL_KV) if config.get("attention_k_eq_v") else None
    # transformers makes the last layer global, whatever the config says.
    return {"layer_types": [*kinds[:-1], FULL], _GLOBAL_KV: own}


def _gemma4_layers(config: Config) -> Iterator[Layer]:
    """The last layers may use the keys and values of the last earlier layer of their type."""
    kinds, slices = config.layer_types, config.whole("hidden_size_per_layer_input", 0)
    own = len(kinds) - config.whole(_SHARED_KV, 0)
    lenders = {
        kind: layer for layer, kind in enumerate(kinds[: max(own, 0)]) if kind in kinds[own:]
    }
    if own < 1 or lenders.keys() != set(kinds[own:]):
        raise config.wrong(_SHARED_KV, "a number that leaves a layer of each type its own cache")
    global_heads = {
        "head_width": config.count("global_head_dim"),
        "kv_heads": config.count(_GLOBAL_KV, config.count("num_key_value_heads")),
        "values_are_keys": bool(config.get("attention_k_eq_v")),
    }
    for layer, kind in enumerate(kinds):
        attention = Attention.of(
            config,
            layer,
            scale=1.0,
            normed_values=True,
            lends=layer in lenders.values(),
            borrows=lenders[kind] if layer >= own else None,
            **(global_heads if kind == FULL else {}),
        )
        is_wide = layer >= own and config.get("use_double_wide_mlp")
        inner = config.count("intermediate_size") * (2 if is_wide else 1)
        network: FeedForward | Mixture = FeedForward.of(config, inner)
        if config.get("enable_moe_block"):
            scale = 1 / math.sqrt(config.count("hidden_size"))
            network = _MixtureBesideDense.of(config, shared_width=inner, score_scale=scale)
        blocks = [Block(op, *op.NORMS[:2]) for op in (attention, network)]
        if slices:
            op = LayerInput(len(kinds), slices, activation_of(config))
            blocks.append(Block(op, output_norm=Role.POST_LAYER_INPUT_NORM))
        yield *blocks[:-1], replace(blocks[-1], sum_scale=Role.LAYER_SCALE)


def _read_gemma4(keys: Values, shapes: Shapes) -> Json:
    layers = keys.count("block_count")
    kinds = read_windows(keys, GEMMA4.gguf, layers)["layer_types"]
    own = layers - keys.whole("attention.shared_kv_layers", 0)
    # llama.cpp takes the shared caches from the last two layers that have their own.
    if kinds[-1] != FULL or (own < layers and kinds[max(own - 2, 0) : own] != [SLIDING, FULL]):
        raise keys.unsupported("attention.sliding_window_pattern", GEMMA4)
    if keys.get("attention.value_length_swa") != keys.get("attention.key_length_swa"):
        raise keys.unsupported("attention.value_length_swa", GEMMA4)
    inner, heads = (keys.get(key) for key in ("feed_forward_length", "attention.head_count_kv"))
    inner = keys.items("feed_forward_length", layers) if isinstance(inner, list) else [inner]
    heads = keys.items("attention.head_count_kv", layers) if isinstance(heads, list) else [heads]
    return {
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[0] != inner[-1],
        "num_key_value_heads": heads[kinds.index(SLIDING) if SLIDING in kinds and heads[1:] else 0],
        _GLOBAL_KV: heads[-1],
        "attention_k_eq_v": not shapes.keys()
        & {f"blk.{kinds.index(FULL)}.attn_{n}.weight" for n in ("v", "qkv")},
        "enable_moe_block": "expert_count" in keys and bool(keys.get("expert_count")),
        "vocab_size_per_layer_input": shapes.get("token_embd.weight", [None])[0],
    }


def _write_gemma4(config: Config) -> Json:
    layers = [
        [block.op for block in layer if isinstance(block, Block)]
        for layer in _gemma4_layers(config)
    ]
    heads = [op.kv_heads for ops in layers for op in ops if isinstance(op, Attention)]
    inner = [
        getattr(ops[1], "inner_width", None) or getattr(ops[1], "shared_width", 0) for ops in layers
    ]
    experts = ("expert_count", "expert_used_count", "expert_feed_forward_length")
    return {
        "attention.head_count_kv": heads if len(set(heads)) > 1 else heads[0],
        "feed_forward_length": inner if len(set(inner)) > 1 else inner[0],
        "attention.value_length_swa": config.count("head_dim"),
        "rope.dimension_count_swa": config.ropes[SLIDING].width,
        "embedding_length_per_layer_input": config.whole("hidden_size_per_layer_input", 0),
        **({} if config.get("enable_moe_block") else dict.fromkeys(experts)),
    }


GEMMA4 = Family(
    "gemma4_text",
    (*classes("Gemma4"), "Gemma4TextModel", "Gemma4ForConditionalGeneration"),
    Architecture(
        "gemma4",
        fused=frozenset({Role.EXPERT_GATE_UP}),
        biases=frozenset(),
        rope_tensors=("proportional",),
        window_period=6,
        lists_windows=True,
        keys={
            "head_dim": "attention.key_length_swa",
            "global_head_dim": "attention.key_length",
            _SHARED_KV: "attention.shared_kv_layers",
        },
        assumes={_SHARED_KV: 0, "hidden_size_per_layer_input": 0},
        read=_read_gemma4,
        write=_write_gemma4,
    ),
    {
        **GEMMA3.names,
        Role.LAYER_INPUT_TABLE: "embed_tokens_per_layer.weight",
        Role.LAYER_INPUT_PROJECTION: "per_layer_model_projection.weight",
        Role.LAYER_INPUT_NORM: "per_layer_projection_norm.weight",
        **in_layers(
            LAYER_INPUT_GATE="per_layer_input_gate",
            LAYER_INPUT_OUT="per_layer_projection",
            POST_LAYER_INPUT_NORM="post_per_layer_input_norm",
            ROUTER="router.proj",
            EXPERT_NORM="pre_feedforward_layernorm_2",
            EXPERT_OUTPUT_NORM="post_feedforward_layernorm_2",
            SHARED_OUTPUT_NORM="post_feedforward_layernorm_1",
        ),
        **parameters(
            LAYER_SCALE="layer_scalar",
            ROUTER_NORM="router.scale",
            EXPERT_SCALE="router.per_expert_scale",
            EXPERT_GATE_UP="experts.gate_up_proj",
            EXPERT_DOWN="experts.down_proj",
        ),
    },
    {
        **without(
            GEMMA3.defaults,
            "query_pre_attn_scalar",
            "rope_local_base_freq",
            "sliding_window_pattern",
        ),
        **sizes(262_144, 2304, 9216, 30, 8, 4, 131_072),
        **dict.fromkeys(("attention_k_eq_v", "use_double_wide_mlp", "enable_moe_block"), False),
        **dict.fromkeys(
            (_GLOBAL_KV, "num_local_experts", "num_experts_per_tok", "moe_intermediate_size")
        ),
        "sliding_window": 512,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        _SHARED_KV: 0,
    },
    _gemma4_layers,
    config_keys={
        **GEMMA2.config_keys,
        "num_local_experts": ("num_experts",),
        "num_experts_per_tok": ("top_k_experts",),
        "moe_intermediate_size": ("expert_intermediate_size", "moe_intermediate_size"),
    },
    fixed={"use_bidirectional_attention": (False, "vision")},
    mend=_mend_gemma4,
    settle=_settle_gemma4,
    local_rope="rope_theta",
    usual_rope={
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, PARTIAL: 0.25},
    },
    stacked_names=parameters(
        EXPERT_GATE_UP="experts.gate_up_proj", EXPERT_DOWN="experts.down_proj"
    ),
    other_parts=("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder"),
    multimodal_types=("gemma4",),
    scales_embedding=True,
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    classes=tuple(name.replace("4", "4Unified") for name in GEMMA4.classes),
    defaults={
        **GEMMA4.defaults,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 1024,
        "max_position_embeddings": 262_144,
    },
    multimodal_types=("gemma4_unified",),
)

FAMILIES = (GEMMA2, GEMMA3, GEMMA4, GEMMA4_UNIFIED)
