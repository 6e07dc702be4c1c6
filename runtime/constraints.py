"""What a model's generation settings ban, force and penalise, applied as transformers does."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..format.errors import FormatError
from ..loader.packed import Floats
from ..models.errors import UnsupportedModelError
from ..models.generation import in_effect
from ..models.malformed import raising_if_malformed
from ..models.values import Values

_LACKING = (
    *("guidance_scale", "watermarking_config"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
)


def refuse_settings(keys: Iterable[str], settings: Mapping[str, Any], label: object) -> None:
    for key in filter(in_effect(settings).__contains__, keys):
        raise UnsupportedModelError(
            f"{label}: the runtime does not apply its generation setting '{key}'; to do without, "
            f"convert the model with --set {key}=null"
        )


class Constraints:
    """One model's settings, checked. `stops` are its stop tokens."""

    def __init__(
        self, settings: Mapping[str, Any], stops: Collection[int], vocabulary: int, label: object
    ) -> None:
        refuse_settings(_LACKING, settings, label)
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
