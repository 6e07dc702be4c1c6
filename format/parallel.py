"""Running independent jobs with a bounded number in flight."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from .. import native

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

Job = TypeVar("Job")
Result = TypeVar("Result")

JOB_BYTES = 8 << 20  # large enough to keep a disk streaming, small enough to balance the load
_ITEM_OVERHEAD_BYTES = 16 << 10  # moving this much takes about as long as Python spends on an item
_THREADED_TENSOR_BYTES = 32 << 10  # with less in the mean tensor, threads only fight for the GIL
_JOBS_A_WORKER = 2  # one running and one waiting


def workers_for(total_bytes: int, tensors: int) -> int:
    """Give the number of threads that this much work repays."""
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
    """Pass each job's result to `consume`, in order. No job is running once this has ended."""
    workers = workers or native.usable_cores()
    if workers == 1 and not executor:
        for job in jobs:
            consume(function(job))
        return
    # Imported here because it brings in logging, which would slow the loader's import.
    from concurrent.futures import ThreadPoolExecutor, wait

    pool = executor or ThreadPoolExecutor(workers, "llama-convert")
    pending: deque[Future[Result]] = deque()

    def consume_oldest() -> None:
        consume(pending[0].result())
        pending.popleft()

    try:
        for job in jobs:
            if len(pending) >= workers * _JOBS_A_WORKER:
                consume_oldest()
            pending.append(pool.submit(function, job))
        while pending:
            consume_oldest()
    finally:
        wait([future for future in pending if not future.cancel()])
        if pool is not executor:
            pool.shutdown()
