"""A lazy tensor with its type, and changing that type."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import native
from ..format.dtypes import BF16, F16, F32, Q4_0, Q8_0, Array, DType
from ..format.pieces import Box
from ..loader.packed import dequantize_blocks
from ..native.rounding import round_blocks
from .arrays.lazy import (
    GATHER_BYTES,
    Constant,
    Derived,
    LazyArray,
    Transposed,
    element_dtype,
    swap_last_two,
)
from .arrays.reader import Reader

KERNEL_FLOATS = (F32, F16, BF16)
# Without calibration these take their scale from the largest weight, bit for bit as ggml does.
_UNSEARCHED = (Q8_0, Q4_0)


@dataclass(frozen=True)
class Tensor:
    """Equal tensors are tied. Quantised ones are (…, outputs, inputs) and untiled."""

    dtype: DType
    array: LazyArray  # of element_dtype(dtype), so for block types the last axis counts blocks
    transposed: bool = False  # packed only: the model has the last two axes the other way round
    multiplier: float = 0.0  # intgemm types: integer = real value * multiplier
    activation_multiplier: float = 0.0  # Alpha types

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.array.shape
        return (*shape[:-1], shape[-1] * self.dtype.block_elements) if shape else ()

    @property
    def model_shape(self) -> tuple[int, ...]:
        """The shape that the model's own code expects."""
        return swap_last_two(self.shape) if self.transposed else self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.array.shape) * self.dtype.block_bytes


class UnrepresentableError(ValueError):
    """Values do not fit the type asked for. The pipeline adds the file's and tensor's names."""

    def __init__(self, problem: str, sufficient_type: str) -> None:
        super().__init__(problem, sufficient_type)


def not_finite(dtype: DType) -> UnrepresentableError:
    return UnrepresentableError(f"holds NaN or infinity, which {dtype} cannot", "f32")


def _overflow(what: str, values: Array) -> UnrepresentableError:
    fits_bf16 = native.cast(values, np.empty(values.shape, BF16.array_dtype))
    return UnrepresentableError(f"overflows {what}", "bf16" if fits_bf16 else "f32")


def check_rounding(status: int, dtype: DType, values: Array) -> None:
    """Raise unless a quantiser that was given `values` succeeded."""
    if status == native.NOT_FINITE:
        raise not_finite(dtype)
    if status == native.SCALE_OVERFLOW:
        raise _overflow(f"the f16 scales of {dtype}", values)


def round_to_nearest(
    values: Array, dtype: DType, blocks: Array, importance: Array | None = None
) -> None:
    """Fill uint8 `blocks`. An importance of zeros is as good as none."""
    if importance is not None and importance.any():
        status = round_blocks(dtype.name, values, blocks, importance)
    elif dtype in _UNSEARCHED:
        status = native.quantize_blocks(dtype.name, values, blocks)
    else:
        status = round_blocks(dtype.name, values, blocks)
    check_rounding(status, dtype, values)


def as_floats(tensor: Tensor) -> Tensor:
    """Return a quantised or computed tensor as f32, as the model has it; others as they are."""
    if isinstance(tensor.array, _Computed):
        return Tensor(F32, tensor.array.inner)
    if tensor.dtype.is_plain:
        return tensor
    array = _Dequantized(tensor.array, tensor.dtype, tensor.multiplier)
    return Tensor(F32, Transposed(array) if tensor.transposed else array)


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """Return any float or quantised tensor as f32, f16 or bf16."""
    tensor = as_floats(tensor)
    return tensor if tensor.dtype == dtype else Tensor(dtype, _Cast(tensor.array, dtype))


def computed(array: LazyArray, dtype: DType) -> Tensor:
    """Return f32 results as `dtype`. Any other type is made from the f32, to round only once."""
    return Tensor(dtype, _Computed(array, dtype)) if dtype in (F16, BF16) else Tensor(F32, array)


def is_computed(tensor: Tensor) -> bool:
    return isinstance(tensor.array, _Computed)


def for_kernels(tensor: Tensor, *, transpose: bool = False) -> Tensor:
    """Return floats that the kernels take, as (…, outputs, inputs)."""
    tensor = as_floats(replace(tensor, transposed=False))
    if tensor.dtype not in KERNEL_FLOATS:
        tensor = cast(tensor, F32)
    return Tensor(tensor.dtype, Transposed(tensor.array)) if transpose else tensor


