"""Quantised tensors, as views of their stored bytes."""

import math
import operator
from dataclasses import replace
from typing import Any, SupportsIndex

import numpy as np
import numpy.typing as npt

from .. import native
from ..format.dtypes import Array, DType, Family
from ..format.errors import FormatError
from ..format.extras import needs_extra
from ..format.specs import Form

Floats = npt.NDArray[np.float32]


class PackedTensor:
    """Quantised weights of shape (…, outputs, inputs), for `matmul`. `load` makes them."""

    __slots__ = (
        "_activation_multiplier",
        "_buffer",
        "_form",
        "_layout",
        "_matrix",
        "_multiplier",
        "_offset",
        "_parts",
    )

    def __init__(
        self,
        form: Form,
        layout: str,
        buffer: Array,
        offset: int,
        multiplier: float = 0.0,
        activation_multiplier: float = 0.0,
    ) -> None:
        self._form = form
        self._layout = layout
        self._buffer = buffer
        self._offset = offset
        self._multiplier = multiplier
        self._activation_multiplier = activation_multiplier
        self._matrix: native.Matrix | None = None
        self._parts: dict[int, PackedTensor] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._form.shape

    @property
    def dtype(self) -> str:
        return self._form.dtype.name

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def transposed(self) -> bool:
        """Whether the model it came from has the last two axes the other way round."""
        return self._form.transposed

    @property
    def nbytes(self) -> int:
        """Bytes stored, scales and padding included."""
        return self._form.size

    @property
    def data(self) -> Array:
        """The stored integers: (…, padded rows, row elements), in the layout's order."""
        form = self._form
        if form.dtype.packed:
            return self._plane(0, form.unit_bytes, form.dtype.array_dtype)
        slabs = self._bytes().reshape(form.slabs, form.stride)[:, : form.slab_bytes]
        return slabs.reshape(*form.shape[:-1], -1)

    @property
    def scales(self) -> Array | None:
        """The stored float16 scales, ordered as `data` is; for intgemm types, [multiplier]."""
        form = self._form
        if form.dtype.family is Family.BLOCK:
            return self._plane(form.side_offset, form.side_unit_bytes, np.float16)
        if form.dtype.family is Family.INTGEMM:
            return np.frombuffer(np.float32(self._multiplier).tobytes(), np.float32)
        return None

    @property
    def multiplier(self) -> float | None:
        """What an intgemm type's weights were multiplied by before rounding."""
        return float(self._multiplier) if self._form.dtype.family is Family.INTGEMM else None

    @property
    def activation_multiplier(self) -> float | None:
        """What an Alpha type multiplies activations by before rounding."""
        return float(self._activation_multiplier) if self._form.dtype.has_alpha else None

    @property
    def row_sums(self) -> Array | None:
        """The int32 sum of each row of a shifted type: (…, padded rows)."""
        form = self._form
        if not form.dtype.shifted:
            return None
        return self._plane(form.side_offset, form.side_unit_bytes, np.int32)[..., 0]

    def dequantize(self) -> Floats:
        """Give all the weights as a new float32 array."""
        form = self._form
        if not form.dtype.packed:
            return dequantize_blocks(form.dtype, self.data)
        out = np.empty(form.shape, np.float32)
        every_row = np.arange(form.outputs, dtype=np.int64)
        for slab, rows in enumerate(out.reshape(form.slabs, -1)):
            native.dequantize_rows(self._slab_matrix(slab), every_row, rows)
        return out

    def rows(self, ids: npt.ArrayLike) -> Floats:
        """Give some rows of a matrix as float32, of shape (*ids.shape, inputs)."""
        form = self._form
        if len(form.shape) != 2:
            raise ValueError(f"rows needs a matrix, not shape {form.shape}; index a stack first")
        wanted = np.asarray(ids)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise TypeError(f"ids must be integers, not {wanted.dtype}")
        flat = np.ascontiguousarray(wanted, np.int64).reshape(-1)
        shape = (*wanted.shape, form.shape[1])
        if form.dtype.packed:
            out = np.empty(shape, np.float32)
            if native.dequantize_rows(self._matrix or self._prepare(), flat, out):
                return out
        elif ((flat >= 0) & (flat < form.outputs)).all():
            return dequantize_blocks(form.dtype, self.data[flat]).reshape(shape)
        stray = wanted[(wanted < 0) | (wanted >= form.outputs)].flat[0]
        raise IndexError(f"row {stray} is out of range for {form.outputs} rows")

    def __getitem__(self, expert: SupportsIndex) -> "PackedTensor":
        """Give one entry of a stack, without a copy."""
        form = self._form
        if len(form.shape) < 3:
            raise TypeError(f"only a stack can be indexed, not shape {form.shape}; use rows(ids)")
        index, count = operator.index(expert), form.shape[0]
        if not -count <= index < count:
            raise IndexError(f"index {index} is out of range for a stack of {count}")
        index %= count
        if self._parts is None:
            self._parts = {}
        if index not in self._parts:
            self._parts[index] = PackedTensor(
                replace(form, shape=form.shape[1:], stacked=False),
                self._layout,
                self._buffer,
                self._offset + index * (form.size // count),
                self._multiplier,
                self._activation_multiplier,
            )
        return self._parts[index]

    def __len__(self) -> int:
        return self._form.shape[0]

    def __repr__(self) -> str:
        note = ", transposed=True" if self.transposed else ""
        return (
            f"PackedTensor(shape={self.shape}, dtype={self.dtype!r}, layout={self.layout!r}{note})"
        )

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        # Without this numpy would take it for a sequence and build an array of objects.
        raise TypeError(f"{self!r} is not an array; call dequantize(), or multiply with matmul")

    def __reduce__(self) -> tuple[Any, ...]:
        # Only this tensor's bytes, not the whole model that the buffer holds.
        multipliers = self._multiplier, self._activation_multiplier
        return PackedTensor, (self._form, self._layout, self._bytes(), 0, *multipliers)

    def _bytes(self) -> Array:
        return self._buffer[self._offset : self._offset + self._form.size]

    def _plane(self, start: int, row_bytes: int, dtype: npt.DTypeLike) -> Array:
        form = self._form
        slabs = self._bytes().reshape(form.slabs, form.stride)
        plane = slabs[:, start : start + form.units * row_bytes]
        return plane.reshape(*form.shape[:-2], form.units, row_bytes).view(dtype)

    def _slab_matrix(self, slab: int) -> native.Matrix:
        form = self._form
        return native.matrix(
            form.dtype.name,
            self._bytes()[slab * form.stride : (slab + 1) * form.stride],
            (form.outputs, form.shape[-1]),
            form.tiling,
            self._multiplier,
            self._activation_multiplier if form.dtype.has_alpha else 0.0,
        )

    def _prepare(self) -> native.Matrix:
        """Describe this matrix to the kernels, and keep the description in `_matrix`."""
        if not self._form.dtype.packed:
            raise TypeError(
                f"matmul cannot multiply {self.dtype}; convert the model with --dtype q8_0, "
                "or pass w.dequantize()"
            )
        if len(self.shape) != 2:
            raise ValueError(f"w must be a matrix, not shape {self.shape}; index a stack first")
        self._matrix = self._slab_matrix(0)
        return self._matrix


def dequantize_blocks(dtype: DType, blocks: Array) -> Floats:
    """Turn GGUF's blocks of any type, as uint8 of shape (…, row bytes), into float32."""
    shape = (*blocks.shape[:-1], blocks.shape[-1] // dtype.block_bytes * dtype.block_elements)
    blocks = np.ascontiguousarray(blocks)
    if not math.prod(shape):
        return np.empty(shape, np.float32)
    if dtype.family is Family.BLOCK:
        out = np.empty(shape, np.float32)
        native.dequantize_blocks(dtype.name, blocks, out)
        return out
    with needs_extra("gguf"):
        import gguf
    try:
        with np.errstate(all="ignore"):  # an infinite scale is the file's business
            values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[dtype.name.upper()])
    except NotImplementedError:
        raise FormatError(
            f"the gguf package cannot dequantise {dtype}; keep the tensor in that type, "
            "or start from another release of the model"
        ) from None
    return np.asarray(values, np.float32).reshape(shape)
