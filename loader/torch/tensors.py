"""A file's tensors as torch's, and torch's as arrays, without copying."""

import warnings
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from ...format.container import StrPath
from ...format.dtypes import DTYPES, Array, dtype_of
from ...format.errors import FormatError, printable
from ..model import Model
from ..opening import Options, open_model
from ..packed import PackedTensor
from .lazy import LazyWeight
from .sources import Packed

# The types that torch.from_numpy does not take: ours, and torch's name for each.
_BEYOND_NUMPY = {
    name: getattr(torch, torch_name)
    for name, torch_name in {
        "bf16": "bfloat16",
        "c32": "complex32",
        "f4_e2m1fn_x2": "float4_e2m1fn_x2",
        **{name: name.replace("f8", "float8") for name in DTYPES if name.startswith("f8")},
    }.items()
    if hasattr(torch, torch_name)
}
_OUR_NAMES = {dtype: name for name, dtype in _BEYOND_NUMPY.items()}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by size in bytes
_NUMPY_TYPES = {np.dtype(code) for code in "?bBhHiIlLqQefdFD"}


def load_state_dict(path: StrPath, *, layout: str = "auto") -> dict[str, Tensor]:
    """Give a file's tensors over its mapping. Writes to them stay in this process.

    Quantised tensors act as read-only float32 ones, and products with them run on the kernels.
    """
    model = open_model(path, Options(layout, writable=True))
    warn_of_opaque_types(model)
    return tensors_of(model, model)


def tensors_of(
    model: Model, names: Iterable[str], instead: Mapping[str, Array] = {}
) -> dict[str, Tensor]:
    """Tied names get the same tensor. `instead` has other views of some of the model's arrays."""
    index = model._container.index
    owners: list[int] = index.records["owner"].tolist()
    tensors: dict[str, Tensor] = {}
    made: dict[object, Tensor] = {}
    for name in names:
        number = index.tensors[name]
        key = owners[number], index.spec(number)
        if key not in made:
            try:
                made[key] = as_tensor(instead[name] if name in instead else model[name], name)
            except TypeError as error:
                raise FormatError(f"{model._label}: {error}; read it with load") from None
        tensors[name] = made[key]
    return tensors


def warn_of_opaque_types(model: Model) -> None:
    specs = model._container.index.specs
    if opaque := {
        spec.dtype.name for spec in specs if spec.dtype.is_quantized and not spec.dtype.multipliable
    }:
        warnings.warn(
            printable(
                f"{model._label}: the kernels do not run {', '.join(sorted(opaque))}, so those "
                "tensors are expanded to float32 in private memory; convert with --dtype q8_0"
            ),
            stacklevel=3,
        )


def as_tensor(stored: PackedTensor | Tensor | Array, name: str) -> Tensor:
    """Give the tensor in its model's own orientation."""
    if isinstance(stored, Tensor):
        return stored
    if isinstance(stored, PackedTensor):
        if DTYPES[stored.dtype].multipliable and len(stored.shape) > 1:
            return LazyWeight(Packed(name, stored), torch.float32, stored.transposed)
        return torch.from_numpy(stored.dequantize())
    if stored.dtype in _NUMPY_TYPES:
        return torch.from_numpy(_writable(stored))
    dtype = dtype_of(stored.dtype) if stored.dtype.isnative else None
    if dtype is None or dtype.name not in _BEYOND_NUMPY:
        raise TypeError(f"tensor '{printable(name)}' is {stored.dtype}, which torch cannot hold")
    integers = _writable(stored.view(f"i{stored.itemsize}"))
    return torch.from_numpy(integers).view(_BEYOND_NUMPY[dtype.name])


def as_array(tensor: Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.dtype not in _OUR_NAMES:
        return tensor.numpy()
    integers = tensor.view(_INTEGERS[tensor.element_size()]).numpy()
    return integers.view(DTYPES[_OUR_NAMES[tensor.dtype]].array_dtype)


def _writable(array: Array) -> Array:
    """torch has no read-only tensors, and a write to a read-only mapping would be a crash."""
    return array if array.flags.writeable else array.copy()
