"""Recognising an output head that block types damage, as they do GPT-2's.

Its final norm multiplies a few features by far more than the rest. The head's rounding errors in
those columns, and the rounding of the activations beside them, then swamp the logits.
"""

import re
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ...format.dtypes import F32
from ..arrays.inputs import Reader
from ..running.inflating import inflate
from ..tensors import Source, Tensor
from .retyping import cast

_FINAL_NORM = re.compile(r"(\D*\.)?(ln_f|final_layer_?norm|output_norm|layer_norm|norm)\.weight")
# The largest gain over the median one: 14 in GPT-2, and under 3 in SmolLM2 and Granite.
_FRAGILE_RATIO = 8


def has_fragile_head(source: Source) -> bool:
    """Read the gains of a final LayerNorm. An RMS norm, which has no bias, is not suspected."""
    return any(
        _has_outliers(tensor)
        for name, tensor in source.tensors.items()
        if _FINAL_NORM.fullmatch(name)
        and name.removesuffix("weight") + "bias" in source.tensors
        and tensor.dtype.is_float
        and len(tensor.shape) == 1
        and tensor.nbytes
    )


def _has_outliers(norm: Tensor) -> bool:
    array = cast(norm, F32).array
    with ExitStack() as stack:
        inflated = None
        if compressed := [region for region in array.regions() if region.compressed]:
            inflated = inflate(compressed, Path(stack.enter_context(TemporaryDirectory()), "norm"))
        gains = np.abs(array.read_flat(0, norm.shape[0], stack.enter_context(Reader(inflated))))
    return bool(gains.max() > _FRAGILE_RATIO * np.median(gains))
