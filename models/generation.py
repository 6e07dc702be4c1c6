"""How a model asks to be decoded: generation_config.json, and GGUF's keys for it."""

import json
from collections.abc import Mapping
from typing import Any

from .gguf_metadata import shortest
from .values import parse_json_object

GENERATION_CONFIG = "generation_config.json"
SAMPLING_PREFIX = "general.sampling."
SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"
OTHERS_KEY = "llama_convert.generation_config"  # JSON, of what llama.cpp has no key for

# generation_config.json's key: GGUF's, after the prefix, and its type.
SAMPLING_KEYS = {
    "temperature": ("temp", "f32"),
    "top_k": ("top_k", "i32"),
    "top_p": ("top_p", "f32"),
    "min_p": ("min_p", "f32"),
    "repetition_penalty": ("penalty_repeat", "f32"),
    # transformers lacks these, but llama.cpp's converter reads them from the same file.
    "penalty_last_n": ("penalty_last_n", "i32"),
    "xtc_probability": ("xtc_probability", "f32"),
    "xtc_threshold": ("xtc_threshold", "f32"),
    "mirostat": ("mirostat", "i32"),
    "mirostat_tau": ("mirostat_tau", "f32"),
    "mirostat_eta": ("mirostat_eta", "f32"),
}
# Every setting that changes which token comes next, with the value that switches it off.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("top_k", "min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "xtc_probability", "mirostat"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "stop_strings"), []),  # noqa: RUF024
    **dict.fromkeys(("bad_words_ids", "sequence_bias"), []),  # noqa: RUF024
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "top_h", "penalty_last_n")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}
# These choose a search or a length, as the caller of any engine does for itself.
_DEFAULT_ARGUMENTS = ("do_sample", "num_beams", "length_penalty", "max_length", "max_new_tokens")
GENERATION_KEYS = frozenset({*NEUTRAL, *SAMPLING_KEYS, *_DEFAULT_ARGUMENTS})
_DRAWING = ("temperature", "top_k", "top_p", "min_p")


def generation_settings(
    assets: Mapping[str, bytes], metadata: Mapping[str, Any], label: object
) -> dict[str, Any]:
    """Return the settings that a model states. Older models keep them in config.json."""
    name = GENERATION_CONFIG if GENERATION_CONFIG in assets else "config.json"
    stated = parse_json_object(assets.get(name, b"{}"), label, name)
    stated = generation_from_gguf(metadata, label) | stated
    return {k: value for k, value in stated.items() if k in GENERATION_KEYS and value is not None}


def in_effect(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if NEUTRAL.get(key, value) != value}


def generation_from_gguf(metadata: Mapping[str, Any], label: object) -> dict[str, Any]:
    stated = {ours: metadata.get(SAMPLING_PREFIX + key) for ours, (key, _) in SAMPLING_KEYS.items()}
    settings: dict[str, Any] = {
        key: shortest(value) if isinstance(value, float) else value
        for key, value in stated.items()
        if isinstance(value, int | float) and (value > 0 or (key, value) == ("penalty_last_n", 0))
    }
    context = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    if settings.get("penalty_last_n") == context:
        settings.pop("penalty_last_n", None)
    # transformers refuses to save a temperature or a cut-off for a model that does not sample.
    if not settings.keys().isdisjoint(_DRAWING):
        settings["do_sample"] = True
    if SUPPRESSED_KEY in metadata:
        settings["suppress_tokens"] = metadata[SUPPRESSED_KEY]
    others = str(metadata.get(OTHERS_KEY, "{}")).encode(errors="replace")
    return settings | parse_json_object(others, label, OTHERS_KEY)


def generation_fields(
    settings: Mapping[str, Any], context: int
) -> tuple[dict[str, tuple[Any, Any]], list[str]]:
    """Return GGUF's keys with their types, and the settings that llama.cpp will not apply."""
    others = dict(settings)
    fields: dict[str, tuple[Any, Any]] = {}
    if "repetition_penalty" in in_effect(settings):
        others.setdefault("penalty_last_n", context)  # llama.cpp would look back 64 tokens
    for ours, (key, kind) in SAMPLING_KEYS.items():
        value = others.get(ours)
        if type(value) is int or (type(value) is float and kind == "f32"):
            fields[SAMPLING_PREFIX + key] = value, kind
            if value > 0:
                del others[ours]
    if others.get("suppress_tokens"):
        fields[SUPPRESSED_KEY] = others.pop("suppress_tokens"), "i32[]"
    draws = any(key in settings and key not in others for key in _DRAWING)
    if bool(others.pop("do_sample", False)) != draws:
        others["do_sample"] = not draws
    if others:
        fields[OTHERS_KEY] = json.dumps(others), "string"
    return fields, [key for key in in_effect(others) if key not in SAMPLING_KEYS]
