"""DeepSeek V3, and the families that took over its router: GLM-4 and MiniMax M2."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..family import MTP_LAYERS, Architecture, Config, Family, Json, Shapes
from ..moves import Interleave, Moves
from ..ops import Layer
from ..ops.attention import Attention
from ..ops.latent_attention import LatentAttention
from ..ops.mixture import SIGMOID_KEYS, leading_dense_layers, read_sigmoid
from ..roles import QKV, Role
from ..rope import PARTIAL, YARN_STRENGTH_KEY, share_of
from ..values import Values
from .meta import (
    DEFAULTS,
    HEAD_NORMS,
    NAMES,
    classes,
    dense_layers,
    experts,
    in_layers,
    mixture_layers,
    mtp_caveat,
    parameters,
    shared_expert,
    sizes,
    stacked_experts,
    without,
)
from .mistral import MIXTRAL

_STRENGTH = "mscale_all_dim"
_GLM_VOCABULARY = 154_880  # GGUF tells GLM-4.7-Flash from DeepSeek by nothing else


def _latent_layer(config: Config, layer: int | None) -> Layer:
    return LatentAttention.of(config), leading_dense_layers(config, layer)


def _mend_latent(keys: dict[str, Any]) -> dict[str, Any]:
    """Put the heads' true widths where they were before llama.cpp folded them, in April 2025."""
    stated = Values(keys, "the metadata")
    mended = without(keys, "attention.value_length", "attention.key_length_mla", YARN_STRENGTH_KEY)
    mended["attention.key_length"] = keys.get(
        "attention.key_length_mla", keys.get("attention.key_length")
    )
    mended.setdefault("attention.value_length_mla", keys.get("attention.value_length"))
    if keys.get("rope.scaling.type") == "yarn":
        # With no strength, llama.cpp scales the scores by YaRN's magnitude besides RoPE's pairs.
        strength = stated.optional_number(YARN_STRENGTH_KEY)
        mended[_STRENGTH] = round(10 * strength, 6) if strength else 1.0
        mended |= {"rope.scaling.yarn_attn_factor": 1.0} if strength else {}
    if keys.get("block_count") in (26, 27):  # llama.cpp takes these for V2-Lite
        mended.pop("attention.q_lora_rank", None)
    return mended


def _read_latent(keys: Values, shapes: Shapes) -> Json:
    if keys.get("rope.scaling.attn_factor", 1) != 1:
        raise keys.unsupported("rope.scaling.attn_factor", DEEPSEEK_V3)
    turned = keys.count("rope.dimension_count")
    return {
        **_read_router(keys, shapes),
        "head_dim": turned,
        "qk_nope_head_dim": keys.count("attention.key_length") - turned,
        "num_key_value_heads": keys.get("attention.head_count"),
        _STRENGTH: keys.get(_STRENGTH),
    }


def _write_latent(config: Config) -> Json:
    op, strength = LatentAttention.of(config), config.optional_number(_STRENGTH)
    return {
        **_write_router(config),
        "attention.head_count_kv": 1,
        "attention.key_length": op.rank + op.rope.width,
        "attention.value_length": op.rank,
        "attention.key_length_mla": op.plain_width + op.rope.width,
        "attention.q_lora_rank": op.query_rank,
        "rope.scaling.attn_factor": None,
        YARN_STRENGTH_KEY: strength / 10 if strength and op.rope.kind == "yarn" else None,
    }


def _read_router(keys: Values, shapes: Shapes) -> Json:
    read_sigmoid(keys, "the families that GGUF stores so")
    return {}


def _write_router(config: Config) -> Json:
    return {**SIGMOID_KEYS, "expert_shared_count": config.whole("n_shared_experts", 0)}


def _by_head(op: LatentAttention) -> Moves:
    return (Interleave((op.heads * op.plain_width, op.heads * op.value_width), op.heads),)


_MIXTURE_NAMES = {
    **NAMES,
    **experts("mlp"),
    **shared_expert("mlp.shared_experts"),
    **parameters(CHOICE_BIAS="mlp.gate.e_score_correction_bias"),
    **in_layers(
        MTP_EMBEDDING="embed_tokens",
        MTP_EMBEDDING_NORM="enorm",
        MTP_HIDDEN_NORM="hnorm",
        MTP_PROJECTION="eh_proj",
        MTP_FINAL_NORM="shared_head.norm",
        MTP_HEAD="shared_head.head",
    ),
}


