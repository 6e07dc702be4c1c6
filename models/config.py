"""Settings from Hugging Face's config.json, and back."""

import math
import re
from typing import Any

from .errors import UnsupportedModelError
from .families import BIAS_SWITCHES, FAMILIES, TEXT_MODELS
from .family import Config, Family
from .roles import unfused
from .rope import ORIGINAL_CONTEXT, Rope, rope_from_config, scaling_for_config
from .settings import MAX_EXPERTS, MAX_HEAD_WIDTH, MAX_LAYERS, Settings
from .values import Values

CONFIG = "config.json"
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
}
# Keys that no family's record covers, each with the values that change nothing.
_FIXED = {"quantization_config": (), "rope_interleaved": (False,), "per_layer_config": ({},)}
_OUTER_KEYS = (*_FIXED, "is_causal", "tie_word_embeddings")  # they hold for a text_config too
_LAYER_TYPES = ("full_attention", "sliding_attention")
_PARTIAL = "partial_rotary_factor"
_PLAIN_FEED_FORWARD_RATIO = 4  # GPT-2's, where the config gives no inner width
_MODEL_CLASS = re.compile(r"For[A-Z]|Model$")
_WRAPPER_CLASS = re.compile(r"Peft|Lora|Wrap|Parallel|Compiled|Optimized|Lightning|^Auto|^Model$")
_CLASSES = {name.lower(): family for family in FAMILIES.values() for name in family.classes}
# Every key that some family's settings are read from.
CONFIG_KEYS = frozenset({"rope_scaling", "rope_parameters", _PARTIAL, *_OUTER_KEYS}).union(
    *({*f.defaults, *f.config_keys.values(), *f.fixed} for f in FAMILIES.values())
)


def family_of(config: Config) -> Family | None:
    """Go by `model_type` or, if there is none, by `architectures`."""
    model_type = config.get("model_type")
    if isinstance(model_type, str):
        return FAMILIES.get(model_type) or TEXT_MODELS.get(model_type)
    return next(filter(None, (_CLASSES.get(name.lower()) for name in _classes(config))), None)


def _classes(config: Config) -> list[str]:
    """Name the model's classes, less those that a training run wrapped it in."""
    stated = config.get("architectures")
    names = map(str, stated if isinstance(stated, list) else [])
    return [
        name.removeprefix("FSDP")
        for name in names
        if _MODEL_CLASS.search(name) and not _WRAPPER_CLASS.search(name)
    ]


