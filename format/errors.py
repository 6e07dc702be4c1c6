"""The error for bad files, and the wording and safe printing of messages."""

import shlex
from collections.abc import Collection
from itertools import islice

UPGRADE = "upgrade llama-convert to read it"
FETCH_AGAIN = "download, copy or convert it again"

A_FEW = 3
_A_CHOICE = 12  # names shown where the user has to pick one


class FormatError(ValueError):
    """A file is damaged, of the wrong kind, or cannot hold what was asked of it."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def printable(text: str) -> str:
    """Escape control codes, so that text from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def listed(names: Collection[str], most: int = _A_CHOICE) -> str:
    shown = ", ".join(f"{name:.200}" for name in islice(names, most))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size_text(size: int, step: int = 1000) -> str:
    """Return three digits and a unit, as progress bars show sizes."""
    if size < step:
        return f"{size}B"
    power = next((n for n in range(1, 6) if size / step**n < 999.5), 6)
    return f"{size / step**power:#.3g}".rstrip(".") + f"{'kMGTPE'[power - 1]}B"


def with_count(name: str, tensors: int) -> str:
    return f"{name} ({counted(tensors, 'tensor')})"


def quoted(argument: str) -> str:
    """Return text that a POSIX shell reads as this one argument. It always stands in quotes."""
    safe = shlex.quote(argument)
    return f"'{argument}'" if safe == argument else safe


def some_tensors(names: Collection[str]) -> str:
    first = printable(next(iter(names)))
    return f"tensor '{first}'" if len(names) == 1 else f"{len(names)} tensors, such as '{first}'"
