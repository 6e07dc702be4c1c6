"""A model's tensors by their roles, as the records that the C forward pass reads."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .. import native
from ..format.dtypes import Array
from ..loader.multiply import kernel_matrix
from ..loader.packed import Floats, PackedTensor
from ..models.binding import Binding
from ..models.errors import UnsupportedModelError
from ..models.roles import Role, Slot
from ..native.runtime import Linear, Norm, Projection

Tensor = Array | PackedTensor
Tensors = Mapping[str, Tensor]


class Inputs(NamedTuple):
    """The matrices that multiply one input."""

    names: tuple[str, ...]
    expert: int | None
    width: int


def original_shape(tensor: Tensor) -> tuple[int, ...]:
    """Give the shape that the model's own code has, however the tensor is packed."""
    if isinstance(tensor, PackedTensor) and tensor.transposed:
        return (*tensor.shape[:-2], tensor.shape[-1], tensor.shape[-2])
    return tensor.shape


def as_floats(tensor: Tensor) -> Floats:
    """Give float32 weights in their original shape."""
    if not isinstance(tensor, PackedTensor):
        return np.asarray(tensor, np.float32)
    return tensor.dequantize().swapaxes(-1, -2) if tensor.transposed else tensor.dequantize()


def rows_of(table: Tensor, ids: Array) -> Floats:
    """Give a new float32 array of some of an embedding's rows."""
    if isinstance(table, PackedTensor) and not table.transposed:
        return table.rows(ids)
    rows = as_floats(table)[ids] if isinstance(table, PackedTensor) else table[ids]
    return np.ascontiguousarray(rows, np.float32)


class Weights:
    """Each tensor is taken from `tensors` when it is asked for, and none is kept here.

    `fused` lets float matrices use fused multiply-add, whose results depend on the CPU.
    """

    def __init__(self, binding: Binding, tensors: Tensors, label: str, *, fused: bool) -> None:
        self.binding, self.tensors, self.label, self.fused = binding, tensors, label, fused

    def tensor(self, role: Role, layer: int | None = None, *, bias: bool = False) -> Tensor | None:
        name = self.binding.name(role, layer, bias=bias)
        return None if name is None else self.tensors[name]

    def norm(self, role: Role, layer: int | None = None) -> Norm | None:
        weight, settings = self.tensor(role, layer), self.binding.settings
        if weight is None:
            return None
        scales = as_floats(weight) + np.float32(self.binding.naming.norm_offset)
        bias = self._bias(role, layer)
        return Norm(scales.tobytes(), bias, settings.epsilon, settings.family.layer_norm)

    def projection(
        self, roles: tuple[Role, ...], layer: int | None = None, expert: int | None = None
    ) -> Projection:
        """Join those of the matrices that the model has. They must share their input."""
        parts, names = [], self.names(roles, layer, expert)
        for name, slot in names.items():
            tensor = self.tensors[name]
            if expert is not None and len(tensor.shape) == 3:  # a stack
                tensor = tensor[expert]
            elif len(tensor.shape) == 1:  # how GGUF stores a single row
                tensor = as_floats(tensor)[np.newaxis]
            parts.append(Linear(self._matrix(name, tensor, slot), self._bias(slot.role, layer)))
        width = self.binding.settings.shape(roles[0])[1]
        return Projection(tuple(parts), Inputs(tuple(names), expert, width))

    def names(
        self, roles: tuple[Role, ...], layer: int | None, expert: int | None = None
    ) -> dict[str, Slot]:
        """Find those of the matrices that the model has. An expert's may be in a stack."""
        found = {}
        for role in roles:
            for number in {expert, None}:
                if name := self.binding.name(role, layer, number):
                    found[name] = Slot(role, layer, number)
        return found

    def _bias(self, role: Role, layer: int | None) -> bytes | None:
        bias = self.tensor(role, layer, bias=True)
        return None if bias is None else as_floats(bias).tobytes()

    def _matrix(self, name: str, tensor: Tensor, slot: Slot) -> native.Matrix:
        transposed = self.binding.naming.is_transposed(slot)
        if isinstance(tensor, PackedTensor) and tensor.transposed != transposed:
            tensor = as_floats(tensor)  # its blocks run across the outputs, which no kernel takes
        if not isinstance(tensor, PackedTensor):
            if tensor.dtype.kind in "biuc":
                raise self._unusable(name, tensor)
            tensor = tensor.T if transposed else tensor
        try:
            return kernel_matrix(tensor, fused=self.fused)
        except TypeError:
            raise self._unusable(name, tensor) from None

    def _unusable(self, name: str, tensor: Tensor) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self.label}: '{name}' is {tensor.dtype}, which the runtime cannot multiply; "
            "convert the model with --dtype q8_0"
        )
