"""Laying out a layer's two blocks, attention and feed-forward, from the roles that it has."""

from functools import lru_cache

import numpy as np

from ..models.roles import Role
from ..models.rope import Rope
from ..native.runtime import Activation, Attention, Block, FeedForward, Mixture
from .weights import Weights

# Each group shares an input. A model has either the fused role, which is first, or its parts.
QKV = (Role.QKV, Role.QUERY, Role.KEY, Role.VALUE)
ATTENTION_OUTPUT = (Role.ATTENTION_OUTPUT,)
ROUTERS = (Role.ROUTER, Role.SHARED_ROUTER)
# The two groups of each kind of feed-forward network.
DENSE = (Role.GATE_UP, Role.GATE, Role.UP), (Role.DOWN,)
SHARED = (Role.SHARED_GATE, Role.SHARED_UP), (Role.SHARED_DOWN,)
EXPERT = (Role.EXPERT_GATE_UP, Role.EXPERT_GATE, Role.EXPERT_UP), (Role.EXPERT_DOWN,)

ACTIVATIONS = {
    "silu": Activation.SILU,
    "gelu": Activation.GELU_ERF,
    "gelu_tanh": Activation.GELU_TANH,
}


def attention_block(weights: Weights, layer: int, *, long: bool) -> Block:
    """`long` asks for LongRoPE's frequencies for texts beyond the original context."""
    settings = weights.binding.settings
    rope, window = settings.ropes[layer], settings.windows[layer]
    attention = Attention(
        weights.projection(QKV, layer),
        weights.projection(ATTENTION_OUTPUT, layer),
        settings.heads,
        settings.kv_heads,
        settings.head_width,
        layer,
        settings.attention_scale,
        query_norm=weights.norm(Role.QUERY_NORM, layer),
        key_norm=weights.norm(Role.KEY_NORM, layer),
        frequencies=_frequencies(rope, long) if rope else None,
        rope_factor=rope.magnitude if rope else 1.0,
        neighbours=weights.binding.naming.adjacent_pairs,
        causal=settings.family.causal,
        cap=settings.attention_cap or 0.0,
        window=window if window and window < settings.max_positions else 0,
    )
    return Block(
        attention=attention,
        input_norm=weights.norm(Role.ATTENTION_NORM, layer),
        output_norm=weights.norm(Role.POST_ATTENTION_NORM, layer),
        sum_norm=weights.norm(Role.ATTENTION_SUM_NORM, layer),
        residual_scale=settings.residual_scale,
    )


def feed_forward_block(weights: Weights, layer: int) -> Block:
    settings = weights.binding.settings
    return Block(
        feed_forward=None if settings.experts else feed_forward(weights, DENSE, layer),
        mixture=_mixture(weights, layer) if settings.experts else None,
        input_norm=weights.norm(Role.FEED_FORWARD_NORM, layer),
        output_norm=weights.norm(Role.POST_FEED_FORWARD_NORM, layer),
        sum_norm=weights.norm(Role.FEED_FORWARD_SUM_NORM, layer),
        residual_scale=settings.residual_scale,
    )


def feed_forward(
    weights: Weights, groups: tuple[tuple[Role, ...], ...], layer: int, expert: int | None = None
) -> FeedForward:
    first, last = (weights.projection(roles, layer, expert) for roles in groups)
    return FeedForward(first, last, ACTIVATIONS[weights.binding.settings.activation])


def _mixture(weights: Weights, layer: int) -> Mixture:
    settings = weights.binding.settings
    return Mixture(
        weights.projection(ROUTERS, layer),
        settings.experts,
        settings.experts_used,
        settings.renormalize,
        feed_forward(weights, SHARED, layer) if settings.has(Role.SHARED_DOWN) else None,
        tag=layer,
    )


# The C works out the angles once for all the layers that have the very same bytes object.
@lru_cache(maxsize=16)
def _frequencies(rope: Rope, long: bool) -> bytes:
    return np.array(rope.frequencies(long=long), np.float32).tobytes()
