"""Random packed weights, for the benchmarks of the kernels."""

import numpy as np

from llama_convert import native
from llama_convert.format.dtypes import DTYPES
from llama_convert.format.specs import PAGE, TensorSpec
from llama_convert.loader.packed import PackedTensor


def noise(size):
    """Return random bytes that start on a page, as a mapped file's do."""
    space = np.empty(size + PAGE, np.uint8)
    aligned = space[-space.ctypes.data % PAGE :][:size]
    pattern = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    for start in range(0, size, len(pattern)):
        aligned[start : start + len(pattern)] = pattern[: size - start]
    return aligned


def activations(rows, inputs):
    return np.random.default_rng(1).standard_normal((rows, inputs), np.float32)


def matrices(dtype, side, count=1, layout=None):
    """Return `count` square matrices, by default in the layout of the ISA in use."""
    layout = layout or native.native_layout()
    spec = TensorSpec(DTYPES[dtype], (count, side, side)).for_kernels(layout)
    stack = PackedTensor(spec, layout, noise(spec.size), 0, multiplier=100.0)
    if spec.dtype.has_scale_plane:
        stack.scales[:] = 0.01
    return list(stack)
