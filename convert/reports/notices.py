"""Telling the user what happened to a group of tensors."""

from collections.abc import Collection, Mapping

from ...format.errors import printable
from ...format.specs import TensorSpec
from ..marian.layout import ALPHA_SUFFIX
from ..tensors import Tensor


def some_tensors(names: Collection[str]) -> str:
    first = printable(next(iter(names)))
    return f"tensor '{first}'" if len(names) == 1 else f"{len(names)} tensors, such as '{first}'"


def padding_notices(tensors: Mapping[str, Tensor]) -> list[str]:
    """Report the matrices whose `data`, which users hand to intgemm, is wider or taller."""
    padded = {}
    for name, tensor in tensors.items():
        if tensor.dtype.has_multiplier and not name.endswith(ALPHA_SUFFIX):
            spec = TensorSpec(tensor.dtype, tensor.shape)
            stored = (spec.units, spec.unit_bytes // tensor.dtype.block_bytes)
            if stored != tensor.shape[-2:]:
                padded[name] = f"from {tensor.shape[-2:]} to {stored}"
    if not padded:
        return []
    example = next(iter(padded.values()))
    return [f"padded with zeros to fill intgemm's tiles: {some_tensors(padded)}, {example}"]
