"""The config.json and generation_config.json of a model that came from GGUF."""

from collections.abc import Mapping
from typing import Any

from ..format.errors import FormatError
from .config import config_from_settings, settings_from_config
from .differences import differences
from .errors import UnsupportedModelError
from .gguf_metadata import shortest
from .settings import Settings
from .tokenizers.from_gguf import special_token_ids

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


def config_for_gguf(
    settings: Settings, metadata: Mapping[str, Any], where: object
) -> dict[str, Any]:
    """Refuse a model that transformers' class for its family would run differently."""
    config = config_from_settings(settings)
    try:
        changed = differences(settings, settings_from_config(config, settings.pooling))
    except FormatError as error:
        raise type(error)(f"{where}: {error}") from None
    if changed:
        raise UnsupportedModelError(
            f"{where}: transformers' {settings.family} would run {', '.join(changed)}; "
            "start from the model's Hugging Face release"
        )
    return config | _NO_TOKEN_IDS | special_token_ids(metadata)


def generation_config_for_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    stated = {ours: metadata.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    sampling: dict[str, Any] = {
        key: shortest(value) if isinstance(value, float) else value
        for key, value in stated.items()
        if isinstance(value, int | float) and value > 0
    }
    # transformers refuses to save a temperature or a cut-off for a model that does not sample.
    if sampling.keys() - {"repetition_penalty"}:
        sampling["do_sample"] = True
    return special_token_ids(metadata) | sampling
