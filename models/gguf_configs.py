"""The config.json and generation_config.json of a model that came from GGUF."""

from collections.abc import Mapping
from typing import Any

from ..format.errors import FormatError
from .config import config_from_settings, settings_from_config
from .differences import differences
from .errors import UnsupportedModelError
from .generation import generation_from_gguf
from .settings import Settings
from .tokenizers.from_gguf import special_token_ids

# transformers' defaults for these belong to one release of each family.
_NO_TOKEN_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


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


def generation_config_for_gguf(
    metadata: Mapping[str, Any], where: object = "the GGUF file"
) -> dict[str, Any]:
    return special_token_ids(metadata) | generation_from_gguf(metadata, where)
