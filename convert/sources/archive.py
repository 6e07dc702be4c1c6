"""A zip archive's members as regions of the file."""

import os
import struct
import zipfile
from contextlib import closing
from typing import Any, BinaryIO, cast

from zlib_ng import zlib_ng

from ...format.errors import FETCH_AGAIN
from ...format.inputs import LIFT, InputFile, Region, gaps
from ..running.zip_members import METHODS, Compressed

SIGNATURE = b"PK\3\4"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of name and extra field
_ENCRYPTED = 1  # flag
_END_RECORD = b"PK\5\6"
_END_RECORD_BYTES = 22
_LONGEST_COMMENT = 0xFFFF
_LONGEST_DESCRIPTOR = 24  # the sizes and CRC that may follow a member's data


class _Prefix:
    """The start of a stream. zipfile looks for the directory at the end of what it is given."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size = stream, size
        self.tell = stream.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            return self._stream.seek(self._size + offset)
        return self._stream.seek(offset, whence)

    def read(self, count: int = -1) -> bytes:
        left = max(0, self._size - self.tell())
        return self._stream.read(left if count < 0 else min(count, left))


class Archive:
    """`members` leaves out folders and what macOS adds when it zips one."""

    def __init__(self, file: InputFile, span: range | None = None) -> None:
        """`span` is where the archive lies, if it is only part of the file."""
        self.file = file
        self._end = file.size if span is None else span.stop
        self._stream = file.path.open("rb", buffering=0)
        try:
            self.members = self._list_members()
        except BaseException:
            self._stream.close()
            raise
        # torch.save can be told to skip the CRCs, and then writes zero for all of them.
        self._has_crcs = any(info.CRC for info in self.members.values())

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: Any) -> None:
        self._stream.close()

    def _list_members(self) -> dict[str, zipfile.ZipInfo]:
        try:
            with zipfile.ZipFile(cast(BinaryIO, _Prefix(self._stream, self._end))) as archive:
                infos = self._infos = archive.infolist()
                self._directory_offset = archive.start_dir
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
            raise self.file.error(
                f"truncated or damaged: expected a zip directory at the end of its "
                f"{self.file.size} bytes ({error}); {FETCH_AGAIN}"
            ) from None
        members: dict[str, zipfile.ZipInfo] = {}
        for info in infos:
            name = info.filename
            if name.endswith(("/", ".DS_Store")) or name.startswith("__MACOSX/"):
                continue
            if members.setdefault(name, info) is not info:
                raise self.file.error(f"it has two members named {name}; save it again")
        return members

    def unread(self) -> list[range]:
        """Return the file's bytes that are in no member and not in the directory."""
        spans = [
            range(i.header_offset, self._data_offset(i) + i.compress_size) for i in self._infos
        ]
        start = max(self._directory_offset, self._end - _END_RECORD_BYTES - _LONGEST_COMMENT)
        self._stream.seek(start)
        end = start + self._stream.read(self._end - start).rfind(_END_RECORD) + _END_RECORD_BYTES
        before = gaps(spans, self._directory_offset, padding=_LONGEST_DESCRIPTOR)
        return before + ([range(end, self._end)] if end < self._end else [])

    def region(self, name: str) -> Region:
        info, file = self.members[name], self.file
        if info.flag_bits & _ENCRYPTED:
            raise file.error(f"member {name} is encrypted; zip it again without a password")
        offset, crc = self._data_offset(info), info.CRC if self._has_crcs else None
        file.region(offset, info.compress_size)
        if info.compress_type in METHODS:
            method, packed = info.compress_type, info.compress_size
            return Compressed(
                file, offset, info.file_size, name, crc, method=method, packed_size=packed
            )
        if info.compress_type != zipfile.ZIP_STORED:
            raise file.error(
                f"member {name} uses zip compression method {info.compress_type}; "
                "zip it again with deflate or without compression"
            )
        if info.file_size != info.compress_size:
            raise file.error(f"member {name} states two different sizes; {FETCH_AGAIN}")
        return Region(file, offset, info.file_size, name, crc)

    def _data_offset(self, info: zipfile.ZipInfo) -> int:
        """Find a member's data; torch's padding is stated only in the local header."""
        if 0 <= info.header_offset < self.file.size:
            self._stream.seek(info.header_offset)
            header = self._stream.read(_LOCAL_HEADER.size)
            if len(header) == _LOCAL_HEADER.size and header.startswith(SIGNATURE):
                _, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
                # No checksum covers names, but the two copies of each check one another.
                name = self._stream.read(name_bytes).replace(b"\\", b"/")
                listed = info.orig_filename.replace("\\", "/")
                if listed in (name.decode(errors="replace"), name.decode("cp437")):
                    return int(info.header_offset + len(header) + name_bytes + extra_bytes)
        raise self.file.error(f"the header of member {info.filename} is damaged; {FETCH_AGAIN}")

    def head(self, region: Region, count: int) -> bytes:
        """Read up to `count` bytes from a member's start, unchecked."""
        if not isinstance(region, Compressed):
            self._stream.seek(region.offset)
            return self._stream.read(min(count, region.size))
        content = b""
        with closing(region.chunks(count)) as chunks:
            while len(content) < count and (chunk := next(chunks, None)) is not None:
                content += chunk
        return content[:count]

    def read(self, name: str, limit: int) -> bytes:
        region = self.region(name)
        if region.size > limit:
            raise self.file.error(
                f"{name} has {region.size} bytes, over the limit of {limit}; {LIFT}"
            )
        if isinstance(region, Compressed):
            return b"".join(region.chunks())
        content = self.head(region, region.size)
        if region.crc32 not in (None, zlib_ng.crc32(content)):
            raise self.file.error(f"member {name} is damaged (CRC mismatch); {FETCH_AGAIN}")
        return content
