"""Reading safetensors: a header's length, the JSON header, then the tensors end to end."""

import math
import re
from typing import Any

from ...format.dtypes import DTYPES
from ...format.errors import FETCH_AGAIN, UPGRADE
from ...format.inputs import LIFT, InputFile, allowed
from ...models.values import parse_json_object
from ..arrays.strided import strided
from ..source import Source
from ..tensors import Tensor
from .limits import MAX_HEADER_BYTES, are_sizes, check_json_size, checked_shape

# safetensors' name: our type. An F4 shape counts single values where ours counts pairs.
SAFETENSORS_DTYPES = {
    **{
        name.upper(): DTYPES[name]
        for name in ("bool", "f64", "f32", "f16", "bf16", "c64", "f8_e5m2")
    },
    **{
        f"{kind}{bits}".upper(): DTYPES[f"{kind}{bits}"]
        for kind in "iu"
        for bits in (8, 16, 32, 64)
    },
    "F8_E4M3": DTYPES["f8_e4m3fn"],
    "F8_E4M3FNUZ": DTYPES["f8_e4m3fnuz"],
    "F8_E5M2FNUZ": DTYPES["f8_e5m2fnuz"],
    "F8_E8M0": DTYPES["f8_e8m0fnu"],
    "F4": DTYPES["f4_e2m1fn_x2"],
}
_LENGTH_BYTES = 8


def recognises(file: InputFile, head: bytes) -> bool:
    # There is no magic number, but the length is not text, and an object follows it.
    text = head[_LENGTH_BYTES:].lstrip()
    opens_object = text[:1] == b"{" and text[1:].lstrip()[:1] in b'"}'
    return opens_object and bool(re.search(rb"[^ -~\s]", head[:_LENGTH_BYTES]))


def read(file: InputFile) -> Source:
    with file.path.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > allowed(MAX_HEADER_BYTES):
            raise file.error(
                f"its header of {length} bytes is over the limit of {MAX_HEADER_BYTES}; {LIFT}"
            )
        data_start = _LENGTH_BYTES + file.region(_LENGTH_BYTES, length).size
        content = stream.read(length)
    check_json_size(content, file.path)
    header = parse_json_object(content, file.path, "the safetensors header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise file.error(f"its __metadata__ is not a table of strings; {FETCH_AGAIN}")
    names = _in_file_order(file, header, data_start)
    tensors = {name: _tensor(file, name, header[name], data_start) for name in names}
    return Source(file.path, "safetensors", [file], tensors, metadata=metadata)


def _in_file_order(file: InputFile, header: dict[str, Any], data_start: int) -> list[str]:
    """Sort the names, checking that their ranges cover the data exactly once."""
    for name, entry in header.items():
        if not isinstance(entry, dict) or not are_sizes(entry.get("data_offsets"), 2):
            raise file.error(f"tensor '{name}' has no valid data_offsets; {FETCH_AGAIN}")
    names, end = sorted(header, key=lambda name: header[name]["data_offsets"]), 0
    for name in names:
        start, stop = header[name]["data_offsets"]
        if start != end:
            fault = "overlaps" if start < end else "leaves a gap after"
            raise file.error(f"tensor '{name}' {fault} the data before it; {FETCH_AGAIN}")
        end = stop
    if data_start + end > file.size:
        raise file.truncated(data_start + end)
    if data_start + end < file.size:
        raise file.error(
            f"too long: expected {data_start + end} bytes, found {file.size}; {FETCH_AGAIN}"
        )
    return names


def _tensor(file: InputFile, name: str, entry: dict[str, Any], data_start: int) -> Tensor:
    label = entry.get("dtype")
    if not isinstance(label, str):
        raise file.error(f"tensor '{name}' has no dtype; {FETCH_AGAIN}")
    if label not in SAFETENSORS_DTYPES:
        raise file.error(f"tensor '{name}' has the unsupported dtype {label:.40}; {UPGRADE}")
    dtype, shape = SAFETENSORS_DTYPES[label], checked_shape(file, name, entry.get("shape"))
    if label == "F4":
        if not shape or shape[-1] % 2:
            raise file.error(f"tensor '{name}' is F4 with rows that are not whole bytes")
        shape = (*shape[:-1], shape[-1] // 2)
    start, stop = entry["data_offsets"]
    size = math.prod(shape) * dtype.block_bytes
    if size != stop - start:
        raise file.error(
            f"tensor '{name}' needs {size} bytes but is given {stop - start}; {FETCH_AGAIN}"
        )
    region = file.region(data_start + start, size)
    return Tensor(dtype, strided(name, region, dtype.array_dtype, shape))
