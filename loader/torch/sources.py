"""What can stand behind a lazy weight."""

import numpy as np
import torch
from torch import Tensor

from ... import native
from ...format.dtypes import Array
from ...format.errors import printable
from ..packed import PackedTensor
from .lazy import LazyWeight, Source, dense, linear
from .threads import share_torch_threads

_FLOAT32 = np.dtype(np.float32)


def as_floats(tensor: Tensor) -> Array:
    """Give contiguous float32 for the kernels. Asking first would cost as much as the view."""
    try:
        values = tensor.numpy()
        if values.dtype is _FLOAT32 and values.flags.c_contiguous:
            return values
    except (RuntimeError, TypeError):  # it has a gradient, a lazy sign or a type that numpy lacks
        pass
    return tensor.float().contiguous().numpy(force=True)


class Packed(Source):
    def __init__(self, name: str, packed: PackedTensor) -> None:
        self.name, self.shape, self.packed = name, packed.shape, packed
        self.packed_types = frozenset([packed.dtype])
        share_torch_threads()

    def __reduce__(self) -> tuple[type["Packed"], tuple[str, PackedTensor]]:
        return Packed, (self.name, self.packed)  # the receiving process shares its threads too

    def dense(self) -> Tensor:
        return torch.from_numpy(self.packed.dequantize())

    def rows(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self.packed.rows(ids.numpy()))

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype is not torch.float32:
            if not x.is_floating_point():
                raise TypeError(f"'{printable(self.name)}' multiplies floats, not {x.dtype}")
            return self.multiply(x.float(), bias).to(x.dtype)
        matrix = self.packed._matrix or self.packed._prepare()
        outputs, inputs = self.shape
        values = as_floats(x)
        if values.shape[-1:] != (inputs,):
            raise RuntimeError(
                f"'{printable(self.name)}' takes (…, {inputs}), not shape {values.shape}"
            )
        addend = None if bias is None else as_floats(bias)
        # torch's memory, not numpy's: some of torch's results depend on an operand's alignment.
        out = x.new_empty(*values.shape[:-1], outputs)
        native.matmul(values, matrix, addend, out.numpy(), torch.get_num_threads())
        return out


class ReorderedRows(Source):
    """`matrix[order]`, got by reordering each product, so that the matrix is never copied."""

    def __init__(self, name: str, matrix: Tensor, order: Tensor) -> None:
        self.name, self.shape = name, tuple(matrix.shape)
        self._matrix, self._order = matrix, order
        self.packed_types = frozenset()
        if isinstance(matrix, LazyWeight):
            self.packed_types = matrix.source.packed_types

    def dense(self) -> Tensor:
        return dense(self._matrix)[self._order]

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        product = linear(x, self._matrix.to(x.dtype))[..., self._order]
        return product if bias is None else product + bias
