"""The kernel form of GGUF's blocks, as a variant holds it.

It has the blocks' size, and is stored as a tensor of bytes, so that no reader mistakes it for them.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ...format.dtypes import U8, Array
from ...format.layouts import ROW_GROUP, ROW_MAJOR
from ...format.pieces import retile_blocks
from ...format.specs import PIECE_BYTES, TensorSpec
from ...native import system


def spec_in_variant(spec: TensorSpec, layout: str) -> TensorSpec:
    """Describe a tensor of the model as the variant for `layout` stores it."""
    if not spec.has_kernel_form:
        return spec.in_layout(layout)
    return TensorSpec(U8, (*spec.shape[:-1], spec.block_row_bytes), stacked=spec.stacked)


def kernel_form_pieces(spec: TensorSpec, layout: str, blocks: Iterable[Array]) -> Iterator[Array]:
    """Turn the pieces of a slab of blocks into its kernel form's, each valid until the next.

    The pieces of neither end where a group of rows does, so what is left over waits for more.
    """
    tiling, group = spec.for_kernels(layout).tiling, ROW_GROUP * spec.block_row_bytes
    room = min(spec.slab_bytes, 2 * PIECE_BYTES + group)
    # Not malloc's, which would keep the memory in this worker for good.
    pending = np.frombuffer(system.allocate(room), np.uint8)
    tiled = filled = 0  # bytes of `pending`
    for piece in blocks:
        pending[filled : filled + piece.size] = piece
        filled += piece.size
        retile_blocks(spec, pending[tiled : filled - (filled - tiled) % group], ROW_MAJOR, tiling)
        tiled = filled - (filled - tiled) % group
        sent = tiled - tiled % PIECE_BYTES
        for start in range(0, sent, PIECE_BYTES):
            yield pending[start : start + PIECE_BYTES]
        pending[: filled - sent] = pending[sent:filled]
        tiled, filled = tiled - sent, filled - sent
    for start in range(0, filled, PIECE_BYTES):
        yield pending[start : min(start + PIECE_BYTES, filled)]
