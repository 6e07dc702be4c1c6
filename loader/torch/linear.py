"""The drop-in for torch.nn.Linear."""

import torch
from torch import Tensor

from ...format.dtypes import Array
from ..packed import PackedTensor
from .lazy import LazyWeight, linear
from .tensors import as_tensor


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
