"""One team of threads for torch and the kernels."""

import ctypes
import functools

import torch

from ... import native


@functools.cache
def share_torch_threads() -> None:
    """Run the kernels on torch's OpenMP team, where it has one that they can enter.

    That team spins for a while after each of torch's operations, so a second pool would have to
    fight it for the cores.
    """
    # A library's handle also searches what it links to, so this is torch's own copy of OpenMP.
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        native.share_threads(ctypes.cast(entry, ctypes.c_void_p).value or 0)
