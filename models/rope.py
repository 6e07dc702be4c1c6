"""Rotary position embeddings (RoPE), and the ways in which they are stretched for long texts.

The arithmetic is decimal, since libm's pow and log differ in the last bit between machines.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from decimal import Context, Decimal, localcontext
from typing import Any

from .values import UnsupportedModelError, Values

KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
ORIGINAL_CONTEXT, PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
# GGUF holds f32, and llama.cpp's converter computes in it, which costs a few of the last bits.
TOLERANCE = 1e-5
LLAMA3_DIVISORS = "rope_freqs.weight"
SHORT_DIVISORS, LONG_DIVISORS = "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (LLAMA3_DIVISORS, SHORT_DIVISORS, LONG_DIVISORS)
YARN_STRENGTH_KEY = "rope.scaling.yarn_log_multiplier"
_YARN_TURNS = (1.0, 32.0)
_LLAMA3_TURNS = (1.0, 4.0)
_LLAMA3_CONTEXTS = (8192, *(1 << power for power in range(3, 21)))  # Meta's own comes first
_STILL = 1e30  # GGUF's divisor for a pair that does not turn
_TURN = Decimal("6.283185307179586476925286766559")


@dataclass(frozen=True)
class Rope:
    """At position p, pair i of a head turns by p * frequencies()[i] and grows by `magnitude`."""

    base: float
    width: int  # how many of a head's values turn; any after them stay as they are
    kind: str = "default"  # one of KINDS
    factor: float = 1.0  # linear, llama3 and yarn: how much the slowest waves are stretched
    original_context: int = 0  # llama3, yarn and longrope: the length before stretching
    # llama3 and yarn: a wave with fewer turns in the original context than the first of these
    # is stretched fully, one with more than the second not at all, and those between partly.
    turns: tuple[float, float] = (0.0, 0.0)
    truncate: bool = True  # yarn: the blend starts and ends at whole pairs
    magnitude: float = 1.0
    short_divisors: tuple[float, ...] = ()  # longrope: for texts within the original context
    long_divisors: tuple[float, ...] = ()  # and for every position of longer ones
    turning_pairs: int = 0  # proportional: the later pairs stay as they are

    def frequencies(self, *, long: bool = False) -> list[float]:
        """Return each pair's radians a position. `long` is for a text beyond `original_context`."""
        with _precisely():
            pairs = zip(self._unstretched(), self.divisors(long=long), strict=True)
            return [float(frequency / Decimal(divisor)) for frequency, divisor in pairs]

    def divisors(self, *, long: bool = False) -> tuple[float, ...]:
        """Return what each pair's frequency is divided by."""
        if self.kind == "longrope":
            return self.long_divisors if long else self.short_divisors
        if self.kind == "proportional":
            return (self.factor,) * self.turning_pairs + (_STILL,) * (
                self.width // 2 - self.turning_pairs
            )
        if self.kind in ("default", "linear"):
            return (self.factor,) * (self.width // 2)
        with _precisely():
            shares = self._kept_by_llama3() if self.kind == "llama3" else self._kept_by_yarn()
            kept = [min(max(float(share), 0.0), 1.0) for share in shares]
        return tuple(1 / ((1 - share) / self.factor + share) for share in kept)

    def turns_like(self, other: "Rope") -> bool:
        """Whether the two do the same, however they are described."""
        if self.width != other.width:
            return False
        pairs = zip(self._effect(), other._effect(), strict=True)
        return all(math.isclose(mine, theirs, rel_tol=TOLERANCE) for mine, theirs in pairs)

    def _effect(self) -> tuple[float, ...]:
        switch = self.original_context if self.short_divisors != self.long_divisors else 0
        return self.base, self.magnitude, switch, *self.divisors(), *self.divisors(long=True)

    def _unstretched(self) -> list[Decimal]:
        ratio = (-2 * Decimal(self.base).ln() / self.width).exp()
        return [ratio**pair for pair in range(self.width // 2)]

    def _kept_by_llama3(self) -> Iterator[Decimal]:
        few, many = map(Decimal, self.turns)
        for frequency in self._unstretched():
            yield (self.original_context * frequency / _TURN - few) / (many - few)

    def _kept_by_yarn(self) -> Iterator[Decimal]:
        per_pair = 2 * Decimal(self.base).ln() / self.width
        last, first = (
            (self.original_context / (Decimal(turns) * _TURN)).ln() / per_pair
            for turns in self.turns
        )
        if self.truncate:
            first, last = Decimal(math.floor(first)), Decimal(math.ceil(last))
        first, last = max(first, Decimal(0)), min(last, Decimal(self.width - 1))
        span = last - first or Decimal("0.001")  # transformers' stand-in for a blend of no width
        return (1 - (pair - first) / span for pair in range(self.width // 2))


def _precisely() -> AbstractContextManager[Context]:
    return localcontext(Context(prec=30))


def _log(value: float) -> float:
    with _precisely():
        return float(Decimal(value).ln())


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 0.1 * strength * _log(factor) + 1 if factor > 1 else 1.0


def rope_from_config(stated: Values, width: int, context: int) -> Rope:
    """Read a config's `rope_parameters`, with the keys that may stand outside it filled in."""
    kind = stated.get("rope_type") or stated.get("type") or "default"
    if kind == "dynamic" and stated.get("alpha") is None:
        kind = "default"  # it changes nothing within the context length, which nothing exceeds
    if kind not in KINDS:
        raise UnsupportedModelError(
            f"RoPE scaling of type '{kind!s:.40}' is not supported, only {', '.join(KINDS[1:])}"
        )
    rope = Rope(stated.number("rope_theta"), width, kind)
    if rope.base <= 1:
        raise stated.wrong("rope_theta", "a number above 1")
    if kind == "default":
        return rope
    if kind == "proportional":
        pairs = int(stated.number(PARTIAL, 1) * width // 2)
        return replace(rope, factor=stated.number("factor", 1), turning_pairs=pairs)
    if kind == "linear":
        return replace(rope, factor=stated.number("factor"))
    original = stated.count(ORIGINAL_CONTEXT, context)
    rope = replace(rope, original_context=original)
    if kind == "llama3":
        turns = stated.number("low_freq_factor"), stated.number("high_freq_factor")
        if turns[0] >= turns[1]:
            raise stated.wrong("low_freq_factor", "less than 'high_freq_factor'")
        return replace(rope, factor=stated.number("factor"), turns=turns)
    factor = stated.number("factor", context / original)
    if kind == "longrope":
        usual = math.sqrt(1 + _log(factor) / _log(max(original, 2))) if factor > 1 else 1.0
        return replace(
            rope,
            magnitude=stated.number("attention_factor", usual),
            short_divisors=stated.numbers("short_factor", width // 2),
            long_divisors=stated.numbers("long_factor", width // 2),
        )
    usual = yarn_magnitude(factor)
    if stated.get("mscale") and stated.get("mscale_all_dim"):
        usual = yarn_magnitude(factor, stated.number("mscale"))
        usual /= yarn_magnitude(factor, stated.number("mscale_all_dim"))
    return replace(
        rope,
        factor=factor,
        turns=(stated.number("beta_slow", 1), stated.number("beta_fast", 32)),
        truncate=bool(stated.table.get("truncate", True)),
        magnitude=stated.number("attention_factor", usual),
    )


def scaling_for_config(rope: Rope, context: int) -> dict[str, Any] | None:
    """Return `rope_scaling`, the spelling that both transformers 4 and 5 read."""
    if rope.kind == "default":
        return None
    scaling: dict[str, Any] = {"rope_type": rope.kind, "factor": rope.factor}
    if rope.kind == "proportional":
        return scaling | {PARTIAL: share_of(2 * rope.turning_pairs, rope.width)}
    if rope.kind != "linear":
        scaling[ORIGINAL_CONTEXT] = rope.original_context
    if rope.kind == "llama3":
        scaling["low_freq_factor"], scaling["high_freq_factor"] = rope.turns
    elif rope.kind == "yarn":
        scaling["beta_slow"], scaling["beta_fast"] = rope.turns
        if not rope.truncate:
            scaling["truncate"] = False
        if rope.magnitude != yarn_magnitude(rope.factor):
            scaling["attention_factor"] = rope.magnitude
    elif rope.kind == "longrope":
        scaling |= {
            "factor": max(context / rope.original_context, 1.0),
            "attention_factor": rope.magnitude,
            "short_factor": list(rope.short_divisors),
            "long_factor": list(rope.long_divisors),
        }
    return scaling


def rope_from_gguf(rope: Rope, stated: Values, divisors: Values, family: object) -> Rope:
    """Stretch a plain RoPE as an architecture's keys and the tensors of divisors say."""
    if rope.base <= 1:
        raise stated.wrong("rope.freq_base", "a number above 1")
    kind = stated.get("rope.scaling.type", "linear")
    factor = stated.optional_number("rope.scaling.factor")
    factor = factor or stated.optional_number("rope.scale_linear") or 1.0  # its name in 2023
    context = stated.count("context_length")
    original = stated.count("rope.scaling.original_context_length", context)
    magnitude = stated.number("rope.scaling.attn_factor", 1)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise stated.unsupported("rope.scaling.type", family, kind)
    if kind == "none":
        factor = 1.0
    if divisors.table:
        if factor != 1:
            raise stated.unsupported("rope.scaling.factor", family, factor)
        names = [LLAMA3_DIVISORS] * 2 if LLAMA3_DIVISORS in divisors else ROPE_TENSORS[1:]
        short, long = (divisors.numbers(name, rope.width // 2) for name in names)
        rope = replace(rope, kind="longrope", original_context=original, magnitude=magnitude)
        rope = replace(rope, short_divisors=short, long_divisors=long)
        return _by_formula(rope) if short == long and magnitude == 1 else rope
    if kind == "yarn":
        magnitude *= stated.number("rope.scaling.yarn_attn_factor", yarn_magnitude(factor))
        rope = replace(rope, kind=kind, factor=factor, original_context=original)
        turns = [
            stated.number(f"rope.scaling.yarn_beta_{speed}", usual)
            for speed, usual in zip(("slow", "fast"), _YARN_TURNS, strict=True)
        ]
        truncate = bool(stated.get("rope.scaling.yarn_truncate", True))
        return replace(rope, turns=(turns[0], turns[1]), truncate=truncate, magnitude=magnitude)
    if magnitude != 1:
        raise stated.unsupported("rope.scaling.attn_factor", family, magnitude)
    return rope if factor == 1 else replace(rope, kind="linear", factor=factor)


def _by_formula(rope: Rope) -> Rope:
    """GGUF keeps only the divisors. Return the parameters that yield them, if any do."""
    stated = rope.short_divisors
    if set(stated) == {1}:
        return Rope(rope.base, rope.width)
    pairs = sum(divisor < _STILL / 2 for divisor in stated)
    proportional = Rope(rope.base, rope.width, "proportional", stated[0], turning_pairs=pairs)
    if pairs < len(stated) and proportional.turns_like(rope):
        return proportional
    for context in _LLAMA3_CONTEXTS:
        llama3 = Rope(rope.base, rope.width, "llama3", max(stated), context, _LLAMA3_TURNS)
        if llama3.turns_like(rope):
            return llama3
    return rope


def rope_for_gguf(
    rope: Rope, as_tensors: Collection[str]
) -> tuple[dict[str, Any], dict[str, Sequence[float]]]:
    """Return keys and, if the kind of RoPE is one of `as_tensors`, its divisors."""
    keys: dict[str, Any] = {"rope.dimension_count": rope.width, "rope.freq_base": rope.base}
    if rope.kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": rope.factor}
    if rope.kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope.original_context
    if rope.kind == "yarn" and rope.magnitude != yarn_magnitude(rope.factor):
        keys["rope.scaling.attn_factor"] = rope.magnitude / yarn_magnitude(rope.factor)
    if rope.kind == "default" and "proportional" in as_tensors:  # llama.cpp insists on the tensor
        return keys, {LLAMA3_DIVISORS: rope.divisors()}
    if rope.kind not in as_tensors:
        return keys, {}
    if rope.kind != "longrope":
        return keys, {LLAMA3_DIVISORS: rope.divisors()}
    keys |= {"rope.scaling.type": "longrope", "rope.scaling.attn_factor": rope.magnitude}
    return keys, {LONG_DIVISORS: rope.long_divisors, SHORT_DIVISORS: rope.short_divisors}


def share_of(part: int, whole: int) -> float:
    """Return a fraction that still yields `part` when transformers multiplies and rounds down."""
    share = part / whole
    return share if int(whole * share) == part else math.nextafter(share, 1)
