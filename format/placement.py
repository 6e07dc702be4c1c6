"""Planning a file: every offset is fixed before any tensor is read."""

import json
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from .dtypes import U8, Array
from .errors import FormatError
from .header import DIGEST_BYTES, HEADER_BYTES, MODEL, NO_DTYPE, NO_ID, Header
from .index import (
    MAX_INDEX_BYTES,
    MAX_METADATA_BYTES,
    MAX_NAME_BYTES,
    MAX_RECORDS,
    RECORD,
    UNSET,
    Entry,
    encode_spec,
    section_ends,
)
from .pieces import Digests, Planes, Sink, tile_and_hash
from .specs import ALIGNMENT, PAGE, TensorSpec, round_up

_LARGE_BYTES = 1 << 20  # from this size on, page alignment costs next to nothing


class FilePlan:
    """Lays `entries` out in the order given; their specs must already have `layout`'s tiling.

    To write the file, store each piece of each of `owners()` at its offset, pass the pieces'
    digests to `note` in that same order, and call `finish`.
    """

    def __init__(
        self,
        label: str,
        entries: Sequence[Entry],
        *,
        layout: str = "portable",
        dtype: str | None = None,
        kind: str = MODEL,
        parent_id: bytes = NO_ID,
        metadata: Mapping[str, Any] | None = None,
        assets: Mapping[str, bytes] | None = None,
    ) -> None:
        self._label = label
        self.entries = entries
        attachments = [*(assets or {}).items(), ("metadata", self._encode_metadata(metadata))]
        self._attachments = [self._as_bytes(*attachment) for attachment in attachments]
        self._all = [*entries]
        for (name, _), content in zip(attachments, self._attachments, strict=True):
            self._all.append(Entry(name, TensorSpec(U8, (len(content),))))
        self._names = [self._encode_name(entry.name) for entry in self._all]
        self._specs: dict[TensorSpec, int] = {}
        self._records = np.zeros(len(self._all), RECORD)
        piece_count = self._fill_records()
        self._header = Header(
            dtype=_main_dtype(entries, dtype),
            layout=layout,
            kind=kind,
            file_size=0,
            index_offset=HEADER_BYTES,
            index_size=0,
            tensor_count=len(entries),
            asset_count=len(attachments) - 1,
            spec_count=len(self._specs),
            piece_count=piece_count,
            names_size=sum(map(len, self._names)),
            content_id=NO_ID,
            parent_id=parent_id,
            index_checksum=NO_ID,
        )
        index_size = section_ends(self._header)[-1]
        self._check_index_size(index_size)
        self.size = self._place(HEADER_BYTES + index_size)
        self._header = self._header._replace(file_size=self.size, index_size=index_size)
        self._stored, self._canonical = bytearray(), bytearray()

    def owners(self) -> Iterator[tuple[Entry, int]]:
        """Yield each tensor that has bytes of its own, with its offset."""
        for entry, offset in zip(self.entries, self._records["offset"].tolist(), strict=False):
            if entry.tied_to is None:
                yield entry, offset

    def note(self, digests: Sequence[Digests]) -> None:
        for stored, canonical in digests:
            self._stored += stored
            self._canonical += canonical

    def finish(self, sink: Sink) -> None:
        """Write the assets, the metadata, the padding, the index and, last, the header."""
        offsets = self._records["offset"].tolist()
        for number, content in enumerate(self._attachments, len(self.entries)):
            spec, data = self._all[number].spec, np.frombuffer(content, np.uint8)
            sink.write(offsets[number], data)
            self.note(
                [tile_and_hash(spec, Planes(data[p.data], data[p.side])) for p in spec.pieces()]
            )
        if len(self._stored) != self._header.piece_count * DIGEST_BYTES:
            raise RuntimeError("not every piece of the file was written")
        if not sink.starts_zeroed:
            self._zero_padding(sink, offsets)
        specs = map(encode_spec, self._specs)
        index = b"".join([self._records.tobytes(), *specs, self._stored, *self._names])
        sink.write(HEADER_BYTES, np.frombuffer(index, np.uint8))
        names = self._names[: len(self.entries)]
        header = self._header._replace(
            content_id=content_id(names, list(self._specs), self._records, self._canonical),
            index_checksum=xxh3_128_digest(index),
        )
        sink.write(0, np.frombuffer(header.encode(), np.uint8))

    def _check_index_size(self, size: int) -> None:
        if len(self._all) > MAX_RECORDS or size > MAX_INDEX_BYTES:
            raise FormatError(
                f"{self._label}: the index would be over the limit of {MAX_RECORDS} records or "
                f"{MAX_INDEX_BYTES} bytes; split the model"
            )

    def _as_bytes(self, name: str, content: bytes) -> memoryview:
        try:
            return memoryview(content).cast("B")
        except TypeError:
            raise FormatError(
                f"{self._label}: asset '{name}' is {type(content).__name__}; give bytes"
            ) from None

    def _encode_metadata(self, metadata: Mapping[str, Any] | None) -> bytes:
        try:
            text = json.dumps(dict(metadata), separators=(",", ":")) if metadata else ""
        except (TypeError, ValueError, RecursionError) as error:
            raise FormatError(f"{self._label}: the metadata is not JSON: {error}") from None
        if len(text) > MAX_METADATA_BYTES:
            raise FormatError(
                f"{self._label}: the metadata is over the limit of {MAX_METADATA_BYTES} bytes; "
                "store large items as assets"
            )
        return text.encode("ascii")

    def _encode_name(self, name: str) -> bytes:
        try:
            encoded = str.encode(name)
        except (TypeError, UnicodeEncodeError):
            encoded = None
        if encoded is None or b"\0" in encoded or len(encoded) > MAX_NAME_BYTES:
            raise FormatError(
                f"{self._label}: the name {name!r:.200} is not text of up to {MAX_NAME_BYTES} "
                "bytes without NUL; rename it"
            )
        return encoded + b"\0"

    def _fill_records(self) -> int:
        """Fill in all but the offsets, and return the number of pieces."""
        numbers = {entry.name: number for number, entry in enumerate(self.entries)}
        distinct: list[TensorSpec] = []  # shared, so that geometry is worked out once
        name_offset = piece_count = 0
        for number, entry in enumerate(self._all):
            spec_number = self._specs.setdefault(entry.spec, len(distinct))
            if spec_number == len(distinct):
                if defect := entry.spec.defect():
                    raise FormatError(f"{self._label}: cannot store '{entry.name}': {defect}")
                distinct.append(entry.spec)
            spec = distinct[spec_number]
            if entry.tied_to is None:
                owner, first_piece = number, piece_count
                piece_count += spec.piece_count
                self._check_index_size(piece_count * DIGEST_BYTES + name_offset)
            else:
                owner = numbers[entry.tied_to]
                first_piece = self._records["first_piece"][owner]
            layer, expert = entry.expert or (UNSET, None)
            self._records[number] = (
                *(0, spec.size, name_offset, spec_number, first_piece, owner),
                *(layer, UNSET if expert is None else expert),
                *(entry.multiplier, entry.activation_multiplier, 0),
            )
            name_offset += len(self._names[number])
        return piece_count

    def _place(self, end: int) -> int:
        offsets = self._records["offset"]
        sizes = self._records["size"].tolist()
        for number, (entry, size) in enumerate(zip(self._all, sizes, strict=True)):
            if entry.tied_to is None:
                start = round_up(end, PAGE if entry.expert or size >= _LARGE_BYTES else ALIGNMENT)
                offsets[number], end = start, start + size
        offsets[:] = offsets[self._records["owner"]]
        return end

    def _zero_padding(self, sink: Sink, offsets: list[int]) -> None:
        placed = zip(self._all, offsets, strict=True)
        owners = ((entry.spec, offset) for entry, offset in placed if entry.tied_to is None)
        for start, stop in gaps(self._header, owners):
            sink.write(start, np.zeros(stop - start, np.uint8))


