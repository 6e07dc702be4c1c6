"""Qwen 2 to 3.5: dense and as mixtures, with linear attention, and beside image encoders."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..family import (
    FULL,
    MTP_LAYERS,
    RECURRENT,
    SLIDING,
    Architecture,
    Config,
    Family,
    Json,
    Shapes,
)
from ..moves import AgainstZero, Interleave, Moves
from ..ops import Layer
from ..ops.attention import Attention
from ..ops.feed_forward import FeedForward
from ..ops.gated_delta import GatedDelta
from ..ops.mixture import Mixture
from ..roles import EXPERTS, FEED_FORWARD, QKV, Role
from ..rope import PARTIAL
from ..values import Values
from .meta import (
    DEFAULTS,
    HEAD_NORMS,
    NAMES,
    classes,
    classifier,
    dense_layers,
    experts,
    ignoring_window,
    in_layers,
    mtp_caveat,
    parameters,
    shared_expert,
    sizes,
    stacked_experts,
    without,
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
    listed, step = config.numbers_from_0("mlp_only_layers"), config.count("decoder_sparse_step", 1)
    layers = range(config.count("num_hidden_layers"))
    return {layer for layer in layers if layer in listed or (layer + 1) % step}


def _mixture_layers(config: Config) -> Iterator[Layer]:
    dense = _dense_layers_of(config)
    for layer in range(len(config.layer_types)):
        yield Attention.of(config, layer), (FeedForward if layer in dense else Mixture).of(config)


def _read_mixture(keys: Values, shapes: Shapes) -> Json:
    """GGUF has no key for the dense layers, and early files have none for the experts' widths."""
    inner, layers = keys.count("feed_forward_length", 1), range(keys.count("block_count"))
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
_EXPERTS = experts("mlp")
_SHARED_EXPERT = in_layers(SHARED_ROUTER="mlp.shared_expert_gate") | shared_expert(
    "mlp.shared_expert"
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
_QWEN3 = Family(
    "qwen3",
    classes("Qwen3"),
    Architecture("qwen3", read=ignoring_window),
    NAMES | HEAD_NORMS,
    {**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    dense_layers,
    layer_type=_late_layers_slide,
)
# llama.cpp takes the softmax of a Qwen3's classifier, which needs a second row.
_RANKING = replace(_QWEN3.gguf, ranks=True, moves={Role.CLASSIFIER: lambda op: (AgainstZero(),)})
QWEN3 = replace(
    _QWEN3,
    gguf=_RANKING,
    other_parts=("cls",),  # in GGUF, a reranker's copy of the head's rows for its two answers
    classifier=classifier(
        _QWEN3, {Role.CLASSIFIER: "score.weight"}, gguf=_RANKING, other_parts=("lm_head", "output")
    ),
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

# For images, RoPE's pairs follow time, height or width. For text all three are the position.
_SECTIONS, _SECTIONS_KEY = "mrope_section", "rope.dimension_sections"
_DEEPSTACK, _DEEPSTACK_KEY = "deepstack_layers", "n_deepstack_layers"


def _read_sections(keys: Values, shapes: Shapes) -> Json:
    keys.items(_SECTIONS_KEY, 4)
    return {_SECTIONS: keys.numbers_from_0(_SECTIONS_KEY)[:3]}


def _sections_key(config: Config) -> Json:
    return {_SECTIONS_KEY: [*config.numbers_from_0(_SECTIONS), 0, 0, 0, 0][:4]}


def _with_images(plain: Family, name: str, stem: str, architecture: str, defaults: Json) -> Family:
    """Return the text model of a multimodal one, which on text alone is `plain`."""
    return replace(
        plain,
        model_type=f"{name}_text",
        classes=(f"{stem}TextModel", f"{stem}ForConditionalGeneration", f"{stem}Model"),
        gguf=replace(
            plain.gguf,
            name=architecture,
            keys={_DEEPSTACK: _DEEPSTACK_KEY},
            read=lambda keys, shapes: {
                **plain.gguf.read(keys, shapes),
                **_read_sections(keys, shapes),
            },
            write=_sections_key,
        ),
        defaults={**plain.defaults, _DEEPSTACK: None, "mrope_interleaved": None, **defaults},
        usual_rope={},
        rope_keys=(_SECTIONS, "mrope_interleaved"),
        mend_rope=_mend_mrope,
        mend=_count_deepstack,
        other_parts=("visual",),
        multimodal_types=(name,),
        text_only=plain,
    )


def _mend_mrope(parameters: Values, width: int) -> Json:
    is_plain = parameters.get("rope_type", parameters.get("type")) == "mrope"
    return {"rope_type": "default"} if is_plain else {}


def _count_deepstack(config: Values) -> Json:
    """llama.cpp widens its input for the image encoder's features that later layers take."""
    features = config.section("vision_config").numbers_from_0("deepstack_visual_indexes")
    return {_DEEPSTACK: len(features)} if features else {}


QWEN2_5_VL = _with_images(
    QWEN2,
    "qwen2_5_vl",
    "Qwen2_5_VL",
    "qwen2vl",
    sizes(152_064, 8192, 29_568, 80, 64, 8, 32_768)
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80, _SECTIONS: [16, 24, 24]},
)
_QWEN3_VL = {"max_position_embeddings": 128_000, "rope_theta": 5e5, _SECTIONS: [24, 20, 20]}
QWEN3_VL = _with_images(_QWEN3, "qwen3_vl", "Qwen3VL", "qwen3vl", _QWEN3_VL)
QWEN3_VL_MOE = replace(
    _with_images(
        QWEN3_MOE,
        "qwen3_vl_moe",
        "Qwen3VLMoe",
        "qwen3vlmoe",
        sizes(151_936, 2048, 5632, 24, 16, 16, 128_000)
        | _QWEN3_VL
        | {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
    ),
    mend=lambda config: {**_count_deepstack(config), "norm_topk_prob": True},  # whatever it says
    maybe_transposed=EXPERTS,
    loads_only_stacked=True,
)

_INTERVAL, _RECURRENT_KEY = "full_attention_interval", "attention.recurrent_layers"


def _hybrid_layer_type(config: Values, layer: int) -> str:
    return RECURRENT if (layer + 1) % config.count(_INTERVAL) else FULL


def _hybrid_layer(config: Config, layer: int | None) -> Layer:
    """The MTP layer has no number."""
    is_linear = layer is not None and config.layer_types[layer] == RECURRENT
    mixer = GatedDelta.of(config) if is_linear else Attention.of(config, layer, gate="in_query")
    is_dense = Role.ROUTER not in config.family.roles or layer in _dense_layers_of(config)
    return mixer, (FeedForward if is_dense else Mixture).of(config)


def _read_hybrid(keys: Values, shapes: Shapes) -> Json:
    keys.get("ssm.inner_size")  # it restates the heads and their width
    entries = {_INTERVAL: keys.get(_INTERVAL, 4), "layer_types": None}
    if _RECURRENT_KEY in keys:
        flags = keys.items(_RECURRENT_KEY, keys.count("block_count"))
        flags = flags[: len(flags) - keys.whole("nextn_predict_layers", 0)]
        entries["layer_types"] = [RECURRENT if flag else FULL for flag in flags]
    sections = _read_sections(keys, shapes) if _SECTIONS_KEY in keys else {}
    return {
        **entries,
        **sections,
        **(_read_mixture(keys, shapes) if "expert_count" in keys else {}),
    }


def _write_hybrid(config: Config) -> Json:
    """Builds before llama.cpp 1.0 know only an interval, so a list is written only if needed."""
    flags = [kind == RECURRENT for kind in config.layer_types]
    interval = [*flags, False].index(False) + 1
    is_even = flags == [(layer + 1) % interval != 0 for layer in range(len(flags))]
    return {
        "ssm.inner_size": config.count("linear_num_value_heads")
        * config.count("linear_value_head_dim"),
        _INTERVAL: interval,
        _RECURRENT_KEY: None if is_even else flags + [False] * config.get(MTP_LAYERS, 0),
        **(_sections_key(config) if _SECTIONS in config else {}),
    }


def _by_key_head(op: GatedDelta) -> Moves:
    keys, values = op.key_heads * op.key_width, op.value_heads * op.value_width
    return (Interleave((keys, keys, values, values), op.key_heads),)


_HYBRID_NAMES = {
    **NAMES,
    **HEAD_NORMS,
    **in_layers(
        SSM_CONVOLUTION="linear_attn.conv1d",
        SSM_NORM="linear_attn.norm",
        SSM_OUT="linear_attn.out_proj",
    ),
    **parameters(SSM_STEP_BIAS="linear_attn.dt_bias", SSM_A="linear_attn.A_log"),
    Role.MTP_PROJECTION: "mtp.fc.weight",
    Role.MTP_EMBEDDING_NORM: "mtp.pre_fc_norm_embedding.weight",
    Role.MTP_HIDDEN_NORM: "mtp.pre_fc_norm_hidden.weight",
    Role.MTP_FINAL_NORM: "mtp.norm.weight",
}
_HYBRID_DEFAULTS = DEFAULTS | {
    "head_dim": 256,
    PARTIAL: 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "layer_types": None,
    _INTERVAL: 4,
}
_HYBRID_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
QWEN3_5 = Family(
    "qwen3_5_text",
    (*classes("Qwen3_5"), "Qwen3_5TextModel", "Qwen3_5ForConditionalGeneration"),
    Architecture(
        "qwen35",
        reorders=(GatedDelta,),
        modules={Role.FEED_FORWARD_NORM: "post_attention_norm"},
        read=_read_hybrid,
        write=_write_hybrid,
    ),
    _HYBRID_NAMES
    | in_layers(
        QKV="linear_attn.in_proj_qkv",
        ATTENTION_GATE="linear_attn.in_proj_z",
        SSM_BETA="linear_attn.in_proj_b",
        SSM_ALPHA="linear_attn.in_proj_a",
    ),
    _HYBRID_DEFAULTS
    | sizes(248_320, 4096, 12_288, 32, 16, 4, 32_768)
    | {_SECTIONS: [11, 11, 10], "mrope_interleaved": None},
    lambda config: [_hybrid_layer(config, layer) for layer in range(len(config.layer_types))],
    fixed={
        "attention_bias": (False,),
        "hidden_act": ("silu", "swish"),
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
    },
    spell=lambda config: {"mtp_num_hidden_layers": config.get(MTP_LAYERS, 0)},
    layer_types=(FULL, RECURRENT),
    layer_type=_hybrid_layer_type,
    usual_rope={},
    rope_keys=(_SECTIONS, "mrope_interleaved"),
    mtp_layer=partial(_hybrid_layer, layer=None),
    norms_add_one=True,
    plain_norms=frozenset({Role.SSM_NORM}),
    other_parts=("visual",),
    multimodal_types=("qwen3_5",),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    classes=(*classes("Qwen3_5Moe"), "Qwen3_5MoeTextModel", "Qwen3_5MoeForConditionalGeneration"),
    gguf=replace(QWEN3_5.gguf, name="qwen35moe"),
    names={**without(QWEN3_5.names, *FEED_FORWARD), **_EXPERTS, **_SHARED_EXPERT},
    defaults={
        **QWEN3_5.defaults,
        **sizes(248_320, 2048, None, 40, 16, 2, 32_768),
        **_HYBRID_EXPERTS,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    config_keys=QWEN2_MOE.config_keys,
    stacked_names=QWEN2_MOE.stacked_names,
    multimodal_types=("qwen3_5_moe",),
)
_BY_KEY_HEAD = {
    Role.QKV_GATE: _by_key_head,
    Role.SSM_BETA_ALPHA: lambda op: (Interleave((op.value_heads,) * 2, op.key_heads),),
}
QWEN3_NEXT = replace(
    QWEN3_5_MOE,
    model_type="qwen3_next",
    classes=classes("Qwen3Next"),
    gguf=replace(
        QWEN3_5.gguf,
        name="qwen3next",
        reorders=(),
        modules={**QWEN3_5.gguf.modules, Role.SSM_BETA_ALPHA: "ssm_ba", Role.QKV_GATE: "ssm_in"},
        fused=frozenset({Role.SSM_BETA_ALPHA}),
        moves=_BY_KEY_HEAD,
        caveats=lambda config: _dense_layer_caveat(config) + mtp_caveat(config),
    ),
    names=_HYBRID_NAMES
    | _EXPERTS
    | _SHARED_EXPERT
    | in_layers(QKV_GATE="linear_attn.in_proj_qkvz", SSM_BETA_ALPHA="linear_attn.in_proj_ba"),
    defaults={
        **_HYBRID_DEFAULTS,
        **sizes(151_936, 2048, 5632, 48, 16, 2, 32_768),
        **_HYBRID_EXPERTS,
        **_DENSE_AMONG_EXPERTS,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
    usual_rope=None,
    rope_keys=(),
    moves=_BY_KEY_HEAD,
    other_parts=(),
    multimodal_types=(),
)
FAMILIES = (
    *(QWEN2, QWEN3, QWEN2_MOE, QWEN3_MOE, QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE),
    *(QWEN3_NEXT, QWEN3_5, QWEN3_5_MOE),
)
