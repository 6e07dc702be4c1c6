"""An existing Dask cluster as an executor."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

from ...format.lazy import needs_extra


@contextmanager
def cluster_executor(address: str) -> Iterator[tuple[Executor, int | None]]:
    """Give an executor and the number of its threads, if any workers have joined yet."""
    with needs_extra("dask"):
        import distributed
    dask: Any = distributed  # it has no annotations
    try:
        client = dask.Client(address, set_as_default=False)
    except OSError as error:
        raise OSError(f"no Dask scheduler answers at {address}; check the address") from error
    with client:
        try:
            # Not pure: jobs write files, so Dask must not reuse one's result for another.
            yield client.get_executor(pure=False), sum(client.nthreads().values()) or None
        except distributed.KilledWorker as error:
            raise OSError(f"workers at {address} keep dying; see their logs") from error
