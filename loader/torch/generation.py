"""Saving a generation in mid-flow, and resuming it."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ...format.dtypes import Array
from ...format.errors import FormatError
from ..state import Place, State, load_state, save_state
from .tensors import as_array, as_tensor

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

_KIND = "transformers generation"
# Keys of a configuration that have no bearing on the keys and values in a cache.
_HARMLESS = re.compile(
    r"_.*|architectures|transformers_version|(torch_)?dtype|use_cache|return_dict|output_.*"
    r"|(bos|eos|pad|sep|decoder_start)_token_id|.*dropout.*|.*_pdrop|initializer_.*|id2label"
    r"|label2id|problem_type|task_specific_params|chunk_size_feed_forward|router_aux_loss_coef"
)
# Releases of transformers add and drop keys, so one that only one side has counts only if it
# concerns positions.
_POSITIONAL = re.compile(r"rope|rotary|window")


class Generation(NamedTuple):
    tokens: Tensor  # (batch, length)
    cache: "Cache"


def save_generation(model: "PreTrainedModel", target: Place, tokens: Tensor, cache: "Cache") -> int:
    """Save tokens, their KV cache and torch's random state to a path or buffer; give the size.

    `model` comes from `load_model`, and the state is bound to its settings and its weights, in
    any layout.
    """
    arrays = {"tokens": as_array(tokens), "random": as_array(torch.get_rng_state())}
    parts = {name: _describe(name, part, arrays) for name, part in _parts(cache).items()}
    metadata: dict[str, Any] = {"kind": _KIND, "dtype": str(model.dtype), "caches": parts}
    metadata["settings"] = _settings(model)
    return save_state(arrays, target, model=_bindable(model), metadata=metadata)


def load_generation(
    model: "PreTrainedModel", source: Place, *, restore_rng: bool = True
) -> Generation:
    """Return what `save_generation` saved, with the cache mapped copy-on-write.

    Unless `restore_rng` is false, torch's random state is set so that sampling goes on as it
    would have. State saved for other weights, settings or compute type raises FormatError.
    """
    state = load_state(source, model=_bindable(model))
    label = state._container.label
    if state.metadata.get("kind") != _KIND:
        raise FormatError(f"{label}: save_generation did not write this; open it with load_state")
    if (saved := state.metadata.get("dtype")) != str(model.dtype):
        raise FormatError(
            f"{label}: the state was computed in {saved}, but the model runs in {model.dtype}; "
            "give load_model that dtype"
        )
    if isinstance(saved := state.metadata.get("settings"), dict):  # release 1.0 saved none
        _check_settings(saved, _settings(model), label)
    try:
        generation = Generation(as_tensor(state["tokens"], "tokens"), _restore(state))
        if restore_rng:
            torch.set_rng_state(as_tensor(state["random"], "random").clone())
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise FormatError(
            f"{label}: the saved generation is malformed ({error}); compute it again"
        ) from None
    return generation


def _bindable(model: Any) -> Any:
    if not hasattr(model, "content_id"):
        raise TypeError("state is bound to a converted file; give a model from load_model")
    return model


def _settings(model: Any) -> dict[str, Any]:
    def flattened(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            if _HARMLESS.fullmatch(key):
                continue
            if isinstance(value, dict):
                yield from flattened(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    return dict(flattened(json.loads(model.config.to_json_string(use_diff=False)), ""))


def _check_settings(saved: dict[str, Any], own: dict[str, Any], label: str) -> None:
    for key in sorted(saved.keys() | own.keys()):
        counts = (key in saved and key in own) or _POSITIONAL.search(key)
        if counts and saved.get(key) != own.get(key):
            raise FormatError(
                f"{label}: the state was computed with {key} = {saved.get(key)!r:.80}, but this "
                f"model has {own.get(key)!r:.80}; load that model, or compute the state again"
            )


def _parts(cache: Any) -> dict[str, Any]:
    from transformers import EncoderDecoderCache

    if type(cache) is EncoderDecoderCache:
        return {"self": cache.self_attention_cache, "cross": cache.cross_attention_cache}
    return {"self": cache}


def _describe(part: str, cache: Any, arrays: dict[str, Array]) -> list[dict[str, Any]]:
    """Add a cache's tensors to `arrays`, and give what else its layers know."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    kinds = {type(cache), *map(type, getattr(cache, "layers", ()))}
    # Exact types: a subclass has state of its own, which would be lost.
    if others := kinds - {DynamicCache, DynamicLayer, DynamicSlidingWindowLayer}:
        raise TypeError(
            f"cannot save a {min(kind.__name__ for kind in others)}; only the default cache of "
            "keys and values, DynamicCache, is supported"
        )
    layers = []
    for number, layer in enumerate(cache.layers):
        if length := layer.get_seq_length():
            arrays[f"{part}.{number}.keys"] = as_array(layer.keys)
            arrays[f"{part}.{number}.values"] = as_array(layer.values)
        layers.append({"length": length, "window": getattr(layer, "sliding_window", None)})
    return layers


def _restore(state: State) -> Any:
    from transformers import EncoderDecoderCache

    caches = state.metadata["caches"]
    own = _restore_part("self", caches["self"], state)
    if "cross" not in caches:
        return own
    return EncoderDecoderCache(own, _restore_part("cross", caches["cross"], state))


def _restore_part(part: str, layers: list[dict[str, Any]], state: State) -> Any:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    cache = DynamicCache()
    for number, saved in enumerate(layers):
        window = saved["window"]
        layer: Any = DynamicLayer() if window is None else DynamicSlidingWindowLayer(window)
        if saved["length"]:
            names = f"{part}.{number}.keys", f"{part}.{number}.values"
            keys, values = (as_tensor(state[name], name) for name in names)
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values  # `update` would copy them
            if window is not None:
                layer.cumulative_length = saved["length"]
        cache.layers.append(layer)
    return cache
