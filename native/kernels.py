"""The C kernels, taking numpy arrays.

Arrays are C-contiguous and need no alignment. "Floats" are float32, float16 or bfloat16. Every
call releases the GIL, and raises ValueError if sizes disagree or an output overlaps an input.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from . import _core
from .cpu import isa

if TYPE_CHECKING:
    from ._core import _Matrix

_Array = npt.NDArray[Any]
Matrix: TypeAlias = "_Matrix"

OK, NOT_FINITE, SCALE_OVERFLOW = _core.QUANTIZED, _core.NOT_FINITE, _core.SCALE_OVERFLOW

_FLOAT_TYPES: dict[np.dtype[Any], int] = {
    np.dtype(np.float32): _core.F32,
    np.dtype(np.float16): _core.F16,
    np.dtype(ml_dtypes.bfloat16): _core.BF16,
}
_INTEGER_TYPES: dict[np.dtype[Any], int] = {
    np.dtype(np.int8): _core.I8,
    np.dtype(np.int16): _core.I16,
}
_INTGEMM_TYPES = {
    "intgemm16": _core.I16,
    **dict.fromkeys(("intgemm8", "intgemm8shifted", "intgemm8shiftedAlpha"), _core.I8),
}


class BlockType(NamedTuple):
    """What Python needs of an entry in the table of src/block_types.h."""

    id: int
    weights: int
    size: int  # bytes of GGUF's block
    group: int  # weights that share a scale: the block, or one of its sub-blocks
    run: int  # neighbouring weights that are rounded together
    scale_plane: bool
    f16_offsets: tuple[int, ...]  # where GGUF's block has its f16 scale and offset, in bytes


BLOCK_TYPES = {name: BlockType(*entry) for name, entry in _core.block_types().items()}
_BLOCK_IDS = {name: entry.id for name, entry in BLOCK_TYPES.items()}
_SCALE_PLANE_IDS = {name: entry.id for name, entry in BLOCK_TYPES.items() if entry.scale_plane}
_GGUF_IDS = {name: entry.id for name, entry in BLOCK_TYPES.items() if not entry.scale_plane}


def _code(codes: dict[Any, int], dtype: object) -> int:
    isa()  # a misspelt LLAMA_CONVERT_ISA must not go unnoticed
    if dtype not in codes:
        raise TypeError(f"expected one of {', '.join(map(str, codes))}, not {dtype}")
    return codes[dtype]


def _floats(array: _Array) -> tuple[int, _Array]:
    code = _code(_FLOAT_TYPES, array.dtype)
    return code, array.view(np.uint16) if code == _core.BF16 else array  # bfloat16 has no buffer


def cast(src: _Array, dst: _Array) -> bool:
    """Convert floats, rounding to nearest even. Return False if a finite value overflowed."""
    return _core.cast(*_floats(src), *_floats(dst))


def max_abs(src: _Array) -> float:
    """Return the largest magnitude among floats: NaN if there is one, and 0 if there are none."""
    return _core.max_abs(*_floats(src))


def quantize_blocks(dtype_name: str, src: _Array, blocks: _Array) -> int:
    """Turn floats into GGUF's q8_0 or q4_0 blocks. Unless it returns OK, they are incomplete."""
    return _core.quantize_blocks(_code(_SCALE_PLANE_IDS, dtype_name), *_floats(src), blocks)


def dequantize_blocks(dtype_name: str, blocks: _Array, out: _Array) -> None:
    """Turn GGUF's blocks of any type that `matmul` takes into float32."""
    _core.dequantize_blocks(_code(_BLOCK_IDS, dtype_name), blocks, *_floats(out))


def quantize_integers(src: _Array, multiplier: float, out: _Array) -> None:
    """Multiply floats, round half to even, and clamp to ±127 for int8 or to all of int16."""
    _core.quantize_integers(_code(_INTEGER_TYPES, out.dtype), *_floats(src), multiplier, out)


def reorder(
    src: Any, dst: Any, row_bytes: int, from_tiling: tuple[int, int], to_tiling: tuple[int, int]
) -> None:
    """Change the (rows, run) tiling of whole tiles of rows. `src` may be `dst`."""
    _core.reorder(src, dst, row_bytes, *from_tiling, *to_tiling)


def matrix(
    dtype_name: str,
    slab: _Array,
    shape: tuple[int, int],
    tiling: tuple[int, int],
    multiplier: float,
    activation_multiplier: float,
) -> Matrix:
    """Check one slab of a packed tensor once, for `matmul` and `dequantize_rows` to use often."""
    code = _code(_SCALE_PLANE_IDS | _INTGEMM_TYPES, dtype_name)
    if dtype_name in _SCALE_PLANE_IDS:
        return _core.scale_plane_matrix(code, slab, *shape, *tiling)
    return _core.intgemm_matrix(code, slab, *shape, *tiling, multiplier, activation_multiplier)


def retile_gguf_blocks(
    dtype_name: str, rows: _Array, row_bytes: int, from_height: int, to_height: int
) -> None:
    """Change the height of the tiles of GGUF's blocks in place, in each whole group of 16 rows."""
    _core.retile_gguf_blocks(_code(_GGUF_IDS, dtype_name), rows, row_bytes, from_height, to_height)


def gguf_matrix(dtype_name: str, blocks: _Array, shape: tuple[int, int], height: int) -> Matrix:
    """Do as `matrix` does for GGUF's blocks, in tiles of `height` rows."""
    return _core.gguf_matrix(_code(_GGUF_IDS, dtype_name), blocks, *shape, height)


def is_float_matrix(array: _Array) -> bool:
    """Say whether `float_matrix` takes this array."""
    return (
        array.dtype in _FLOAT_TYPES
        and array.ndim == 2
        and array.size > 0
        and (array.flags.c_contiguous or array.flags.f_contiguous)
    )


def float_matrix(array: _Array, *, fused: bool) -> Matrix:
    """Do as `matrix` does for floats of shape (outputs, inputs), in C or Fortran order."""
    outputs, inputs = array.shape
    column_major = not array.flags.c_contiguous
    stored = array.T if column_major else array
    return _core.float_matrix(*_floats(stored), outputs, inputs, column_major, fused)