def settings_from_config(config: Config, pooling: str | None = None) -> Settings:
    family = supported_family(config)
    if config.get("model_type") in TEXT_MODELS:
        outer = {key: config[key] for key in _OUTER_KEYS if key in config}
        config = {**Values(config, CONFIG).section("text_config").table, **outer}
    for key, harmless in (_FIXED | {"is_causal": (family.causal,), **family.fixed}).items():
        if config.get(key) not in (None, *harmless):
            raise _unsupported(key, config[key], family)
    stated = _with_defaults(config, family)
    width, heads = stated.count("hidden_size"), stated.count("num_attention_heads")
    head_width = stated.count("head_dim", width // heads, limit=MAX_HEAD_WIDTH)
    layers = stated.count("num_hidden_layers", limit=MAX_LAYERS)
    context = stated.count("max_position_embeddings")
    feed_forward = stated.count("intermediate_size", _PLAIN_FEED_FORWARD_RATIO * width)
    activation = ACTIVATIONS.get(str(stated.get("hidden_act")))
    if activation is None:
        key = family.config_keys.get("hidden_act", "hidden_act")
        raise _unsupported(key, stated.get("hidden_act"), family)

    turning = _layers_with_rope(stated, layers)
    sliding = _sliding_layers(Values({**stated.table, "no_rope_layers": turning}, CONFIG), family)
    has_window = "sliding_window" in stated and stated.table.get("use_sliding_window", True)
    window = stated.count("sliding_window") if has_window else None
    ropes = _ropes(Values(config, CONFIG), family, head_width, context) if any(turning) else {}
    biases = family.biases.union(*(BIAS_SWITCHES[key] for key in BIAS_SWITCHES if stated.get(key)))
    score_scale = 1 / math.sqrt(stated.number("query_pre_attn_scalar", head_width))
    return Settings(
        family,
        vocabulary=stated.count("vocab_size"),
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=stated.count("num_key_value_heads", heads),
        head_width=head_width,
        feed_forward=feed_forward,
        context=context,
        epsilon=stated.number("rms_norm_eps"),
        activation=activation,
        windows=tuple(window if slides else None for slides in sliding),
        ropes=tuple(ropes[s] if turns else None for s, turns in zip(sliding, turning, strict=True)),
        biases=biases & unfused(family.names),
        tied_head=bool(stated.get("tie_word_embeddings")),
        attention_scale=stated.number("attention_multiplier", score_scale),
        attention_cap=stated.optional_number("attn_logit_softcapping"),
        embedding_scale=stated.number("embedding_multiplier", embedding_scale(family, width)),
        residual_scale=stated.number("residual_multiplier", 1),
        logit_divisor=stated.number("logits_scaling", 1),
        logit_cap=stated.optional_number("final_logit_softcapping"),
        token_types=stated.count("type_vocab_size") if "type_vocab_size" in stated else 0,
        pooling=pooling,
        **_mixture(stated, feed_forward),
    )


def settings_for_shapes(config: Config) -> Settings:
    """Return settings that give the right tensors, even where they would run the model wrongly."""
    family = family_of(config)
    text = Values(config, CONFIG).section("text_config").table or config
    if not family or not {"num_hidden_layers", "n_layer"} & text.keys():
        raise UnsupportedModelError(f"{CONFIG} does not state a known model's layers")
    if any(text.get(key) not in (None, *harmless) for key, harmless in family.fixed.items()):
        raise UnsupportedModelError(f"{CONFIG} has a setting that may change the tensors")
    sizes = {*family.defaults, *family.config_keys.values()} - {"hidden_act", "layer_types"}
    stated = {key: value for key, value in {**text, **config}.items() if key in sizes}
    return settings_from_config(stated | {"model_type": family.model_type})


def embedding_scale(family: Family, width: int) -> float:
    return math.sqrt(width) if family.scales_embedding else 1.0


def supported_family(config: Config) -> Family:
    family, classes = family_of(config), _classes(config)
    if family is None or any(name.lower() not in _CLASSES for name in classes):
        named = f" ({', '.join(classes):.200})" if classes else ""
        raise UnsupportedModelError(
            f"the architecture is {config.get('model_type')!s:.80}{named}, and only the language "
            f"models of these families are supported: {', '.join(FAMILIES)}"
        )
    return family


def _unsupported(key: str, value: Any, family: Family) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"'{key}': {value!r:.80} in {CONFIG} is not supported for {family}"
    )


def _with_defaults(config: Config, family: Family) -> Values:
    """Give the keys that the family reads, under Llama's names. transformers ignores the rest."""
    table = {}
    for key, default in family.defaults.items():
        own = family.config_keys.get(key, key)
        # transformers takes Llama's name too, except for these two.
        spellings = [own] if key in ("hidden_act", "rms_norm_eps") else [key, own]
        table[key] = next((config[name] for name in spellings if name in config), default)
    return Values(table, CONFIG)


def _mixture(stated: Values, feed_forward: int) -> dict[str, Any]:
    if "num_local_experts" not in stated.table:
        return {}
    shared = "shared_expert_intermediate_size"
    return {
        "experts": stated.count("num_local_experts", limit=MAX_EXPERTS),
        "experts_used": stated.count("num_experts_per_tok"),
        "renormalize": bool(stated.table.get("norm_topk_prob", True)),
        "expert_width": stated.count("moe_intermediate_size", feed_forward),
        "shared_expert_width": stated.count(shared) if shared in stated.table else 0,
    }


def _layers_with_rope(stated: Values, layers: int) -> list[bool]:
    if "no_rope_layers" in stated:  # despite the name, 1 stands for a layer that has it
        return list(map(bool, stated.items("no_rope_layers", layers)))
    interval = stated.count("no_rope_layer_interval", layers + 1)
    return ["rope_theta" in stated.table and (n + 1) % interval != 0 for n in range(layers)]


def _sliding_layers(stated: Values, family: Family) -> list[bool]:
    layers = stated.count("num_hidden_layers")
    if "layer_types" in stated:
        kinds = stated.items("layer_types", layers)
        if other := [kind for kind in kinds if kind not in _LAYER_TYPES]:
            raise _unsupported("layer_types", other[0], family)
        return [kind == "sliding_attention" for kind in kinds]
    if family.slides is None or not stated.table.get("use_sliding_window", True):
        return [False] * layers
    if "sliding_window_pattern" in stated.table:
        stated.count("sliding_window_pattern")
    if type(stated.table.get("max_window_layers", 0)) is not int:
        raise stated.wrong("max_window_layers", "a whole number")
    return [family.slides(stated.table, layer) for layer in range(layers)]


