"""What every input format is read into: lazy tensors and what travels with them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..format.dtypes import DType
from ..format.inputs import InputFile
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


@dataclass
class Source:
    path: Path
    format: str  # for people: "PyTorch zip", "GGUF", …
    files: list[InputFile]  # every file that it was read from
    tensors: dict[str, Tensor]
    metadata: dict[str, Any] = field(default_factory=dict)  # JSON
    assets: dict[str, bytes] = field(default_factory=dict)  # file name: content
    left_out: list[str] = field(default_factory=list)  # e.g. "optimizer (12 tensors)"
    warnings: list[str] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)  # why it is only a piece of a model
    adapter_beside: Path | None = None  # the folder of one that transformers would apply
    notices: list[str] = field(default_factory=list)  # what a step did, for the summary
    model_card: bytes = b""  # README.md, from which the name and licence are taken
    hub_name: str | None = None  # "org/name", if it came from the hub
    hub_revision: str | None = None  # the commit that was downloaded
    dtype: str | None = None  # the type that the file announces, if it does
    # Integrity checks other than the regions' CRCs; run before any tensor is read.
    verify: Callable[[], None] = lambda: None
