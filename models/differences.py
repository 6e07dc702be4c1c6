"""Whether a format keeps a model's config: it is written, read back and compared."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any

from ..format.errors import FormatError
from .config import config_json, spec_from_config
from .family import Config, Json
from .generation import generation_from_gguf
from .rope import TOLERANCE, Rope
from .spec import ModelSpec
from .tokenizers.from_gguf import special_token_ids
from .values import UnsupportedModelError

# transformers' defaults for these belong to one release of each family.
_NO_TOKEN_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


def differences(given: ModelSpec, kept: ModelSpec, ignoring: str = "") -> list[str]:
    """Describe what `kept` computes otherwise, by the keys of config.json that cause it.

    `ignoring` names a field of the ops.
    """
    if _same(given, kept, ignoring):
        return []
    old, found = _flat(given.config), dict[str, Any]()
    if given.family.gguf.name != kept.family.gguf.name:
        return [f"'model_type': '{given.family}' as '{kept.family}'"]
    for varied in _one_change_each(given.config, kept.config):
        with suppress(FormatError, LookupError):  # it may not fit the rest, which shows as well
            if _same(given, ModelSpec.of(varied), ignoring):
                continue
        new = _flat(varied)
        found |= {key: new.get(key) for key in old | new if not _same(old.get(key), new.get(key))}
    described = [f"'{key}': {old.get(key)!r:.80} as {new!r:.80}" for key, new in found.items()]
    return described or ["it with other settings"]


def _one_change_each(given: Config, kept: Config) -> Iterator[Config]:
    for key, value in kept.table.items():
        if given.table.get(key) != value:
            yield given.changed(**{key: value})
    yield replace(given, ropes=kept.ropes)
    yield replace(given, biases=kept.biases)
    yield replace(given, pooling=kept.pooling)


def _flat(config: Config) -> dict[str, Any]:
    stated = config_json(config)
    scaling: dict[str, Any] = stated.pop("rope_scaling", None) or stated.pop("rope_parameters", {})
    implied = {key: config.table[key] for key in ("head_dim", "sliding_window", "layer_types")}
    biases = sorted(role.value for role in config.biases)
    return (
        implied
        | stated
        | {"rope_type": "default", "pooling": config.pooling, "biases": biases}
        | scaling
    )


def _same(first: Any, second: Any, ignoring: str = "") -> bool:
    if first == second or type(first) is not type(second):
        return bool(first == second)
    if isinstance(first, float):
        return math.isclose(first, second, rel_tol=TOLERANCE)
    if isinstance(first, Rope):
        return first.turns_like(second)
    if isinstance(first, tuple):  # layers, of which many are alike
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_same(a, b, ignoring) for a, b in set(pairs))
    names = [field.name for field in fields(first) if field.compare] if is_dataclass(first) else []
    return bool(names) and all(
        _same(getattr(first, n), getattr(second, n), ignoring) for n in names if n != ignoring
    )


def config_for_gguf(
    spec: ModelSpec, metadata: Json, where: object, *, has_tower: bool = False
) -> dict[str, Any]:
    """Refuse a model that transformers' class for its family would run differently."""
    family = spec.family if has_tower else spec.family.text_only or spec.family
    config = config_json(
        replace(spec.config.changed(**{**family.defaults, **spec.config.table}), family=family)
    )
    try:
        changed = differences(spec, spec_from_config(config, spec.pooling))
    except FormatError as error:
        raise type(error)(f"{where}: {error}") from None
    if changed:
        raise UnsupportedModelError(
            f"{where}: transformers' {spec.family} would run {', '.join(changed)}; "
            "start from the model's Hugging Face release"
        )
    config = _NO_TOKEN_IDS | special_token_ids(metadata) | config
    if not family.classes[0].endswith("ForConditionalGeneration"):
        return config
    outer = {key: config.pop(key) for key in ("architectures", "tie_word_embeddings")}
    return outer | {"model_type": family.multimodal_types[0], "text_config": config}


def generation_config_for_gguf(metadata: Json, where: object = "the GGUF file") -> dict[str, Any]:
    return special_token_ids(metadata) | generation_from_gguf(metadata, where)