def content_id(
    names: Sequence[bytes], specs: Sequence[TensorSpec], records: Array, digests: bytearray
) -> bytes:
    """Return the id of the tensors with these encoded names and these row-major digests."""
    portable = [encode_spec(spec.in_layout("portable")) for spec in specs]
    fields = records[["spec", "first_piece", "multiplier", "activation_multiplier"]].tolist()
    state = xxh3_128()
    for number in sorted(range(len(names)), key=names.__getitem__):
        spec, first_piece, *multipliers = fields[number]
        start = first_piece * DIGEST_BYTES
        state.update(names[number] + portable[spec] + struct.pack("<2f", *multipliers))
        state.update(digests[start : start + specs[spec].piece_count * DIGEST_BYTES])
    return state.digest()


def gaps(header: Header, owners: Iterator[tuple[TensorSpec, int]]) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each run of padding around the tensors at these offsets."""
    end = HEADER_BYTES + header.index_size
    for spec, offset in owners:
        for slab in range(spec.slabs):
            start = offset + slab * spec.stride
            if start > end:
                yield end, start
            end = start + spec.slab_bytes
    yield end, header.file_size


def _main_dtype(entries: Sequence[Entry], preferred: str | None) -> str:
    """Return `preferred` if any tensor has it, or else the type that takes the most bytes."""
    sizes: Counter[str] = Counter()
    for spec, count in Counter(entry.spec for entry in entries).items():
        sizes[spec.dtype.name] += spec.size * count
    if preferred and preferred in sizes:
        return preferred
    return max(sorted(sizes), key=sizes.__getitem__, default=NO_DTYPE)
