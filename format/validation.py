"""Checking every byte of a file."""

from collections.abc import Callable, Iterable

from .container import Container, StrPath, map_container
from .errors import FETCH_AGAIN, FormatError
from .parallel import batched, run_jobs, workers_for
from .pieces import Planes
from .placement import gaps
from .specs import Piece


def validate(path: StrPath) -> None:
    """Check the header, the index, every checksum and all padding; raise FormatError if bad."""
    check_data(map_container(path))


def check_data(container: Container) -> None:
    """Check the checksums and padding, which opening the file does not read."""
    index = container.index
    owners = index.owners.tolist()
    check_records(container, owners)
    for start, stop in gaps(container.header, ((index.spec(n), index.offset(n)) for n in owners)):
        if container.bytes[start:stop].any():
            raise FormatError(
                f"{container.label}: the padding at byte {start} is not zero; {FETCH_AGAIN}"
            )
    container.metadata()


def check_records(
    container: Container,
    numbers: Iterable[int],
    read: Callable[[int, Piece], Planes] | None = None,
) -> None:
    """Check the checksums of some records, on all cores. `read` replaces the mapping."""
    index, read = container.index, read or container.planes

    def check(job: list[tuple[int, int]]) -> None:
        for number, piece in job:
            container.check_piece(number, piece, read(number, index.spec(number).piece(piece)))

    def size_of(item: tuple[int, int]) -> int:
        spec = index.spec(item[0])
        return spec.size // spec.piece_count

    pieces = ((n, piece) for n in numbers for piece in range(index.spec(n).piece_count))
    workers = workers_for(container.header.file_size, len(index.owners))
    run_jobs(check, batched(pieces, size_of), workers=workers)
