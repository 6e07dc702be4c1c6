"""Reading Marian's .bin files, upstream's and the Bergamot fork's."""

import math
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np

from ....format.boxes import Box
from ....format.dtypes import U8, Array
from ....format.inputs import InputFile
from ....format.layouts import ROW_MAJOR, tiling_for
from ...arrays.inputs import Reader
from ...arrays.lazy import Derived, LazyArray
from ...arrays.strided import strided
from ...arrays.tiled import Untiled
from ...marian import layout as marian
from ...marian.alphas import as_alpha, holds_alpha
from ...retyping import as_floats
from ...source import Source
from ...tensors import Tensor
from .header import Item, damaged, read_items, recognises

__all__ = ["read", "recognises"]

MAX_CONFIG_BYTES = 1 << 24


def read(file: InputFile) -> Source:
    with file.path.open("rb") as stream:
        items = read_items(file, stream)
        tensors = {item.name: _tensor(item, stream) for item in items}
    is_fork = any(item.type.fork for item in items)
    source = Source(file.path, "Marian (Bergamot)" if is_fork else "Marian", [file], tensors)
    with Reader() as reader:
        if marian.CONFIG in tensors:
            config = tensors.pop(marian.CONFIG)
            check_config(file, config)
            source.assets[marian.CONFIG] = config_text(_read_whole(config, reader).tobytes())
        _attach_alphas(source, reader)
    packed = {tensor.dtype for tensor in tensors.values() if tensor.dtype.in_planes}
    if packed:
        source.dtype = max(packed, key=lambda dtype: (dtype.has_alpha, dtype.block_bytes)).name
    return source


def check_config(file: InputFile, config: Tensor) -> None:
    if config.dtype.name not in ("i8", "u8") or config.nbytes > MAX_CONFIG_BYTES:
        raise damaged(file, f"'{marian.CONFIG}' is not text of at most {MAX_CONFIG_BYTES} bytes")


def config_text(content: bytes) -> bytes:
    """Cut off the NUL that ends the settings, and any padding."""
    return content.partition(b"\0")[0]


def _read_whole(tensor: Tensor, reader: Reader) -> Array:
    return tensor.array.read_flat(0, math.prod(tensor.shape), reader)


def _tensor(item: Item, stream: BinaryIO) -> Tensor:
    name, dtype, file = item.name, item.type.dtype, item.region.file
    if not dtype.in_planes:
        return Tensor(dtype, strided(name, item.region, dtype.array_dtype, item.shape))

    transposed = not (item.type.fork and marian.is_embedding(name))
    shape = item.shape[::-1] if transposed else item.shape
    tiling = tiling_for(dtype, item.type.layout)
    fits = tiling == ROW_MAJOR or marian.fits_tiles(dtype, shape, tiling.run)
    if len(shape) != 2 or 0 in shape or not fits:
        raise damaged(file, f"tensor '{name}' has shape {item.shape}, which its type cannot hold")
    array: LazyArray
    if tiling == ROW_MAJOR:
        array = strided(name, item.region, dtype.array_dtype, shape)
    else:
        plane = strided(name, item.region, U8.array_dtype, (shape[0], item.nbytes // shape[0]))
        array = Untiled(plane, tiling, dtype.array_dtype, shape)

    stream.seek(item.region.offset + item.nbytes)
    stored = stream.read(marian.MULTIPLIER.size)
    if len(stored) < marian.MULTIPLIER.size:
        raise file.changed()
    (multiplier,) = marian.MULTIPLIER.unpack(stored)
    if multiplier == math.inf:  # Marian's 127 / 0 for a matrix of zeros, whose integers are junk
        return Tensor(dtype, _Zeros(array), transposed, 1.0)
    if not multiplier >= np.finfo(np.float32).tiny:
        raise damaged(file, f"tensor '{name}' has the impossible multiplier {multiplier}")
    return Tensor(dtype, array, transposed, multiplier)


@dataclass(frozen=True)
class _Zeros(Derived):
    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = 0


def _attach_alphas(source: Source, reader: Reader) -> None:
    """Give the Alpha type to each 8-bit matrix that has an alpha. The items stay as they are."""
    tensors = source.tensors
    for name, tensor in tensors.items():
        item = next((item for item in marian.alpha_names(name) if item in tensors), None)
        if tensor.dtype is not marian.INTGEMM8 or item is None:
            continue
        alpha = None
        if holds_alpha(tensors[item]):
            with np.errstate(over="ignore"):
                alpha = as_alpha(float(_read_whole(as_floats(tensors[item]), reader)[0]))
        if alpha:
            tensors[name] = replace(
                tensor, dtype=marian.INTGEMM8_ALPHA, activation_multiplier=alpha
            )
        else:
            source.notices.warn(
                f"{source.path}: '{item}' is not one positive number, so '{name}' stays intgemm8"
            )
