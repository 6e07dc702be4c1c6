"""Choosing each tensor's type."""

import fnmatch
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...format.dtypes import DTYPES, DType
from ...format.errors import FormatError
from ...format.specs import TensorSpec
from ..arrays.lazy import swap_last_two
from ..tensors import Source, Tensor
from .conventions import DOES_NOT_FIT, Conventions
from .retyping import keeps_integers
from .type_names import KEEP, TYPE_NAMES, checked_name


class Choice(NamedTuple):
    dtype: DType
    transpose: bool = False  # the tensor is (…, inputs, outputs) and is packed the other way round


@dataclass
class Choices:
    changes: dict[str, Choice] = field(default_factory=dict)
    unquantized: dict[str, str] = field(default_factory=dict)  # name: reason
    notices: list[str] = field(default_factory=list)


def choose_types(
    source: Source, conventions: Conventions, dtype: str | None, patterns: Mapping[str, str]
) -> Choices:
    """Tied names get one type, so that they stay tied, unless patterns tell them apart."""
    default = DTYPES[dtype] if dtype else None
    choices = Choices()
    overrides = _match_patterns(source, conventions, patterns)
    ties: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in source.tensors.items() if default or overrides else ():
        ties[tensor].append(name)

    for tensor, names in ties.items():
        shared = next((overrides[name] for name in names if name in overrides), None)
        if not shared and default:
            shared = _by_default(names, tensor, default, conventions, choices)
        for name in names:
            choice = overrides.get(name, shared)
            if choice and choice.dtype != tensor.dtype:
                choices.changes[name] = choice

    again = [
        name
        for name, (new, _) in choices.changes.items()
        if new.is_quantized
        and source.tensors[name].dtype.is_quantized
        and not keeps_integers(source.tensors[name].dtype, new)
    ]
    if again:
        choices.notices.append(
            f"{len(again)} tensors were quantised already; starting from floats would lose less"
        )
    return choices


def _by_default(
    names: list[str], tensor: Tensor, dtype: DType, conventions: Conventions, choices: Choices
) -> Choice | None:
    if tensor.dtype is not dtype:
        stand_ins = (conventions.type_for(name, dtype) for name in names)
        dtype = next((other for other in stand_ins if other is not dtype), dtype)
    choice = _fit(names[0], tensor, dtype, conventions)
    if not dtype.is_quantized or keeps_integers(tensor.dtype, dtype):
        return None if isinstance(choice, str) else choice
    reason = conventions.reason_to_keep(names[0], tensor.model_shape, dtype)
    if tensor.dtype.is_float and tensor.dtype.block_bytes == 1:
        reason = "float8"  # no smaller when quantised, and it has scales of its own
    if isinstance(choice, Choice) and not reason:
        return choice
    choices.unquantized |= dict.fromkeys(names, reason or str(choice))
    return None


def _fit(name: str, tensor: Tensor, dtype: DType, conventions: Conventions) -> Choice | str:
    """Give the choice that makes `tensor` a `dtype`, or why there is none."""
    if tensor.dtype.is_plain and not tensor.dtype.is_float:
        return "not floating point"
    if not dtype.is_quantized or keeps_integers(tensor.dtype, dtype):
        return Choice(dtype)
    if len(tensor.shape) < 2:
        return "not a matrix"
    transpose = not tensor.transposed and conventions.is_transposed(name)
    shape = swap_last_two(tensor.shape) if transpose else tensor.shape
    return DOES_NOT_FIT if TensorSpec(dtype, shape).defect() else Choice(dtype, transpose)


def _match_patterns(
    source: Source, conventions: Conventions, patterns: Mapping[str, str]
) -> dict[str, Choice]:
    """A pattern applies to the matching tensors that can take its type; later patterns win."""
    overrides: dict[str, Choice] = {}
    for pattern, type_name in patterns.items():
        dtype = DTYPES.get(checked_name(type_name, (*TYPE_NAMES, KEEP)))
        fits = {
            name: _fit(name, tensor, dtype, conventions) if dtype else Choice(tensor.dtype)
            for name, tensor in source.tensors.items()
            if name == pattern or fnmatch.fnmatchcase(name, pattern)
        }
        if not fits:
            raise FormatError(
                f"{source.path}: no tensor matches '{pattern}'; `llama-convert inspect` lists them"
            )
        possible = {name: fit for name, fit in fits.items() if isinstance(fit, Choice)}
        if not possible:
            name, reason = next(iter(fits.items()))
            raise FormatError(
                f"{source.path}: tensor '{name}' {source.tensors[name].shape} cannot be "
                f"{type_name} ({reason}); choose another type or pattern"
            )
        overrides |= possible
    return overrides
