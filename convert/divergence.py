"""How far one model's predictions are from another's."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..loader.packed import Floats

Doubles = NDArray[np.float64]


class Divergence(NamedTuple):
    """Each member has a value for each row of logits."""

    kl: Doubles  # of B's predictions from A's, in nats
    agrees: NDArray[np.bool_]  # both favour the same token
    log_total_a: Doubles  # a logit minus this is a log-probability
    log_total_b: Doubles


@dataclass(frozen=True)
class Closeness:
    """The means of a `Divergence` from the original model over a text.

    An embedder or a reranker predicts no tokens, so those are NaN, and its vectors are compared.
    """

    tokens: int
    kl_divergence: float  # nats
    top1_agreement: float  # from 0 to 1
    cosine: float | None = None  # of the texts' vectors; a reranker's are those that it scores
    score_error: float | None = None  # the mean distance of a reranker's scores

    @property
    def loss(self) -> float:
        return self.kl_divergence if self.cosine is None else 1 - self.cosine

    def __str__(self) -> str:
        if self.cosine is None:
            return (
                f"KL divergence {self.kl_divergence:.4g}, top-1 agreement {self.top1_agreement:.1%}"
            )
        scores = "" if self.score_error is None else f", scores off by {self.score_error:.3g}"
        return f"cosine to the original's vectors {self.cosine:.6f}{scores}"


def divergence(a: Floats, b: Floats) -> Divergence:
    """Compare two models' logits, each of shape (rows, vocabulary)."""
    with np.errstate(all="ignore"):  # logits that are not finite give NaN
        rows = np.array([_compare_row(*pair) for pair in zip(a, b, strict=True)]).reshape(-1, 3)
    return Divergence(rows[:, 0], a.argmax(-1) == b.argmax(-1), rows[:, 1], rows[:, 2])


def _compare_row(a: Floats, b: Floats) -> tuple[float, float, float]:
    """One row stays in the CPU's cache. Sums are in doubles, so that a small KL is not noise."""
    best_a, best_b = a.max(), b.max()
    a, b = a - best_a, b - best_b
    weights = np.exp(a)
    total_a, total_b = weights.sum(dtype=np.float64), np.exp(b).sum(dtype=np.float64)
    gaps = np.where(weights == 0, 0, weights * (a - b))
    kl = gaps.sum(dtype=np.float64) / total_a + np.log(total_b / total_a)
    return np.maximum(kl, 0), best_a + np.log(total_a), best_b + np.log(total_b)
