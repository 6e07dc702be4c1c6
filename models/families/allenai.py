"""OLMo 2, which normalises after each op and not before."""

from collections.abc import Iterator

from ..family import Architecture, Config, Family
from ..ops import Layer
from ..ops.attention import Attention
from ..ops.feed_forward import FeedForward
from ..roles import Role
from .meta import (
    DEFAULTS,
    HEAD_NORMS,
    NAMES,
    POST_NORMS,
    classes,
    without,
)


def _layers(config: Config) -> Iterator[Layer]:
    for layer in range(len(config.layer_types)):
        yield Attention.of(config, layer, norms_span_heads=True), FeedForward.of(config)


OLMO2 = Family(
    "olmo2",
    classes("Olmo2"),
    Architecture("olmo2", head="required", free_head_width=False),
    without(NAMES, Role.ATTENTION_NORM, Role.FEED_FORWARD_NORM) | HEAD_NORMS | POST_NORMS,
    DEFAULTS | {"vocab_size": 50_304, "rms_norm_eps": 1e-5, "attention_bias": False},
    _layers,
)
FAMILIES = (OLMO2,)
