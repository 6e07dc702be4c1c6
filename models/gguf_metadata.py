"""Settings from a GGUF file's metadata, as llama.cpp understands it, and back."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..format.errors import FormatError
from .config import ACTIVATIONS, embedding_scale
from .errors import UnsupportedModelError
from .families import FAMILIES
from .family import Family
from .roles import Role, unfused
from .rope import Rope, yarn_magnitude
from .settings import MAX_EXPERTS, MAX_HEAD_WIDTH, MAX_LAYERS, Settings
from .values import Values

ARCHITECTURE_KEY = "general.architecture"
TOKEN_TYPES_KEY = "tokenizer.ggml.token_type_count"
LLAMA3_DIVISORS = "rope_freqs.weight"
SHORT_DIVISORS, LONG_DIVISORS = "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (LLAMA3_DIVISORS, SHORT_DIVISORS, LONG_DIVISORS)
POOLING_CODES = {"mean": 1, "cls": 2, "lasttoken": 3}

ReadVector = Callable[[str], Sequence[float]]  # gives the values of one of ROPE_TENSORS

_DEFAULT_BASE = 10_000.0
_YARN_TURNS = (1.0, 32.0)
_LLAMA3_TURNS = (1.0, 4.0)
_LLAMA3_CONTEXTS = (8192, *(1 << power for power in range(3, 21)))  # Meta's own comes first
_PATTERN = "attention.sliding_window_pattern"
# An architecture's keys, with their values, that restate what is read elsewhere, that only count
# beside a key that is read, or that describe an image encoder.
_IDLE = re.compile(
    r"(vocab_size|tensor_data_layout|use_parallel_residual|attention\.layer_norm_(rms_)?epsilon"
    r"|expert_(shared_)?feed_forward_length|rope\.(scale_linear|freq_base_swa|scaling\.finetuned)"
    r"|rope\.scaling\.yarn_(beta_fast|beta_slow|attn_factor|truncate)|(vision|mm)\..*)=.*"
    r"|(expert_(group_count|group_used_count|gating_func|weights_scale)"
    r"|rope\.scaling\.yarn_ext_factor)=-?1(\.0)?",
    re.DOTALL,
)
# Keys under other prefixes that say that the matrices were rotated or rescaled, and need inputs
# that were too.
_TRANSFORMS_WEIGHTS = re.compile(
    r"^(prism|adapter)\.|^(?!general\.|tokenizer\.).*(hadamard|rotat(ed|ion)|quarot|spinquant)"
)
# Keys that stand for one key of config.json, and exist only for the families that read that.
_SWITCHES = {
    "attention.scale": ("attention_multiplier", "attention_scale"),
    "embedding_scale": ("embedding_multiplier", "embedding_scale"),
    "residual_scale": ("residual_multiplier", "residual_scale"),
    "logit_scale": ("logits_scaling", "logit_divisor"),
    "attn_logit_softcapping": ("attn_logit_softcapping", "attention_cap"),
    "final_logit_softcapping": ("final_logit_softcapping", "logit_cap"),
    "expert_feed_forward_length": ("moe_intermediate_size", "expert_width"),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size", "shared_expert_width"),
}


def gguf_family(metadata: Mapping[str, Any]) -> Family | None:
    """GGUF's `llama` is taken for a Mixtral if it has experts, and never for a Mistral."""
    architecture = metadata.get(ARCHITECTURE_KEY)
    has_experts = bool(metadata.get(f"{architecture}.expert_count"))
    candidates = [
        family for family in FAMILIES.values() if family.gguf.architecture == architecture
    ]
    fitting = (family for family in candidates if (Role.ROUTER in family.names) == has_experts)
    return next(fitting, candidates[0] if candidates else None)


