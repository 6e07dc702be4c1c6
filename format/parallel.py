"""Running independent jobs with a bounded number in flight."""

import _thread
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from .. import native

if TYPE_CHECKING:
    from concurrent.futures import Executor

Job = TypeVar("Job")
Result = TypeVar("Result")

JOB_BYTES = 8 << 20  # large enough to keep a disk streaming, small enough to balance the load
_ITEM_OVERHEAD_BYTES = 16 << 10  # moving this much takes about as long as Python spends on an item
_THREADED_TENSOR_BYTES = 32 << 10  # with less in the mean tensor, threads only fight for the GIL
_JOBS_A_WORKER = 2  # one running and one waiting


def workers_for(total_bytes: int, tensors: int) -> int:
    """Return the number of threads that this much work repays."""
    is_large = total_bytes > max(JOB_BYTES, tensors * _THREADED_TENSOR_BYTES)
    return native.usable_cores() if is_large else 1


def batched(items: Iterable[Job], size_of: Callable[[Job], int]) -> Iterator[list[Job]]:
    """Group consecutive items into jobs of about JOB_BYTES."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size_of(item) + _ITEM_OVERHEAD_BYTES
        if total >= JOB_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def run_jobs(
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    consume: Callable[[Result], object] = lambda _: None,
    *,
    workers: int | None = None,
    executor: "Executor | None" = None,
) -> None:
    """Pass each job's result to `consume`, in order. No job is running once this has ended.

    Where threads cannot be started, as at the process limit, the caller's own runs the jobs.
    """
    workers = workers or native.usable_cores()
    if workers == 1 and not executor:
        for job in jobs:
            consume(function(job))
        return
    runner = _OnExecutor(executor) if executor else _OnThreads(workers)
    pending: deque[Callable[[], Result]] = deque()
    try:
        for job in jobs:
            if len(pending) >= workers * _JOBS_A_WORKER:
                consume(pending.popleft()())
            pending.append(runner.submit(function, job))
        while pending:
            consume(pending.popleft()())
    finally:
        runner.stop()


def start_thread(function: Callable[[], object]) -> bool:
    """Run `function` on a new daemon thread, or return False if the system allows none.

    Unlike `threading.Thread.start`, this takes no lock that Ctrl-C could leave held.
    """
    if sys.is_finalizing():  # the thread would start, but never run
        return False
    try:
        _thread.start_new_thread(function, ())
    except RuntimeError:
        return False
    return True


class _OnThreads:
    """A thread pool that Ctrl-C can interrupt anywhere, since its queues and locks are all C.

    ThreadPoolExecutor can be left holding a lock, and refuses work once the main thread has ended.
    """

    def __init__(self, most: int) -> None:
        self._most, self._started = most, 0
        self._waiting: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._working: list[_thread.LockType] = []  # each thread holds its own until it ends
        self._stopped = False

    def submit(self, function: Callable[[Job], Result], job: Job) -> Callable[[], Result]:
        """Return a function that waits for the job's result."""
        if self._started < self._most:
            self._started += start_thread(self._work)
        if not self._started:
            return lambda: function(job)
        outcome: SimpleQueue[tuple[bool, Any]] = SimpleQueue()

        def run() -> None:
            try:
                outcome.put((True, function(job)))
            except BaseException as error:
                outcome.put((False, error))

        def result() -> Any:
            succeeded, value = outcome.get()
            if succeeded:
                return value
            try:
                raise value
            finally:
                del value  # or the traceback's cycle would keep the job's files mapped

        self._waiting.put(run)
        return result

    def stop(self) -> None:
        """Drop the jobs that have not begun, and wait for the rest."""
        self._stopped = True
        self._waiting.put(None)
        for working in self._working:
            working.acquire()

    def _work(self) -> None:
        with (working := _thread.allocate_lock()):
            self._working.append(working)
            while (run := self._waiting.get()) and not self._stopped:
                run()
            self._waiting.put(None)  # for the next thread


class _OnExecutor:
    def __init__(self, executor: "Executor") -> None:
        self._executor = executor
        self._unfinished: set[Any] = set()

    def submit(self, function: Callable[[Job], Result], job: Job) -> Callable[[], Result]:
        future = self._executor.submit(function, job)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future.result

    def stop(self) -> None:
        # Imported here because it brings in logging, which would slow the loader's import.
        from concurrent.futures import wait

        wait([future for future in self._unfinished.copy() if not future.cancel()])
