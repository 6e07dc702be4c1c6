"""Checking a file's bytes against its checksums, and its tensors against its content id."""

from collections.abc import Callable, Iterable

import numpy as np

from .checked import DENSE, WHOLE
from .container import Container, StrPath, map_container
from .dtypes import Array
from .errors import FETCH_AGAIN, FormatError
from .header import DIGEST_BYTES
from .parallel import batched, run_jobs, workers_for
from .pieces import Planes, checksum, retile
from .placement import content_id, gaps
from .specs import ROW_MAJOR, Piece

Read = Callable[[int, Piece], Planes]  # returns a piece of a record, in place of the mapping


def validate(path: StrPath) -> None:
    """Check the header, the index, every checksum, the content id and all padding.

    A file that fails raises FormatError.
    """
    check_data(map_container(path))


def check_data(container: Container) -> None:
    """Check all that opening the file does not read, whether or not it was checked before."""
    index = container.index
    Checks(container).finish()
    check_attachments(container)
    owners = ((index.spec(number), index.offset(number)) for number in index.owners.tolist())
    for start, stop in gaps(container.header, owners):
        if container.bytes[start:stop].any():
            raise FormatError(
                f"{container.label}: the padding at byte {start} is not zero; {FETCH_AGAIN}"
            )
    container.metadata()


def check_attachments(container: Container) -> None:
    header = container.header
    check_records(container, range(header.tensor_count, header.record_count))


def check_records(container: Container, numbers: Iterable[int], read: Read | None = None) -> None:
    """Check the checksums of some records, on all cores."""
    index, read = container.index, read or container.planes

    def check(number: int, piece: int) -> None:
        container.check_piece(number, piece, read(number, index.spec(number).piece(piece)))

    pieces = [(n, piece) for n in numbers for piece in range(index.spec(n).piece_count)]
    _on_all_cores(container, check, pieces)


def _on_all_cores(
    container: Container, check: Callable[[int, int], None], pieces: list[tuple[int, int]]
) -> None:
    def run(job: list[tuple[int, int]]) -> None:
        for number, piece in job:
            check(number, piece)

    def size_of(item: tuple[int, int]) -> int:
        spec = container.index.spec(item[0])
        return spec.size // spec.piece_count

    workers = workers_for(sum(map(size_of, pieces)), len(pieces))
    run_jobs(run, batched(pieces, size_of), workers=workers)


class Checks:
    """The pieces of a file's tensors that are still to be checked, by any thread in any order.

    When none is left and the content id is right, the file's record is made. There is no lock for
    a fork to inherit: at worst, two threads check the same piece.

    wanted: flags the records to check, if not all. Only experts may be left out of a first check.
    again: the file has its record, so the content id is known to be right.
    """

    def __init__(
        self, container: Container, wanted: Array | None = None, *, again: bool = False
    ) -> None:
        self._container, index = container, container.index
        record = None if again else container.record
        self._record = record if record and not record.exists() and record.is_settled() else None
        self._scope = WHOLE if wanted is None or wanted.all() else DENSE
        self._knows_id, self.is_done = again, False
        self._row_major_digests = bytearray(index.checksums)

        # These arrays have an entry for each piece of the tensors, in the file's order.
        owners = index.owners[index.owners < container.header.tensor_count]
        counts = np.array([spec.piece_count for spec in index.specs])[index.records["spec"]]
        self._numbers = np.repeat(owners, counts[owners])
        first, spec = (index.records[field][self._numbers] for field in ("first_piece", "spec"))
        self._pieces = np.arange(len(first)) - first
        offsets, sizes = (index.records[f][self._numbers].astype(int) for f in ("offset", "size"))
        self._places = offsets + sizes // counts[self._numbers] * self._pieces  # roughly
        # The index has the digests that the id is made of, except those of tiled tensors.
        self._tiled = np.array([s.tiling != ROW_MAJOR and not again for s in index.specs])[spec]
        is_wanted = np.ones(len(first), bool) if wanted is None else wanted[self._numbers]
        self._waiting = is_wanted | self._tiled

    def check_tensor(self, name: str) -> None:
        index = self._container.index
        number = index.tensors[name]
        first = int(index.records["first_piece"][number])
        span = slice(first, first + index.spec(number).piece_count)
        self._check(first + self._waiting[span].nonzero()[0])
        self._conclude()

    def check_range(self, start: int, stop: int) -> None:
        """Check, on this thread, the pieces that start in or near this range of the file."""
        for position in range(*self._places.searchsorted((start, stop))):
            self._check_piece(int(self._numbers[position]), int(self._pieces[position]))
        self._conclude()

    def check_id(self, read: Read | None = None) -> None:
        """Work out the content id, for which only tiled tensors need to be read."""
        if self._knows_id:
            return
        self._check((self._waiting & self._tiled).nonzero()[0], read)
        header, index = self._container.header, self._container.index
        names = [name.encode() + b"\0" for name in index.tensors]
        found = content_id(names, index.specs, index.records, self._row_major_digests)
        if found != header.content_id:
            raise FormatError(
                f"{self._container.label}: the header is damaged: it states the content id "
                f"{header.content_id.hex()}, but the tensors have {found.hex()}; {FETCH_AGAIN}"
            )
        self._knows_id = True

    def finish(self, wanted: Array | None = None, read: Read | None = None) -> None:
        """Check what is left of the records flagged in `wanted`, or of all."""
        waiting = self._waiting if wanted is None else self._waiting & wanted[self._numbers]
        self._check(waiting.nonzero()[0], read)
        self._conclude()

    def note(self, number: int, piece: int, row_major: Planes) -> None:
        """Count a piece that has matched its checksum."""
        position = int(self._container.index.records["first_piece"][number]) + piece
        if self._tiled[position]:
            digest, start = checksum(row_major), position * DIGEST_BYTES
            if self._waiting[position]:  # a checked piece may since have been written to
                self._row_major_digests[start : start + DIGEST_BYTES] = digest
        self._waiting[position] = False

    def _check(self, positions: Array, read: Read | None = None) -> None:
        pieces = zip(
            self._numbers[positions].tolist(), self._pieces[positions].tolist(), strict=True
        )
        _on_all_cores(self._container, lambda n, p: self._check_piece(n, p, read), list(pieces))

    def _check_piece(self, number: int, piece: int, read: Read | None = None) -> None:
        container = self._container
        position = int(container.index.records["first_piece"][number]) + piece
        if not self._waiting[position]:
            return
        spec = container.index.spec(number)
        planes = (read or container.planes)(number, spec.piece(piece))
        container.check_piece(number, piece, planes)
        if self._tiled[position]:
            tiled, planes = planes, Planes(*map(np.empty_like, planes))
            retile(spec, tiled, planes, spec.tiling, ROW_MAJOR)
        self.note(number, piece, planes)

    def _conclude(self) -> None:
        if not (self.is_done or self._waiting.any()):
            self.check_id()
            if self._record:
                self._record.keep(self._scope)
            self.is_done = True