def settings_from_gguf(
    metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], read: ReadVector
) -> Settings:
    family = gguf_family(metadata)
    if family is None:
        known = dict.fromkeys(family.gguf.architecture for family in FAMILIES.values())
        raise UnsupportedModelError(
            f"the architecture is {metadata.get(ARCHITECTURE_KEY)!s:.80}, and only these are "
            f"supported: {', '.join(known)}"
        )
    stated = _own_keys(metadata, family)
    width, heads = stated.count("embedding_length"), stated.count("attention.head_count")
    head_width = stated.count("attention.key_length", width // heads, limit=MAX_HEAD_WIDTH)
    layers = stated.count("block_count", limit=MAX_LAYERS)
    windows = _windows(stated, family, layers)
    modules = unfused(family.names)
    biased = unfused(role for role in Role if not shapes.keys().isdisjoint(_first_biases(role)))
    scaled_by = width // heads if layers == family.gguf.layers_scaled_by_width else head_width
    embedding, types = shapes.get("token_embd.weight"), shapes.get("token_types.weight")
    poolings = {code: name for name, code in POOLING_CODES.items()}
    settings = Settings(
        family,
        vocabulary=embedding[0] if embedding else stated.count("vocab_size"),
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=stated.count("attention.head_count_kv", heads),
        head_width=head_width,
        feed_forward=stated.count("feed_forward_length"),
        context=stated.count("context_length"),
        epsilon=stated.number(_epsilon_key(family)),
        activation=ACTIVATIONS[family.defaults["hidden_act"]],
        windows=windows,
        ropes=_ropes(stated, family, windows, head_width, _divisors(shapes, read)),
        biases=(family.biases | biased & family.gguf.biases) & modules,
        tied_head=Role.HEAD in modules and "output.weight" not in shapes,
        attention_scale=1 / math.sqrt(max(scaled_by, 1)),
        attention_cap=family.defaults.get("attn_logit_softcapping"),
        embedding_scale=embedding_scale(family, width),
        logit_cap=family.defaults.get("final_logit_softcapping"),
        token_types=(types or (1,))[0] if Role.TOKEN_TYPES in modules else 0,
        pooling=poolings.get(stated.count("pooling_type")) if stated.get("pooling_type") else None,
        **(_mixture(stated, family) if Role.ROUTER in modules else {}),
    )
    switches: dict[str, Any] = {
        field: stated.count(key) if key.endswith("length") else stated.number(key)
        for key, (config_key, field) in _SWITCHES.items()
        if config_key in family.defaults and stated.get(key)
    }
    _check_nothing_is_unread(metadata, stated, family)
    return replace(settings, **switches)


def _own_keys(metadata: Mapping[str, Any], family: Family) -> Values:
    prefix = f"{family.gguf.architecture}."
    table = {
        key.removeprefix(prefix): shortest(value) if isinstance(value, float) else value
        for key, value in metadata.items()
        if key.startswith(prefix)
    }
    table = family.gguf.mend(table)
    covered = {
        "attention.causal": family.causal,
        "attention.value_length": table.get("attention.key_length"),
    }
    if "attention_multiplier" in family.defaults:
        covered["rope.scaling.finetuned"] = True  # in Granite's files, false means no RoPE
    for key, value in covered.items():
        if table.get(key, value) != value:
            raise _unsupported(prefix + key, table[key])
    return Values(table, f"the {family.gguf.architecture} metadata", set(covered))


def _check_nothing_is_unread(metadata: Mapping[str, Any], stated: Values, family: Family) -> None:
    """A key that is zero, false or empty switches its feature off."""
    for key, value in stated.table.items():
        usual = stated.table.get(key.removesuffix("_swa")) if key.endswith("_swa") else None
        is_off = not any(value) if isinstance(value, list) else value in (0, "", usual)
        if not (is_off or key in stated.asked or _IDLE.fullmatch(f"{key}={value!r:.20}")):
            raise _unsupported(f"{family.gguf.architecture}.{key}", value)
    for key, value in metadata.items():
        if value and _TRANSFORMS_WEIGHTS.search(key):
            raise _unsupported(key, value)


def _unsupported(key: str, value: Any) -> UnsupportedModelError:
    return UnsupportedModelError(f"'{key:.200}': {value!r:.80} in the metadata is not supported")


def shortest(value: float) -> float:
    """Give the 1e-05 that was meant by an f32's 9.99999974e-06."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))


def _first_biases(role: Role) -> tuple[str, str]:
    return f"blk.0.{role.value}.bias", f"{role.value}.bias"


def _epsilon_key(family: Family) -> str:
    return f"attention.layer_norm_{'' if family.layer_norm else 'rms_'}epsilon"


def _mixture(stated: Values, family: Family) -> dict[str, Any]:
    feed_forward, used = stated.count("feed_forward_length"), stated.count("expert_used_count")
    has_own_width = "moe_intermediate_size" in family.defaults
    return {
        "experts": stated.count("expert_count", limit=MAX_EXPERTS),
        "experts_used": used,
        "renormalize": family.gguf.renormalizes,
        "expert_width": feed_forward // used if has_own_width else feed_forward,
        "shared_expert_width": feed_forward if Role.SHARED_UP in family.names else 0,
    }


def _windows(stated: Values, family: Family, layers: int) -> tuple[int | None, ...]:
    key, period = "attention.sliding_window", family.gguf.window_period
    window = stated.count(key) if stated.get(key) else None
    if family.gguf.ignores_window:
        return (window,) * layers
    if period is None:
        if window and family.slides is None and family.gguf.architecture != "llama":
            raise _unsupported(key, window)  # OLMo 3 is stored as olmo2 with a window
        return (None,) * layers
    if "rope_local_base_freq" not in family.defaults:
        window = window or family.defaults["sliding_window"]
    if isinstance(stated.get(_PATTERN), list):
        return tuple(window if slides else None for slides in stated.items(_PATTERN, layers))
    return _periodic(window, stated.count(_PATTERN, period), layers)


def _periodic(window: int | None, period: int, layers: int) -> tuple[int | None, ...]:
    return tuple(window if (layer + 1) % period else None for layer in range(layers))


def _divisors(shapes: Mapping[str, tuple[int, ...]], read: ReadVector) -> Values:
    tensors = {
        name: [shortest(value) for value in read(name)]
        for name in ROPE_TENSORS
        if name in shapes and len(shapes[name]) == 1 and shapes[name][0] <= MAX_HEAD_WIDTH
    }
    if misshapen := [name for name in ROPE_TENSORS if name in shapes and name not in tensors]:
        raise FormatError(f"tensor '{misshapen[0]}' has shape {shapes[misshapen[0]]}")
    return Values(tensors, "the file")


def _ropes(
    stated: Values,
    family: Family,
    windows: tuple[int | None, ...],
    head_width: int,
    divisors: Values,
) -> tuple[Rope | None, ...]:
    if "rope_theta" not in family.defaults:
        return (None,) * len(windows)
    width = stated.count("rope.dimension_count", head_width, limit=MAX_HEAD_WIDTH)
    rope = local = _scaled(
        Rope(stated.number("rope.freq_base", _DEFAULT_BASE), width), stated, divisors
    )
    if "rope_local_base_freq" in family.defaults:
        local = Rope(stated.number("rope.freq_base_swa", _DEFAULT_BASE), width)
    interval = family.defaults.get("no_rope_layer_interval", len(windows) + 1)
    return tuple(
        (local if window else rope) if (layer + 1) % interval else None
        for layer, window in enumerate(windows)
    )


def _scaled(rope: Rope, stated: Values, divisors: Values) -> Rope:
    if rope.base <= 1:
        raise stated.wrong("rope.freq_base", "a number above 1")
    kind = stated.get("rope.scaling.type", "linear")
    factor = stated.optional_number("rope.scaling.factor")
    factor = factor or stated.optional_number("rope.scale_linear") or 1.0  # its name in 2023
    context = stated.count("context_length")
    original = stated.count("rope.scaling.original_context_length", context)
    magnitude = stated.number("rope.scaling.attn_factor", 1)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise _unsupported("rope.scaling.type", kind)
    if kind == "none":
        factor = 1.0
    if divisors.table:
        if factor != 1:
            raise _unsupported("rope.scaling.factor", factor)
        names = [LLAMA3_DIVISORS] * 2 if LLAMA3_DIVISORS in divisors else ROPE_TENSORS[1:]
        short, long = (divisors.numbers(name, rope.width // 2) for name in names)
        rope = replace(rope, kind="longrope", original_context=original, magnitude=magnitude)
        rope = replace(rope, short_divisors=short, long_divisors=long)
        return _as_llama3(rope) if short == long and magnitude == 1 else rope
    if kind == "yarn":
        magnitude *= stated.number("rope.scaling.yarn_attn_factor", yarn_magnitude(factor))
        rope = replace(rope, kind=kind, factor=factor, original_context=original)
        turns = [
            stated.number(f"rope.scaling.yarn_beta_{speed}", usual)
            for speed, usual in zip(("slow", "fast"), _YARN_TURNS, strict=True)
        ]
        truncate = bool(stated.get("rope.scaling.yarn_truncate", True))
        return replace(rope, turns=(turns[0], turns[1]), truncate=truncate, magnitude=magnitude)
    if magnitude != 1:
        raise _unsupported("rope.scaling.attn_factor", magnitude)
    return rope if factor == 1 else replace(rope, kind="linear", factor=factor)


def _as_llama3(rope: Rope) -> Rope:
    """GGUF keeps only the divisors. Give Llama 3's parameters if those yield them."""
    stated = rope.short_divisors
    for context in _LLAMA3_CONTEXTS:
        llama3 = Rope(rope.base, rope.width, "llama3", max(stated), context, _LLAMA3_TURNS)
        if llama3.turns_like(rope):
            return llama3
    return rope


def gguf_from_settings(settings: Settings) -> tuple[dict[str, Any], dict[str, Sequence[float]]]:
    """Give the metadata and RoPE's tensors, as far as llama.cpp has keys for the settings."""
    family = settings.family
    keys: dict[str, Any] = {
        "vocab_size": settings.vocabulary,
        "context_length": settings.context,
        "embedding_length": settings.width,
        "block_count": settings.layers,
        "feed_forward_length": settings.feed_forward,
        "attention.head_count": settings.heads,
        "attention.head_count_kv": settings.kv_heads,
        "attention.key_length": settings.head_width,
        "attention.value_length": settings.head_width,
        _epsilon_key(family): settings.epsilon,
    }
    if settings.experts:
        keys |= {"expert_count": settings.experts, "expert_used_count": settings.experts_used}
    for key, (config_key, field) in _SWITCHES.items():
        if config_key in family.defaults and getattr(settings, field):
            keys[key] = getattr(settings, field)
    if not family.causal:
        keys["attention.causal"] = False
    if settings.pooling in POOLING_CODES:
        keys["pooling_type"] = POOLING_CODES[settings.pooling]
    rope_keys, tensors = _rope_keys(settings)
    keys |= _window_keys(settings) | rope_keys
    architecture = family.gguf.architecture
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    if settings.token_types:
        metadata[TOKEN_TYPES_KEY] = settings.token_types
    return {ARCHITECTURE_KEY: architecture} | metadata, tensors


def _window_keys(settings: Settings) -> dict[str, Any]:
    form, window = settings.family.gguf, next(filter(None, settings.windows), None)
    if form.ignores_window:
        return {"attention.sliding_window": window or 0}
    has_local_rope = "rope_local_base_freq" in settings.family.defaults
    if form.window_period is None or (has_local_rope and window is None):
        return {}
    # llama.cpp's Gemma 2 must have sliding layers. If the model has none, theirs is the context.
    keys = {"attention.sliding_window": window or settings.context}
    period = (*settings.windows, None).index(None) + 1
    usual, own = (_periodic(window, n, settings.layers) for n in (form.window_period, period))
    if window and usual != settings.windows == own:
        keys[_PATTERN] = period
    return keys


def _rope_keys(settings: Settings) -> tuple[dict[str, Any], dict[str, Sequence[float]]]:
    family = settings.family
    has_local = "rope_local_base_freq" in family.defaults
    ropes = {
        has_local and bool(window): rope
        for window, rope in zip(settings.windows, settings.ropes, strict=True)
        if rope
    }
    if not ropes:
        return {}, {}
    rope = ropes.get(False) or ropes[True]
    keys: dict[str, Any] = {"rope.dimension_count": rope.width, "rope.freq_base": rope.base}
    if True in ropes:
        keys["rope.freq_base_swa"] = ropes[True].base
    if rope.kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": rope.factor}
    if rope.kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope.original_context
    if rope.kind == "yarn" and rope.magnitude != yarn_magnitude(rope.factor):
        keys["rope.scaling.attn_factor"] = rope.magnitude / yarn_magnitude(rope.factor)
    if rope.kind not in family.gguf.rope_tensors:
        return keys, {}
    if rope.kind == "llama3":
        return keys, {LLAMA3_DIVISORS: rope.divisors()}
    keys |= {"rope.scaling.type": "longrope", "rope.scaling.attn_factor": rope.magnitude}
    return keys, {LONG_DIVISORS: rope.long_divisors, SHORT_DIVISORS: rope.short_divisors}
