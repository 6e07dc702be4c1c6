"""The threads that fill slots.

ThreadPoolExecutor will not do. Its callers take locks in Python code, which Ctrl-C can leave
held; its fixed size would queue one layer behind another; and it refuses work once the main
thread has ended. Here a caller only touches SimpleQueue, each of whose operations is atomic.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue


class Workers:
    """Starts every job at once, by keeping one thread spare. Jobs must not raise."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Have no threads, as in a forked child."""
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
        self._started = False

    def submit(self, job: Callable[[], None]) -> None:
        if not self._started:
            self._start_thread()
            self._started = True
        self._jobs.put(job)

    def stop(self) -> None:
        """End each thread once the jobs given so far have run. Later jobs may never run."""
        self._jobs.put(None)

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name="llama-convert-experts", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                self._idle += 1
            job = self._jobs.get()
            if job is None:
                self.stop()  # for the next thread
                return
            with self._lock:
                self._idle -= 1
                was_last = not self._idle
            if was_last:
                with suppress(RuntimeError):  # no more threads are allowed, so jobs will queue
                    self._start_thread()
            job()
            del job  # it holds the slots' memory
