"""The bytes of one file in this process: mapped, read into private memory, or lent by a caller."""

import errno
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from ..format.atomic import Access
from ..format.checked import DENSE, WHOLE, cache_folder
from ..format.container import Container, StrPath, plain_view, regular_size, try_mapping
from ..format.dtypes import Array
from ..format.errors import FETCH_AGAIN, FormatError
from ..format.header import HEADER_BYTES, decode_header
from ..format.index import MAX_INDEX_BYTES, UNSET
from ..format.parallel import JOB_BYTES, run_jobs
from ..format.pieces import Planes
from ..format.specs import PAGE, Piece, round_up
from ..format.validation import Checks
from ..native import system

Span = tuple[int, int]  # the start, on a page boundary, and the end of some bytes of a file

_READERS = 4  # enough requests in flight to fill an SSD or a network link
_HUGE_SPAN_BYTES = 16 << 20  # below this, whole 2 MiB pages would bring in too much besides
_PROBES = 4  # places at which a file must be cached to count as resident


def chunks(spans: Sequence[Span], size: int) -> Iterator[Span]:
    """Cut spans at every multiple of `size`, so that no two chunks share a huge page."""
    for start, stop in spans:
        for boundary in range(start - start % size, stop, size):
            yield max(start, boundary), min(boundary + size, stop)


def total_bytes(spans: Sequence[Span]) -> int:
    return sum(stop - start for start, stop in spans)


class FileBytes:
    """A file that is in memory already."""

    is_whole = True  # whether all of the container's bytes are valid without `fill`

    def __init__(self, container: Container) -> None:
        self.container = container
        self.checks: Checks | None = None  # what is to be checked before its tensors are used

    def plan_first_check(self, wanted: Array | None = None) -> None:
        """Plan to check the records flagged in `wanted`, or all, unless that was done before."""
        record = self.container.record
        if not (record and record.exists(WHOLE if wanted is None else DENSE)):
            self.checks = Checks(self.container, wanted)

    def plan_cold_check(self, spans: Sequence[Span], wanted: Array | None = None) -> None:
        """Plan to check again any records that must come from the disk, which may have decayed."""

    def check_id(self) -> None:
        if self.checks:
            self.checks.check_id(self._read_planes)

    def finish_checks(self, filled: Array | None = None) -> None:
        """Check the `filled` records, or all, in memory. Read any others only to check them."""
        if self.checks:
            self.checks.finish(filled)
            self.checks.finish(read=self._read_planes)
            self.checks = None

    def _read_planes(self, number: int, piece: Piece) -> Planes:
        def read(part: slice) -> Array:
            memory = np.empty(part.stop - part.start + 3 * PAGE, np.uint8)
            aligned = memory[-memory.ctypes.data % PAGE :]
            return self.copy_out(offset + part.start, offset + part.stop, aligned)

        offset = self.container.index.offset(number)
        return Planes(read(piece.data), read(piece.side))

    def access_for_copy(self, folder: str) -> Access:
        """Return the access that a copy of these bytes gets in `folder`."""
        return Access()

    def spans(self, wanted: Array | None = None) -> list[Span]:
        """Return the pages of the records flagged in `wanted`, or of the whole file."""
        index = self.container.index
        if wanted is None:
            return [(0, self.container.header.file_size)]
        numbers = index.owners[wanted[index.owners]]
        offsets, sizes = index.records["offset"][numbers], index.records["size"][numbers]
        spans: list[Span] = []
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            start = offset - offset % PAGE
            if size:
                if spans and start <= round_up(spans[-1][1], PAGE):
                    start = spans.pop()[0]
                spans.append((start, offset + size))
        return spans

    def copy_out(self, start: int, stop: int, scratch: Array) -> Array:
        """Copy bytes into page-aligned `scratch`, which has two pages to spare; return the copy."""
        copy = scratch[: stop - start]
        copy[:] = self.container.bytes[start:stop]
        return copy

    def fill(self, spans: Sequence[Span]) -> None:
        """Make the container's bytes valid within `spans`."""

    def close(self) -> None:
        """Let go of the file. The container stays valid."""


