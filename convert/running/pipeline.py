"""Running tasks as independent jobs, on threads or on any executor."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import native
from ...format.atomic import PUBLIC, Access, scratch_folder
from ...format.container import StrPath
from ...format.dtypes import Array
from ...format.errors import FormatError, quoted
from ...format.inputs import Region
from ...format.parallel import JOB_BYTES, batched, run_jobs, workers_for
from ...format.pieces import FileSink, job_sink
from ...native import system
from ..arrays.lazy import LazyArray
from ..arrays.reader import CrcSpans, Reader
from ..source import Source
from ..tensors import UnrepresentableError
from .tasks import Task
from .zip_members import CrcLedger, inflate

_EXECUTOR_WORKERS = 32  # an Executor does not tell its size; `threads` overrides this guess
_GATHERING_WORKERS = 4  # each holds many rows of a transposed tensor
_NO_FILE = -1
_HUB_FOLDER = "models--"  # how huggingface_hub's cache starts the name of a repository's folder
Advance = Callable[[float], object]  # moves a progress bar on
_STEPS_BAR = "{l_bar}{bar}| [{elapsed}<{remaining}]"


class _Job(NamedTuple):
    label: str
    steps: list[tuple[Task, range]]
    given_names: dict[str, str]  # the input's name for each task's tensor
    inflated: dict[Region, Region]
    output: Path | None
    remote: bool  # another machine's writes are out of reach of the final flush


class _Outcome(NamedTuple):
    results: list[tuple[str, Any]]
    spans: CrcSpans
    nbytes: int


@contextmanager
def naming_tensor(label: str, name: str) -> Iterator[None]:
    """Say which tensor did not fit its type, and what to do about it."""
    try:
        yield
    except UnrepresentableError as error:
        problem, sufficient = error.args
        rule = quoted(f"{name}={sufficient}")
        raise FormatError(f"{label}: tensor '{name}' {problem}; add --tensor-type {rule}") from None


def _run_job(job: _Job) -> _Outcome:
    with ExitStack() as stack:
        reader = stack.enter_context(Reader(job.inflated))
        sink = FileSink(_NO_FILE)
        if job.output:
            fd = system.open_write(job.output, create=False)
            stack.callback(os.close, fd)
            sink = stack.enter_context(job_sink(fd))
        results = []
        for task, step in job.steps:
            with naming_tensor(job.label, job.given_names[task.name]):
                results.append((task.name, task.run(step, reader, sink)))
        if job.output and job.remote:
            system.flush(sink.fd)
    return _Outcome(results, reader.spans, sum(task.step_bytes(step) for task, step in job.steps))


@contextmanager
def _progress_bar(total: int, wanted: bool, **style: Any) -> Iterator[Advance]:
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda nbytes: None
        return
    from tqdm import tqdm  # only now: it is a tenth of the command's start-up

    with tqdm(total=total, leave=False, **style) as bar:
        yield bar.update


class Pipeline:
    """Passes over some sources. Nothing that was read is to be trusted until `check_inputs`.

    Compressed inputs are unpacked beside the path `near` for as long as the `with` block lasts.
    `given` has the paths that the user named, which may be more than the sources' files.
    `output_bytes` is the room that scratch files must leave for the output.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        near: Path,
        *,
        threads: int | None = None,
        executor: Executor | None = None,
        progress: bool = False,
        given: Iterable[StrPath | None] = (),
        output_bytes: int = 0,
    ) -> None:
        self._sources, self.near, self._executor = sources, near.absolute(), executor
        self._label = " and ".join(str(source.path) for source in sources)
        self._given = [p for p in given if p and (os.path.isfile(p) or os.path.isdir(p))]
        self._threads, self.output_bytes = threads, output_bytes
        self._progress = progress
        self._inflated: dict[Region, Region] = {}
        self._ledger = CrcLedger()
        self._cleanup = ExitStack()

    def __enter__(self) -> "Pipeline":
        for source in self._sources:
            source.verify()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def run(
        self,
        title: str,
        tasks: Sequence[Task],
        consume: Callable[[str, Any], object] = lambda name, result: None,
        output: Path | None = None,
    ) -> None:
        """Run every step, and pass its task's name and its result to `consume`, in order.

        Without a title there is no progress bar.
        """
        if not tasks:
            return
        self._prepare(tasks)
        total = sum(task.nbytes for task in tasks)
        wanted = self._progress and bool(title)
        with _progress_bar(total, wanted, desc=title, unit="B", unit_scale=True) as advance:

            def collect(outcome: _Outcome) -> None:
                self._ledger.spans.add(outcome.spans)
                for name, result in outcome.results:
                    consume(name, result)
                advance(outcome.nbytes)

            jobs = self._jobs(tasks, output and output.absolute())
            workers = self._threads or self._count_workers(tasks, total)
            run_jobs(_run_job, jobs, collect, workers=workers, executor=self._executor)

    @property
    def is_local(self) -> bool:
        """Whether tasks run in this process, and so can share its memory."""
        return self._executor is None

    @property
    def local_threads(self) -> int:
        """How many threads this process may use for work that is not a task."""
        return (None if self._executor else self._threads) or native.usable_cores()

    def progress(self, title: str, steps: int) -> AbstractContextManager[Advance]:
        """Show a bar for work that is not a task, and give the function that advances it."""
        return _progress_bar(steps, self._progress, desc=title, bar_format=_STEPS_BAR, smoothing=0)

    def scratch_folder(self) -> Path:
        """Make a folder beside the output, which lasts as long as the `with` block."""
        # A cluster's workers may be another user's.
        private = self.is_local or self.readers(self.near.parent) != PUBLIC
        return self._cleanup.enter_context(scratch_folder(self.near, private=private))

    def readers(self, folder: Path) -> Access:
        """Return who may read a file in `folder` that is made from these inputs."""
        readers = PUBLIC
        for path in self._given:
            readers = readers.as_private_as(path, folder)
        for file in (file for source in self._sources for file in source.files):
            # Nobody chose the folder of a download, which in a container is root's private home.
            is_download = any(part.startswith(_HUB_FOLDER) for part in file.path.parts)
            readers = readers.as_private_as(file.path, None if is_download else folder)
        return readers

    def read(self, name: str, array: LazyArray) -> Array:
        """Read the whole of an array into this process."""
        with self._reading(name, array) as reader:
            return array.read_flat(0, math.prod(array.shape), reader).reshape(array.shape)

    def read_rows(self, name: str, array: LazyArray, rows: Iterable[int]) -> Array:
        """Read some rows, which are counted through all axes but the last."""
        width = array.shape[-1]
        with self._reading(name, array) as reader:
            return np.stack([array.read_flat(n * width, (n + 1) * width, reader) for n in rows])

    @contextmanager
    def _reading(self, name: str, array: LazyArray) -> Iterator[Reader]:
        self._inflate(array.regions())
        given = self._sources[0].given_name(name)
        with Reader(self._inflated) as reader, naming_tensor(self._label, given):
            yield reader

    def check_inputs(self) -> None:
        self.run("checking", self._ledger.plan_rest())
        for source in self._sources:
            for file in source.files:
                file.check_unchanged()
        self._ledger.check()

    def _count_workers(self, tasks: Sequence[Task], total: int) -> int:
        if self._executor:
            return _EXECUTOR_WORKERS
        workers = workers_for(total, len(tasks))
        gathers = any(task.array.gather_elements and task.nbytes > JOB_BYTES for task in tasks)
        return min(workers, _GATHERING_WORKERS) if gathers else workers

    def _prepare(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            for region in task.regions():
                self._ledger.expect(region, task.name)
        self._inflate(region for task in tasks for region in task.regions())

    def _inflate(self, regions: Iterable[Region]) -> None:
        compressed = (region for region in regions if region.compressed)
        if new := dict.fromkeys(region for region in compressed if region not in self._inflated):
            self._inflated |= inflate(new, self.scratch_folder() / "inflated")

    def _jobs(self, tasks: Sequence[Task], output: Path | None) -> Iterator[_Job]:
        steps = ((task, step) for task in tasks for step in task.steps())
        for batch in batched(steps, lambda item: item[0].step_bytes(item[1])):
            regions = (region for task, _ in batch for region in task.regions())
            inflated = {region: self._inflated[region] for region in regions if region.compressed}
            names = {task.name: self._sources[0].given_name(task.name) for task, _ in batch}
            yield _Job(self._label, batch, names, inflated, output, self._executor is not None)
