"""Reading NumPy's .npy (a Python literal, then one array) and .npz (a zip of those)."""

import ast
import math
import re
import warnings
from typing import Any

import numpy as np

from ...format.dtypes import DType, dtype_named, dtype_of
from ...format.errors import FETCH_AGAIN
from ...format.inputs import InputFile, Region
from ..arrays.strided import row_major_strides, strided
from ..marian_format import CONFIG
from ..source import Source
from ..tensors import Tensor
from .archive import Archive
from .bad_input import HEAD_BYTES, note_unread, read_head
from .limits import checked_shape
from .marian import MAX_CONFIG_BYTES, check_config, config_text

_SUFFIX = ".npy"
_MAGIC = b"\x93NUMPY"
_LENGTH_BYTES = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}  # by version
_NUMBER = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")


def recognises(file: InputFile, head: bytes) -> bool:
    return head.startswith(_MAGIC)


def read(file: InputFile) -> Source:
    name, head = file.path.stem, read_head(file)
    return Source(
        file.path, "npy", [file], {name: _tensor_in(file.region(0, file.size), name, head)}
    )


def holds_arrays(archive: Archive) -> bool:
    return any(member.endswith(_SUFFIX) for member in archive.members)


def read_npz(archive: Archive) -> Source:
    source = Source(archive.file.path, "npz", [archive.file], {})
    for member in archive.members:
        if member.endswith(_SUFFIX):
            name, region = member.removesuffix(_SUFFIX), archive.region(member)
            source.tensors[name] = _tensor_in(region, name, archive.head(region, HEAD_BYTES))
        else:
            archive.region(member)  # an array whose name is damaged must not pass for a note
            source.left_out.append(member)
    note_unread(source, archive.file, archive.unread())
    return _with_marian_config(source, archive)


def _with_marian_config(source: Source, archive: Archive) -> Source:
    """Make the settings an asset, as they are when they come from a .bin."""
    if config := source.tensors.pop(CONFIG, None):
        check_config(archive.file, config)
        member = archive.read(f"{CONFIG}.npy", HEAD_BYTES + MAX_CONFIG_BYTES)
        source.assets[CONFIG] = config_text(member[len(member) - config.nbytes :])
        source.format = "Marian (npz)"
    return source


def described_dtype(description: Any) -> tuple[DType, int] | None:
    """Return the type and the byte-swap width of a string such as '>f4', if it is supported."""
    if not isinstance(description, str) or description[:1] not in ("<", ">", "|", "="):
        return None
    code = description[1:]
    if _NUMBER.fullmatch(code):
        dtype = dtype_of(np.dtype(code))
    else:
        dtype = dtype_named(code) if code[:1] in ("S", "U", "M", "m") else None
    return (dtype, swap_width(dtype) if description[0] == ">" else 0) if dtype else None


def swap_width(dtype: DType) -> int:
    """Return the size of the units that byte order applies to."""
    if dtype.name in ("c32", "c64", "c128"):
        return dtype.block_bytes // 2
    return {"S": 1, "U": 4}.get(dtype.array_dtype.kind, dtype.block_bytes)


def _tensor_in(region: Region, name: str, head: bytes) -> Tensor:
    """Describe the .npy that fills `region` and starts with `head`."""
    file = region.file
    header, offset = _header(file, name, head)
    described = described_dtype(header["descr"])
    if not described:
        raise file.error(
            f"array '{name}' has the unsupported dtype {header['descr']!s:.80} (objects, records "
            "and raw bytes such as bfloat16 have no portable meaning); save it as plain numbers"
        )
    (dtype, swap), shape = described, checked_shape(file, name, header["shape"])
    size = offset + math.prod(shape) * dtype.block_bytes
    if size != region.size:
        fault = "truncated" if size > region.size else "followed by other data"
        raise file.error(
            f"array '{name}' is {fault}: expected {size} bytes, found {region.size}; {FETCH_AGAIN}"
        )
    strides = None
    if header["fortran_order"]:
        strides = row_major_strides(shape[::-1], dtype.block_bytes)[::-1]
    element = dtype.array_dtype
    array = strided(name, region, element, shape, offset=offset, strides=strides, swap_width=swap)
    return Tensor(dtype, array)


def _header(file: InputFile, name: str, head: bytes) -> tuple[dict[str, Any], int]:
    """Parse the header here, since numpy's reader hands any text to its whole dtype grammar."""
    version_end = len(_MAGIC) + 2
    start = version_end + _LENGTH_BYTES.get(head[len(_MAGIC) : version_end], 0)
    end = start + int.from_bytes(head[version_end:start], "little")
    text = re.sub(r"(?<=[0-9])L\b", "", head[start:end].decode("latin1"))  # Python 2's longs
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        header = None  # MemoryError is how the parser refuses deep nesting
    if (
        not head.startswith(_MAGIC)
        or end > len(head)
        or not isinstance(header, dict)
        or header.keys() != {"descr", "fortran_order", "shape"}
        or not isinstance(header["fortran_order"], bool)
    ):
        raise file.error(
            f"the header of array '{name}' is truncated, damaged or over the limit of "
            f"{HEAD_BYTES} bytes; {FETCH_AGAIN}"
        )
    return header, end
