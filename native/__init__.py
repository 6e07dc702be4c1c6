"""All that is not portable: C kernels, CPU detection and OS calls. Private."""

from . import system
from ._core import (
    copy_uncached,
    dequantize_rows,
    limit_cores,
    matmul,
    share_threads,
    team_is_resting,
    usable_cores,
)
from .cpu import ISAS, isa, native_layout, supported_isas, using_isa
from .kernels import (
    BLOCK_TYPES,
    NOT_FINITE,
    OK,
    SCALE_OVERFLOW,
    Matrix,
    cast,
    dequantize_blocks,
    float_matrix,
    gguf_matrix,
    is_float_matrix,
    matrix,
    max_abs,
    quantize_blocks,
    quantize_integers,
    reorder,
    retile_gguf_blocks,
)

__all__ = [
    "BLOCK_TYPES",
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
    "gguf_matrix",
    "is_float_matrix",
    "isa",
    "limit_cores",
    "matmul",
    "matrix",
    "max_abs",
    "native_layout",
    "quantize_blocks",
    "quantize_integers",
    "reorder",
    "retile_gguf_blocks",
    "share_threads",
    "supported_isas",
    "team_is_resting",
    "usable_cores",
    "using_isa",
]

limit_cores(system.cpu_quota() or 0)  # a container's quota bounds every default count of threads
