"""The two orders of a query or key projection's rows.

Rotary embeddings turn pairs of a head's outputs. Meta and GGUF keep a pair side by side; Hugging
Face puts every pair's first member in the head's first half. With 8 rows a head, Hugging Face
holds Meta's rows 0 2 4 6 1 3 5 7.
"""

from dataclasses import dataclass, replace

import numpy as np

from ...format.boxes import Box
from ...format.dtypes import Array
from ..quantizing.retyping import as_floats
from ..tensors import Tensor
from .inputs import Reader
from .lazy import Derived


def interleave_rows(tensor: Tensor, heads: int) -> Tensor:
    """Take a weight or bias from Hugging Face's order to that of Meta and GGUF."""
    return _reorder(tensor, heads, interleave=True)


def deinterleave_rows(tensor: Tensor, heads: int) -> Tensor:
    """Take a weight or bias from the order of Meta and GGUF to Hugging Face's."""
    return _reorder(tensor, heads, interleave=False)


def _reorder(tensor: Tensor, heads: int, *, interleave: bool) -> Tensor:
    shape = tensor.model_shape
    if not shape or heads < 1 or shape[0] % (2 * heads):
        raise ValueError(f"shape {shape} does not divide into {heads} heads of whole pairs")
    if tensor.transposed or len(shape) == 1:
        tensor = as_floats(tensor)  # its blocks would run across the rows that move
    return replace(tensor, array=_Reordered(tensor.array, shape[0] // heads, interleave))


@dataclass(frozen=True)
class _Reordered(Derived):
    head_rows: int
    interleave: bool

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        origins = self._origins(np.arange(box[0].start, box[0].stop))
        # Whole heads come from one run of rows. Part of a head comes from a run in each half, or
        # from every other row; reading only those keeps memory in proportion to the box.
        ascending = np.sort(origins)
        for run in np.split(ascending, np.flatnonzero(np.diff(ascending) > 2) + 1):
            start, stop = int(run[0]), int(run[-1]) + 1
            rows = self.inner.read((slice(start, stop), *box[1:]), reader)
            inside = (start <= origins) & (origins < stop)
            out[inside] = rows[origins[inside] - start]

    def _origins(self, rows: Array) -> Array:
        half, within = self.head_rows // 2, rows % self.head_rows
        if self.interleave:
            pair, member = np.divmod(within, 2)
            return np.asarray(rows - within + member * half + pair)
        member, pair = np.divmod(within, half)
        return np.asarray(rows - within + 2 * pair + member)
