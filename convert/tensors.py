"""What every input format is read into: lazy tensors and what travels with them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..format.dtypes import DType
from .arrays.lazy import LazyArray, swap_last_two


def element_dtype(dtype: DType) -> np.dtype[Any]:
    """Give the dtype of a Tensor's array: for block types, one whole block as GGUF stores it."""
    if dtype.has_blocks:
        return np.dtype(f"V{dtype.block_bytes}")
    return dtype.array_dtype


@dataclass(frozen=True)
class Tensor:
    """Equal tensors are tied. Quantised ones are (…, outputs, inputs) and untiled."""

    dtype: DType
    array: LazyArray  # of element_dtype(dtype), so for block types the last axis counts blocks
    transposed: bool = False  # packed only: the model has the last two axes the other way round
    multiplier: float = 0.0  # intgemm types: integer = real value * multiplier
    activation_multiplier: float = 0.0  # Alpha types

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.array.shape
        return (*shape[:-1], shape[-1] * self.dtype.block_elements) if shape else ()

    @property
    def model_shape(self) -> tuple[int, ...]:
        """The shape that the model's own code expects."""
        return swap_last_two(self.shape) if self.transposed else self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.array.shape) * self.dtype.block_bytes
