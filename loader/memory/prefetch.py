"""Reading a mapping in with large sequential requests, before page faults do it piecemeal."""

import mmap
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from ...format.dtypes import Array
from ...native import system
from .file_bytes import MappedFile, Span, chunks

_CHUNK_BYTES = 16 << 20  # also bounds how long a close, a fork or an exit waits for a thread
_READERS = 8  # populating keeps fewer requests in flight on each thread than a large read does
_WORTH_A_THREAD_BYTES = 4 << 20  # the system's own read-ahead serves less than this
_PROBES = 4  # places at which a file must be cached to count as resident

Wanted = Sequence[tuple[MappedFile, Sequence[Span]]]


class Prefetch:
    """Threads that take chunks in file order. They hold no lock, so a fork inherits none."""

    def __init__(self, wanted: Wanted) -> None:
        self._chunks: deque[Array] = deque()
        for file, spans in wanted:
            mapping = file.bytes_to_populate()
            self._chunks.extend(mapping[start:stop] for start, stop in chunks(spans, _CHUNK_BYTES))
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
        for chunk in everything:  # on some systems, populating is only a hint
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
                chunk: Array = self._chunks.popleft()  # holding it keeps the mapping alive
                system.populate(chunk.data)


def prefetch(wanted: Wanted, *, wait: bool) -> Prefetch | None:
    """Bring the spans in, now or, if that is worth it, in the background."""
    missing = wanted if wait else [pair for pair in wanted if not _is_resident(*pair)]
    if missing and not wait:
        if sum(_total(spans) for _, spans in missing) < _WORTH_A_THREAD_BYTES:
            missing = []
        elif sum(_total(spans) for _, spans in wanted) > system.available_memory():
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


def _total(spans: Sequence[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def _is_resident(file: MappedFile, spans: Sequence[Span]) -> bool:
    step = _total(spans) // _PROBES + 1
    ahead = step // 2  # wanted bytes before the next probe
    for start, stop in spans:
        while start + ahead < stop:
            if not system.is_cached(file.fd, start + ahead):
                return False
            ahead += step
        ahead -= stop - start
    return True