def keeps_integers(old: DType, new: DType) -> bool:
    """Whether a tensor goes from one type to the other without being quantised again."""
    both_intgemm = old.has_multiplier and new.has_multiplier
    return old == new or (both_intgemm and old.block_bytes == new.block_bytes)


def quantize(
    tensor: Tensor, dtype: DType, *, transpose: bool = False, multiplier: float = 0.0
) -> Tensor:
    """Return a packed tensor. `transpose` says that `tensor` is (…, inputs, outputs)."""
    if keeps_integers(tensor.dtype, dtype):
        alpha = tensor.activation_multiplier if dtype.has_alpha else 0.0
        return replace(tensor, dtype=dtype, activation_multiplier=alpha)
    array = _Quantized(for_kernels(tensor, transpose=transpose).array, dtype, multiplier)
    return Tensor(dtype, array, tensor.transposed != transpose, multiplier)


def quantize_by_importance(
    tensor: Tensor, dtype: DType, importance: Array, *, transpose: bool = False
) -> Tensor:
    """Return blocks whose scales favour the columns that matter most.

    `importance` is f32 (inputs,), or (experts, inputs) for a stack, as `round_blocks` takes it.
    """
    floats = for_kernels(tensor, transpose=transpose).array
    array = _Quantized(floats, dtype, 0.0, Constant.of(importance))
    return Tensor(dtype, array, tensor.transposed != transpose)


def _contiguous_like(out: Array) -> Array:
    return out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)


@dataclass(frozen=True)
class _Cast(Derived):
    target: DType

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.target.array_dtype

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        values = self.inner.read(box, reader)
        if values.dtype == np.float64:
            values = _narrow_doubles(values, final=self.target == F32)
        elif values.itemsize == 1:
            values = values.astype(np.float32)  # exact for every float8
        result = _contiguous_like(out)
        if not native.cast(values, result):
            raise _overflow(self.target.name, values)
        out[...] = result


class _Computed(_Cast):
    """The type that computed values get unless another is chosen, which starts from the f32."""


def _narrow_doubles(values: Array, *, final: bool) -> Array:
    """Return f32. Unless that is `final`, round to odd, so that rounding again is still exact."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(np.float32)
    if (np.isinf(narrow) & np.isfinite(values)).any():
        raise UnrepresentableError("overflows f32", "keep")
    if not final:
        bits = narrow.view(np.uint32)
        inexact = np.isfinite(values) & (narrow != values)
        bits -= np.abs(narrow) > np.abs(values)  # towards zero
        bits |= inexact
    return narrow


@dataclass(frozen=True)
class _Quantized(Derived):
    target: DType
    multiplier: float
    importance: Constant | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.inner.shape[:-1], self.inner.shape[-1] // self.target.block_elements)

    @property
    def dtype(self) -> np.dtype[Any]:
        return element_dtype(self.target)

    @property
    def gather_elements(self) -> int:
        return self.inner.gather_elements // self.target.block_elements

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        block = self.target.block_elements
        columns = slice(box[-1].start * block, box[-1].stop * block)
        values = self.inner.read((*box[:-1], columns), reader)
        result = _contiguous_like(out)
        if self.target.has_multiplier:
            native.quantize_integers(values, self.multiplier, result)
        elif self.importance:
            is_stack = len(self.importance.shape) > 1
            importance = self.importance.read((box[0], columns) if is_stack else (columns,), reader)
            slabs = zip(values, result, importance, strict=True)
            for rows, blocks, costs in slabs if is_stack else [(values, result, importance)]:
                round_to_nearest(rows, self.target, blocks.view(np.uint8), costs)
        else:
            round_to_nearest(values, self.target, result.view(np.uint8))
        out[...] = result


@dataclass(frozen=True)
class _Dequantized(Derived):
    stored: DType
    multiplier: float

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.inner.shape[:-1], self.inner.shape[-1] * self.stored.block_elements)

    @property
    def dtype(self) -> np.dtype[Any]:
        return F32.array_dtype

    @property
    def gather_elements(self) -> int:
        return GATHER_BYTES // F32.block_bytes if self.inner.gather_elements else 0

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        if self.stored.has_multiplier:
            out[...] = self.inner.read(box, reader) / np.float32(self.multiplier)
            return
        block, columns = self.stored.block_elements, box[-1]
        first, skipped = divmod(columns.start, block)
        blocks = self.inner.read((*box[:-1], slice(first, -(-columns.stop // block))), reader)
        values = dequantize_blocks(self.stored, blocks.view(np.uint8))
        out[...] = values[..., skipped : skipped + out.shape[-1]]
