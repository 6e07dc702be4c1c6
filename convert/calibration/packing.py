"""Blocks in memory, as operands of `matmul`."""

import numpy as np

from ... import native
from ...format.dtypes import Q8_0, Array
from ...format.layouts import ROW_MAJOR
from ...format.pieces import Planes, block_fields, retile, retile_blocks
from ...format.specs import TensorSpec
from ...loader.packed import PackedTensor
from ..retyping import round_to_nearest
from ..tensors import element_dtype


def pack(spec: TensorSpec, blocks: Array) -> PackedTensor:
    """Arrange GGUF's blocks as this CPU multiplies them fastest."""
    layout = native.native_layout()
    spec = spec.for_kernels(layout)
    buffer = np.zeros((spec.slabs, spec.stride), np.uint8)
    slabs = blocks.reshape(spec.slabs, -1)
    for slab, rows in zip(buffer[:, : spec.slab_bytes], slabs, strict=True):
        if spec.dtype.in_planes:
            planes = Planes(slab[: spec.side_offset], slab[spec.side_offset :])
            for plane, field in zip(planes[::-1], block_fields(rows), strict=True):
                plane.view(field.dtype)[: field.size] = field
            retile(spec, planes, planes, ROW_MAJOR, spec.tiling)
        else:
            slab[:] = rows.view(np.uint8)
            if spec.tiling != ROW_MAJOR:
                retile_blocks(spec, slab, ROW_MAJOR, spec.tiling)
    return PackedTensor(spec, layout, buffer.ravel(), 0)


def pack_q8(matrix: Array) -> PackedTensor:
    """Round floats to q8_0, whose products are several times as fast."""
    blocks = np.empty((len(matrix), matrix.shape[1] // Q8_0.block_elements), element_dtype(Q8_0))
    round_to_nearest(matrix, Q8_0, blocks.view(np.uint8))
    return pack(TensorSpec(Q8_0, matrix.shape), blocks)
