"""The table of families. Each entry says how it differs from an earlier one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .family import Family, GgufForm
from .roles import NORMS, Role

_QKV = frozenset({Role.QUERY, Role.KEY, Role.VALUE})
_FEED_FORWARD = frozenset({Role.GATE, Role.UP, Role.DOWN})
# The keys of config.json that give modules a bias.
BIAS_SWITCHES = {
    "attention_bias": _QKV | {Role.ATTENTION_OUTPUT},
    "qkv_bias": _QKV,
    "mlp_bias": _FEED_FORWARD,
}


def _in_layers(stem: str = "layers", **modules: str) -> dict[Role, str]:
    return {Role[role]: f"{stem}.{{layer}}.{name}.weight" for role, name in modules.items()}


def _without(table: Mapping[Any, Any], *keys: Any) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _classes(stem: str) -> tuple[str, ...]:
    return f"{stem}ForCausalLM", f"{stem}Model"


def _sizes(*sizes: int | None) -> dict[str, Any]:
    """Name a family's default vocabulary, width, feed-forward width, layers, heads, and so on."""
    keys = (
        *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
        *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
    )
    return dict(zip(keys, sizes, strict=True))


def _stacked_experts(block: str, router: str) -> dict[Role, str]:
    return _in_layers(ROUTER=f"{block}.{router}") | {
        Role.EXPERT_GATE_UP: f"layers.{{layer}}.{block}.experts.gate_up_proj",
        Role.EXPERT_DOWN: f"layers.{{layer}}.{block}.experts.down_proj",
    }


_NAMES = {
    Role.EMBEDDING: "embed_tokens.weight",
    **_in_layers(
        ATTENTION_NORM="input_layernorm",
        QUERY="self_attn.q_proj",
        KEY="self_attn.k_proj",
        VALUE="self_attn.v_proj",
        ATTENTION_OUTPUT="self_attn.o_proj",
        FEED_FORWARD_NORM="post_attention_layernorm",
        GATE="mlp.gate_proj",
        UP="mlp.up_proj",
        DOWN="mlp.down_proj",
    ),
    Role.FINAL_NORM: "norm.weight",
    Role.HEAD: "lm_head.weight",
}
META_NAMES = {
    Role.EMBEDDING: "tok_embeddings.weight",
    **_in_layers(
        ATTENTION_NORM="attention_norm",
        QUERY="attention.wq",
        KEY="attention.wk",
        VALUE="attention.wv",
        ATTENTION_OUTPUT="attention.wo",
        FEED_FORWARD_NORM="ffn_norm",
        GATE="feed_forward.w1",
        UP="feed_forward.w3",
        DOWN="feed_forward.w2",
    ),
    Role.FINAL_NORM: "norm.weight",
    Role.HEAD: "output.weight",
}
_QK_NORMS = _in_layers(QUERY_NORM="self_attn.q_norm", KEY_NORM="self_attn.k_norm")
_POST_NORMS = _in_layers(
    POST_ATTENTION_NORM="post_attention_layernorm",
    POST_FEED_FORWARD_NORM="post_feedforward_layernorm",
)
_DEFAULTS = _sizes(32_000, 4096, 11_008, 32, 32, None, 2048) | {
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}

LLAMA = Family(
    "llama",
    _classes("Llama"),
    GgufForm(
        "llama",
        adjacent_pairs=True,
        biases=BIAS_SWITCHES["attention_bias"] | _FEED_FORWARD,
        rope_tensors=("llama3", "longrope"),
    ),
    _NAMES,
    _DEFAULTS | {"attention_bias": False, "mlp_bias": False},
)
MISTRAL = Family(
    "mistral",
    _classes("Mistral"),
    LLAMA.gguf,
    _NAMES,
    _DEFAULTS
    | _sizes(32_000, 4096, 14_336, 32, 32, 8, 131_072)
    | {"sliding_window": 4096, "layer_types": None},
    slides=lambda config, layer: True,
)
MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    classes=_classes("Mixtral"),
    names=_without(_NAMES, *_FEED_FORWARD)
    | _in_layers(
        ROUTER="block_sparse_moe.gate",
        EXPERT_GATE="block_sparse_moe.experts.{expert}.w1",
        EXPERT_UP="block_sparse_moe.experts.{expert}.w3",
        EXPERT_DOWN="block_sparse_moe.experts.{expert}.w2",
    ),
    stacked_names=_stacked_experts("mlp", "gate"),
    defaults={
        **_without(MISTRAL.defaults, "layer_types"),
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
)

