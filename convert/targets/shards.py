"""Dividing an output's tensors among files of a limited size."""

import re
from collections.abc import Mapping

from ..reports.notices import some_tensors
from ..source import Notices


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
