"""The C forward pass, and the records that describe a model to it.

Vectors are the bytes of float32 values. The C checks that all sizes agree, and raises ValueError
if they don't. `threads` 0 means every usable core. Every call that computes releases the GIL.

- `check_block(record)` and `check_expert(record)` check a dict once, for frequent use. A block's
  has "kind", "layer", "width", its scales and norms, the fields that its kind of op reads in
  `src/runtime/`, and where the op has them its state's "offset" and "pool", and "carried_at".
- `run_blocks(blocks, row_width, hidden, sequences, threads, hook, fetch_experts)` updates `hidden`
  in place. A sequence is (rows, first position, rows kept, each pool's pages or None, recurrent
  state or None). Only the last rows of each that are kept are finished, and they end up together at
  the end of `hidden`.
  `hook(tag, x, rows)`, if given, gets a copy of each projection's input, and for an
  expert the uint32 numbers of its rows. `fetch_experts(layer, numbers)` returns one or more of
  those experts, with None for each of the rest, for which it is called again. A key or value that
  f16 cannot hold raises FloatingPointError.
- `project_rows(projection, x, out, threads)` multiplies.
- `normalize_rows(norm, x, threads)` works in place, and so does `soft_cap(x, cap)`, which gives
  cap * tanh(x / cap).
"""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from .kernels import Matrix

if TYPE_CHECKING:
    from ._runtime import (
        _Block,
        _Expert,
        check_block,
        check_expert,
        normalize_rows,
        project_rows,
        run_blocks,
        runtime_limits,
        soft_cap,
    )
else:
    from ._core import (
        check_block,
        check_expert,
        normalize_rows,
        project_rows,
        run_blocks,
        runtime_limits,
        soft_cap,
    )

__all__ = [
    "check_block",
    "check_expert",
    "normalize_rows",
    "project_rows",
    "run_blocks",
    "soft_cap",
]

CheckedBlock: TypeAlias = "_Block"
CheckedExpert: TypeAlias = "_Expert"

# A page of the cache has SPAN positions. The keys of KEY_GROUP positions lie side by side, and each
# head is padded to a multiple of HEAD_STEP. A recurrent head's is to one of RECURRENCE_TILE.
SPAN, KEY_GROUP, HEAD_STEP, RECURRENCE_TILE = runtime_limits()[:4]
MAX_HEAD_WIDTH, MAX_STATE_DEPTH, MAX_POSITIONS = runtime_limits()[4:]


class Norm(NamedTuple):
    weight: bytes
    bias: bytes | None
    epsilon: float
    centered: bool  # LayerNorm, not RMS


class Linear(NamedTuple):
    matrix: Matrix
    bias: bytes | None = None


class Projection(NamedTuple):
    """One to four matrices that share an input. Their outputs lie side by side."""

    parts: tuple[Linear, ...]
    tag: object = None  # the hook is not shown a projection without one
    order: bytes | None = None  # uint32: which of the products each output is
