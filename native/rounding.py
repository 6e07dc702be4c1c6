"""The quantisers that search for their scales, taking C-contiguous numpy arrays.

They release the GIL, and give the same bytes on every processor.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from . import _core
from .kernels import _BLOCK_IDS, BLOCK_TYPES, _code, _floats

_Array = npt.NDArray[Any]


def round_blocks(
    dtype_name: str, src: _Array, blocks: _Array, importance: _Array | None = None
) -> int:
    """Round rows of floats to GGUF's blocks, which are incomplete unless this returns OK.

    `importance` weights each column's squared error. It is float32, positive and near 1.
    """
    return _core.round_blocks(_code(_BLOCK_IDS, dtype_name), *_floats(src), importance, blocks)


def group_size(dtype_name: str) -> int:
    """Return the number of weights that share a scale: a block, or one of its sub-blocks."""
    return BLOCK_TYPES[dtype_name].group


def run_length(dtype_name: str) -> int:
    """Return the number of neighbouring weights that are rounded together: 1, or 8 for a grid."""
    return BLOCK_TYPES[dtype_name].run


def round_with_feedback(
    dtype_name: str, columns: _Array, order: _Array, costs: _Array, feedback: _Array, blocks: _Array
) -> int:
    """Round one block of each row of a matrix, a run of columns at a time, into `blocks`.

    `columns` is float32 (block, rows), and is replaced by the values that were stored. Column i
    has the place `order[i]` in the block, its squared error costs `costs[i]`, and it gives up
    `feedback[i, j]` times the error of each earlier column j. A group's columns are together, and
    a run's are also in their own order.
    """
    parts = (order.astype(np.uint8), costs.astype(np.float32), feedback.astype(np.float32))
    plan = b"".join(part.tobytes() for part in parts)
    return _core.round_with_feedback(_code(_BLOCK_IDS, dtype_name), columns, plan, blocks)
