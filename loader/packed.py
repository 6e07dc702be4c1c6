"""Quantised tensors, as views of their stored bytes, and multiplying by them."""

import math
import operator
from dataclasses import replace
from typing import Any, Literal, SupportsIndex

import numpy as np
import numpy.typing as npt

from .. import native
from ..format.dtypes import Array, DType
from ..format.errors import FormatError
from ..format.lazy import needs_extra
from ..format.pieces import Planes, block_fields, retile, retile_blocks
from ..format.specs import ROW_MAJOR, TensorSpec

Floats = npt.NDArray[np.float32]

_FLOAT32 = np.dtype(np.float32)
_EVERY_CORE = 0


class PackedTensor:
    """Quantised weights of shape (…, outputs, inputs), for `matmul`. `load` makes them."""

    __slots__ = (
        "_activation_multiplier",
        "_blocks",
        "_buffer",
        "_layout",
        "_matrix",
        "_multiplier",
        "_offset",
        "_parts",
        "_spec",
    )

    def __init__(
        self,
        spec: TensorSpec,
        layout: str,
        buffer: Array,
        offset: int,
        multiplier: float = 0.0,
        activation_multiplier: float = 0.0,
        blocks: Array | None = None,
    ) -> None:
        self._blocks = blocks  # the file's own bytes, if `buffer` holds them in tiles
        self._spec = spec
        self._layout = layout
        self._buffer = buffer
        self._offset = offset
        self._multiplier = multiplier
        self._activation_multiplier = activation_multiplier
        self._matrix: native.Matrix | None = None
        self._parts: dict[int, PackedTensor] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> str:
        return self._spec.dtype.name

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def transposed(self) -> bool:
        """Whether the model it came from has the last two axes the other way round."""
        return self._spec.transposed

    @property
    def nbytes(self) -> int:
        """Bytes stored, scales and padding included."""
        return self._spec.size

    @property
    def data(self) -> Array:
        """The stored integers: (…, padded rows, row elements), in the layout's order.

        For GGUF's types other than q8_0 and q4_0 it is their blocks, as uint8 (…, row bytes).
        """
        spec = self._spec
        if spec.dtype.in_planes:
            return self._plane(0, spec.unit_bytes, spec.dtype.array_dtype)
        slabs = self._gguf_bytes().reshape(spec.slabs, spec.stride)[:, : spec.slab_bytes]
        return slabs.reshape(*spec.shape[:-1], -1)

    @property
    def scales(self) -> Array | None:
        """The stored float16 scales, ordered as `data` is; for intgemm types, [multiplier]."""
        spec = self._spec
        if spec.dtype.has_scale_plane:
            return self._plane(spec.side_offset, spec.side_unit_bytes, np.float16)
        if spec.dtype.has_multiplier:
            return np.frombuffer(np.float32(self._multiplier).tobytes(), np.float32)
        return None

    @property
    def multiplier(self) -> float | None:
        """What an intgemm type's weights were multiplied by before rounding."""
        return float(self._multiplier) if self._spec.dtype.has_multiplier else None

    @property
    def activation_multiplier(self) -> float | None:
        """What an Alpha type multiplies activations by before rounding."""
        return float(self._activation_multiplier) if self._spec.dtype.has_alpha else None

    @property
    def row_sums(self) -> Array | None:
        """The int32 sum of each row of a shifted type: (…, padded rows)."""
        spec = self._spec
        if not spec.dtype.shifted:
            return None
        return self._plane(spec.side_offset, spec.side_unit_bytes, np.int32)[..., 0]

    def dequantize(self) -> Floats:
        """Return all the weights as a new float32 array."""
        spec = self._spec
        if spec.dtype.stored_as_gguf and spec.tiling == ROW_MAJOR:
            return dequantize_blocks(spec.dtype, self.data)
        out = np.empty(spec.shape, np.float32)
        every_row = np.arange(self._slab_rows, dtype=np.int64)
        for slab, rows in enumerate(out.reshape(spec.slabs, -1)):
            native.dequantize_rows(self._slab_matrix(slab), every_row, rows)
        return out

    def rows(self, ids: npt.ArrayLike) -> Floats:
        """Return some rows of a matrix as float32, of shape (*ids.shape, inputs)."""
        spec = self._spec
        if len(spec.shape) != 2:
            raise ValueError(f"rows needs a matrix, not shape {spec.shape}; index a stack first")
        wanted = np.asarray(ids)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise TypeError(f"ids must be integers, not {wanted.dtype}")
        flat = np.ascontiguousarray(wanted, np.int64).reshape(-1)
        shape = (*wanted.shape, spec.shape[1])
        if spec.dtype.multipliable:
            out = np.empty(shape, np.float32)
            if native.dequantize_rows(self._matrix or self._prepare(), flat, out):
                return out
        elif ((flat >= 0) & (flat < spec.outputs)).all():
            return dequantize_blocks(spec.dtype, self.data[flat]).reshape(shape)
        stray = wanted[(wanted < 0) | (wanted >= spec.outputs)].flat[0]
        raise IndexError(f"row {stray} is out of range for {spec.outputs} rows")

    def __getitem__(self, expert: SupportsIndex) -> "PackedTensor":
        """Return one entry of a stack, without a copy."""
        spec = self._spec
        if len(spec.shape) < 3:
            raise TypeError(f"only a stack can be indexed, not shape {spec.shape}; use rows(ids)")
        index, count = operator.index(expert), spec.shape[0]
        if not -count <= index < count:
            raise IndexError(f"index {index} is out of range for a stack of {count}")
        index %= count
        if self._parts is None:
            self._parts = {}
        if index not in self._parts:
            size = spec.size // count
            self._parts[index] = PackedTensor(
                replace(spec, shape=spec.shape[1:], stacked=False),
                self._layout,
                self._buffer,
                self._offset + index * size,
                self._multiplier,
                self._activation_multiplier,
                None if self._blocks is None else self._blocks[index * size :],
            )
        return self._parts[index]

    def __len__(self) -> int:
        return self._spec.shape[0]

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
        return PackedTensor, (self._spec, self._layout, self._bytes(), 0, *multipliers)

    def _bytes(self) -> Array:
        return self._buffer[self._offset : self._offset + self._spec.size]

    def _gguf_bytes(self) -> Array:
        """Return the bytes as a file has them. They are read-only if this tensor is tiled."""
        spec = self._spec
        if spec.tiling == ROW_MAJOR:
            return self._bytes()
        if self._blocks is not None:
            blocks = self._blocks[: spec.size]
        else:
            blocks = self._bytes().copy()
            for slab in blocks.reshape(spec.slabs, spec.stride):
                retile_blocks(spec, slab[: spec.slab_bytes], spec.tiling, ROW_MAJOR)
        blocks.flags.writeable = False
        return blocks

    def _plane(self, start: int, row_bytes: int, dtype: npt.DTypeLike) -> Array:
        spec = self._spec
        slabs = self._bytes().reshape(spec.slabs, spec.stride)
        plane = slabs[:, start : start + spec.units * row_bytes]
        return plane.reshape(*spec.shape[:-2], spec.units, row_bytes).view(dtype)

    @property
    def _slab_rows(self) -> int:
        return math.prod(self.shape[:-1]) // self._spec.slabs

    def _slab_matrix(self, slab: int) -> native.Matrix:
        spec = self._spec
        stored = self._bytes()[slab * spec.stride :][: spec.slab_bytes]
        shape = self._slab_rows, spec.shape[-1]
        if spec.dtype.stored_as_gguf:
            return native.gguf_matrix(spec.dtype.name, stored, shape, spec.tiling.rows)
        return native.matrix(
            spec.dtype.name,
            stored,
            shape,
            spec.tiling,
            self._multiplier,
            self._activation_multiplier if spec.dtype.has_alpha else 0.0,
        )

    def _prepare(self) -> native.Matrix:
        """Describe this matrix to the kernels, and keep the description in `_matrix`."""
        if not self._spec.dtype.multipliable:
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
    if dtype.multipliable:
        out = np.empty(shape, np.float32)
        native.dequantize_blocks(dtype.name, blocks, out)
        return out
    with needs_extra("gguf"):
        import gguf
    try:
        with np.errstate(all="ignore"):  # an infinite scale is the file's business
            values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[dtype.name.upper()])
    except (KeyError, NotImplementedError):
        raise FormatError(
            f"the gguf package cannot dequantise {dtype}; keep the tensor in that type, "
            "or start from another release of the model"
        ) from None
    return np.asarray(values, np.float32).reshape(shape)