def lend_buffer(buffer: system.Buffer, *, writable: bool) -> FileBytes:
    view = system.byte_view(buffer)
    if not writable:
        return FileBytes(Container(view.toreadonly(), "<buffer>"))
    # No system maps arbitrary memory copy-on-write, and the caller's must not change.
    copy = np.frombuffer(system.allocate(len(view)), np.uint8, len(view))
    copy[:] = view
    return FileBytes(Container(copy, "<buffer>"))


class _Readers:
    """One open file, which any number of threads can read at once."""

    def __init__(self, fd: int, *, uncached: bool) -> None:
        self._fd, self._is_uncached = fd, uncached
        self._idle, self._all = [fd], {fd}

    def read_at(self, buffer: Array, offset: int) -> int:
        try:
            fd = self._idle.pop()
        except IndexError:
            fd = system.open_reader(self._fd, uncached=self._is_uncached)
            self._all.add(fd)
        try:
            return system.read_at(fd, buffer, offset)
        finally:
            self._idle.append(fd)

    def close(self) -> None:
        while self._all:
            os.close(self._all.pop())


class MappedFile(FileBytes):
    """A file on disk. Unless it is `mapped`, only its index is valid before `fill`.

    Its record is in the cache folder `cache`. With `writes_cache` off, none is written there.
    """

    def __init__(
        self,
        path: StrPath,
        io: str,
        *,
        writable: bool,
        cache: str | None = None,
        writes_cache: bool = True,
    ) -> None:
        self._label = os.fsdecode(path)
        self.fd = system.open_read(path)
        self._cached = _Readers(self.fd, uncached=False)
        self._uncached: _Readers | None = None
        self._filled: set[Span] = set()
        self.is_populated = False  # set once it has been read in and waited for
        self._probed: tuple[Sequence[Span], bool | None] = (), None
        try:
            self._size = regular_size(self.fd, self._label)
            buffer = (
                try_mapping(self.fd, self._size, copy_on_write=writable) if io == "mmap" else None
            )
            self.mapped = self.is_whole = buffer is not None
            if buffer is None:
                if io == "direct":
                    self._open_uncached(path)
                buffer = self._read_index(writable)
            super().__init__(Container(buffer, self._label, exact=True))
            self.container.name_record(self.fd, cache or cache_folder(), in_memory=not writes_cache)
        except BaseException:
            self.close()
            raise

    def access_for_copy(self, folder: str) -> Access:
        return Access.of(self.fd).for_copy().as_private_as(self._label, folder)

    def plan_cold_check(self, spans: Sequence[Span], wanted: Array | None = None) -> None:
        if self.checks or not (self._uncached or self.is_resident(spans) is False):
            return
        # A mapping that is larger than memory is always cold, and is not read ahead.
        if not self.mapped or total_bytes(spans) <= system.available_memory():
            self.checks = Checks(self.container, wanted, again=True)

    def is_resident(self, spans: Sequence[Span]) -> bool | None:
        """Return whether the spans were in the page cache when first asked, or None if unknown."""
        if self._probed[0] != spans:  # a probe reads its page in, so a second would mislead
            self._probed = spans, self._probe(spans)
        return self._probed[1]

    def _probe(self, spans: Sequence[Span]) -> bool | None:
        step = total_bytes(spans) // _PROBES + 1
        ahead = step // 2  # wanted bytes before the next probe
        for start, stop in spans:
            while start + ahead < stop:
                if not (answer := system.is_cached(self.fd, start + ahead)):
                    return answer
                ahead += step
            ahead -= stop - start
        return True

    def bytes_to_populate(self) -> Array:
        """Return a mapping through which pages can be read in and still be shared."""
        mapping = self.container.bytes
        if system.POPULATE_COPIES and mapping.flags.writeable:
            return np.frombuffer(system.map_file(self.fd, self._size), np.uint8)
        return mapping

    def count_readers(self, wanted: int = _READERS) -> int:
        """Return 1 for a spinning disk, which parallel reads would make seek back and forth."""
        return 1 if system.is_rotational(self.fd) else wanted

    def copy_out(self, start: int, stop: int, scratch: Array) -> Array:
        # Unlike the mapping, a read survives a file that shrinks and adds nothing to our RSS.
        lead = start % PAGE
        if start < stop:
            self._read(scratch, start - lead, stop)
        return scratch[lead : lead + stop - start]

    def fill(self, spans: Sequence[Span]) -> None:
        if self.mapped or (0, self._size) in self._filled:
            return
        self.prefer_huge_pages(spans)
        run_jobs(self._fill_chunk, chunks(spans, JOB_BYTES), workers=self.count_readers())
        self._filled.update(spans)

    def prefer_huge_pages(self, spans: Sequence[Span]) -> None:
        for start, stop in spans:
            if stop - start >= _HUGE_SPAN_BYTES:
                system.prefer_huge_pages(self.container.bytes[start:stop].data)

    def close(self) -> None:
        self._cached.close()
        if self._uncached:
            self._uncached.close()

    def _open_uncached(self, path: StrPath) -> None:
        with suppress(OSError):  # the filesystem refuses
            fd = system.open_read(path, uncached=True)
            if os.path.sameopenfile(fd, self.fd):
                self._uncached = _Readers(fd, uncached=True)
            else:  # replaced in between
                os.close(fd)

    def _read_index(self, writable: bool) -> system.Buffer:
        head = bytearray(HEADER_BYTES)
        header = decode_header(
            bytes(head[: system.read_at(self.fd, head, 0)]), self._size, self._label
        )
        try:
            memory = system.allocate(round_up(self._size, PAGE), huge_pages=False)
        except OSError as error:
            raise OSError(
                error.errno, f"no memory to read its {self._size:,} bytes into", self._label
            ) from error
        self._memory = np.frombuffer(memory, np.uint8)
        index_end = HEADER_BYTES + min(header.index_size, MAX_INDEX_BYTES)
        self._fill_chunk((0, min(index_end, self._size)))
        view = memoryview(memory)[: self._size]
        return view if writable else view.toreadonly()

    def _fill_chunk(self, chunk: Span) -> None:
        self._read(self._memory[chunk[0] :], *chunk)

    def _read(self, target: Array, start: int, stop: int) -> None:
        """Read whole pages, as uncached reads must, into the front of `target`."""
        pages = target[: round_up(stop - start, PAGE)]
        try:
            count = (self._uncached or self._cached).read_at(pages, start)
        except OSError as error:
            if not self._uncached or error.errno != errno.EINVAL:
                error.filename = self._label
                raise
            count = self._cached.read_at(pages, start)  # some refuse only when asked to read
        if count < stop - start:
            raise FormatError(f"{self._label}: truncated while it was being read; {FETCH_AGAIN}")


def writable_tensors(path: StrPath, container: Container) -> dict[str, Array]:
    """Return the plain tensors, experts excepted, of the file that `container` has open."""
    index = container.index
    is_plain = np.array([spec.dtype.is_plain for spec in index.specs])[index.records["spec"]]
    wanted = is_plain & (index.records["expert_layer"] == UNSET)
    offsets = {name: index.offset(n) for name, n in index.tensors.items() if wanted[n]}
    tensors, fd = {}, system.open_read(path)
    try:
        header = bytearray(HEADER_BYTES)
        system.read_at(fd, header, 0)
        if header != container.bytes[:HEADER_BYTES].tobytes():
            raise FormatError(
                f"{container.label}: the file was replaced while being loaded; load it again"
            )
        for start, stop in FileBytes(container).spans(wanted):
            base = start - start % mmap.ALLOCATIONGRANULARITY
            mapping = system.map_file(fd, stop - base, offset=base, copy_on_write=True)
            pages = np.frombuffer(mapping, np.uint8)
            for name, offset in offsets.items():
                if start <= offset < stop:
                    spec = index.spec(index.tensors[name])
                    tensors[name] = plain_view(spec, pages, offset - base)
    finally:
        os.close(fd)
    return tensors
