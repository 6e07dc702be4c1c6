"""SmolLM3, a Llama with some layers that have no RoPE."""

from collections.abc import Iterator
from dataclasses import replace

from ..family import FULL, SLIDING, Architecture, Config, Family, Json, Shapes
from ..ops import Layer
from ..ops.attention import Attention
from ..ops.feed_forward import FeedForward
from ..values import Values
from .meta import (
    LLAMA,
    NAMES,
    classes,
    ignoring_window,
    sizes,
)


def _settle(config: Values) -> Json:
    """Despite its name, "no_rope_layers" has 1 for each layer that has RoPE."""
    layers = config.count("num_hidden_layers")
    if "no_rope_layers" in config:
        return {"no_rope_layers": config.items("no_rope_layers", layers)}
    interval = config.count("no_rope_layer_interval", layers + 1)
    return {"no_rope_layers": [int((layer + 1) % interval != 0) for layer in range(layers)]}


def _read(keys: Values, shapes: Shapes) -> Json:
    """llama.cpp's converter states which layers have RoPE, but llama.cpp runs the usual ones."""
    usual = [(layer + 1) % 4 != 0 for layer in range(keys.count("block_count"))]
    if keys.get("attention.rope_pattern", usual) != usual:
        raise keys.unsupported("attention.rope_pattern", SMOLLM3)
    return ignoring_window(keys, shapes)


def _layers(config: Config) -> Iterator[Layer]:
    for layer, turns in enumerate(config.get("no_rope_layers")):
        attention = Attention.of(config, layer)
        yield attention if turns else replace(attention, rope=None), FeedForward.of(config)


SMOLLM3 = Family(
    "smollm3",
    classes("SmolLM3"),
    Architecture("smollm3", reorders=(Attention,), read=_read),
    NAMES,
    {
        **LLAMA.defaults,
        **sizes(128_256, 2048, 11_008, 36, 16, 4, 32_768),
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    _layers,
    settle=_settle,
    layer_type=lambda config, layer: FULL if config.get("no_rope_layers")[layer] else SLIDING,
)

FAMILIES = (SMOLLM3,)
