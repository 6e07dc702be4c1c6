"""What every output format is asked for and plans, and what their plans share."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...format.dtypes import F32
from ...format.errors import FormatError, some_tensors
from ...format.pieces import Sink
from ..running.tasks import Task
from ..source import Notices, Source
from ..tensors import Tensor, cast


@dataclass(frozen=True)
class Request:
    label: str  # the output's path
    dtype: str | None  # the main tensor type, if one was asked for
    layout: str
    file_type: str | None = None  # the name of the mix of types, such as "q4_k_m"
    max_shard_size: int | None = None  # bytes
    metadata: Mapping[str, Any] = field(default_factory=dict)  # to set in the target's own way
    provenance: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class PlannedFile:
    """One file that holds tensors. It starts out as zeros."""

    size: int
    tasks: Sequence[Task]
    finish: Callable[[Sink], None]  # writes headers and the like, after every task has run
    consume: Callable[[str, Any], object] = lambda name, result: None  # each step's, in order
    name: str | None = None  # in a folder or a set of shards; otherwise it is the output itself


@dataclass
class OutputPlan:
    """A whole output, planned without reading any tensor."""

    tensors: dict[str, Tensor]  # as they will be written
    files: list[PlannedFile]
    is_folder: bool = False  # otherwise named files lie beside the output's path
    companions: dict[str, bytes] = field(default_factory=dict)  # small files, by relative path
    # Whether an existing file of this relative path would be taken for part of the new model.
    supersedes: Callable[[str], object] = lambda name: False

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) + sum(map(len, self.companions.values()))


# Plans the output for an arranged source whose tensors have got their types.
Planner = Callable[[Source, Request], OutputPlan]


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
    """Return a tensor's name as UTF-8, for formats whose readers stop at a NUL."""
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


def split_by_size(
    notices: Notices, sizes: Mapping[str, int], limit: int, first_overhead: int, overhead: int
) -> list[list[str]]:
    """Return the names in each shard, in order, and tell of what cannot keep to the limit.

    `sizes` include each tensor's entry in the header; the overheads are the rest of a header.
    """
    shards: list[list[str]] = [[]]
    used = first_overhead
    for name, size in sizes.items():
        # A large first header, with a tokenizer in it, may have to stand alone.
        if used + size > limit and (shards[-1] or overhead + size <= limit):
            shards.append([])
            used = overhead
        shards[-1].append(name)
        used += size
    oversized = [name for name, size in sizes.items() if overhead + size > limit]
    if oversized:
        notices.tell(f"over --max-shard-size, as tensors are not cut: {some_tensors(oversized)}")
    if first_overhead > limit:
        notices.tell("the first shard is over --max-shard-size, as the metadata is not cut")
    return shards


def shard_name(stem: str, number: int, count: int, suffix: str) -> str:
    """Name a shard, counted from 0, as transformers and llama.cpp both do."""
    return f"{stem}-{number + 1:05}-of-{count:05}{suffix}"


def shard_pattern(stem: str, suffix: str) -> re.Pattern[str]:
    """Match the unsharded file and any of its shards."""
    return re.compile(rf"{re.escape(stem)}(-[0-9]+-of-[0-9]+)?{re.escape(suffix)}")