def _ropes(config: Values, family: Family, head_width: int, context: int) -> dict[bool, Rope]:
    """Give the RoPE of the layers that slide (True) and of the others."""
    outer = {**family.defaults, **config.table}

    def read(stated: Config, base_key: str) -> Rope:
        table = {"rope_theta": outer[base_key], _PARTIAL: outer.get(_PARTIAL), **stated}
        if outer.get(ORIGINAL_CONTEXT) is not None:
            table[ORIGINAL_CONTEXT] = outer[ORIGINAL_CONTEXT]
        kind = table.get("rope_type") or table.get("type")
        if "short_factor" in table and kind in ("su", "yarn"):  # Phi-3's first names for it
            table["rope_type"] = "longrope"
        values = Values(table, CONFIG)
        share = values.number(_PARTIAL, 1)
        if share > 1 or (share < 1 and _PARTIAL not in family.defaults):
            raise _unsupported(_PARTIAL, share, family)
        return rope_from_config(values, int(head_width * share), context)

    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    if "rope_local_base_freq" not in family.defaults:
        return dict.fromkeys((False, True), read(old.table or new.table, "rope_theta"))
    if other := [key for key in new.table if key not in _LAYER_TYPES]:
        raise _unsupported("rope_parameters", other[0], family)
    return {
        False: read({**new.section("full_attention").table, **old.table}, "rope_theta"),
        True: read(new.section("sliding_attention").table, "rope_local_base_freq"),
    }


def config_from_settings(settings: Settings) -> dict[str, Any]:
    """Give config.json's content, as far as the family's keys can express the settings."""
    family, window = settings.family, next(filter(None, settings.windows), None)
    ropes = {
        bool(window): rope
        for window, rope in zip(settings.windows, settings.ropes, strict=True)
        if rope
    }
    usual = family.defaults["hidden_act"]
    spellings = [name for name in (usual, *ACTIVATIONS) if ACTIVATIONS[name] == settings.activation]
    stated = {
        "vocab_size": settings.vocabulary,
        "hidden_size": settings.width,
        "intermediate_size": settings.feed_forward,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_width,
        "max_position_embeddings": settings.context,
        "hidden_act": spellings[0],
        "rms_norm_eps": settings.epsilon,
        "tie_word_embeddings": settings.tied_head,
        "use_sliding_window": window is not None,
        # transformers' Gemma wants a window even if no layer slides.
        "sliding_window": window or (settings.context if family.gguf.window_period else None),
        "layer_types": [_LAYER_TYPES[bool(window)] for window in settings.windows],
        "no_rope_layers": [int(rope is not None) for rope in settings.ropes],
        "query_pre_attn_scalar": round(settings.attention_scale**-2),
        "attention_multiplier": settings.attention_scale,
        "attn_logit_softcapping": settings.attention_cap,
        "embedding_multiplier": settings.embedding_scale,
        "residual_multiplier": settings.residual_scale,
        "logits_scaling": settings.logit_divisor,
        "final_logit_softcapping": settings.logit_cap,
        "num_local_experts": settings.experts,
        "num_experts_per_tok": settings.experts_used,
        "norm_topk_prob": settings.renormalize,
        "moe_intermediate_size": settings.expert_width,
        "shared_expert_intermediate_size": settings.shared_expert_width,
        "type_vocab_size": settings.token_types,
        **{key: roles <= settings.biases for key, roles in BIAS_SWITCHES.items()},
    }
    if True in ropes:
        stated["rope_local_base_freq"] = ropes[True].base
    scaling = {}
    if rope := ropes.get(False if "rope_local_base_freq" in family.defaults else bool(window)):
        stated |= {
            "rope_theta": rope.base,
            ORIGINAL_CONTEXT: rope.original_context or settings.context,
            _PARTIAL: _share(rope.width, settings.head_width),
        }
        scaling = {"rope_scaling": scaling_for_config(rope, settings.context)}
    read = {family.config_keys.get(k, k): v for k, v in stated.items() if k in family.defaults}
    return {"architectures": [family.classes[0]], "model_type": family.model_type} | read | scaling


def _share(part: int, whole: int) -> float:
    """Give a fraction that still yields `part` when transformers multiplies and rounds down."""
    share = part / whole
    return share if int(whole * share) == part else math.nextafter(share, 1)