_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN_LAYERS = {"max_window_layers": 28, "layer_types": None}
_QWEN_EXPERTS = _without(_NAMES, *_FEED_FORWARD) | _in_layers(
    ROUTER="mlp.gate",
    EXPERT_GATE="mlp.experts.{expert}.gate_proj",
    EXPERT_UP="mlp.experts.{expert}.up_proj",
    EXPERT_DOWN="mlp.experts.{expert}.down_proj",
)
QWEN2 = Family(
    "qwen2",
    _classes("Qwen2"),
    GgufForm("qwen2", free_head_width=False),
    _NAMES,
    _DEFAULTS | _sizes(151_936, 4096, 22_016, 32, 32, 32, 32_768) | _QWEN_WINDOW | _QWEN_LAYERS,
    biases=_QKV,
    slides=lambda config, layer: layer >= config["max_window_layers"],
)
QWEN3 = Family(
    "qwen3",
    _classes("Qwen3"),
    GgufForm("qwen3"),
    _NAMES | _QK_NORMS,
    {**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    slides=QWEN2.slides,
)
QWEN2_MOE = Family(
    "qwen2_moe",
    _classes("Qwen2Moe"),
    GgufForm("qwen2moe", renormalizes=False, needs_head=True, free_head_width=False),
    _QWEN_EXPERTS
    | _in_layers(
        SHARED_ROUTER="mlp.shared_expert_gate",
        SHARED_GATE="mlp.shared_expert.gate_proj",
        SHARED_UP="mlp.shared_expert.up_proj",
        SHARED_DOWN="mlp.shared_expert.down_proj",
    ),
    {
        **QWEN2.defaults,
        **_sizes(151_936, 2048, 5632, 24, 16, 16, 32_768),
        "qkv_bias": True,
        "num_local_experts": 60,
        "num_experts_per_tok": 4,
        "norm_topk_prob": False,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
    config_keys={"num_local_experts": "num_experts"},
    fixed={"decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    stacked_names=MIXTRAL.stacked_names,
    slides=lambda config, layer: layer % 2 == 0 and layer < config["max_window_layers"],
)
QWEN3_MOE = replace(
    QWEN2_MOE,
    model_type="qwen3_moe",
    classes=_classes("Qwen3Moe"),
    gguf=GgufForm("qwen3moe"),
    names=_QWEN_EXPERTS | _QK_NORMS,
    defaults={
        **_DEFAULTS,
        **_sizes(151_936, 2048, 6144, 24, 32, 4, 32_768),
        **_QWEN_WINDOW,
        "attention_bias": False,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "moe_intermediate_size": 768,
    },
    slides=MISTRAL.slides,
)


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
    _classes("Gemma2"),
    GgufForm("gemma2", window_period=2, takes_head=False, layers_scaled_by_width=46),
    _NAMES | _POST_NORMS | _in_layers(FEED_FORWARD_NORM="pre_feedforward_layernorm"),
    {
        **_DEFAULTS,
        **_sizes(256_000, 2304, 9216, 26, 8, 4, 8192),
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
    config_keys={"hidden_act": "hidden_activation"},
    fixed={"use_bidirectional_attention": (False,)},
    slides=lambda config, layer: layer % 2 == 0,
    norms_add_one=True,
    scales_embedding=True,
)
GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    classes=(*_classes("Gemma3"), "Gemma3TextModel", "Gemma3ForConditionalGeneration"),
    gguf=GgufForm("gemma3", window_period=6, layers_scaled_by_width=62, mend=_mend_ollamas_gemma3),
    names={**GEMMA2.names, **_QK_NORMS},
    defaults={
        **_without(GEMMA2.defaults, "attn_logit_softcapping"),
        **_sizes(262_208, 2304, 9216, 26, 8, 4, 131_072),
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000.0,
        "sliding_window_pattern": 6,
    },
    fixed={**GEMMA2.fixed, "attn_logit_softcapping": ()},
    slides=lambda config, layer: (layer + 1) % config["sliding_window_pattern"] != 0,
    other_parts=("vision_tower", "multi_modal_projector", "v", "mm"),  # the last two in GGUF
)

PHI3 = Family(
    "phi3",
    _classes("Phi3"),
    GgufForm(
        "phi3",
        modules={Role.GATE_UP: "ffn_up"},
        rope_tensors=("longrope",),
        ignores_window=True,
        free_head_width=False,
    ),
    _without(_NAMES, *_QKV, Role.GATE, Role.UP)
    | _in_layers(QKV="self_attn.qkv_proj", GATE_UP="mlp.gate_up_proj"),
    {
        **_DEFAULTS,
        **_sizes(32_064, 3072, 8192, 32, 32, None, 4096),
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1.0,
    },
    slides=MISTRAL.slides,
)
OLMO2 = Family(
    "olmo2",
    _classes("Olmo2"),
    GgufForm("olmo2", needs_head=True, free_head_width=False),
    _without(_NAMES, Role.ATTENTION_NORM, Role.FEED_FORWARD_NORM) | _QK_NORMS | _POST_NORMS,
    _DEFAULTS | {"vocab_size": 50_304, "rms_norm_eps": 1e-5, "attention_bias": False},
    norms_span_heads=True,
)
SMOLLM3 = Family(
    "smollm3",
    _classes("SmolLM3"),
    GgufForm("smollm3", adjacent_pairs=True),
    _NAMES,
    {
        **LLAMA.defaults,
        **_sizes(128_256, 2048, 11_008, 36, 16, 4, 32_768),
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    slides=lambda config, layer: not config["no_rope_layers"][layer],
)

_MULTIPLIERS = dict.fromkeys(
    ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"), 1.0
)
GRANITE = Family(
    "granite",
    _classes("Granite"),
    replace(LLAMA.gguf, architecture="granite"),
    _NAMES,
    {**LLAMA.defaults, **_MULTIPLIERS},
)
GRANITE_MOE = Family(
    "granitemoe",
    _classes("GraniteMoe"),
    replace(LLAMA.gguf, architecture="granitemoe"),
    _without(_NAMES, *_FEED_FORWARD)
    | _in_layers(
        ROUTER="block_sparse_moe.router.layer",
        EXPERT_GATE_UP="block_sparse_moe.input_linear",
        EXPERT_DOWN="block_sparse_moe.output_linear",
    ),
    _without(GRANITE.defaults, "mlp_bias") | {"num_local_experts": 8, "num_experts_per_tok": 2},
    stacked_names=_stacked_experts("block_sparse_moe", "router"),
)

_ALL_BIASES = LLAMA.gguf.biases - {Role.GATE} | NORMS
GPT2 = Family(
    "gpt2",
    ("GPT2LMHeadModel", "GPT2Model"),
    GgufForm("gpt2", biases=_ALL_BIASES),
    {
        Role.EMBEDDING: "wte.weight",
        Role.POSITIONS: "wpe.weight",
        **_in_layers(
            "h",
            ATTENTION_NORM="ln_1",
            QKV="attn.c_attn",
            ATTENTION_OUTPUT="attn.c_proj",
            FEED_FORWARD_NORM="ln_2",
            UP="mlp.c_fc",
            DOWN="mlp.c_proj",
        ),
        Role.FINAL_NORM: "ln_f.weight",
        Role.HEAD: "lm_head.weight",
    },
    _without(_sizes(50_257, 768, None, 12, 12, None, 1024), "num_key_value_heads")
    | {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
    config_keys={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "hidden_act": "activation_function",
        "rms_norm_eps": "layer_norm_epsilon",
    },
    fixed={
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    prefix="transformer.",
    biases=_ALL_BIASES,
    layer_norm=True,
    conv1d=True,
)
BERT = Family(
    "bert",
    ("BertModel", "BertForMaskedLM", "BertForPreTraining"),
    GgufForm("bert", biases=_ALL_BIASES),
    {
        Role.EMBEDDING: "embeddings.word_embeddings.weight",
        Role.POSITIONS: "embeddings.position_embeddings.weight",
        Role.TOKEN_TYPES: "embeddings.token_type_embeddings.weight",
        Role.EMBEDDING_NORM: "embeddings.LayerNorm.weight",
        **_in_layers(
            "encoder.layer",
            QUERY="attention.self.query",
            KEY="attention.self.key",
            VALUE="attention.self.value",
            ATTENTION_OUTPUT="attention.output.dense",
            ATTENTION_SUM_NORM="attention.output.LayerNorm",
            UP="intermediate.dense",
            DOWN="output.dense",
            FEED_FORWARD_SUM_NORM="output.LayerNorm",
        ),
    },
    _without(_sizes(30_522, 768, 3072, 12, 12, None, 512), "num_key_value_heads")
    | {"hidden_act": "gelu", "rms_norm_eps": 1e-12, "type_vocab_size": 2},
    config_keys={"rms_norm_eps": "layer_norm_eps"},
    fixed={
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
    },
    prefix="",
    biases=_ALL_BIASES,
    layer_norm=True,
    causal=False,
    other_parts=("pooler", "cls"),
)

FAMILIES = {
    family.model_type: family
    for family in (
        *(LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN2_MOE, QWEN3_MOE, GEMMA2, GEMMA3),
        *(PHI3, OLMO2, SMOLLM3, GRANITE, GRANITE_MOE, GPT2, BERT),
    )
}
# Multimodal models, whose config.json has that of a family above as its "text_config".
TEXT_MODELS = {"gemma3": GEMMA3}
