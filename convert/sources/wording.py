"""Phrases that several messages share."""

from collections.abc import Collection
from itertools import islice

_MOST_LISTED = 12


def listed(names: Collection[str]) -> str:
    shown = ", ".join(f"{name:.200}" for name in islice(names, _MOST_LISTED))
    hidden = len(names) - _MOST_LISTED
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def with_count(name: str, tensors: int) -> str:
    return f"{name} ({tensors} tensor{'s' * (tensors != 1)})"
