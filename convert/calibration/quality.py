"""How close a changed model's predictions are to the original's."""

from collections.abc import Callable, Sequence

import numpy as np

from ...loader.packed import Floats
from ...runtime.network import Network
from ..reports.divergence import Closeness, divergence

_ROWS = 128  # of logits at a time


def closeness(
    original: Network,
    expected: Floats,
    others: Sequence[tuple[Network, Floats]],
    advance: Callable[[float], object] = lambda _: None,
) -> list[Closeness]:
    """Compare the last layer's outputs, each through its own network's head."""
    tokens = len(expected)
    sums = np.zeros((len(others), 2))
    for start in range(0, tokens, _ROWS):
        rows = slice(start, start + _ROWS)
        logits = original.logits(expected[rows])
        for total, (network, hidden) in zip(sums, others, strict=True):
            found = divergence(logits, network.logits(hidden[rows]))
            total += found.kl.sum(), found.agrees.sum()
            advance(len(logits) / tokens)
    return [Closeness(tokens, kl, agreed) for kl, agreed in (sums / tokens).tolist()]
