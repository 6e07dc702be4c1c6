"""Recognising an output head that block types damage, as they do GPT-2's.

Its final norm multiplies a few features by far more than the rest. The head's rounding errors in
those columns, and the rounding of the activations beside them, then swamp the logits.
"""

import numpy as np

from ...format.dtypes import F32
from ..retyping import cast
from ..source import Source
from ..steps.peeking import pieces

# The largest gain over the median one: 14 in GPT-2, and under 3 in SmolLM2 and Granite.
_FRAGILE_RATIO = 8


def has_fragile_head(source: Source) -> bool:
    """Read the gains of a final LayerNorm. An RMS norm, which has no bias, is not suspected."""
    norms = (source.tensors[name] for name in source.roles.final_layer_norms)
    vectors = (n for n in norms if n.dtype.is_float and len(n.shape) == 1 and n.nbytes)
    gains = (np.abs(np.concatenate(list(pieces(cast(norm, F32).array)))) for norm in vectors)
    return any(each.max() > _FRAGILE_RATIO * np.median(each) for each in gains)
