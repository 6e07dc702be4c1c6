"""A model's config from Hugging Face's config.json, and back."""

import math
import re
from dataclasses import replace
from typing import Any

from .families import FAMILIES
from .family import FULL, SLIDING, Config, Family, Json
from .rope import ORIGINAL_CONTEXT, Rope, rope_from_config, scaling_for_config
from .spec import ModelSpec
from .values import UnsupportedModelError, Values

CONFIG = "config.json"
# Far above any real model's; they bound the work done before tensors are compared with a config.
MAX_LAYERS = 4096
MAX_HEAD_WIDTH = 1 << 16
# Keys that no family's record covers, each with the values that change nothing.
_FIXED = {"quantization_config": (), "rope_interleaved": (False,), "per_layer_config": ({},)}
_OUTER_KEYS = (*_FIXED, "is_causal", "tie_word_embeddings")  # they hold for a text_config too
_PARTIAL = "partial_rotary_factor"
_PLAIN_FEED_FORWARD_RATIO = 4  # GPT-2's, where the config gives no inner width
_MODEL_CLASS = re.compile(r"For[A-Z]|Model$")
_WRAPPER_CLASS = re.compile(r"Peft|Lora|Wrap|Parallel|Compiled|Optimized|Lightning|^Auto|^Model$")
_CLASSES = {name.lower(): family for family in FAMILIES.values() for name in family.classes}
_MULTIMODAL = {name: family for family in FAMILIES.values() for name in family.multimodal_types}


def _keys_of(family: Family) -> set[str]:
    return set(family.defaults).union(*family.config_keys.values())


# Every key that some family reads.
CONFIG_KEYS = frozenset({"rope_scaling", "rope_parameters", _PARTIAL, *_OUTER_KEYS}).union(
    *({*_keys_of(family), *family.fixed} for family in FAMILIES.values())
)


def family_of(config: Json) -> Family | None:
    """Go by `model_type` or, if there is none, by `architectures`."""
    model_type = config.get("model_type")
    if isinstance(model_type, str):
        return FAMILIES.get(model_type) or _MULTIMODAL.get(model_type)
    return next(filter(None, (_CLASSES.get(name.lower()) for name in _classes(config))), None)


def _classes(config: Json) -> list[str]:
    """Name the model's classes, less those that a training run wrapped it in."""
    stated = config.get("architectures")
    names = map(str, stated if isinstance(stated, list) else [])
    return [
        name.removeprefix("FSDP")
        for name in names
        if _MODEL_CLASS.search(name) and not _WRAPPER_CLASS.search(name)
    ]


def supported_family(config: Json) -> Family:
    family, classes = family_of(config), _classes(config)
    if family is None or any(name.lower() not in _CLASSES for name in classes):
        named = f" ({', '.join(classes):.200})" if classes else ""
        raise UnsupportedModelError(
            f"the architecture is {config.get('model_type')!s:.80}{named}, and only the language "
            f"models of these families are supported: {', '.join(FAMILIES)}"
        )
    return family


def spec_from_config(config: Json, pooling: str | None = None) -> ModelSpec:
    family = supported_family(config)
    if config.get("model_type") in _MULTIMODAL:
        outer = {key: config[key] for key in _OUTER_KEYS if key in config}
        config = {**Values(config, CONFIG).section("text_config").table, **outer}
    whole = Values(config, CONFIG)
    for key, harmless in (_FIXED | {"is_causal": (family.causal,), **family.fixed}).items():
        if config.get(key) not in (None, *harmless):
            raise whole.unsupported(key, family)
    # transformers ignores the keys that a family does not read.
    table, spellings = {}, {}
    for key, default in family.defaults.items():
        names = family.config_keys.get(key, (key,))
        spellings[key] = next((name for name in names if name in config), names[-1])
        table[key] = config.get(spellings[key], default)
    stated = settled(Values(table, CONFIG, spellings=spellings), family)
    biases = family.biases.union(
        *(roles for key, roles in family.bias_keys.items() if table.get(key))
    )
    return ModelSpec.of(
        replace(stated, ropes=_ropes(whole, stated), biases=biases & family.roles, pooling=pooling)
    )


