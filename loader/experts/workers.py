"""The threads that fill slots.

ThreadPoolExecutor will not do. Its callers take locks in Python code, which Ctrl-C can leave
held; its fixed size would queue one layer behind another; and it refuses work once the main
thread has ended. Here a caller only touches queues, each of whose operations is atomic.
"""

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from ...format.parallel import start_thread

Job = Callable[[], None]


class Workers:
    """Starts each job at once or not at all, so no job waits for another. Jobs must not raise."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every thread: a forked child inherits none."""
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._idle: deque[None] = deque()  # a token for each thread that is free for a job

    def try_start(self, job: Job) -> bool:
        """Give False if every thread is busy and the system allows no other."""
        try:
            self._idle.pop()
        except IndexError:
            if not start_thread(self._work):
                return False
        self._jobs.put(job)
        return True

    def stop(self) -> None:
        """End each thread once the jobs given so far have run. Later jobs may never run."""
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it holds the slots' memory
            self._idle.append(None)
        self.stop()  # for the next thread
