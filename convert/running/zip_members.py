"""Reading zip members: unpacking the compressed ones, and checking CRCs along the way."""

import bz2
import lzma
import math
import struct
import zipfile
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, cast

from zlib_ng import zlib_ng

from ...format.atomic import check_space
from ...format.dtypes import U8, Array
from ...format.errors import FETCH_AGAIN, FormatError
from ...format.inputs import InputFile, Region
from ...format.pieces import Sink
from ...format.specs import PIECE_BYTES
from ..arrays.lazy import LazyArray
from ..arrays.reader import CrcSpan, CrcSpans, Reader
from ..arrays.strided import strided
from .tasks import Task

METHODS = (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZLIB_ERROR = cast(type[Exception], zlib_ng.error)  # its stub calls it an instance
_INPUT_BYTES = 64 << 10
_LZMA_HEADER = struct.Struct("<4xBI")  # after version and length: coder settings, dictionary size
_LZMA_DICTIONARY_BYTES = 64 << 20  # that of the highest preset

_PIECE_ELEMENTS = 1 << 20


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


@dataclass(frozen=True)
class _ReadOnly(Task):
    def run(self, step: range, reader: Reader, sink: Sink) -> None:
        self.array.read_flat(step.start, step.stop, reader)


class CrcLedger:
    def __init__(self) -> None:
        self._users: dict[Region, str] = {}
        self.spans = CrcSpans()

    def expect(self, region: Region, tensor_name: str) -> None:
        if region.crc32 is not None and not region.compressed:  # inflating checks its own
            self._users.setdefault(region, tensor_name)

    def plan_rest(self) -> list[Task]:
        """Return tasks that read what views skipped, after which the spans tile each region."""
        tasks: list[Task] = []
        by_region, self.spans = self._by_region(), CrcSpans()
        for region, name in self._users.items():
            gaps, end = [], 0
            for span in by_region[region]:
                if span.start >= end:
                    gaps.append((end, span.start))
                    self.spans.add([span])
                    end = span.stop
            tasks += (
                _ReadOnly(name, strided(name, region, U8.array_dtype, [stop - start], offset=start))
                for start, stop in (*gaps, (end, region.size))
                if start < stop
            )
        return tasks

    def check(self) -> None:
        by_region = self._by_region()
        for region, name in self._users.items():
            crc = 0
            for span in by_region[region]:
                crc = zlib_ng.crc32_combine(crc, span.crc32, span.stop - span.start)
            if crc != region.crc32:
                raise region.file.error(
                    f"tensor '{name}' is damaged (CRC mismatch in {region.member}); {FETCH_AGAIN}"
                )

    def _by_region(self) -> dict[Region, list[CrcSpan]]:
        by_region = defaultdict(list)
        for span in sorted(self.spans, key=lambda span: (span.start, -span.stop)):
            by_region[span.region].append(span)
        return by_region


def pieces(array: LazyArray) -> Iterator[Array]:
    """Yield the elements in row-major order, a bounded number at a time."""
    with ExitStack() as stack:
        inflated = None
        if compressed := {region for region in array.regions() if region.compressed}:
            folder = stack.enter_context(TemporaryDirectory())
            inflated = inflate(compressed, Path(folder, "inflated"))
        reader, total = stack.enter_context(Reader(inflated)), math.prod(array.shape)
        for start in range(0, total, _PIECE_ELEMENTS):
            yield array.read_flat(start, min(start + _PIECE_ELEMENTS, total), reader)
        for region, start, stop, crc32 in reader.spans:  # the pipeline may never read these
            if (start, stop) == (0, region.size) and crc32 != region.crc32:
                raise region.file.error(f"'{region.member}' fails its CRC check; {FETCH_AGAIN}")


def hold_same_bytes(first: LazyArray, second: LazyArray) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    pairs = zip(pieces(first), pieces(second), strict=True)
    return first == second or all(one.tobytes() == other.tobytes() for one, other in pairs)
