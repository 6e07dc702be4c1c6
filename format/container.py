"""An opened file: its checked header and index over its bytes."""

import json
import os
import stat
from typing import Any

import numpy as np

from ..native import system
from .checked import Record, cache_folder
from .dtypes import Array
from .errors import FETCH_AGAIN, FormatError
from .header import HEADER_BYTES, decode_header
from .index import Index
from .pieces import Planes, checksum
from .specs import Piece, TensorSpec

StrPath = str | os.PathLike[str]


class Container:
    """A file's header, index and bytes. Unless `exact`, the buffer may be longer than the file."""

    def __init__(self, buffer: Any, label: str, *, exact: bool = False) -> None:
        raw = np.frombuffer(buffer, np.uint8)
        self.label = label
        self.header = decode_header(raw[:HEADER_BYTES].tobytes(), raw.size, label)
        if exact and raw.size > self.header.file_size:
            raise FormatError(
                f"{label}: trailing bytes: expected {self.header.file_size} bytes, "
                f"found {raw.size}; {FETCH_AGAIN}"
            )
        self.bytes: Array = raw[: self.header.file_size]
        self.index = Index(self.header, self.bytes, label)
        self.record: Record | None = None  # of the file on disk, if there is one

    def name_record(self, fd: int, folder: str, *, in_memory: bool = False) -> None:
        header = self.bytes[:HEADER_BYTES].tobytes()
        self.record = Record(fd, header, folder, in_memory=in_memory)

    def planes(self, number: int, piece: Piece) -> Planes:
        tensor = self.bytes[self.index.offset(number) :]
        return Planes(tensor[piece.data], tensor[piece.side])

    def check_piece(self, number: int, piece_number: int, planes: Planes) -> None:
        """Compare bytes, wherever they were read to, with a piece's checksum."""
        if checksum(planes) != self.index.checksum(number, piece_number):
            if self.record:  # decay changes no time, so the record would go on matching
                self.record.drop()
            raise FormatError(
                f"{self.label}: {self.index.describe(number)} is damaged "
                f"(checksum mismatch in piece {piece_number}); {FETCH_AGAIN}"
            )

    def attachment(self, number: int) -> bytes:
        """Read an asset or the metadata, checking its checksums."""
        spec, offset = self.index.spec(number), self.index.offset(number)
        content = self.bytes[offset : offset + spec.size].tobytes()
        copy = np.frombuffer(content, np.uint8)
        for piece_number, piece in enumerate(spec.pieces()):
            self.check_piece(number, piece_number, Planes(copy[piece.data], copy[piece.side]))
        return content

    def provenance(self) -> bytes:
        """Return the converter's JSON record of where the model came from, which may be absent."""
        return b"" if self.index.provenance is None else self.attachment(self.index.provenance)

    def metadata(self) -> dict[str, Any]:
        text = self.attachment(self.header.record_count - 1)
        try:
            metadata = json.loads(text.decode() or "{}")
        except (ValueError, RecursionError):
            metadata = None
        if not isinstance(metadata, dict):
            raise FormatError(f"{self.label}: the metadata is not a JSON object; {FETCH_AGAIN}")
        return metadata


def plain_view(spec: TensorSpec, buffer: Array, offset: int) -> Array:
    """View a plain tensor. A stack is strided where its experts are padded to whole pages."""
    dtype = spec.dtype.array_dtype
    if spec.stride == spec.slab_bytes:
        return np.ndarray(spec.shape, dtype, buffer, offset)
    first: Array = np.ndarray(spec.shape[1:], dtype, buffer, offset)
    return np.ndarray(spec.shape, dtype, buffer, offset, (spec.stride, *first.strides))


def regular_size(fd: int, label: str) -> int:
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(f"{label}: not a regular file; give the path of a converted model")
    return status.st_size


def try_mapping(fd: int, size: int, *, copy_on_write: bool = False) -> system.Buffer | None:
    try:
        return system.map_file(fd, size, copy_on_write=copy_on_write)
    except (OSError, ValueError):  # the filesystem refuses, or the file is empty
        return None


def map_container(path: StrPath) -> Container:
    """Open a file read-only, reading it where its filesystem cannot map it."""
    label = os.fsdecode(path)
    fd = system.open_read(path)
    try:
        size = regular_size(fd, label)
        buffer = try_mapping(fd, size)
        if buffer is None:
            copy = np.empty(size, np.uint8)
            buffer = copy[: system.read_at(fd, copy, 0)]
        container = Container(buffer, label, exact=True)
        container.name_record(fd, cache_folder())
        return container
    finally:
        os.close(fd)
