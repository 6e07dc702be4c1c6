"""Running a quantised model's RMS norms in one call each.

Decoding a small model is mostly the overhead of torch's calls, and a norm makes eight.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import native
from .sources import as_floats
from .threads import kernel_threads

_PROBE_TOLERANCE = 1e-5  # relative: the order of a float32 sum accounts for a tenth of this


def adopt_norms(model: torch.nn.Module) -> None:
    """Take over each module that computes what the kernel does, whatever its class."""
    for module in model.modules():
        if _looks_like_norm(module) and _agrees_with_kernel(module):
            module.forward = partial(_forward, module)


def _looks_like_norm(module: Any) -> bool:
    return (
        type(getattr(module, "variance_epsilon", None)) is float
        and list(module.state_dict()) == ["weight"]
        and list(inspect.signature(module.forward).parameters) == ["hidden_states"]
    )


def _agrees_with_kernel(module: Any) -> bool:
    """Some subtract the mean, add one to the weight, or normalise groups or another axis."""
    noise = torch.randn(2, 3, len(module.weight), generator=torch.Generator().manual_seed(0))
    magnitudes = torch.tensor([[abs(module.variance_epsilon) ** 0.5], [1], [1000]])
    x = (noise + 1) * magnitudes
    try:
        return torch.allclose(_forward(module, x), module.forward(x), _PROBE_TOLERANCE, 0)
    except Exception:  # it wants another shape
        return False


def _forward(module: Any, hidden_states: Tensor) -> Tensor:
    x, weight = hidden_states, module._parameters.get("weight")
    if (
        type(weight) is not torch.nn.Parameter
        or not (x.dtype is weight.dtype is torch.float32 and x.is_cpu)
        or x.shape[-1:] != weight.shape
        or (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
    ):
        return type(module).forward(module, x)  # type: ignore[no-any-return]
    values = as_floats(x)
    out = x.new_empty(*values.shape)
    epsilon, threads = module.variance_epsilon, kernel_threads()
    native.rms_norm(values, as_floats(weight), epsilon, out.numpy(), threads)
    return out
