"""A model's config from Hugging Face's config.json, and back."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from .families import EVERY_FAMILY, FAMILIES
from .family import CLASSIFIER_CLASS, FULL, SLIDING, Config, Family, Json
from .rope import ORIGINAL_CONTEXT, PARTIAL, Rope, rope_from_config, scaling_for_config, share_of
from .spec import ModelSpec
from .values import UnsupportedModelError, Values

CONFIG = "config.json"
# Far above any real model's; they bound the work done before tensors are compared with a config.
MAX_LAYERS = 4096
MAX_HEAD_WIDTH = 1 << 16
# Keys that no family's record covers, each with the values that change nothing.
_FIXED = {"quantization_config": (), "rope_interleaved": (False,), "per_layer_config": ({},)}
_OUTER_KEYS = (
    *_FIXED,
    "is_causal",
    "tie_word_embeddings",
    "vision_config",
)  # they hold for a text_config too
_PLAIN_FEED_FORWARD_RATIO = 4  # GPT-2's, where the config gives no inner width
_MODEL_CLASS = re.compile(r"For[A-Z]|Model$")
_WRAPPER_CLASS = re.compile(r"Peft|Lora|Wrap|Parallel|Compiled|Optimized|Lightning|^Auto|^Model$")
_CLASSES = {name.lower(): family for family in FAMILIES.values() for name in family.classes}


def _keys_of(family: Family) -> set[str]:
    return set(family.defaults).union(*family.config_keys.values())


# Every key that some family reads.
CONFIG_KEYS = frozenset({"rope_scaling", "rope_parameters", PARTIAL, *_OUTER_KEYS[:-1]}).union(
    *({*_keys_of(family), *family.fixed} for family in EVERY_FAMILY)
) - {"pad_token_id"}  # RoBERTa reads it, but every config may have it


def family_of(config: Json) -> Family | None:
    """Go by `model_type` or, if there is none, by `architectures`."""
    model_type, text = config.get("model_type"), config.get("text_config")
    if not isinstance(model_type, str):
        named = next(filter(None, (_CLASSES.get(name.lower()) for name in _classes(config))), None)
        model_type = named and named.model_type
    inner = text.get("model_type") if isinstance(text, dict) else None
    families = [family for family in EVERY_FAMILY if family.model_type == model_type]
    if wrapped := [family for family in EVERY_FAMILY if model_type in family.multimodal_types]:
        families = [family for family in wrapped if inner in (None, model_type, family.model_type)]
    family = next((family for family in families if family.fits(config)), None)
    if family and any(name.endswith(CLASSIFIER_CLASS) for name in _classes(config)):
        return family.classifier or family
    return family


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
    known = {*_CLASSES, *map(str.lower, family.classes if family else ())}
    if family is None or any(name.lower() not in known for name in classes):
        named = f" ({', '.join(classes):.200})" if classes else ""
        raise unknown_family(config.get("model_type"), FAMILIES, named)
    return family


def unknown_family(name: object, known: Iterable[str], classes: str = "") -> UnsupportedModelError:
    from difflib import get_close_matches

    nearest = [f" (the nearest is {n})" for n in get_close_matches(str(name)[:80], known, 1, 0)]
    return UnsupportedModelError(
        f"the architecture is {name!s:.80}{classes}, and only the language models of these "
        f"families are supported{nearest[0]}: {', '.join(known)}. Any model still converts to "
        ".bin, .safetensors and .npz, can be quantised in .bin, and runs through load_model"
    )


def spec_from_config(config: Json, pooling: str | None = None) -> ModelSpec:
    return _spec(config, supported_family(config), pooling)


def _spec(config: Json, family: Family, pooling: str | None = None) -> ModelSpec:
    config = _text_config(config, family)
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
    for parameters in _rope_parameters(whole, family).values():
        table |= {key: parameters[key] for key in family.rope_keys if key in parameters}
    stated = settled(Values(table, CONFIG, spellings=spellings), family)
    biases = family.biases.union(
        *(roles for key, roles in family.bias_keys.items() if table.get(key))
    )
    return ModelSpec.of(
        replace(stated, ropes=_ropes(whole, stated), biases=biases & family.roles, pooling=pooling)
    )


def _text_config(config: Json, family: Family) -> Json:
    """Return the language model's part of a config. Qwen2.5-VL's first ones have no such part."""
    if config.get("model_type") in family.multimodal_types:
        outer = {key: config[key] for key in _OUTER_KEYS if key in config}
        config = {**(Values(config, CONFIG).section("text_config").table or config), **outer}
    return {**config, **family.mend(Values(config, CONFIG))}


def spec_for_shapes(config: Json) -> ModelSpec:
    """Return a spec that has the right tensors, even where it would run the model wrongly."""
    family = family_of(config)
    text = _text_config(config, family) if family else {}
    if not family or not {"num_hidden_layers", "n_layer"} & text.keys():
        raise UnsupportedModelError(f"{CONFIG} does not state a known model's layers")
    if any(text.get(key) not in (None, *harmless) for key, harmless in family.fixed.items()):
        raise UnsupportedModelError(f"{CONFIG} has a setting that may change the tensors")
    sizes = _keys_of(family) - set(family.config_keys.get("hidden_act", ["hidden_act"]))
    if set(family.layer_types) <= {FULL, SLIDING} and "global_head_dim" not in sizes:
        sizes.discard("layer_types")  # those two then have the same tensors
    return _spec({key: value for key, value in text.items() if key in sizes}, family)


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


def _rope_parameters(whole: Values, family: Family) -> dict[str, Json]:
    """Return those of FULL and of SLIDING layers, from the old keys or from the new one."""
    old, new = whole.section("rope_scaling"), whole.section("rope_parameters")
    if not (old.table or new.table):
        new = Values(family.usual_rope or {}, CONFIG)
    if not family.local_rope:
        return dict.fromkeys((FULL, SLIDING), old.table or new.table)
    if other := [key for key in new.table if key not in (FULL, SLIDING)]:
        raise whole.unsupported("rope_parameters", family, other[0])
    return {FULL: {**new.section(FULL).table, **old.table}, SLIDING: new.section(SLIDING).table}


def _ropes(whole: Values, config: Config) -> dict[str, Rope]:
    family, context = config.family, config.count("max_position_embeddings")
    if "rope_theta" not in config.table:
        return {}

    def read(stated: Json, base_key: str, width: int) -> Rope:
        table = {"rope_theta": config.table[base_key], PARTIAL: outer.get(PARTIAL), **stated}
        if outer.get(ORIGINAL_CONTEXT) is not None:
            table[ORIGINAL_CONTEXT] = outer[ORIGINAL_CONTEXT]
        values = Values(table, CONFIG)
        table |= family.mend_rope(values, width)
        share = values.number(PARTIAL, 1)
        if table.get("rope_type") == "proportional" and share <= 1:
            return rope_from_config(values, width, context)
        if share > 1 or (share < 1 and PARTIAL not in config.table):
            raise values.unsupported(PARTIAL, family)
        return rope_from_config(values, int(width * share), context)

    outer, parameters = {**config.table, **whole.table}, _rope_parameters(whole, family)
    width = config.count("head_dim")
    rope = read(
        parameters[FULL], "rope_theta", config.count("global_head_dim", width, limit=MAX_HEAD_WIDTH)
    )
    local = read(parameters[SLIDING], family.local_rope, width) if family.local_rope else rope
    return {FULL: rope, SLIDING: local}


def config_json(config: Config) -> dict[str, Any]:
    """Return config.json's content, as far as the family's keys can express the config."""
    family, context = config.family, config.count("max_position_embeddings")
    stated, others = dict(config.table), dict[str, Any]()
    stated |= {
        key: roles & family.roles <= config.biases for key, roles in family.bias_keys.items()
    }
    if rope := config.ropes.get(FULL):
        stated |= {
            "rope_theta": rope.base,
            ORIGINAL_CONTEXT: rope.original_context or context,
            PARTIAL: share_of(
                rope.width, config.count("global_head_dim", config.count("head_dim"))
            ),
        }
        others = {"rope_scaling": scaling_for_config(rope, context)}
    if family.local_rope and family.usual_rope is None:
        stated[family.local_rope] = config.ropes[SLIDING].base
    if rope and family.usual_rope is not None:
        lifted = {key: stated[key] for key in family.rope_keys if stated[key] is not None}
        by_type = {
            kind: {"rope_type": "default", "rope_theta": each.base, **lifted}
            | (scaling_for_config(each, context) or {})
            for kind, each in config.ropes.items()
        }
        others = {"rope_parameters": by_type if family.local_rope else by_type[FULL]}
    keys = (key for key in family.defaults if key not in family.rope_keys)
    own = {family.config_keys.get(key, [key])[-1]: stated[key] for key in keys}
    named = {"architectures": [family.classes[0]], "model_type": family.model_type}
    return {**named, **own, **others, **family.spell(config)}