def router_defaults(routed: int, used: int, width: int, scale: float) -> Json:
    return {
        **dict.fromkeys(("n_shared_experts", "n_group", "topk_group"), 1),
        "num_local_experts": routed,
        "num_experts_per_tok": used,
        "moe_intermediate_size": width,
        "routed_scaling_factor": scale,
        "norm_topk_prob": True,
    }


ROUTER_KEYS = {"norm_topk_prob": "expert_weights_norm"}
ROUTER_ASSUMES = {
    "norm_topk_prob": False,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}
ROUTED_EXPERTS = {"num_local_experts": ("num_local_experts", "n_routed_experts")}
_ROUTED = Architecture(
    "glm4moe",
    keys=ROUTER_KEYS,
    assumes={**ROUTER_ASSUMES, "first_k_dense_replace": 0, "n_shared_experts": 0},
    read=_read_router,
    write=_write_router,
)
DEEPSEEK_V3 = Family(
    "deepseek_v3",
    classes("DeepseekV3"),
    replace(
        _ROUTED,
        name="deepseek2",
        moves={Role.KEY_VALUE_UP: _by_head},
        biases=frozenset(),
        claims=lambda keys: keys.get("vocab_size") != _GLM_VOCABULARY,
        mend=_mend_latent,
        read=_read_latent,
        write=_write_latent,
        caveats=mtp_caveat,
    ),
    without(_MIXTURE_NAMES, Role.KEY, Role.VALUE)
    | in_layers(
        QUERY_DOWN="self_attn.q_a_proj",
        QUERY_DOWN_NORM="self_attn.q_a_layernorm",
        QUERY_UP="self_attn.q_b_proj",
        LATENT="self_attn.kv_a_proj_with_mqa",
        LATENT_NORM="self_attn.kv_a_layernorm",
        KEY_VALUE_UP="self_attn.kv_b_proj",
    ),
    {
        **DEFAULTS,
        **sizes(129_280, 7168, 18_432, 61, 128, 128, 4096),
        **router_defaults(256, 8, 2048, 2.5),
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "rope_interleave": True,
        "attention_bias": False,
        _STRENGTH: None,
    },
    lambda config: [_latent_layer(config, layer) for layer in range(len(config.layer_types))],
    config_keys={**ROUTED_EXPERTS, "head_dim": ("qk_rope_head_dim",)},
    fixed={"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)},
    spell=lambda config: {MTP_LAYERS: config.get(MTP_LAYERS, 0), "scoring_func": "sigmoid"},
    usual_rope={},
    rope_keys=(_STRENGTH,),
    mtp_layer=partial(_latent_layer, layer=None),
    bias_keys={"attention_bias": frozenset({Role.QUERY_DOWN, Role.LATENT, Role.ATTENTION_OUTPUT})},
    stacked_names=stacked_experts("mlp"),
    moves={Role.KEY_VALUE_UP: _by_head},
)


def _count_dense_layers(config: Values) -> Json:
    """transformers goes by "mlp_layer_types" alone, and without that has one dense layer."""
    kinds = config.get("mlp_layer_types", ["dense"])
    dense = kinds.count("dense") if isinstance(kinds, list) else -1
    if dense < 0 or set(map(str, kinds[dense:])) - {"sparse"}:
        raise config.unsupported("mlp_layer_types", GLM4_MOE_LITE)
    return {"first_k_dense_replace": dense}


def _list_dense_layers(config: Config) -> Json:
    dense, layers = config.whole("first_k_dense_replace", 0), range(len(config.layer_types))
    kinds = ["dense" if layer < dense else "sparse" for layer in layers]
    return {**DEEPSEEK_V3.spell(config), "mlp_layer_types": kinds}


GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe_lite",
    classes=classes("Glm4MoeLite"),
    gguf=replace(DEEPSEEK_V3.gguf, claims=lambda keys: True),
    defaults={
        **DEEPSEEK_V3.defaults,
        **sizes(_GLM_VOCABULARY, 2048, 10_240, 47, 20, 20, 202_752),
        **router_defaults(64, 4, 1536, 1.8),
        "rms_norm_eps": 1e-5,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "q_lora_rank": 768,
    },
    mend=_count_dense_layers,
    spell=_list_dense_layers,
)


