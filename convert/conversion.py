"""A conversion from end to end: open, transform, choose types, plan, run, publish."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..format.container import StrPath
from ..format.errors import printable
from ..format.gguf.codes import TYPES_ASSET
from ..format.layouts import resolve_layout
from ..loader.memory.sizes import parse_size
from .provenance import extend_provenance, take_provenance
from .quantizing.applying import main_type
from .quantizing.options import TypeOptions
from .reports.divergence import Closeness
from .running.destination import (
    check_destination,
    check_output_space,
    check_room,
    recover,
    write_output,
)
from .running.pipeline import Pipeline
from .sources import open_source
from .steps.adapters import open_adapter
from .steps.transforming import transform
from .targets import TARGETS, check_options, check_types, target_name
from .targets.output_plan import OutputPlan, Request
from .tensors import Source
from .typed_model import TypedModel


@dataclass(frozen=True)
class Summary:
    """What a conversion wrote or, in a dry run, would write."""

    size: int  # bytes
    tensors: dict[str, tuple[str, tuple[int, ...]]]  # name: dtype, shape
    unquantized: dict[str, str]  # name: why a quantising conversion left it as it was
    left_out: list[str]  # what the input held besides the model
    notices: list[str]
    seconds: float
    files: list[str] = field(default_factory=list)  # the paths of those that hold the tensors
    warnings: list[str] = field(default_factory=list)  # each was also issued as a warning
    quality: Closeness | None = None  # after calibrating, on text that was held out


def convert(
    src: StrPath,
    dst: StrPath,
    *,
    dtype: str | None = None,
    layout: str = "portable",
    tensor_types: Mapping[str, str] | None = None,
    key: str | None = None,
    to: str | None = None,
    alphas: StrPath | None = None,
    threads: int | None = None,
    executor: Executor | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: bool = False,
    metadata: Mapping[str, Any] | None = None,
    chat_template: StrPath | None = None,
    max_shard_size: int | str | None = None,
    config: StrPath | None = None,
    no_limits: bool = False,
    calibrate: StrPath | None = None,
    imatrix: StrPath | None = None,
    size: int | str | None = None,
    adapters: Sequence[StrPath] | StrPath = (),
    partial: bool = False,
) -> Summary:
    """Convert a file, a folder or `hf://org/name` into `dst`, in constant memory.

    The options are the command's; `tensor_types` maps globs to types, and later ones win. With
    an `executor`, whose workers must see both paths, `threads` is the number of its workers.
    `alphas` is a .json of weights' names and multipliers, or a model with `_QuantMultA` tensors.
    `calibrate` is "self" or a text file. It and `size` hold one layer in memory at a time.
    A piece of a model is refused unless `partial` or `key` asks for it.

    Raises FormatError for bad input and OSError for trouble with the disk. Either way `dst` is
    as it was.
    """
    started = time.perf_counter()
    recover(src, dst)
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    path, target = Path(dst), target_name(dst, to)
    types = TypeOptions(dtype, tensor_types or {}, alphas, calibrate, imatrix, _bytes(size, "size"))
    request = Request(
        str(path),
        types.main_type,
        resolve_layout(layout.lower()),
        types.mix_name,
        _bytes(max_shard_size, "max_shard_size"),
    )
    used = {
        "--layout": layout.lower() != "portable",
        "--max-shard-size": max_shard_size,
        "--set": metadata,
        "--chat-template": chat_template,
    }
    check_options(target, used)
    check_types(target, types.asked_for)

    # Open.
    source = open_source(
        os.fspath(src), key, config=config, no_limits=no_limits, announce_download=dry_run
    )
    source, earlier = take_provenance(source)
    adapters = [adapters] if isinstance(adapters, str | os.PathLike) else adapters or ()
    opened = [open_adapter(os.fspath(adapter), no_limits) for adapter in adapters]

    # Transform.
    source, edits = transform(
        source,
        adapters=opened,
        chat_template=chat_template,
        edits=metadata or {},
        retyping=bool(types.dtype or types.size),
        target=target,
        partial=partial or key is not None,
    )
    check_destination(path, source, force=force)

    # Choose types.
    model = TypedModel(source, types, target, path)

    # Plan. What cannot be written is refused here, before any long work.
    provenance = extend_provenance(
        source,
        earlier,
        adapters=[adapter.name for adapter in opened],
        dtype=types.mix_name or types.dtype,
        calibration=types.calibration,
    )
    request = replace(
        request, metadata=edits, from_gguf=TYPES_ASSET in source.assets, provenance=provenance
    )

    def plan(typed: Source) -> OutputPlan:
        dtype = main_type(typed) if types.size else request.dtype
        return TARGETS[target](typed, replace(request, dtype=dtype))

    planned = plan(model.draft())
    removed = check_room(path, planned, force=force)

    # Run and publish.
    needed = 0 if dry_run else check_output_space(path, planned, types.size)
    given = src, *adapters, config, chat_template, alphas, calibrate, imatrix
    pipeline = Pipeline(
        [model.source],
        path,
        threads=threads,
        executor=executor,
        progress=progress,
        given=given,
        output_bytes=needed,
    )
    with pipeline if types.size or not dry_run else nullcontext():
        model.prepare(pipeline, lambda draft: plan(draft).size)
        if types.size:
            planned = plan(model.draft())
            removed = check_room(path, planned, force=force)
        warned = _warn([*model.warnings, *planned.differences])
        if not dry_run:
            if final := model.finish(pipeline):
                planned = plan(final)
                warned += _warn(warning for warning in model.warnings if warning not in warned)
            write_output(path, planned, pipeline)

    folder = path if planned.is_folder else path.parent
    return Summary(
        planned.size,
        {name: (tensor.dtype.name, tensor.shape) for name, tensor in planned.tensors.items()},
        model.choices.unquantized,
        model.source.left_out,
        model.notices + planned.notices + planned.differences + removed,
        time.perf_counter() - started,
        [str(folder / file.name if file.name else path) for file in planned.files],
        warned,
        model.quality,
    )


def _bytes(size: int | str | None, name: str) -> int | None:
    count = parse_size(size) if isinstance(size, str) else size
    if count is not None and count < 1:
        raise ValueError(f"{name} must be at least 1 byte, not {size}")
    return count


def _warn(messages: Iterable[str]) -> list[str]:
    issued = list(messages)
    for message in issued:
        warnings.warn(printable(message), stacklevel=3)
    return issued
