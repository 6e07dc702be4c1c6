"""The fixed-size header at the start of every file."""

import re
import struct
from typing import NamedTuple

from xxhash import xxh3_128_digest

from .dtypes import dtype_named
from .errors import FETCH_AGAIN, UPGRADE, FormatError
from .specs import LAYOUTS

# The high first byte, CR LF, Ctrl-Z and LF are each altered by some text-mode transfer.
MAGIC = b"\x89LCV\r\n\x1a\n"
VERSION = 1
HEADER_BYTES = 256
DIGEST_BYTES = 16  # XXH3-128
NO_ID = bytes(DIGEST_BYTES)
NO_DTYPE = "none"  # the header's dtype when the file has no tensors
MODEL, VARIANT, STATE = "model", "variant", "state"

# Magic, version and required flags; the fields of Header; reserved space. The checksum follows.
_FIELDS = struct.Struct("<8sII 24s16s8s QQQ IIII Q 16s16s16s 80x")
_LABEL = re.compile(rb"([!-~]+)\0*")


class Header(NamedTuple):
    dtype: str
    layout: str
    kind: str
    file_size: int
    index_offset: int
    index_size: int
    tensor_count: int
    asset_count: int
    spec_count: int
    piece_count: int
    names_size: int
    content_id: bytes
    parent_id: bytes  # the content id of the model that a variant or a state belongs to
    index_checksum: bytes

    @property
    def record_count(self) -> int:
        return self.tensor_count + self.asset_count + 1  # the last record is the metadata

    def encode(self) -> bytes:
        labels = (label.encode("ascii") for label in (self.dtype, self.layout, self.kind))
        fields = _FIELDS.pack(MAGIC, VERSION, 0, *labels, *self[3:])
        return fields + xxh3_128_digest(fields)


def decode_label(field: bytes) -> str:
    """Return "" for bytes that no release can have written, so that they are reported as damage."""
    match = _LABEL.fullmatch(field)
    return match[1].decode() if match else ""


def decode_header(head: bytes, file_size: int, label: str) -> Header:
    """Check and decode the first HEADER_BYTES of the file that messages call `label`."""
    _check_magic(head, label)
    if len(head) < HEADER_BYTES:
        raise _truncated(label, f"at least {HEADER_BYTES}", file_size)
    _, version, flags, dtype, layout, kind, *numbers = _FIELDS.unpack_from(head)
    # Before the checksum, because a later version may keep that elsewhere.
    if version > VERSION:
        raise FormatError(f"{label}: format version {version} is newer than {VERSION}; {UPGRADE}")
    if flags:
        raise FormatError(f"{label}: needs unknown features (required flags {flags:#x}); {UPGRADE}")
    if version < VERSION or xxh3_128_digest(head[: _FIELDS.size]) != head[_FIELDS.size :]:
        raise FormatError(f"{label}: the header is damaged (checksum or version); {FETCH_AGAIN}")

    header = Header(decode_label(dtype), decode_label(layout), decode_label(kind), *numbers)
    if not (header.dtype and header.layout and header.kind):
        raise FormatError(f"{label}: its dtype, layout or kind is not a label; {FETCH_AGAIN}")
    if header.dtype != NO_DTYPE and not dtype_named(header.dtype):
        raise FormatError(f"{label}: unknown dtype '{header.dtype}'; {UPGRADE}")
    if header.layout not in LAYOUTS:
        raise FormatError(f"{label}: unknown layout '{header.layout}'; {UPGRADE}")
    if header.kind not in (MODEL, VARIANT, STATE):
        raise FormatError(f"{label}: unknown kind of file '{header.kind}'; {UPGRADE}")
    if file_size < header.file_size:
        raise _truncated(label, str(header.file_size), file_size)
    return header


def _check_magic(head: bytes, label: str) -> None:
    if not head:
        raise FormatError(f"{label}: the file is empty; {FETCH_AGAIN}")
    if MAGIC.startswith(head[: len(MAGIC)]):
        return
    if b"LCV" in head[: len(MAGIC)]:
        raise FormatError(
            f"{label}: the magic number is damaged, as by a text-mode transfer; "
            "copy the file again in binary mode"
        )
    raise FormatError(
        f"{label}: not a llama-convert file (wrong magic number); "
        "convert it first with `llama-convert IN OUT`"
    )


def _truncated(label: str, expected: str, found: int) -> FormatError:
    return FormatError(
        f"{label}: truncated: expected {expected} bytes, found {found}; {FETCH_AGAIN}"
    )
