from typing import Any, NewType, TypeAlias

from ._rounding import *  # noqa: F403
from ._runtime import *  # noqa: F403

_Buffer: TypeAlias = Any  # C-contiguous; numpy's stubs declare the protocol only from Python 3.12
_Matrix = NewType("_Matrix", object)

F32: int
F16: int
BF16: int
I8: int
I16: int
QUANTIZED: int
NOT_FINITE: int
SCALE_OVERFLOW: int

def supported_isas() -> dict[str, str]: ...  # name: layout, slowest first
def select_isa(index: int, /) -> None: ...
def isa() -> str: ...
def usable_cores() -> int: ...
def limit_cores(count: int, /) -> None: ...
def team_is_resting() -> bool: ...
def share_threads(gomp_parallel_address: int, /) -> None: ...
def cast(src_type: int, src: _Buffer, dst_type: int, dst: _Buffer, /) -> bool: ...
def max_abs(src_type: int, src: _Buffer, /) -> float: ...
def block_types() -> dict[str, tuple[int, int, int, int, int, bool, tuple[int, ...]]]: ...
def quantize_blocks(block_type: int, src_type: int, src: _Buffer, blocks: _Buffer, /) -> int: ...
def dequantize_blocks(block_type: int, blocks: _Buffer, dst_type: int, dst: _Buffer, /) -> None: ...
def quantize_integers(
    weight_type: int, src_type: int, src: _Buffer, multiplier: float, out: _Buffer, /
) -> None: ...
def reorder(
    src: _Buffer,
    dst: _Buffer,
    row_bytes: int,
    from_rows: int,
    from_run: int,
    to_rows: int,
    to_run: int,
    /,
) -> None: ...
def copy_uncached(src: _Buffer, dst: _Buffer, /) -> None: ...
def intgemm_matrix(
    weight_type: int,
    slab: _Buffer,
    outputs: int,
    inputs: int,
    tile_rows: int,
    tile_run: int,
    multiplier: float,
    activation_multiplier: float,
    /,
) -> _Matrix: ...
def scale_plane_matrix(
    block_type: int, slab: _Buffer, outputs: int, inputs: int, tile_rows: int, tile_run: int, /
) -> _Matrix: ...
def float_matrix(
    float_type: int, floats: _Buffer, outputs: int, inputs: int, column_major: bool, fused: bool, /
) -> _Matrix: ...
def gguf_matrix(
    block_type: int, blocks: _Buffer, outputs: int, inputs: int, tile_rows: int, /
) -> _Matrix: ...
def retile_gguf_blocks(
    block_type: int, blocks: _Buffer, row_bytes: int, from_rows: int, to_rows: int, /
) -> None: ...
def dequantize_rows(
    matrix: _Matrix, int64_ids: _Buffer, out: _Buffer, /
) -> bool: ...  # ids in range
def matmul(
    x: _Buffer, matrix: _Matrix, bias: _Buffer | None, out: _Buffer, threads: int, /
) -> None: ...
def read_runs(handle: int, buffer: _Buffer, offset: int, run: int, stride: int, /) -> int: ...
