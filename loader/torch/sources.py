"""What can stand behind a lazy weight."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import native
from ...format.dtypes import Array
from ...format.errors import printable
from ..packed import PackedTensor, kernel_matrix
from .lazy import LazyWeight, Source, dense, linear
from .threads import kernel_threads, share_torch_threads

_FLOAT32 = np.dtype(np.float32)


def as_floats(tensor: Tensor) -> Array:
    """Return contiguous float32 for the kernels. Asking first would cost as much as the view."""
    try:
        values = tensor.numpy()
        if values.dtype is _FLOAT32 and values.flags.c_contiguous:
            return values
    except (RuntimeError, TypeError):  # it has a gradient, a lazy sign or a type that numpy lacks
        pass
    return tensor.float().contiguous().numpy(force=True)


class _OnKernels(Source):
    """A matrix that the kernels multiply where it lies."""

    def __init__(self, name: str, stored: Any) -> None:
        self.name, self.shape, self._stored = name, stored.shape, stored
        self._matrix: native.Matrix | None = None
        share_torch_threads()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self._stored)  # the receiving process shares its threads too

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype is not torch.float32:
            if not x.is_floating_point():
                raise TypeError(f"'{printable(self.name)}' multiplies floats, not {x.dtype}")
            return self.multiply(x.float(), bias).to(x.dtype)
        if self._matrix is None:
            self._matrix = kernel_matrix(self._stored, fused=True)
        outputs, inputs = self.shape
        values = as_floats(x)
        if values.shape[-1:] != (inputs,):
            raise RuntimeError(
                f"'{printable(self.name)}' takes (…, {inputs}), not shape {values.shape}"
            )
        addend = None if bias is None else as_floats(bias)
        # torch's memory, not numpy's: some of torch's results depend on an operand's alignment.
        out = x.new_empty(*values.shape[:-1], outputs)
        native.matmul(values, self._matrix, addend, out.numpy(), kernel_threads())
        return out


class Packed(_OnKernels):
    def __init__(self, name: str, packed: PackedTensor) -> None:
        super().__init__(name, packed)
        self.packed, self.packed_types = packed, frozenset([packed.dtype])

    def dense(self) -> Tensor:
        return torch.from_numpy(self.packed.dequantize())

    def rows(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self.packed.rows(ids.numpy()))


class HalfFloats(_OnKernels):
    """A float16 or bfloat16 matrix in a model that computes in float32."""

    def dense(self) -> Tensor:
        return torch.from_numpy(self._stored.astype(np.float32))

    def rows(self, ids: Tensor) -> Tensor:
        if ids.numel() and ids.min() < 0:  # numpy would count from the end
            raise IndexError(f"'{printable(self.name)}' has no row {int(ids.min())}")
        return torch.from_numpy(self._stored[ids.numpy()].astype(np.float32))


class SelectedRows(Source):
    """`matrix[rows]`, got by selecting from each product, so that the matrix is never copied."""

    def __init__(self, name: str, matrix: Tensor, rows: Tensor) -> None:
        self.name, self.shape = name, (len(rows), matrix.shape[1])
        self._matrix, self._order = matrix, rows
        self.packed_types = _packed_types([matrix])

    def dense(self) -> Tensor:
        return dense(self._matrix)[self._order]

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        product = linear(x, self._matrix.to(x.dtype))[..., self._order]
        return product if bias is None else product + bias


class SelectedColumns(SelectedRows):
    """`matrix[:, order]`, got by putting each input back in the matrix's own order."""

    def __init__(self, name: str, matrix: Tensor, order: Tensor) -> None:
        super().__init__(name, matrix, order)
        self.shape = (len(matrix), len(order))

    def dense(self) -> Tensor:
        return dense(self._matrix)[:, self._order]

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x[..., self._order.argsort()], self._matrix.to(x.dtype), bias)


class JoinedRows(Source):
    """`torch.cat(matrices)`, got by joining their products."""

    def __init__(self, name: str, matrices: list[Tensor]) -> None:
        self.name, self.shape = name, (sum(map(len, matrices)), matrices[0].shape[1])
        self._matrices = matrices
        self.packed_types = _packed_types(matrices)

    def dense(self) -> Tensor:
        return torch.cat(list(map(dense, self._matrices)))

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        product = torch.cat([linear(x, matrix.to(x.dtype)) for matrix in self._matrices], dim=-1)
        return product if bias is None else product + bias


def _packed_types(matrices: list[Tensor]) -> frozenset[str]:
    lazy = (matrix for matrix in matrices if isinstance(matrix, LazyWeight))
    return frozenset(name for matrix in lazy for name in matrix.source.packed_types)