def spec_for_shapes(config: Json) -> ModelSpec:
    """Return a spec that has the right tensors, even where it would run the model wrongly."""
    family = family_of(config)
    text = Values(config, CONFIG).section("text_config").table or config
    if not family or not {"num_hidden_layers", "n_layer"} & text.keys():
        raise UnsupportedModelError(f"{CONFIG} does not state a known model's layers")
    if any(text.get(key) not in (None, *harmless) for key, harmless in family.fixed.items()):
        raise UnsupportedModelError(f"{CONFIG} has a setting that may change the tensors")
    sizes = _keys_of(family) - set(family.config_keys.get("hidden_act", ["hidden_act"]))
    if set(family.layer_types) <= {FULL, SLIDING}:  # these have the same tensors
        sizes.discard("layer_types")
    stated = {key: value for key, value in {**text, **config}.items() if key in sizes}
    return spec_from_config(stated | {"model_type": family.model_type})


def settled(stated: Values, family: Family) -> Config:
    """Return a config in which no size or layer is left implied, as yet without RoPE and biases."""
    table = dict(stated.table)
    config = Config(
        table, stated.what, spellings=stated.spellings, family=family, ropes={}, biases=frozenset()
    )
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    layers = table["num_hidden_layers"] = config.count("num_hidden_layers", limit=MAX_LAYERS)
    table |= {
        "head_dim": config.count("head_dim", width // heads, limit=MAX_HEAD_WIDTH),
        "num_key_value_heads": config.count("num_key_value_heads", heads),
        "intermediate_size": config.count("intermediate_size", _PLAIN_FEED_FORWARD_RATIO * width),
    }
    slides = "sliding_window" in config and table.get("use_sliding_window", True)
    table["sliding_window"] = config.count("sliding_window") if slides else None
    table |= family.settle(config)
    if "layer_types" not in config:
        table["layer_types"] = [family.layer_type(config, layer) for layer in range(layers)]
    for kind in config.items("layer_types", layers):
        if kind not in family.layer_types:
            raise config.unsupported("layer_types", family, kind)
    return config


def _ropes(whole: Values, config: Config) -> dict[str, Rope]:
    family, context = config.family, config.count("max_position_embeddings")
    if "rope_theta" not in config.table:
        return {}

    def read(stated: Json, base_key: str) -> Rope:
        table = {"rope_theta": config.table[base_key], _PARTIAL: outer.get(_PARTIAL), **stated}
        if outer.get(ORIGINAL_CONTEXT) is not None:
            table[ORIGINAL_CONTEXT] = outer[ORIGINAL_CONTEXT]
        kind = table.get("rope_type") or table.get("type")
        if "short_factor" in table and kind in ("su", "yarn"):  # Phi-3's first names for it
            table["rope_type"] = "longrope"
        values = Values(table, CONFIG)
        share = values.number(_PARTIAL, 1)
        if share > 1 or (share < 1 and _PARTIAL not in config.table):
            raise values.unsupported(_PARTIAL, family)
        return rope_from_config(values, int(config.count("head_dim") * share), context)

    outer = {**config.table, **whole.table}
    old, new = whole.section("rope_scaling"), whole.section("rope_parameters")
    if not family.local_rope:
        return dict.fromkeys((FULL, SLIDING), read(old.table or new.table, "rope_theta"))
    if other := [key for key in new.table if key not in (FULL, SLIDING)]:
        raise whole.unsupported("rope_parameters", family, other[0])
    return {
        FULL: read({**new.section(FULL).table, **old.table}, "rope_theta"),
        SLIDING: read(new.section(SLIDING).table, family.local_rope),
    }


def config_json(config: Config) -> dict[str, Any]:
    """Return config.json's content, as far as the family's keys can express the config."""
    family, context = config.family, config.count("max_position_embeddings")
    stated, scaling = dict(config.table), {}
    stated |= {
        key: roles & family.roles <= config.biases for key, roles in family.bias_keys.items()
    }
    if rope := config.ropes.get(FULL):
        stated |= {
            "rope_theta": rope.base,
            ORIGINAL_CONTEXT: rope.original_context or context,
            _PARTIAL: _share(rope.width, config.count("head_dim")),
        }
        scaling = {"rope_scaling": scaling_for_config(rope, context)}
    if family.local_rope:
        stated[family.local_rope] = config.ropes[SLIDING].base
    own = {family.config_keys.get(key, [key])[-1]: stated[key] for key in family.defaults}
    return {"architectures": [family.classes[0]], "model_type": family.model_type} | own | scaling


def _share(part: int, whole: int) -> float:
    """Return a fraction that still yields `part` when transformers multiplies and rounds down."""
    share = part / whole
    return share if int(whole * share) == part else math.nextafter(share, 1)
