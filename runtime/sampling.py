"""Choosing the next token: what the model's settings ban or penalise, and then a seeded draw."""

import math
import operator
import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..format.errors import FormatError
from ..loader.packed import Floats
from ..models.generation import in_effect
from ..models.values import UnsupportedModelError, Values, raising_if_malformed

_UNAPPLIED = (
    *("guidance_scale", "watermarking_config"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
)

_LACKING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h", "xtc_probability", "mirostat")
# Tokens further below the best than this, in nats, have under 1e-13 of its chance: never drawn.
_REACH = 30.0
_SQUARINGS = 10
_PENALTIES = 1e-20, 1e20  # beyond these, a penalised score may overflow f32


def refuse_settings(keys: Iterable[str], settings: Mapping[str, Any], label: object) -> None:
    for key in filter(in_effect(settings).__contains__, keys):
        raise UnsupportedModelError(
            f"{label}: the runtime does not apply its generation setting '{key}'; to do without, "
            f"convert the model with --set {key}=null"
        )


def check_penalty(penalty: float | None) -> float | None:
    if penalty is not None and not _PENALTIES[0] <= penalty <= _PENALTIES[1]:
        raise ValueError(
            f"repetition_penalty must be above 0 (from {_PENALTIES[0]:g} to {_PENALTIES[1]:g}), "
            f"not {penalty}; 1 switches it off"
        )
    return penalty


def log_probability(logits: Floats, token: int) -> float:
    """Its last digits depend on NumPy's exp, and so on the CPU. No choice rests on it."""
    below = logits - logits.max()
    return float(below[token]) - math.log(np.exp(below, out=below).sum())


class Constraints:
    """One model's settings, checked. `stops` are its stop tokens."""

    def __init__(
        self, settings: Mapping[str, Any], stops: Collection[int], vocabulary: int, label: object
    ) -> None:
        refuse_settings(_UNAPPLIED, settings, label)
        stated = Values(in_effect(settings), f"{label}: generation_config.json")
        self._vocabulary, self._stops = vocabulary, [n for n in stops if 0 <= n < vocabulary]
        self._penalty = np.float32(stated.number("repetition_penalty", 1))
        self._ngram, self._min_length, self._min_new = (
            stated.count(key) if key in stated else 0
            for key in ("no_repeat_ngram_size", "min_length", "min_new_tokens")
        )
        if "min_new_tokens" in settings:
            self._min_length = 0
        with raising_if_malformed(FormatError, stated.what):
            window = int(stated.get("penalty_last_n", -1))
            self._window = window if window >= 0 else math.inf
            self._suppressed, self._suppressed_first, self._first, self._last = (
                self._ids(stated.get(key, []))
                for key in (
                    *("suppress_tokens", "begin_suppress_tokens"),
                    *("forced_bos_token_id", "forced_eos_token_id"),
                )
            )
            self._biases = self._endings(stated.get("sequence_bias", []))
            words = (w for w in stated.get("bad_words_ids", []) if len(w) > 1 or w[0] not in stops)
            self._bans = self._endings((word, -math.inf) for word in words)
            start, growth = stated.get("exponential_decay_length_penalty", (0, 1))
            self._decay = int(start), float(growth)

    def with_penalty(self, penalty: float) -> "Constraints":
        """Return these settings with another repetition penalty, which looks at the whole text."""
        other = copy(self)
        other._penalty, other._window = np.float32(penalty), math.inf
        return other

    def apply(self, logits: Floats, tokens: Sequence[int], new: int, *, is_last: bool) -> Floats:
        """Return the scores that follow `tokens`, of which the last `new` were generated."""
        scores = logits.copy()
        self._add(self._biases, scores, tokens)
        if self._penalty != 1:
            seen = np.array(tokens[int(max(len(tokens) - self._window, 0)) :], np.intp)
            old = scores[seen]
            scores[seen] = np.where(old < 0, old * self._penalty, old / self._penalty)
        if 0 < self._ngram <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), self._ngram)
            scores[ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1]] = -np.inf
        self._add(self._bans, scores, tokens)
        if len(tokens) < self._min_length or new < self._min_new:
            scores[self._stops] = -np.inf
        for forced, applies in ((self._first, len(tokens) == 1), (self._last, is_last)):
            if forced and applies:
                scores[:], scores[forced] = -np.inf, 0
        start, growth = self._decay
        if growth != 1 and new > start:
            ends = [n for n in self._stops if np.isfinite(scores[n])]
            with np.errstate(over="ignore"):
                raised = abs(scores[ends]) * (np.float64(growth) ** (new - start) - 1)
                scores[ends] = np.nan_to_num((scores[ends] + raised).astype(np.float32))
        scores[self._suppressed] = -np.inf
        if new == int(bool(self._first) and len(tokens) - new == 1):  # the first that is not forced
            scores[self._suppressed_first] = -np.inf
        return scores

    def _ids(self, stated: Any) -> list[int]:
        ids = stated if isinstance(stated, list) else [stated]
        if any(type(number) is not int for number in ids):
            raise TypeError(f"{stated!r:.60} are not token ids")
        return [number for number in ids if 0 <= number < self._vocabulary]

    def _endings(self, pairs: Iterable[Any]) -> dict[tuple[int, ...], float]:
        return {tuple(ids): float(bias) for ids, bias in pairs if ids and self._ids(ids) == ids}

    @staticmethod
    def _add(biases: dict[tuple[int, ...], float], scores: Floats, tokens: Sequence[int]) -> None:
        for (*before, token), bias in biases.items():
            if not before or (len(before) < len(tokens) and tokens[-len(before) :] == before):
                scores[token] += bias


