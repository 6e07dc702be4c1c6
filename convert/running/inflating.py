"""Unpacking compressed zip members, which cannot be read out of order, in constant memory.

zipfile's own reader unpacks a bzip2 or LZMA chunk whole, and a kilobyte can hold gigabytes.
"""

import bz2
import lzma
import struct
import zipfile
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from zlib_ng import zlib_ng

from ...format.atomic import check_space
from ...format.errors import FETCH_AGAIN, FormatError
from ...format.inputs import InputFile, Region
from ...format.specs import PIECE_BYTES

METHODS = (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZLIB_ERROR = cast(type[Exception], zlib_ng.error)  # its stub calls it an instance
_INPUT_BYTES = 64 << 10
_LZMA_HEADER = struct.Struct("<4xBI")  # after version and length: coder settings, dictionary size
_LZMA_DICTIONARY_BYTES = 64 << 20  # that of the highest preset


@dataclass(frozen=True)
class Compressed(Region):
    """A zip member whose `packed_size` bytes start at `offset`."""

    compressed: bool = True
    method: int = zipfile.ZIP_DEFLATED
    packed_size: int = 0

    def damaged(self, cause: object) -> FormatError:
        return self.file.error(f"member {self.member} is damaged ({cause}); {FETCH_AGAIN}")

    def chunks(self, chunk_bytes: int = PIECE_BYTES) -> Generator[bytes, None, None]:
        """Yield the content; its size and CRC are checked after the last chunk."""
        size = crc = 0
        with self.file.path.open("rb") as stream:
            stream.seek(self.offset)
            for chunk in self._decompress(stream, chunk_bytes):
                size, crc = size + len(chunk), zlib_ng.crc32(chunk, crc)
                if size > self.size:
                    raise self.damaged(f"it unpacks to more than the {self.size} bytes it states")
                yield chunk
        self.file.check_unchanged()
        if size < self.size:
            raise self.damaged(f"truncated: expected {self.size} bytes, found {size}")
        if self.crc32 not in (None, crc):
            raise self.damaged("CRC mismatch")

    def _decompress(self, stream: BinaryIO, chunk_bytes: int) -> Iterator[bytes]:
        end = self.offset + self.packed_size
        decoder = self._decoder(stream)
        while not decoder.eof:
            data = b""
            if decoder.needs_input:
                data = stream.read(max(0, min(_INPUT_BYTES, end - stream.tell())))
                if not data:
                    return
            try:
                chunk = decoder.decompress(data, chunk_bytes)
            except (OSError, lzma.LZMAError, _ZLIB_ERROR) as error:  # OSError is bzip2's
                raise self.damaged(error) from None
            yield chunk

    def _decoder(
        self, stream: BinaryIO
    ) -> "_Inflater | bz2.BZ2Decompressor | lzma.LZMADecompressor":
        if self.method == zipfile.ZIP_DEFLATED:
            return _Inflater()
        if self.method == zipfile.ZIP_BZIP2:
            return bz2.BZ2Decompressor()
        try:
            settings, dictionary = _LZMA_HEADER.unpack(stream.read(_LZMA_HEADER.size))
            coder = {
                "id": lzma.FILTER_LZMA1,
                "dict_size": min(dictionary, max(self.size, _INPUT_BYTES), _LZMA_DICTIONARY_BYTES),
                "lc": settings % 9,  # the byte is (pb * 5 + lp) * 9 + lc
                "lp": settings // 9 % 5,
                "pb": settings // 45,
            }
            return lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[coder])
        except (struct.error, lzma.LZMAError) as error:
            raise self.damaged(error) from None


class _Inflater:
    """Deflate, behind the interface that bz2 and lzma share."""

    def __init__(self) -> None:
        self._zlib = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
        self.needs_input, self.eof = True, False

    def decompress(self, data: bytes, max_length: int) -> bytes:
        chunk = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input, self.eof = len(chunk) < max_length, self._zlib.eof
        return chunk


def inflate(regions: Collection[Region], scratch: Path) -> dict[Region, Region]:
    """Write the regions to `scratch`, checking their CRCs, and say where each now lies."""
    check_space(scratch, sum(region.size for region in regions))
    offsets = {}
    with scratch.open("wb") as out:
        for region in regions:
            offsets[region] = out.tell()
            out.writelines(cast(Compressed, region).chunks())
    file = InputFile.at(scratch)
    return {region: file.region(offset, region.size) for region, offset in offsets.items()}
