"""A conversion from end to end: open, choose types, plan, run, check, publish."""

import os
import time
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from ..format.container import StrPath
from ..format.errors import printable
from ..format.layouts import resolve_layout
from ..format.sinks import FileSink
from .calibration import apply_types, measure
from .conventions import conventions_of
from .destination import check_destination, publishing_output
from .pipeline import Pipeline
from .policy import choose_types
from .sources import open_source
from .targets import TARGETS, target_name
from .targets.blueprint import Request


@dataclass(frozen=True)
class Summary:
    """What a conversion wrote or, in a dry run, would write."""

    size: int  # bytes
    tensors: dict[str, tuple[str, tuple[int, ...]]]  # name: dtype, shape
    unquantized: dict[str, str]  # name: why a quantising conversion left it as it was
    left_out: list[str]  # what the input held besides the model
    notices: list[str]
    seconds: float


def convert(
    src: StrPath,
    dst: StrPath,
    *,
    dtype: str | None = None,
    layout: str = "portable",
    tensor_types: Mapping[str, str] | None = None,
    key: str | None = None,
    to: str | None = None,
    threads: int | None = None,
    executor: Executor | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Summary:
    """Convert a file, a folder or `hf://org/name` into `dst`, in constant memory.

    The options are the command's; `tensor_types` maps globs to types, and later ones win. With
    an `executor`, whose workers must see both paths, `threads` is the number of its workers.

    Raises FormatError for bad input and OSError for trouble with the disk. Either way `dst` is
    as it was.
    """
    started = time.perf_counter()
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    path = Path(dst)
    plan = TARGETS[target_name(path, to)]
    request = Request(str(path), dtype, resolve_layout(layout))
    source = open_source(os.fspath(src), key)
    check_destination(path, source, force=force)
    choices = choose_types(source, conventions_of(source), dtype, tensor_types or {})
    for warning in source.warnings:
        warnings.warn(printable(warning), stacklevel=2)
    blueprint = plan(apply_types(source, choices.changes, {}), request)

    if not dry_run:
        pipeline = Pipeline([source], path, threads=threads, executor=executor, progress=progress)
        with publishing_output(path, blueprint) as partial, pipeline:
            if largest := measure(source, choices.changes, pipeline):
                blueprint = plan(apply_types(source, choices.changes, largest), request)
            pipeline.run("converting", blueprint.tasks, blueprint.consume, partial.path)
            pipeline.check_inputs()
            blueprint.finish(FileSink(partial.fd))
    return Summary(
        blueprint.size + sum(map(len, blueprint.companions.values())),
        {name: (tensor.dtype.name, tensor.shape) for name, tensor in blueprint.tensors.items()},
        choices.unquantized,
        source.left_out,
        choices.notices + blueprint.notices,
        time.perf_counter() - started,
    )
