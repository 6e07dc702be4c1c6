"""A context as saved state: its tokens and its cache, bound to the weights and the settings."""

import json
import os
from dataclasses import fields
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from ..format.dtypes import Array
from ..format.errors import UPGRADE, FormatError
from ..loader.model import Model
from ..loader.state import load_state
from ..models.family import Family
from .cache import KeyValueCache
from .network import Network

if TYPE_CHECKING:
    from ..loader.state import Place

_VERSION_KEY, _VERSION = "llama_convert.context", 1
_TOKEN = np.dtype(np.int32)


def describe_context(
    tokens: list[int], cache: KeyValueCache, network: Network
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Give the arrays and the metadata to save."""
    metadata = {_VERSION_KEY: _VERSION, "settings": _digest(network), "cached": cache.length}
    return {"tokens": np.array(tokens, _TOKEN), **cache.arrays()}, metadata


def resume_context(
    source: "Place", model: Model, network: Network, cache: KeyValueCache
) -> list[int]:
    """Fill an empty cache from saved state, and give the tokens."""
    label = os.fsdecode(source) if isinstance(source, str | os.PathLike) else "<buffer>"
    state = load_state(source, model=model)
    if _VERSION_KEY not in state.metadata:
        raise FormatError(f"{label}: this state is not a saved context; open it with load_state")
    if state.metadata[_VERSION_KEY] != _VERSION:
        raise FormatError(f"{label}: a later release saved this context; {UPGRADE}")
    if state.metadata.get("settings") != _digest(network):
        raise FormatError(
            f"{label}: the context was saved under other settings than those of {network.label}; "
            "use the model that saved it, or feed its text again"
        )
    tokens, cached = state.get("tokens"), state.metadata.get("cached")
    if (
        tokens is None
        or (tokens.dtype, tokens.ndim) != (_TOKEN, 1)
        or not ((tokens >= 0) & (tokens < network.settings.vocabulary)).all()
        or type(cached) is not int
        or not 0 <= cached <= len(tokens) <= network.context_length
        or not cache.restore(cached, state)
    ):
        raise FormatError(f"{label}: its tokens and cache do not fit the model; save it again")
    ids: list[int] = tokens.tolist()
    return ids


def _digest(network: Network) -> str:
    text = json.dumps(network.settings, default=_as_json, sort_keys=True)
    return xxh3_128_hexdigest(text.encode())


def _as_json(value: Any) -> Any:
    if isinstance(value, Family):
        return value.model_type
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, frozenset):
        return sorted(map(_as_json, value))
    # Defaults are left out, so that a setting added in a later release leaves saved state valid.
    stated = (field for field in fields(value) if getattr(value, field.name) != field.default)
    return {field.name: getattr(value, field.name) for field in stated}
