"""Giving a model's tensors the names and the arrangement of another format, lazily."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...format.boxes import Box
from ...format.dtypes import F32, Array
from ...format.errors import FormatError
from ...models.binding import Binding, recognise
from ...models.naming import Naming
from ...models.translation import Part, Recipe, translate
from ..arrays.inputs import Reader
from ..arrays.lazy import Concatenated, Derived, Transposed
from ..arrays.rotary import deinterleave_rows, interleave_rows
from ..arrays.views import Member, Rows, Stacked
from ..quantizing.retyping import as_floats, cast, unrounded_f32
from ..tensors import Source, Tensor


def recognise_source(source: Source) -> Binding:
    """Find the model's family and settings, and check every tensor against them."""

    def read(name: str) -> list[float]:
        array = unrounded_f32(source.tensors[name]).array
        with Reader() as reader:
            return list(map(float, array.read_flat(0, array.shape[0], reader)))

    shapes = {name: tensor.model_shape for name, tensor in source.tensors.items()}
    binding = recognise(shapes, source.assets, source.metadata, source.path, read)
    for name in binding.names.values():
        dtype = source.tensors[name].dtype
        if dtype.is_plain and not dtype.is_float:
            raise FormatError(
                f"{source.path}: '{name}' is {dtype}, not floating point; "
                "start from the float model"
            )
    return binding


def translated(
    tensors: Mapping[str, Tensor], binding: Binding, target: Naming
) -> dict[str, Tensor]:
    """Quantised tensors keep their blocks, since only whole rows move.

    Parts of one result that differ in type become f32, which holds each of them exactly.
    """
    as_multiplied = {
        name: _transposed(tensors[name]) if binding.naming.is_transposed(slot) else tensors[name]
        for slot, name in binding.names.items()
    }
    return {
        name: _follow(recipe, as_multiplied, target)
        for name, recipe in translate(binding, target).items()
    }


def _follow(recipe: Recipe, tensors: Mapping[str, Tensor], target: Naming) -> Tensor:
    members = [
        [_part(part, tensors[part.name], target) for part in parts] for parts in recipe.parts
    ]
    types = {(part.dtype, part.multiplier) for parts in members for part in parts}
    if len(types) > 1:
        members = [[cast(part, F32) for part in parts] for parts in members]
    arrays = [
        parts[0].array
        if len(parts) == 1
        else Concatenated(tuple(part.array for part in parts), _output_axis(parts[0]))
        for parts in members
    ]
    # A mixture may have one expert, and GGUF stores a matrix of one row as a vector.
    lacks_an_axis = len(arrays[0].shape) < len(recipe.shape)
    array = Stacked(arrays[0], tuple(arrays)) if lacks_an_axis else arrays[0]
    tensor = replace(members[0][0], array=array)
    if recipe.add:
        shifted = Tensor(F32, _Shifted(unrounded_f32(tensor).array, recipe.add))
        tensor = cast(shifted, tensor.dtype) if tensor.dtype.is_plain else shifted
    return _transposed(tensor) if recipe.transpose else tensor


def _part(part: Part, tensor: Tensor, target: Naming) -> Tensor:
    if tensor.transposed or (part.rows and len(tensor.shape) == 1):
        tensor = as_floats(tensor)  # its blocks run across the outputs
    if part.expert is not None:
        tensor = replace(tensor, array=Member(tensor.array, part.expert))
    if part.rows is not None:
        tensor = replace(tensor, array=Rows(tensor.array, part.rows, _output_axis(tensor)))
    if not part.reorder_heads:
        return tensor
    reorder = interleave_rows if target.adjacent_pairs else deinterleave_rows
    return reorder(tensor, part.reorder_heads)


def _output_axis(tensor: Tensor) -> int:
    return max(len(tensor.shape) - 2, 0)


def _transposed(tensor: Tensor) -> Tensor:
    if tensor.dtype.is_quantized:
        return replace(tensor, transposed=not tensor.transposed)
    return replace(tensor, array=Transposed(tensor.array))


@dataclass(frozen=True)
class _Shifted(Derived):
    offset: float

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        np.add(self.inner.read(box, reader), np.float32(self.offset), out=out)
