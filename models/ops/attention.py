"""Attention, with grouped keys, RoPE, a sliding window, and the options that families add."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from ...format.errors import FormatError
from ..family import FULL, SLIDING, Architecture, Config
from ..moves import Interleave
from ..roles import Role
from ..rope import Rope
from ..values import Values
from . import Borrowed, Op, Pages, Weight

WINDOW_KEY, PATTERN_KEY = "attention.sliding_window", "attention.sliding_window_pattern"


@dataclass(frozen=True)
class Attention(Op):
    KIND = "attention"
    GGUF_KEYS: ClassVar = {
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv",
        "head_dim": "attention.key_length",
        "attention_multiplier": "attention.scale",
        "attn_logit_softcapping": "attn_logit_softcapping",
    }

    heads: int
    kv_heads: int
    head_width: int
    scale: float  # multiplies the scores
    cap: float | None  # scaled scores become cap * tanh(score / cap)
    window: int | None  # how many positions one sees on a side, itself included
    rope: Rope | None
    causal: bool
    normed_heads: bool  # queries and keys are normalised, before RoPE
    norms_span_heads: bool = False  # and over all heads at once
    norms_follow_rope: bool = False
    normed_values: bool = False  # by a norm without weights
    values_are_keys: bool = False  # before the keys' norm
    interleaved: bool = False  # RoPE turns elements 2i and 2i + 1 together, not i and i + half
    # The output is multiplied by a sigmoid: of rows that follow each head's queries, or of a matrix
    # of its own with a row for each element or for each head.
    gate: Literal["none", "in_query", "by_element", "by_head"] = "none"
    has_sinks: bool = False  # each head has a learnt score that takes weight from the others
    # Queries grow by 1 + temperature * ln(1 + position // temperature_length).
    temperature: float = 0.0
    temperature_length: int = 0
    lends: bool = False  # later layers use its keys and values
    borrows: int | None = None  # the layer whose keys and values it uses

    @classmethod
    def of(cls, config: Config, layer: int | None, **own: Any) -> Self:
        """`own` has the fields that the family works out in its own way."""
        head_width = config.count("head_dim")
        slides = layer is not None and config.layer_types[layer] == SLIDING
        scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", head_width))
        window = config.get("sliding_window") if slides else None
        if window and not config.family.causal:  # the config's spans both sides
            window = window // 2 + 1
        usual: dict[str, Any] = {
            "heads": config.count("num_attention_heads"),
            "kv_heads": config.count("num_key_value_heads"),
            "head_width": head_width,
            "scale": config.number("attention_multiplier", scale),
            "cap": config.optional_number("attn_logit_softcapping"),
            "window": window,
            "rope": config.ropes.get(SLIDING if slides else FULL),
            "causal": config.family.causal,
            "normed_heads": Role.QUERY_NORM in config.family.roles,
            "has_sinks": Role.SINKS in config.family.roles,
        }
        return cls(**usual | own)

    def __post_init__(self) -> None:
        turned = self.rope.width if self.rope else 2
        if self.heads % self.kv_heads or turned % 2 or not 0 < turned <= max(self.head_width, 2):
            raise FormatError(
                f"{self.heads} heads of width {self.head_width} cannot share {self.kv_heads} key "
                "heads with RoPE; mend the model's settings"
            )

    def tensors(self, width: int) -> dict[Role, Weight]:
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        # RoPE turns rows i and i + half of a head together. The other order has them side by side.
        half = self.head_width // 2
        paired = Interleave((half, half), half)
        rows = 2 * queries if self.gate == "in_query" else queries
        gates = queries if self.gate == "by_element" else self.heads
        spanned = (queries, keys) if self.norms_span_heads else (self.head_width,) * 2
        weights = {
            Role.QUERY: Weight((rows, width), "matrix", "in", other_order=paired),
            Role.KEY: Weight((keys, width), "matrix", "in", other_order=paired),
            Role.VALUE: Weight((keys, width), "matrix", "in"),
            Role.ATTENTION_GATE: Weight((gates, width), "matrix", "in"),
            Role.ATTENTION_OUTPUT: Weight((width, queries), "matrix", "out"),
            Role.QUERY_NORM: Weight(spanned[:1], "norm"),
            Role.KEY_NORM: Weight(spanned[1:], "norm"),
            Role.SINKS: Weight((self.heads,), "vector"),
        }
        lacks = {
            Role.VALUE: self.values_are_keys,
            Role.ATTENTION_GATE: self.gate in ("none", "in_query"),
            Role.QUERY_NORM: not self.normed_heads,
            Role.KEY_NORM: not self.normed_heads,
            Role.SINKS: not self.has_sinks,
        } | dict.fromkeys(self.unused_roles(), True)
        return {role: weight for role, weight in weights.items() if not lacks.get(role)}

    def unused_roles(self) -> tuple[Role, ...]:
        return () if self.borrows is None else (Role.KEY, Role.VALUE, Role.KEY_NORM)

    def state(self, width: int) -> Pages | Borrowed:
        if self.borrows is not None:
            return Borrowed(self.borrows)
        return Pages(self.kv_heads, self.head_width, self.head_width, self.window)

    def carried(self, layer: int) -> tuple[object, int] | None:
        """A text without a state, as in calibration, has no pages to borrow from."""
        lender = layer if self.lends else self.borrows
        return None if lender is None else (lender, 2 * self.kv_heads * self.head_width)


def read_windows(keys: Values, architecture: Architecture, layers: int) -> dict[str, Any]:
    """Return the config's entries for the sliding windows that llama.cpp applies."""
    period = architecture.window_period
    if period is None:
        return {"sliding_window": None, "use_sliding_window": False, "layer_types": [FULL] * layers}
    window = keys.count(WINDOW_KEY) if keys.get(WINDOW_KEY) else None
    window = window or architecture.assumes.get("sliding_window")
    if isinstance(keys.get(PATTERN_KEY), list):
        slides = keys.items(PATTERN_KEY, layers)
    else:
        slides = _periodic(keys.count(PATTERN_KEY, period), layers)
    return {
        # transformers wants a window even if no layer slides.
        "sliding_window": window or keys.count("context_length"),
        "layer_types": [SLIDING if window and each else FULL for each in slides],
    }


def window_keys(config: Config) -> dict[str, Any]:
    architecture, window = config.family.gguf, config.get("sliding_window")
    slides = [bool(window) and kind == SLIDING for kind in config.layer_types]
    if architecture.window_period is None:
        return {}
    if architecture.lists_windows:
        return {WINDOW_KEY: window, PATTERN_KEY: slides}
    if not any(slides):  # if llama.cpp would assume a window, the whole context stands in for it
        context = config.count("max_position_embeddings")
        return {WINDOW_KEY: context} if "sliding_window" in architecture.assumes else {}
    period = [*slides, False].index(False) + 1
    usual, own = (_periodic(n, len(slides)) for n in (architecture.window_period, period))
    return {WINDOW_KEY: window} | ({PATTERN_KEY: period} if usual != slides == own else {})


def window_caveat(limit: int) -> str:
    return (
        "llama.cpp does not apply the sliding window as this model does, so the two agree only "
        f"up to {limit} tokens"
    )


def _periodic(period: int, layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(layers)]
