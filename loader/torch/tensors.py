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
from .lazy import LazyWeight, linear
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
    """Return a file's tensors over its mapping. Writes to them stay in this process.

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
    """Return the tensor in its model's own orientation."""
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


class Linear(torch.nn.Linear):
    """A frozen linear layer over a weight of shape (outputs, inputs).

    Weight and bias come from `load` or `load_state_dict`. A quantised weight runs on the kernels.
    Only a read-only array is copied, because torch has no read-only tensors.
    """

    def __init__(
        self, weight: PackedTensor | Tensor | Array, bias: Tensor | Array | None = None
    ) -> None:
        torch.nn.Module.__init__(self)  # Linear's own would allocate a weight
        matrix = as_tensor(weight, "weight")
        if isinstance(weight, PackedTensor) and weight.transposed:
            matrix = matrix.mT  # a PackedTensor's own shape is always (outputs, inputs)
        if matrix.ndim != 2:
            raise ValueError(f"weight must be a matrix, not shape {tuple(matrix.shape)}")
        self.out_features, self.in_features = matrix.shape
        self.weight = torch.nn.Parameter(matrix, requires_grad=False)
        self.register_parameter("bias", None)
        if bias is not None:
            vector = as_tensor(bias, "bias").to(matrix.dtype)
            if vector.shape not in ((self.out_features,), (1, self.out_features)):  # or Marian's
                raise ValueError(
                    f"bias has shape {tuple(vector.shape)}, but weight has "
                    f"{self.out_features} outputs"
                )
            self.bias = torch.nn.Parameter(vector.reshape(-1), requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        own = self._parameters  # looking each up as an attribute costs a tenth of a small product
        if "weight" in own and "bias" in own:  # pruning and parametrisations move them
            return linear(input, own["weight"], own["bias"])  # type: ignore[arg-type]
        return linear(input, self.weight, self.bias)


def adopt_linears(model: torch.nn.Module) -> None:
    """Spare plain Linear layers the detour by which torch hands a call to a lazy weight."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and isinstance(module.weight, LazyWeight):
            module.__class__ = Linear
