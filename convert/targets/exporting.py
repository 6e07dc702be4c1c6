"""What the exports share: each format lacks some of a model's types, names or attachments."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from ...format.dtypes import F32
from ...format.errors import FormatError
from ...format.sinks import Sink
from ..reports.notices import some_tensors
from ..retyping import cast
from ..source import Source
from ..tensors import Tensor


def storable_tensors(
    source: Source, format_name: str, holds: Callable[[str, Tensor], bool]
) -> dict[str, Tensor]:
    """Make f32 of each real-valued tensor that the format cannot hold, and say so."""
    tensors = dict(source.tensors)
    changed = defaultdict(list)
    for name, tensor in source.tensors.items():
        if holds(name, tensor):
            continue
        if tensor.dtype.is_plain and not tensor.dtype.is_float:
            raise FormatError(
                f"{source.path}: tensor '{name}' is {tensor.dtype}, which {format_name} cannot "
                "hold; choose another output format"
            )
        tensors[name] = cast(tensor, F32)
        changed[tensor.dtype].append(name)
    for dtype, names in changed.items():
        source.notices.tell(
            f"{'widened' if dtype.is_float else 'dequantised'} from {dtype} to f32, since "
            f"{format_name} cannot hold it: {some_tensors(names)}"
        )
    return tensors


def encode_name(source: Source, name: str, format_name: str, limit: int) -> bytes:
    """Give a tensor's name as UTF-8, for formats whose readers stop at a NUL."""
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        encoded = None
    if encoded is None or b"\0" in encoded or len(encoded) > limit:
        raise unusable_name(source, name, format_name)
    return encoded


def unusable_name(source: Source, name: str, format_name: str) -> FormatError:
    return FormatError(
        f"{source.path}: {format_name} cannot hold a tensor named '{name:.200}'; "
        "rename it, or choose another output format"
    )


def tell_omissions(source: Source, format_name: str, assets: list[str], *, metadata: bool) -> None:
    if omitted := ", ".join([*assets, *(["the metadata"] if metadata else [])]):
        source.notices.tell(f"not written, since {format_name} has no place for it: {omitted}")


def write_bytes(contents: Mapping[int, bytes], sink: Sink) -> None:
    """Write each run of bytes at its offset."""
    for offset, content in contents.items():
        sink.write(offset, np.frombuffer(content, np.uint8))
