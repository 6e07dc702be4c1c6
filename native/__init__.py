"""All that is not portable: C kernels, CPU detection and OS calls. Private."""

from ._core import copy_uncached, dequantize_rows, matmul, rms_norm, share_threads, usable_cores
from .cpu import ISAS, isa, native_layout, supported_isas, using_isa
from .kernels import (
    NOT_FINITE,
    OK,
    SCALE_OVERFLOW,
    Matrix,
    cast,
    dequantize_blocks,
    float_matrix,
    is_float_matrix,
    matrix,
    max_abs,
    quantize_blocks,
    quantize_integers,
    reorder,
)

__all__ = [
    "ISAS",
    "NOT_FINITE",
    "OK",
    "SCALE_OVERFLOW",
    "Matrix",
    "cast",
    "copy_uncached",
    "dequantize_blocks",
    "dequantize_rows",
    "float_matrix",
    "is_float_matrix",
    "isa",
    "matmul",
    "matrix",
    "max_abs",
    "native_layout",
    "quantize_blocks",
    "quantize_integers",
    "reorder",
    "rms_norm",
    "share_threads",
    "supported_isas",
    "usable_cores",
    "using_isa",
]
