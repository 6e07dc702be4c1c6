"""Tensors whose values stay in the file's own form.

To torch and transformers such a weight is an ordinary float tensor, so any module may hold it, tie
it or read it. Products and row look-ups go to its source; every other operation gets the dense
values, so no use of it can give a wrong result.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...format.errors import printable

aten = torch.ops.aten
_CPU = torch.device("cpu")


class Source:
    """Values of shape (…, outputs, inputs). Only `dense` is required."""

    name: str
    shape: tuple[int, ...]
    packed_types: frozenset[str] = frozenset()  # those that the kernels run for it

    def dense(self) -> Tensor:
        raise NotImplementedError

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ matrix.T + bias` in x's type. Autograd need not see it."""
        return torch.nn.functional.linear(x, self.expand().to(x.dtype), bias)

    def rows(self, ids: Tensor) -> Tensor:
        return self.expand()[ids]

    def expand(self) -> Tensor:
        """Return `dense()` for an operation that did not ask for a copy."""
        warnings.warn(
            printable(
                f"'{self.name}' is used in a way that the kernels cannot run, so it is expanded to "
                "floats at each use; if that is slow, convert it with --tensor-type GLOB=keep"
            ),
            stacklevel=1,  # one place, so that Python shows each tensor's notice once
        )
        return self.dense()


class LazyWeight(Tensor):
    source: Source
    flipped: bool  # the last two axes are the other way round from the source's

    def __new__(cls, source: Source, dtype: torch.dtype, flipped: bool = False) -> "LazyWeight":
        shape = source.shape
        if flipped:
            shape = (*shape[:-2], shape[-1], shape[-2])
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        weight.source, weight.flipped = source, flipped
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({self.source.name!r}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _rebuild, (self.source, self.dtype, self.flipped, _is_parameter(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _rebuild(self.source, self.dtype, self.flipped, _is_parameter(self))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _FUNCTIONS.get(func, func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OPERATORS and (result := _OPERATORS[func](*args, **kwargs)) is not None:
            return result
        # Inference mode hands over composite operators, such as `to` and `matmul`, whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        values = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                tree_map_only(LazyWeight, _refuse_write, values.get(argument.name))
        args, kwargs = tree_map_only(LazyWeight, _expanded, (args, kwargs))
        return func(*args, **kwargs)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear`, for any weight. This runs hundreds of times a token."""
    if type(weight) is not LazyWeight or type(x) is LazyWeight:
        with torch._C.DisableTorchFunctionSubclass():
            return torch.nn.functional.linear(x, weight, bias)
    wants_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
    if weight.flipped or (wants_gradient and torch.is_grad_enabled()):
        product = torch.mm(x.reshape(-1, x.shape[-1]), weight.t()).view(*x.shape[:-1], -1)
        return product if bias is None else product + bias
    return weight.source.multiply(x, bias)


def dense(weight: Tensor) -> Tensor:
    """Return an ordinary tensor with the same values."""
    return _oriented(weight, weight.source.dense()) if isinstance(weight, LazyWeight) else weight


def _expanded(weight: LazyWeight) -> Tensor:
    # torch takes a view to be of its base's kind, inference tensor or not.
    with torch.inference_mode(weight.is_inference()):
        return _oriented(weight, weight.source.expand())


def _oriented(weight: LazyWeight, values: Tensor) -> Tensor:
    return (values.mT if weight.flipped else values).to(weight.dtype).contiguous()


def _is_parameter(weight: Tensor) -> bool:
    return isinstance(weight, torch.nn.Parameter)


def _rebuild(source: Source, dtype: torch.dtype, flipped: bool, is_parameter: bool) -> Tensor:
    weight = LazyWeight(source, dtype, flipped)
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def _refuse_write(weight: LazyWeight) -> None:
    raise RuntimeError(
        f"'{printable(weight.source.name)}' runs in the file's own form and cannot be changed in "
        "place; replace the parameter with torch.nn.Parameter(weight.clone()) first"
    )


def _refuse_address(weight: LazyWeight) -> None:
    raise RuntimeError(
        f"'{printable(weight.source.name)}' runs in the file's own form and has no array of floats "
        "in memory; use weight.clone(), or export the model with llama-convert"
    )


def _set_data(weight: Tensor, values: Tensor) -> None:
    if isinstance(weight, LazyWeight):
        if not _same(weight, values):
            _refuse_write(weight)
    else:
        values = dense(values)
    Tensor.data.__set__(weight, values)  # type: ignore[attr-defined]


def _same(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, LazyWeight) and isinstance(b, LazyWeight):
        return a.source is b.source and a.flipped == b.flipped
    return False


def _linear_by_torch_names(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


# Above autograd: what torch would otherwise split up, or answer from the tensor's memory.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.linear: _linear_by_torch_names,
    torch._has_compatible_shallow_copy_type: _same,  # Module.to asks before it assigns to `data`
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.__setitem__: lambda target, index, values: (
        _refuse_write(target)
        if isinstance(target, LazyWeight)
        else target.__setitem__(index, dense(values))
    ),
    Tensor.numpy: lambda weight, **options: dense(weight).numpy(**options),
    Tensor.__array__: lambda weight, *args, **options: dense(weight).__array__(*args, **options),
    Tensor.tolist: lambda weight: dense(weight).tolist(),
    Tensor.share_memory_: lambda weight: weight,
    Tensor.data_ptr: _refuse_address,
    Tensor.storage: _refuse_address,
    Tensor.untyped_storage: _refuse_address,
    Tensor.__dlpack__: lambda weight, **options: dense(weight).__dlpack__(**options),
}


def _view(weight: LazyWeight, flip: bool = False) -> Tensor:
    with torch.inference_mode(weight.is_inference()):
        return LazyWeight(weight.source, weight.dtype, weight.flipped != flip)


def _transpose(weight: LazyWeight, first: int = 0, second: int = 1) -> Tensor | None:
    if weight.ndim != 2 or first % 2 == second % 2:
        return None
    return _view(weight, flip=True)


def _cast(weight: LazyWeight, **options: Any) -> Tensor:
    dtype = options.get("dtype") or weight.dtype
    if dtype.is_floating_point and torch.device(options.get("device") or "cpu").type == "cpu":
        return LazyWeight(weight.source, dtype, weight.flipped)
    return aten._to_copy(dense(weight), **options)  # type: ignore[no-any-return]


def _copy(target: Tensor, values: Tensor, non_blocking: bool = False) -> Tensor | None:
    return None if isinstance(target, LazyWeight) else target.copy_(dense(values))


def _mm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if isinstance(x, LazyWeight) or not (isinstance(weight, LazyWeight) and weight.flipped):
        return None
    return weight.source.multiply(x, bias)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, **factors: float) -> Tensor | None:
    return None if factors or bias.shape != weight.shape[1:] else _mm(x, weight, bias)


def _embedding(weight: Tensor, ids: Tensor, *gradient_options: object) -> Tensor | None:
    if not isinstance(weight, LazyWeight) or weight.flipped or weight.ndim != 2:
        return None
    return weight.source.rows(ids).to(weight.dtype)


# Below autograd. Each gives None for a case that it leaves to the dense values.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _view,
    aten.detach.default: _view,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: lambda weight, axes: (
        _transpose(weight, axes[1], axes[0]) if [axis % 2 for axis in axes] == [1, 0] else None
    ),
    aten._to_copy.default: _cast,
    aten.clone.default: lambda weight, **options: dense(weight),
    aten.copy_.default: _copy,
    aten.equal.default: lambda a, b: _same(a, b) or torch.equal(dense(a), dense(b)),
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.embedding.default: _embedding,
}
