"""Reading a mapping in with large sequential requests, before page faults do it piecemeal.

Pending checksums are checked in the same pass.
"""

import mmap
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from ..format.dtypes import Array
from ..format.errors import FormatError
from ..format.validation import Checks
from ..native import system
from .file_bytes import MappedFile, Span, chunks, total_bytes

_CHUNK_BYTES = 16 << 20  # also bounds how long a close, a fork or an exit waits for a thread
_READERS = 8  # populating keeps fewer requests in flight on each thread than a large read does
WORTH_A_THREAD_BYTES = 4 << 20  # the system's own read-ahead serves less than this

Wanted = Sequence[tuple[MappedFile, Sequence[Span]]]


class Prefetch:
    """Threads that take chunks in file order. They hold no lock, so a fork inherits none."""

    def __init__(self, wanted: Wanted) -> None:
        self._chunks: deque[tuple[Array, Span, Checks | None]] = deque()
        for file, spans in wanted:
            mapping = file.bytes_to_populate()
            for span in chunks(spans, _CHUNK_BYTES):
                self._chunks.append((mapping[slice(*span)], span, file.checks))
        self._readers = min(
            len(self._chunks), *(file.count_readers(_READERS) for file, _ in wanted)
        )
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        self._start_threads(self._readers)

    def run(self) -> None:
        """Return once every page is in."""
        everything = list(self._chunks)
        try:
            self._start_threads(self._readers - 1)
            self._work()
        finally:
            self.stop()
        for chunk, _, _ in everything:  # on some systems, populating is only a hint
            chunk[:: mmap.PAGESIZE].max()

    def stop(self) -> None:
        self._chunks.clear()
        for thread in self._threads:
            thread.join()

    def _start_threads(self, count: int) -> None:
        with suppress(RuntimeError):  # no more threads are allowed; page faults will do
            for _ in range(count):
                thread = threading.Thread(target=self._work, name="llama-prefetch", daemon=True)
                thread.start()
                self._threads.append(thread)

    def _work(self) -> None:
        with suppress(IndexError):  # none is left
            while True:
                chunk, span, checks = self._chunks.popleft()  # the chunk keeps the mapping alive
                system.populate(chunk.data)
                if checks:
                    with suppress(FormatError):  # whoever takes the tensor meets it again
                        checks.check_range(*span)


def prefetch(wanted: Wanted, *, wait: bool) -> Prefetch | None:
    """Bring the spans in, now or, if that is worth it, in the background."""
    wanted = [(file, spans) for file, spans in wanted if not file.is_populated]
    missing = wanted if wait else [(f, s) for f, s in wanted if f.checks or not f.is_resident(s)]
    if missing and not wait:
        if sum(total_bytes(spans) for _, spans in missing) < WORTH_A_THREAD_BYTES:
            missing = []
        elif sum(total_bytes(spans) for _, spans in wanted) > system.available_memory():
            return None  # its end would push its own start out of the page cache
    for file, spans in wanted:
        file.prefer_huge_pages(spans)
    if not missing:
        return None
    reading = Prefetch(missing)
    if wait:
        reading.run()
        return None
    reading.start()
    return reading


def check_whole(file: MappedFile, *, if_cold: bool) -> None:
    """Check a cache entry's tensors now, while a damaged one can still be rebuilt.

    An entry that was checked before is skipped, unless it is not in memory and `if_cold` is set.
    """
    spans = file.spans()
    file.plan_first_check()
    if if_cold:
        file.plan_cold_check(spans)
    if file.checks:
        file.fill(spans)
        if file.mapped:
            prefetch([(file, spans)], wait=True)
            file.is_populated = True
        file.finish_checks()
