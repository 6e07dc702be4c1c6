"""The few tokens whose hidden state is huge, and which need far more exact products than the rest.

Most models turn a text's first token, and some also its first delimiter, into an attention sink.
All later tokens attend to it, and the last layers cancel it again, which magnifies every error. Its
inputs to a matrix point nearly the same way in any text, so favouring them costs the rest little.
"""

import numpy as np

from ...format.dtypes import Array
from ...loader.packed import Floats

_TIMES_THE_MEDIAN = 5  # SmolLM2's first token is up to 200 times as long, and few others 3 times


def find_sinks(hidden: Floats) -> Array:
    """Give a bool for each row of the residual stream."""
    lengths = np.sqrt(np.einsum("ij,ij->i", hidden, hidden, dtype=np.float64))
    return np.asarray(lengths > _TIMES_THE_MEDIAN * np.median(lengths))
