"""Files that are read as inputs, and the limits on them that `--no-limits` lifts."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from .errors import FETCH_AGAIN, FormatError

LIFT = "if the file is sound, add --no-limits"
_UNLIMITED = 1 << 62
_lifted = ContextVar("lifted", default=False)

_PREFIXES = "KMGT"
_STEP = 1024


@dataclass(frozen=True)
class InputFile:
    """A file as it was when first seen."""

    path: Path  # absolute, since a job may run in another process; symlinks are kept
    size: int
    modified_ns: int
    inode: int

    @classmethod
    def at(cls, path: Path) -> "InputFile":
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ino)

    def check_unchanged(self) -> None:
        if not self.path.exists() or InputFile.at(self.path) != self:
            raise self.changed()

    def changed(self) -> FormatError:
        return self.error("it changed while being read; wait for its writer to finish and retry")

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{self.path}: {problem}")

    def truncated(self, expected: int | str) -> FormatError:
        return self.error(f"truncated: expected {expected} bytes, found {self.size}; {FETCH_AGAIN}")

    def region(self, offset: int, size: int) -> "Region":
        if offset + size > self.size:
            raise self.truncated(f"at least {offset + size}")
        return Region(self, offset, size)


@dataclass(frozen=True)
class Region:
    """A run of an input's bytes, such as one member of a zip archive."""

    file: InputFile
    offset: int
    size: int  # uncompressed
    member: str = ""
    crc32: int | None = None  # the pipeline holds the whole region against it
    compressed: bool = False  # the pipeline inflates `member` into a scratch file first


@contextmanager
def limits_lifted(lift: bool) -> Iterator[None]:
    """Apply `--no-limits` to the readers that run in this block, on this thread."""
    token = _lifted.set(lift or _lifted.get())
    try:
        yield
    finally:
        _lifted.reset(token)


def allowed(limit: int) -> int:
    """Return the value in force of a limit that `--no-limits` lifts."""
    return _UNLIMITED if _lifted.get() else limit


def gaps(spans: Iterable[range], size: int, *, padding: int = 0) -> list[range]:
    """Return the runs of more than `padding` bytes, up to `size`, that no span covers."""
    found, end = [], 0
    for span in (*sorted(spans, key=lambda span: span.start), range(size, size)):
        if min(span.start, size) - end > padding:
            found.append(range(end, min(span.start, size)))
        end = max(end, span.stop)
    return found


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 at byte {error.start}; save it as UTF-8") from None


def parse_size(text: str) -> int:
    """Read "500M", "1.5 GiB" or plain bytes. The prefixes are binary, however they are spelt."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size; write one like 500M or 2G")
    number, prefix = match.groups()
    return int(float(number) * _STEP ** (_PREFIXES.index(prefix) + 1 if prefix else 0))
