"""Reading GGUF, whole or split into parts."""

import json
import re
from dataclasses import dataclass

import numpy as np

from ...format.dtypes import F32, Array
from ...format.gguf import MAGIC, SPLIT_KEYS, TYPES_ASSET, Header, Placed, all_parts, read_header
from ...format.inputs import InputFile
from ...format.pieces import Box
from ...native import BLOCK_TYPES
from ..arrays.lazy import Constant, Derived, element_dtype
from ..arrays.reader import Reader
from ..arrays.strided import strided
from ..source import Source
from ..tensors import Tensor
from .bad_input import note_unread

FORMAT = "GGUF"
# The key, the code for a string and the string's length, then the string.
_IMATRIX_TYPE = re.compile(rb"general\.type.{12}imatrix", re.DOTALL)
# Where a block has its f16 fields, for the types in which all else is single bytes. The others
# hold wider bit fields, whose big-endian form nothing defines.
_HALF_OFFSETS: dict[str, tuple[int, ...]] = {
    name: BLOCK_TYPES[name].f16_offsets
    for name in ("q8_0", "q4_0", "q4_1", "iq4_nl", "mxfp4", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K")
}
# The kernels do not know these types.
_HALF_OFFSETS |= {"q1_0": (0,), "q2_0": (0,), "nvfp4": (), "tq1_0": (52,), "tq2_0": (64,)}


def recognises(file: InputFile, head: bytes) -> bool:
    return head.startswith(MAGIC)


def is_imatrix(head: bytes) -> bool:
    """Whether a file holds llama-imatrix's statistics, which it says in its first key."""
    return head.startswith(MAGIC) and bool(_IMATRIX_TYPE.search(head))


def read(file: InputFile) -> Source:
    parts = all_parts(read_header(file))
    tensors = {placed.name: _tensor(part, placed) for part in parts for placed in part.tensors}
    first = parts[0]  # the only one with the model's metadata
    metadata = {key: value for key, value in first.metadata.items() if key not in SPLIT_KEYS}
    types = {
        "metadata": {key: first.types[key] for key in metadata},
        "tensors": {name: tensor.dtype.name for name, tensor in tensors.items()},
    }
    source = Source(
        file.path,
        FORMAT,
        [part.file for part in parts],
        tensors,
        metadata=metadata,
        assets={TYPES_ASSET: json.dumps(types).encode()},
    )
    for part in parts:
        note_unread(source, part.file, part.unread)
    if metadata.get("general.type") == "imatrix":
        source.notices.warn(
            f"{file.path} is an importance matrix, not a model; give it to --imatrix"
        )
    return source


def _tensor(part: Header, placed: Placed) -> Tensor:
    name, dtype, blocks, offset = placed
    element, is_plain = element_dtype(dtype), dtype.is_plain
    if not placed.size:
        dtype = dtype if is_plain else F32  # block types cannot be empty in our files
        return Tensor(dtype, Constant(b"", dtype.array_dtype, placed.shape))
    region = part.file.region(part.data_start + offset, placed.size)
    swap_width = element.itemsize if part.big_endian and is_plain else 0
    array = strided(name, region, element, blocks, swap_width=swap_width)
    if is_plain or not part.big_endian:
        return Tensor(dtype, array)
    if dtype.name not in _HALF_OFFSETS:
        raise part.file.error(
            f"tensor '{name}' is {dtype}, which has no agreed big-endian form; "
            "start from the little-endian release of the model"
        )
    return Tensor(dtype, _SwappedHalves(array, _HALF_OFFSETS[dtype.name]))


@dataclass(frozen=True)
class _SwappedHalves(Derived):
    offsets: tuple[int, ...]

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        blocks = self.inner.read(box, reader)
        raw = blocks.view(np.uint8).reshape(-1, blocks.itemsize)
        for at in self.offsets:
            raw[:, [at, at + 1]] = raw[:, [at + 1, at]]
        out[...] = blocks
