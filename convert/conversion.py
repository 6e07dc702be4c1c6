"""A conversion from end to end: open, transform, arrange, choose types, round, plan, write."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..format.container import StrPath
from ..format.dtypes import Q8_0
from ..format.errors import printable
from ..format.inputs import parse_size
from ..format.specs import resolve_layout
from .divergence import Closeness
from .quantizing.apply_types import apply_types, main_type, measure
from .quantizing.marian import add_alphas, choose_alphas, conventions_of, warn_of_accuracy
from .quantizing.options import TypeOptions
from .quantizing.policy import Choice, Choices, choose_types, warn_of_requantizing
from .quantizing.repacking import keep_packed_weights, repack_weights
from .running.pipeline import Pipeline
from .source import Notices, Source
from .sources import open_source
from .steps.adapters.reading import open_adapter
from .steps.provenance import extend_provenance, take_provenance
from .steps.transform import transform
from .targets import TARGETS, check_options, check_types, target_name
from .targets.destination import (
    check_destination,
    check_output_space,
    check_room,
    recover,
    write_output,
)
from .targets.output_plan import OutputPlan, Request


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

    # Arrange. What the target cannot hold is refused here, before any long work.
    provenance = extend_provenance(
        source,
        earlier,
        adapters=[adapter.name for adapter in opened],
        dtype=types.mix_name or types.dtype,
        calibration=types.calibration,
    )
    request = replace(request, metadata=edits, provenance=provenance)
    source, given_alphas = add_alphas(source, None if alphas is None else Path(alphas), path)
    source, planner = TARGETS[target](source, request)

    # Choose types.
    source, choices = _choose_types(source, types, target)
    notices, multipliers = (
        source.notices,
        choose_alphas(source, choices.changes, given_alphas, path),
    )

    def plan(typed: Source, *, is_final: bool = False) -> OutputPlan:
        typed = typed if is_final else replace(typed, notices=Notices())
        return planner(typed, replace(request, dtype=main_type(typed)) if types.size else request)

    def draft(changes: Mapping[str, Choice]) -> Source:
        """Return tensors of the right types and shapes, which is enough to know their sizes."""
        return apply_types(source, changes, {}, multipliers)

    reads_first = types.calibration or any(c.dtype.has_multiplier for c in choices.changes.values())
    planned = plan(draft(choices.changes), is_final=not reads_first)
    removed = check_room(path, planned, force=force)
    pipeline = Pipeline(
        [source],
        path,
        threads=threads,
        executor=executor,
        progress=progress,
        given=(src, *adapters, config, chat_template, alphas, calibrate, imatrix),
        output_bytes=0 if dry_run else check_output_space(path, planned, types.size),
    )
    calibration = quality = None
    with pipeline if types.size or not dry_run else nullcontext():
        if types.calibration:
            from .calibration import Calibration  # it brings in the runtime

            calibration = Calibration(source, choices, pipeline, calibrate, imatrix, types.size)
        if calibration and types.size:
            choices = calibration.fit(types.size, lambda changes: plan(draft(changes)).size)
            removed = check_room(path, plan(draft(choices.changes)), force=force)
        warn_of_requantizing(source, choices)
        warn_of_accuracy(source, choices.changes)
        for message in notices.warnings:
            warnings.warn(printable(message), stacklevel=2)

        # Round, plan and write.
        if reads_first and dry_run:
            planned = plan(draft(choices.changes), is_final=True)
        elif reads_first:
            largest = measure(source, choices.changes, pipeline)
            rounded = calibration.round(choices.changes) if calibration else {}
            typed = apply_types(source, choices.changes, largest, multipliers, rounded)
            quality = calibration.assess(typed) if calibration else None
            planned = plan(typed, is_final=True)
        if not dry_run:
            write_output(path, planned, pipeline)

    folder = path if planned.is_folder else path.parent
    return Summary(
        planned.size,
        {name: (tensor.dtype.name, tensor.shape) for name, tensor in planned.tensors.items()},
        {
            given: why
            for name, why in choices.unquantized.items()
            for given in source.origins.get(name, [name])
        },
        source.left_out,
        notices.told + removed,
        time.perf_counter() - started,
        [str(folder / file.name if file.name else path) for file in planned.files],
        notices.warnings,
        quality,
    )


def _choose_types(source: Source, types: TypeOptions, target: str) -> tuple[Source, Choices]:
    """Return the source too, since weights that can keep another tool's codes get them at once."""
    choices = choose_types(
        source,
        conventions_of(source, target),
        Q8_0.name if types.size else types.dtype,  # a size is reached downwards from q8_0
        types.patterns,
        has_importance=bool(types.calibration),
    )
    keep_packed_weights(source, choices)
    if not types.size:
        source = repack_weights(source, choices, choose_type=target == "gguf" and not types.dtype)
    return source, choices


def _bytes(size: int | str | None, name: str) -> int | None:
    count = parse_size(size) if isinstance(size, str) else size
    if count is not None and count < 1:
        raise ValueError(f"{name} must be at least 1 byte, not {size}")
    return count