def pack(spec: TensorSpec, blocks: Array) -> PackedTensor:
    """Arrange GGUF's blocks as this CPU multiplies them fastest."""
    layout = native.native_layout()
    spec = spec.for_kernels(layout)
    buffer = np.zeros((spec.slabs, spec.stride), np.uint8)
    slabs = blocks.reshape(spec.slabs, -1)
    for slab, rows in zip(buffer[:, : spec.slab_bytes], slabs, strict=True):
        if spec.dtype.in_planes:
            planes = Planes(slab[: spec.side_offset], slab[spec.side_offset :])
            for plane, field in zip(planes[::-1], block_fields(rows), strict=True):
                plane.view(field.dtype)[: field.size] = field
            retile(spec, planes, planes, ROW_MAJOR, spec.tiling)
        else:
            slab[:] = rows.view(np.uint8)
            if spec.tiling != ROW_MAJOR:
                retile_blocks(spec, slab, ROW_MAJOR, spec.tiling)
    return PackedTensor(spec, layout, buffer.ravel(), 0)


def matmul(
    x: npt.ArrayLike,
    w: PackedTensor | Array,
    bias: npt.ArrayLike | None = None,
    *,
    out: Floats | None = None,
    threads: int | None = None,
) -> Floats:
    """Return `x @ w.T + bias` in float32, for x (…, inputs), w (outputs, inputs), bias (outputs,).

    For a PackedTensor, each row of the result has the same bits whatever the CPU, layout, thread
    count and batch. `threads` is an upper limit, by default the cores this process may use.
    A float16 or bfloat16 array is multiplied where it lies, and any other array by numpy.
    """
    x = _as_float32(x, "x")
    if isinstance(w, PackedTensor):
        matrix = w._matrix or w._prepare()
    elif isinstance(w, np.ndarray) and w.itemsize == 2 and native.is_float_matrix(w):
        matrix = native.float_matrix(w, fused=True)
    else:
        matrix, w = None, _as_float32(w, "w", order="K")
        if w.ndim != 2:
            raise ValueError(f"w must be a matrix, not shape {w.shape}")
    outputs, inputs = w.shape
    if not x.ndim or x.shape[-1] != inputs:
        raise ValueError(f"x has shape {x.shape}, but w of shape {w.shape} needs (…, {inputs})")
    if bias is not None:
        bias = _as_float32(bias, "bias")
        if bias.shape not in ((outputs,), (1, outputs)):  # the second is Marian's
            raise ValueError(f"bias has shape {bias.shape}, but w has {outputs} outputs")
    if threads is None:
        threads = _EVERY_CORE
    elif (threads := operator.index(threads)) < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")

    shape = (*x.shape[:-1], outputs)
    if out is None:
        out = np.empty(shape, _FLOAT32)
    elif not isinstance(out, np.ndarray) or out.dtype != _FLOAT32 or out.shape != shape:
        raise ValueError(f"out must be a float32 array of shape {shape}")
    elif not (out.flags.c_contiguous and out.flags.writeable):
        raise ValueError("out must be C-contiguous and writable")

    if matrix is not None:
        native.matmul(x, matrix, bias, out, threads)
    elif bias is None:
        np.matmul(x, np.asarray(w).T, out=out)
    else:
        np.add(x @ np.asarray(w).T, bias.reshape(outputs), out=out)
    return out


def kernel_matrix(w: PackedTensor | Array, *, fused: bool = False) -> native.Matrix:
    """Describe weights of shape (outputs, inputs) to the C kernels, which keep them alive.

    A contiguous float32, float16 or bfloat16 array, or the transpose of one, is used where it lies;
    any other is copied to float32. `fused` lets a float product use FMA, which is faster but makes
    its bits depend on the CPU and the batch.
    """
    if isinstance(w, PackedTensor):
        return w._matrix or w._prepare()
    if w.ndim != 2:
        raise ValueError(f"w must be a matrix, not shape {w.shape}")
    return native.float_matrix(w if native.is_float_matrix(w) else _as_float32(w, "w"), fused=fused)


def _as_float32(values: npt.ArrayLike, name: str, order: Literal["C", "K"] = "C") -> Floats:
    array = np.asarray(values)
    if array.dtype.kind in "cOSUMm":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return np.asarray(array, _FLOAT32, order)
