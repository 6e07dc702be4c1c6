"""The quantisers that search for their scales, taking C-contiguous numpy arrays.

They release the GIL, and give the same bytes on every processor.
"""

from typing import Any

import numpy.typing as npt

from . import _core
from .kernels import _floats

_Array = npt.NDArray[Any]


def round_blocks(
    dtype_name: str, src: _Array, blocks: _Array, importance: _Array | None = None
) -> int:
    """Round rows of floats to GGUF's blocks, which are incomplete unless this gives OK.

    `importance` weights each column's squared error. It is float32, positive and near 1.
    """
    return _core.round_blocks(dtype_name, *_floats(src), importance, blocks)
