"""Choosing the next token from logits. A seed gives the same tokens on every machine."""

import math
import operator
import random
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

# Tokens further below the best than this, in nats, have under 1e-13 of its chance: never drawn.
_REACH = 30.0
_SQUARINGS = 10


class NonFiniteLogitsError(ValueError):
    """The model's output has NaN or infinity in it."""

    def __init__(self) -> None:
        super().__init__(
            "the model's logits are not finite: its activations overflow, or a weight is NaN; "
            "if it is in f16, convert the original with --dtype bf16 or f32"
        )


class Sampler:
    """Applies the repetition penalty, temperature, top-k and top-p, in transformers' order.

    `history` is the tokens so far, the prompt included. A temperature of 0 takes the best token.
    """

    def __init__(
        self,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        history: Iterable[int] = (),
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {temperature}")
        if top_k is not None and operator.index(top_k) < 1:
            raise ValueError(f"top_k must be 1 or more, not {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
        if not 0 < repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty must be above 0, not {repetition_penalty}")
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, top_p
        self._penalty = np.float32(repetition_penalty)
        self._seen = set(history)
        # Python promises that a seed gives the same `random()` in every release; NumPy does not.
        self._random = random.Random(None if seed is None else operator.index(seed) % 2**64)

    def pick(self, logits: NDArray[np.float32]) -> int:
        """Choose a token and add it to the history. `logits` is left as it is."""
        if not np.isfinite(logits).all():
            raise NonFiniteLogitsError
        if self._penalty != 1 and self._seen:
            logits, seen = logits.copy(), np.fromiter(self._seen, np.intp, len(self._seen))
            old = logits[seen]
            logits[seen] = np.where(old < 0, old * self._penalty, old / self._penalty)
        token = self._draw(logits) if self._temperature else int(logits.argmax())
        self._seen.add(token)
        return token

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
        totals = weights.cumsum()  # adds in order, unlike `sum`, whose order depends on the CPU
        return int(tokens[totals.searchsorted((1 - self._random.random()) * totals[-1])])


def _exp(exponents: NDArray[np.float64]) -> NDArray[np.float64]:
    """Give e^x for x from -30 to 0 by + and * alone, since NumPy's exp differs between CPUs.

    It squares a short series for e^(x / 1024) ten times. The relative error is under 4e-5.
    """
    small = exponents / 2**_SQUARINGS
    result: NDArray[np.float64] = 1 + small * (1 + small * (1 / 2 + small * (1 / 6)))
    for _ in range(_SQUARINGS):
        result *= result
    return result
