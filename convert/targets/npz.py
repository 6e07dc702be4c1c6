"""Writing numpy's .npz: an uncompressed zip archive with a .npy member for each tensor."""

import io
import struct
from dataclasses import dataclass
from pathlib import PureWindowsPath

import numpy as np
from zlib_ng import zlib_ng

from ...format.pieces import Sink
from .. import marian_format as marian
from ..running.tasks import Copy
from ..source import Source
from ..tensors import Tensor
from .marian import config_item
from .output_plan import (
    OutputPlan,
    PlannedFile,
    Request,
    encode_name,
    storable_tensors,
    tell_omissions,
    unusable_name,
    write_bytes,
)

_SUFFIX = ".npy"
_NUMPY_FLOATS = ("f16", "f32", "f64")  # np.load would give the others as raw bytes

# The records of PKWARE's APPNOTE.TXT, section 4.3.
_LOCAL_SIGNATURE, _CENTRAL_SIGNATURE = b"PK\3\4", b"PK\1\2"
# version needed, flags, method, time, date, CRC, two sizes, name length, extra length
_MEMBER_FIELDS = struct.Struct("<5H3I2H")
_CENTRAL_FIELDS = struct.Struct("<3H2I")  # comment length, disk, two kinds of attributes, offset
_END64 = struct.Struct("<4sQ2H2I4Q")
_END64_LOCATOR = struct.Struct("<4sIQI")
_END = struct.Struct("<4s4H2IH")
_ZIP64_VERSION = 45
_ZIP64_EXTRA = 1
_UTF8_NAMES = 1 << 11
_FIRST_DAY = 1 << 5 | 1  # 1 January 1980: the same input gives the same bytes
_MAX_16, _MAX_32 = 0xFFFF, 0xFFFF_FFFF  # as a field's value: see the zip64 record
_ZIP64_FROM = _MAX_32


@dataclass
class _Member:
    name: bytes
    offset: int
    npy_header: bytes
    size: int  # of the .npy
    crc: int  # of as much as has been written

    def opening(self) -> bytes:
        """Return all that precedes the elements.

        Marian skips a member by its 32-bit size here, so zip64 is used only where it must be.
        """
        wide = [self.size, self.size] if self.size >= _ZIP64_FROM else []
        return _LOCAL_SIGNATURE + self._record(b"", wide) + self.npy_header

    def directory_entry(self) -> bytes:
        prefix = _CENTRAL_SIGNATURE + struct.pack("<H", _ZIP64_VERSION)
        fields = _CENTRAL_FIELDS.pack(0, 0, 0, 0, _MAX_32)
        return prefix + self._record(fields, [self.size, self.size, self.offset])

    def _record(self, more_fields: bytes, wide: list[int]) -> bytes:
        values = struct.pack(f"<{len(wide)}Q", *wide)
        extra = struct.pack("<2H", _ZIP64_EXTRA, len(values)) + values if wide else b""
        size = _MAX_32 if wide else self.size
        fields = _MEMBER_FIELDS.pack(
            *(_ZIP64_VERSION, _UTF8_NAMES, 0, 0, _FIRST_DAY),
            *(self.crc, size, size, len(self.name), len(extra)),
        )
        return fields + more_fields + self.name + extra


def plan(source: Source, request: Request) -> OutputPlan:
    tensors = storable_tensors(source, ".npz", _holds)
    others = [name for name in source.assets if name != marian.CONFIG]
    tell_omissions(source, ".npz", others, metadata=bool(source.metadata))
    members: dict[str, _Member] = {}
    tasks, offset = [], 0
    for name, tensor in (config_item(source) | tensors).items():
        # np.load would take the name for that of another tensor's member, and give that tensor.
        if name.endswith(_SUFFIX) and name.removesuffix(_SUFFIX) in tensors:
            raise unusable_name(source, name, ".npz")
        # Unzipping the archive must not write outside its folder.
        if (path := PureWindowsPath(name)).anchor or ".." in path.parts:
            raise unusable_name(source, name, ".npz")
        filename = encode_name(source, name, ".npz", _MAX_16 - len(_SUFFIX)) + _SUFFIX.encode()
        header = _npy_header(tensor)
        size = len(header) + tensor.nbytes
        members[name] = _Member(filename, offset, header, size, zlib_ng.crc32(header))
        offset += len(members[name].opening())
        tasks.append(Copy(name, tensor.array, offset, with_crc=True))
        offset += tensor.nbytes

    def extend_crc(name: str, step: tuple[int, int]) -> None:
        members[name].crc = zlib_ng.crc32_combine(members[name].crc, *step)

    def finish(sink: Sink) -> None:
        write_bytes({member.offset: member.opening() for member in members.values()}, sink)
        write_bytes({offset: _directory(list(members.values()), offset)}, sink)

    size = offset + len(_directory(list(members.values()), offset))
    return OutputPlan(tensors, [PlannedFile(size, tasks, finish, extend_crc)])


def _holds(name: str, tensor: Tensor) -> bool:
    dtype = tensor.dtype
    if dtype.is_float:
        return dtype.name in _NUMPY_FLOATS
    return dtype.is_plain and dtype.array_dtype.kind != "V"


def _npy_header(tensor: Tensor) -> bytes:
    fields = {"descr": tensor.dtype.array_dtype.str, "fortran_order": False, "shape": tensor.shape}
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, fields)  # type: ignore[no-untyped-call]
    return stream.getvalue()


def _directory(members: list[_Member], offset: int) -> bytes:
    """Return the central directory and the end records, in zip64 unless there are no members."""
    entries = b"".join(member.directory_entry() for member in members)
    count, size = len(members), len(entries)
    short = min(count, _MAX_16), min(count, _MAX_16), min(size, _MAX_32), min(offset, _MAX_32)
    end = _END.pack(b"PK\5\6", 0, 0, *short, 0)
    if not members:
        return end  # np.load knows an empty archive only if this record comes first
    rest = _END64.size - struct.calcsize("<4sQ")
    versions = _ZIP64_VERSION, _ZIP64_VERSION
    end64 = _END64.pack(b"PK\6\6", rest, *versions, 0, 0, count, count, size, offset)
    return entries + end64 + _END64_LOCATOR.pack(b"PK\6\7", 0, offset + size, 1) + end
