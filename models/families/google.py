"""Gemma 2 and 3, and BERT."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..family import FULL, SLIDING, Architecture, Family, Json, Shapes
from ..roles import Role
from ..values import Values
from .meta import (
    DEFAULTS,
    HEAD_NORMS,
    NAMES,
    POST_NORMS,
    classes,
    dense_layers,
    in_layers,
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

_BERT_NAMES = {
    Role.EMBEDDING: "embeddings.word_embeddings.weight",
    Role.POSITIONS: "embeddings.position_embeddings.weight",
    Role.TOKEN_TYPES: "embeddings.token_type_embeddings.weight",
    Role.EMBEDDING_NORM: "embeddings.LayerNorm.weight",
    **in_layers(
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
}
_BERT_BIASES = frozenset(_BERT_NAMES) - {Role.EMBEDDING, Role.POSITIONS, Role.TOKEN_TYPES}
BERT = Family(
    "bert",
    ("BertModel", "BertForMaskedLM", "BertForPreTraining"),
    Architecture("bert", biases=_BERT_BIASES),
    _BERT_NAMES,
    without(sizes(30_522, 768, 3072, 12, 12, None, 512), "num_key_value_heads")
    | {"hidden_act": "gelu", "rms_norm_eps": 1e-12, "type_vocab_size": 2},
    dense_layers,
    config_keys={"rms_norm_eps": ("layer_norm_eps",)},
    fixed={
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
    },
    prefix="",
    biases=_BERT_BIASES,
    layer_norm=True,
    causal=False,
    other_parts=("pooler", "cls"),
)

FAMILIES = (GEMMA2, GEMMA3, BERT)
