"""Choosing the next token from logits. A seed gives the same tokens on every machine."""

import math
import operator
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..models.generation import in_effect
from ..models.values import Values
from .constraints import refuse_settings

_LACKING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h", "xtc_probability", "mirostat")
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
        own = in_effect(settings) if settings and temperature else {}
        refuse_settings(_LACKING, own, label)
        if own.get("top_k") == -1:  # how vLLM switches it off
            del own["top_k"]
        stated = Values(own, f"{label}: generation_config.json")
        self._temperature = float(temperature)
        self._top_k = top_k or (stated.count("top_k") if "top_k" in stated else None)
        self._top_p = top_p or stated.optional_number("top_p")
        self._min_p = min(stated.optional_number("min_p") or 0, 1)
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
    """Give e^x for x from -30 to 0 by + and * alone, since NumPy's exp differs between CPUs.

    It squares a short series for e^(x / 1024) ten times. The relative error is under 4e-5.
    """
    small = exponents / 2**_SQUARINGS
    result: NDArray[np.float64] = 1 + small * (1 + small * (1 / 2 + small * (1 / 6)))
    for _ in range(_SQUARINGS):
        result *= result
    return result
