"""A zip archive's members as regions of the file."""

import struct
import zipfile
from contextlib import closing
from typing import Any

from zlib_ng import zlib_ng

from ...format.errors import FETCH_AGAIN
from ..arrays.inputs import InputFile, Region
from ..running.inflating import METHODS, Compressed

SIGNATURE = b"PK\3\4"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of name and extra field
_ENCRYPTED = 1  # flag


class Archive:
    """`members` leaves out folders and what macOS adds when it zips one."""

    def __init__(self, file: InputFile) -> None:
        self.file = file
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
            with zipfile.ZipFile(self._stream) as archive:
                infos = archive.infolist()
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
            raise self.file.error(f"{name} has {region.size} bytes, over the limit of {limit}")
        if isinstance(region, Compressed):
            return b"".join(region.chunks())
        content = self.head(region, region.size)
        if region.crc32 not in (None, zlib_ng.crc32(content)):
            raise self.file.error(f"member {name} is damaged (CRC mismatch); {FETCH_AGAIN}")
        return content