class NonFiniteLogitsError(ValueError):
    """The model's output has NaN or infinity in it."""

    def __init__(self) -> None:
        super().__init__(
            "the model's logits are not finite: its activations overflow, or a weight is NaN; "
            "if it is in f16, convert the original with --dtype bf16 or f32"
        )


class Sampler:
    """Applies temperature, top-k, top-p and min-p, in transformers' order.

    A temperature of 0 takes the best token. The model's `settings` stand in for cut-offs that are
    not given.
    """

    def __init__(
        self,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        settings: Mapping[str, Any] | None = None,
        label: object = "the model",
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {temperature}")
        if top_k is not None and operator.index(top_k) < 1:
            raise ValueError(f"top_k must be 1 or more, not {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
        if min_p is not None and not 0 <= min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, not {min_p}")
        own = in_effect(settings) if settings and temperature else {}
        refuse_settings(_LACKING, own, label)
        if own.get("top_k") == -1:  # how vLLM switches it off
            del own["top_k"]
        stated = Values(own, f"{label}: generation_config.json")
        self._temperature = float(temperature)
        self._top_k = top_k or (stated.count("top_k") if "top_k" in stated else None)
        self._top_p = top_p or stated.optional_number("top_p")
        self._min_p = min(stated.optional_number("min_p") or 0, 1) if min_p is None else min_p
        # Python promises that a seed gives the same `random()` in every release; NumPy does not.
        self._random = random.Random(None if seed is None else operator.index(seed) % 2**64)

    def pick(self, scores: NDArray[np.float32]) -> int:
        """Choose a token. One that is banned has minus infinity. `scores` is left as it is."""
        best = int(scores.argmax())
        if scores[best] == -np.inf:
            raise ValueError("the model's generation settings ban every token that could follow")
        if not np.isfinite(scores[best]):  # argmax finds a NaN too
            raise NonFiniteLogitsError
        return self._draw(scores) if self._temperature else best

    def _draw(self, logits: NDArray[np.float32]) -> int:
        """Tokens that tie at the edge of top-k or top-p are all kept, so no sort order matters."""
        best = float(logits.max())
        lowest = max(best - _REACH * self._temperature, float(logits.min()))
        if self._top_k is not None and self._top_k < logits.size:
            lowest = max(lowest, float(np.partition(logits, -self._top_k)[-self._top_k]))
        tokens = np.flatnonzero(logits >= np.float32(lowest))
        weights = _exp((logits[tokens].astype(np.float64) - best) / self._temperature)
        if self._top_p is not None and self._top_p < 1:
            falling = np.sort(weights)[::-1]
            totals = falling.cumsum()
            weights[weights < falling[totals.searchsorted(self._top_p * totals[-1])]] = 0
        weights[weights < self._min_p] = 0  # the best token's weight is 1
        totals = weights.cumsum()  # adds in order, unlike `sum`, whose order depends on the CPU
        return int(tokens[totals.searchsorted((1 - self._random.random()) * totals[-1])])


def _exp(exponents: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return e^x for x from -30 to 0 by + and * alone, since NumPy's exp differs between CPUs.

    It squares a short series for e^(x / 1024) ten times. The relative error is under 4e-5.
    """
    small = exponents / 2**_SQUARINGS
    result: NDArray[np.float64] = 1 + small * (1 + small * (1 / 2 + small * (1 / 6)))
    for _ in range(_SQUARINGS):
        result *= result
    return result
