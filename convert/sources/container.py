"""Reading our own format."""

from functools import partial

import numpy as np

from ...format.container import map_container
from ...format.dtypes import U8
from ...format.header import MAGIC
from ...format.index import Entry
from ...format.inputs import InputFile, Region
from ...format.pieces import Planes, scale_tiling
from ...format.specs import SCALE_BYTES, Piece, TensorSpec
from ...format.validation import check_records
from ..arrays.lazy import LazyArray, element_dtype
from ..arrays.reader import Reader
from ..arrays.strided import JoinedBlocks, Untiled, row_major_strides, strided
from ..source import Source
from ..tensors import Tensor

FORMAT = "llama-convert"


def recognises(file: InputFile, head: bytes) -> bool:
    # Also with a mangled magic number, which opening the file then explains.
    return head[1:4] == MAGIC[1:4] or MAGIC.startswith(head)


def read(file: InputFile) -> Source:
    container = map_container(file.path)
    index = container.index
    tensors = {}
    for name, number in index.tensors.items():
        entry = index.entry(number)
        tensors[name] = _tensor(entry, file.region(index.offset(number), entry.spec.size))
    return Source(
        file.path,
        FORMAT,
        [file],
        tensors,
        metadata=container.metadata(),
        assets={name: container.attachment(number) for name, number in index.assets.items()},
        dtype=container.header.dtype,
        verify=partial(_verify, file),
    )


def _verify(file: InputFile) -> None:
    """Check the checksums by reading: touching the mapping of a file that shrank is fatal."""
    container = map_container(file.path)

    def read_planes(number: int, piece: Piece) -> Planes:
        planes = Planes(
            *(np.empty(at.stop - at.start, np.uint8) for at in (piece.data, piece.side))
        )
        tensor = file.region(container.index.offset(number), container.index.spec(number).size)
        with Reader() as reader:
            reader.read(tensor, piece.data.start, planes.data)
            reader.read(tensor, piece.side.start, planes.side)
        return planes

    check_records(container, container.index.owners.tolist(), read_planes)


def _tensor(entry: Entry, region: Region) -> Tensor:
    name, spec, dtype = entry.name, entry.spec, entry.spec.dtype
    element = element_dtype(dtype)
    shape = (*spec.shape[:-1], spec.shape[-1] // dtype.block_elements) if spec.shape else ()
    array: LazyArray
    if not dtype.in_planes:
        strides = row_major_strides(shape, element.itemsize)
        strides = (spec.stride, *strides[1:]) if spec.stacked else strides
        array = strided(name, region, element, shape, strides=strides)
    elif dtype.has_multiplier:
        array = Untiled(_plane(name, spec, region, 0, spec.unit_bytes), spec.tiling, element, shape)
    else:
        data = _plane(name, spec, region, 0, spec.unit_bytes)
        side = _plane(name, spec, region, spec.side_offset, spec.side_unit_bytes)
        integers = Untiled(
            data, spec.tiling, np.dtype(f"V{dtype.block_bytes - SCALE_BYTES}"), shape
        )
        scales = Untiled(side, scale_tiling(spec.tiling), np.dtype(np.uint16), shape)
        array = JoinedBlocks(integers, scales, dtype)
    return Tensor(dtype, array, spec.transposed, entry.multiplier, entry.activation_multiplier)


def _plane(name: str, spec: TensorSpec, region: Region, offset: int, row_bytes: int) -> LazyArray:
    stack = spec.shape[:-2]
    shape, strides = (spec.units, row_bytes), (*row_major_strides(stack, spec.stride), row_bytes, 1)
    return strided(name, region, U8.array_dtype, (*stack, *shape), offset=offset, strides=strides)
