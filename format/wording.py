"""Phrases that several messages share."""

import shlex
from collections.abc import Collection
from itertools import islice

A_FEW = 3
_A_CHOICE = 12  # where the reader is to pick one


def listed(names: Collection[str], most: int = _A_CHOICE) -> str:
    shown = ", ".join(f"{name:.200}" for name in islice(names, most))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def with_count(name: str, tensors: int) -> str:
    return f"{name} ({counted(tensors, 'tensor')})"


def quoted(argument: str) -> str:
    """Give text that a POSIX shell reads as this one argument. It always stands in quotes."""
    safe = shlex.quote(argument)
    return f"'{argument}'" if safe == argument else safe
