"""Turning a model with GGUF's names and metadata into Hugging Face's names and files."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...format.errors import FormatError, printable
from ...models.config import CONFIG, config_from_settings, settings_from_config
from ...models.differences import differences
from ...models.naming import hugging_face_naming
from ...models.sentence import sentence_files
from ...models.settings import Settings
from ...models.tokenizers.from_gguf import has_gguf_tokenizer, special_token_ids, tokenizer_assets
from ..sources.gguf.codes import TYPES_ASSET
from ..tensors import Source
from .translating import recognise_source, translated

# transformers' defaults for these belong to one release of each family.
_NO_TOKEN_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
# GGUF's keys after `general.sampling.`, and generation_config.json's.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_SIGNIFICANT_DIGITS = 6  # of an f32
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def from_gguf(source: Source) -> tuple[Source, list[str]]:
    """Give the translated model, and notices. Files that came from `--config` are kept."""
    binding = recognise_source(source)
    settings, notices = binding.settings, []
    tensors = translated(source.tensors, binding, hugging_face_naming(settings.family))

    token_ids = special_token_ids(source.metadata)
    files = {CONFIG: _config(source, settings) | _NO_TOKEN_IDS | token_ids}
    if settings.family.causal:
        files["generation_config.json"] = token_ids | _sampling(source.metadata)
    assets = {name: json.dumps(content, indent=2).encode() for name, content in files.items()}
    assets |= sentence_files(settings, source.metadata)
    if source.assets.keys().isdisjoint(_TOKENIZER_FILES):
        if has_gguf_tokenizer(source.metadata):
            tokenizer, notices = tokenizer_assets(source.metadata, source.path)
            assets |= tokenizer
        else:
            notices.append("the file has no tokenizer, so the folder has none")
    if "pooler" in settings.family.other_parts:
        notices.append("GGUF has no pooler, so do not use transformers' pooler_output")

    assets |= {name: content for name, content in source.assets.items() if name != TYPES_ASSET}
    result = replace(source, tensors=tensors, assets=assets, metadata={})
    if CONFIG in source.assets:
        recognise_source(result)
    return result, list(map(printable, notices))


def _config(source: Source, settings: Settings) -> dict[str, Any]:
    config = config_from_settings(settings)
    try:
        changed = differences(settings, settings_from_config(config, settings.pooling))
    except FormatError as error:
        raise type(error)(f"{source.path}: {error}") from None
    if changed:
        raise FormatError(
            f"{source.path}: transformers' {settings.family} would run {', '.join(changed)}; "
            "start from the model's Hugging Face release"
        )
    return config


def _sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    stated = {ours: metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    sampling: dict[str, Any] = {
        key: value if type(value) is int else float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
        for key, value in stated.items()
        if isinstance(value, int | float) and value > 0
    }
    # transformers refuses to save a temperature or a cut-off for a model that does not sample.
    return sampling | {"do_sample": True} if sampling.keys() - {"repetition_penalty"} else sampling