def _glm_layer(config: Config, layer: int | None) -> Layer:
    attention = Attention.of(config, layer, normed_heads=bool(config.get("use_qk_norm")))
    return attention, leading_dense_layers(config, layer)


def _read_glm(keys: Values, shapes: Shapes) -> Json:
    return {**_read_router(keys, shapes), "use_qk_norm": "blk.0.attn_q_norm.weight" in shapes}


GLM4_MOE = Family(
    "glm4_moe",
    classes("Glm4Moe"),
    replace(_ROUTED, modules={Role.FEED_FORWARD_NORM: "post_attention_norm"}, read=_read_glm),
    _MIXTURE_NAMES | HEAD_NORMS,
    {
        **DEFAULTS,
        **sizes(151_552, 4096, 10_944, 46, 96, 8, 131_072),
        **router_defaults(128, 8, 1408, 1.0),
        **dict.fromkeys(("attention_bias", "use_qk_norm"), False),
        "first_k_dense_replace": 1,
        "rms_norm_eps": 1e-5,
        PARTIAL: 0.5,
    },
    lambda config: [_glm_layer(config, layer) for layer in range(len(config.layer_types))],
    config_keys=ROUTED_EXPERTS,
    spell=lambda config: {MTP_LAYERS: config.get(MTP_LAYERS, 0)},
    mtp_layer=partial(_glm_layer, layer=None),
    bias_keys={"attention_bias": QKV},
    stacked_names=stacked_experts("mlp"),
)
GLM4 = Family(
    "glm4",
    classes("Glm4"),
    Architecture("glm4", modules={Role.GATE_UP: "ffn_up"}, fused=frozenset({Role.GATE_UP})),
    without(NAMES, Role.GATE, Role.UP)
    | in_layers(
        GATE_UP="mlp.gate_up_proj",
        POST_ATTENTION_NORM="post_self_attn_layernorm",
        POST_FEED_FORWARD_NORM="post_mlp_layernorm",
    ),
    DEFAULTS
    | sizes(151_552, 4096, 13_696, 40, 32, 2, 131_072)
    | {"head_dim": 128, "rms_norm_eps": 1.5625e-7, "attention_bias": True, PARTIAL: 0.5},
    partial(dense_layers, interleaved=True),
    bias_keys={"attention_bias": QKV},
)


def _share_that_turns(config: Values) -> Json:
    if "rotary_dim" not in config or PARTIAL in config:
        return {}
    return {PARTIAL: share_of(config.count("rotary_dim"), config.count("head_dim", 128))}


MINIMAX_M2 = Family(
    "minimax_m2",
    classes("MiniMaxM2"),
    Architecture(
        "minimax-m2",
        head="required",
        read=_read_router,
        write=lambda config: {
            **SIGMOID_KEYS,
            "expert_feed_forward_length": config.count("intermediate_size"),
        },
    ),
    {
        **MIXTRAL.names,
        **HEAD_NORMS,
        **parameters(CHOICE_BIAS="block_sparse_moe.e_score_correction_bias"),
    },
    {
        **DEFAULTS,
        **sizes(200_064, 3072, 1536, 62, 48, 8, 196_608),
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        PARTIAL: 1.0,
    },
    partial(mixture_layers, norms_span_heads=True),
    config_keys={"num_local_experts": ("num_experts", "num_local_experts")},
    fixed={"scoring_func": ("sigmoid",), "use_qk_norm": (True,), "use_routing_bias": (True,)},
    mend=_share_that_turns,
    stacked_names=stacked_experts("mlp") | parameters(CHOICE_BIAS="mlp.e_score_correction_bias"),
)
FAMILIES = (DEEPSEEK_V3, GLM4_MOE_LITE, GLM4, GLM4_MOE, MINIMAX_M2)
