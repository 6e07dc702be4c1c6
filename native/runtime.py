"""The C forward pass, and the records that describe a model to it.

Vectors are the bytes of float32 values. The C checks that all sizes agree, and raises ValueError
if they don't. `threads` 0 means every usable core. Every call that computes releases the GIL.

- `check_block(Block)` and `check_expert(FeedForward)` check a record once, for frequent use.
- `run_blocks(blocks, hidden, sequences, kept, threads, tap, fetch_experts)` updates `hidden` in
  place. A sequence is (rows, first position, pages of its cache or None). Only the last `kept`
  rows are finished. `tap(tag, x, rows)`, if given, gets a copy of each projection's input, and for
  an expert the uint32 numbers of its rows. `fetch_experts(tag, numbers)` gives one or more of
  those experts, with None for each of the rest, for which it is called again. A key or value that
  f16 cannot hold raises FloatingPointError.
- `project_rows(projection, x, out, threads)` multiplies.
- `normalize_rows(norm, x, threads)` works in place, and so does `soft_cap(x, cap)`, which gives
  cap * tanh(x / cap).
"""

from enum import IntEnum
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
        soft_cap,
    )
else:
    from ._core import check_block, check_expert, normalize_rows, project_rows, run_blocks, soft_cap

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

# These are those of src/runtime/arithmetic.h and bindings.c.
SPAN = 256  # positions in a page of the cache
KEY_GROUP = 32  # positions whose keys are stored side by side
HEAD_STEP = 16  # cached heads are padded to a multiple of this size
MAX_HEAD_SIZE = 512
MAX_POSITIONS = 1 << 24


class Activation(IntEnum):
    SILU = 0
    GELU_TANH = 1
    GELU_ERF = 2


class Norm(NamedTuple):
    weight: bytes
    bias: bytes | None
    epsilon: float
    centered: bool  # LayerNorm, not RMS


class Linear(NamedTuple):
    matrix: Matrix
    bias: bytes | None = None


class Projection(NamedTuple):
    """One to three matrices that share an input. Their outputs lie side by side."""

    parts: tuple[Linear, ...]
    tag: object = None


class Attention(NamedTuple):
    first: Projection  # gives the queries, then the keys, then the values
    last: Projection
    heads: int
    kv_heads: int
    head_size: int
    layer: int  # its place in each page of the cache
    scale: float  # of the scores
    query_norm: Norm | None = None  # as wide as one head, or as all of them
    key_norm: Norm | None = None
    frequencies: bytes | None = None  # RoPE's, in radians a position, one for each pair
    rope_factor: float = 1.0  # of the cosines and sines
    neighbours: bool = False  # RoPE pairs element 2i with 2i + 1, not i with i + pairs
    causal: bool = True
    cap: float = 0.0  # of the scores
    window: int = 0  # positions that a query sees, its own included; 0 for all


class FeedForward(NamedTuple):
    first: Projection  # if it gives twice what the last takes, its first half is a gate
    last: Projection
    activation: Activation


class Mixture(NamedTuple):
    router: Projection  # a score for each expert, then perhaps the shared expert's gate
    experts: int
    top_k: int
    renormalize: bool  # the chosen experts' weights add up to 1
    shared: FeedForward | None = None
    tag: object = None


class Block(NamedTuple):
    """hidden = sum_norm(hidden + residual_scale * output_norm(transform(input_norm(hidden))))"""

    attention: Attention | None = None  # the transform is exactly one of these three
    feed_forward: FeedForward | None = None
    mixture: Mixture | None = None
    input_norm: Norm | None = None
    output_norm: Norm | None = None
    sum_norm: Norm | None = None
    residual_scale: float = 1.0
