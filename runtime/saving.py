"""A context as saved state: its tokens and the network's state, bound to weights and config."""

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from ..format.dtypes import Array
from ..format.errors import UPGRADE, FormatError
from ..loader.model import Model
from ..loader.state import load_state
from ..models.ops.attention import Attention
from ..models.ops.feed_forward import activation_of
from ..models.ops.mixture import Mixture
from ..models.rope import Rope
from ..models.spec import ModelSpec
from .network import Network
from .state import State

if TYPE_CHECKING:
    from ..loader.state import Place

_VERSION_KEY, _VERSION = "llama_convert.context", 2
_TOKEN = np.dtype(np.int32)


def describe_context(
    tokens: list[int], state: State, network: Network
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the arrays and the metadata to save."""
    metadata = {_VERSION_KEY: _VERSION, "settings": digest(network.spec), "cached": state.length}
    return {"tokens": np.array(tokens, _TOKEN), **state.arrays()}, metadata | {"long": state.long}


def resume_context(source: "Place", model: Model, network: Network, state: State) -> list[int]:
    """Fill an empty state from saved state, and return the tokens."""
    label = os.fsdecode(source) if isinstance(source, str | os.PathLike) else "<buffer>"
    saved = load_state(source, model=model)
    version = saved.metadata.get(_VERSION_KEY)
    if _VERSION_KEY not in saved.metadata:
        raise FormatError(f"{label}: this state is not a saved context; open it with load_state")
    if version not in (1, _VERSION):
        raise FormatError(f"{label}: a later release saved this context; {UPGRADE}")
    if saved.metadata.get("settings") != (version_1_digest if version == 1 else digest)(
        network.spec
    ):
        raise FormatError(
            f"{label}: the context was saved under other settings than those of {network.label}; "
            "use the model that saved it, or feed its text again"
        )
    tokens, cached = saved.get("tokens"), saved.metadata.get("cached")
    if (
        tokens is None
        or (tokens.dtype, tokens.ndim) != (_TOKEN, 1)
        or not ((tokens >= 0) & (tokens < network.spec.vocabulary)).all()
        or type(cached) is not int
        or not 0 <= cached <= len(tokens) <= network.context_length
        or not state.restore(
            cached, _from_version_1(saved, state, cached) if version == 1 else saved
        )
    ):
        raise FormatError(f"{label}: its tokens and cache do not fit the model; save it again")
    state.long = bool(saved.metadata.get("long", cached > network.short_length))
    ids: list[int] = tokens.tolist()
    return ids


def digest(spec: ModelSpec) -> str:
    """Hash what, besides the weights, shapes the state. Only config.json's names are used.

    A key that has its default is left out, so that one which a later release reads changes nothing.
    """
    config, defaults = spec.config, spec.family.defaults
    stated = {key: value for key, value in config.table.items() if value != defaults.get(key)}
    ropes = [
        (rope.magnitude, rope.frequencies(), rope.frequencies(long=True)) for rope in spec.ropes
    ]
    return _hash([spec.family.model_type, stated, ropes])


def _hash(value: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def _from_version_1(saved: Mapping[str, Array], state: State, length: int) -> dict[str, Array]:
    """Version 1 had every layer in each page, and all the pages, whatever the windows."""
    arrays, layout = {}, state.layout
    for number, pool in enumerate(layout.pools):
        layers = [layer for (layer, _), at in layout.places.items() if at.get("pool") == number]
        for page in pool.live_pages(length):
            for part in ("keys", "values"):
                old = saved.get(f"{part}.{page}")
                if old is not None and old.shape[:1] == (len(layout.places),):
                    arrays[f"{part}.{number}.{page}"] = old[layers] if layout.pools[1:] else old
    return arrays


def version_1_digest(spec: ModelSpec) -> str | None:
    """Version 1 hashed these facts under these names. Each of its layers had attention."""
    layers, mixtures = list(spec.ops(Attention).values()), list(spec.ops(Mixture).values())
    if not layers:
        return None
    first, mixture = layers[0], mixtures[0] if mixtures else None
    facts = {
        "family": spec.family.model_type,
        "vocabulary": spec.vocabulary,
        "width": spec.width,
        "layers": len(spec.layers),
        "heads": first.heads,
        "kv_heads": first.kv_heads,
        "head_width": first.head_width,
        "feed_forward": spec.config.count("intermediate_size"),
        "context": spec.context,
        "epsilon": spec.epsilon,
        "activation": activation_of(spec.config),
        "windows": [op.window for op in layers],
        "ropes": [op.rope and _unusual(op.rope) for op in layers],
        "biases": sorted(role.value for role in spec.biases),
        "tied_head": spec.tied_head,
        "attention_scale": first.scale,
    }
    optional = {  # each with the value at which it was left out
        "attention_cap": (first.cap, None),
        "embedding_scale": (spec.embedding_scale, 1),
        "residual_scale": (spec.layers[0][0].residual_scale, 1),
        "logit_divisor": (spec.logit_divisor, 1),
        "logit_cap": (spec.logit_cap, None),
        "pooling": (spec.pooling, None),
        "experts": (mixture and mixture.experts, None),
        "experts_used": (mixture and mixture.experts_used, None),
        "renormalize": (not mixture or mixture.renormalize, True),
        "expert_width": (mixture and mixture.expert_width, None),
        "shared_expert_width": (mixture.shared_width if mixture else 0, 0),
    }
    return _hash(facts | {key: value for key, (value, usual) in optional.items() if value != usual})


def _unusual(rope: Rope) -> dict[str, Any]:
    plain = vars(Rope(0, 0))
    return {key: value for key, value in vars(rope).items() if value != plain[key]}
