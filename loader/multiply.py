"""Activations times weights."""

import operator
from typing import Literal

import numpy as np
import numpy.typing as npt

from .. import native
from ..format.dtypes import Array
from .packed import Floats, PackedTensor

_FLOAT32 = np.dtype(np.float32)
_EVERY_CORE = 0


def matmul(
    x: npt.ArrayLike,
    w: PackedTensor | Array,
    bias: npt.ArrayLike | None = None,
    *,
    out: Floats | None = None,
    threads: int | None = None,
) -> Floats:
    """Give `x @ w.T + bias` in float32, for x (…, inputs), w (outputs, inputs), bias (outputs,).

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
