"""A conversion from end to end: open, transform, choose types, plan, run, publish."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

from ..format.container import StrPath
from ..format.dtypes import Q8_0
from ..format.errors import printable
from ..format.layouts import resolve_layout
from ..loader.memory.sizes import parse_size
from .marian.preparing import accuracy_warnings, add_alphas, choose_alphas
from .provenance import extend_provenance, take_provenance
from .quantizing.applying import apply_types, clamping_warnings, main_type, measure
from .quantizing.conventions import conventions_of
from .quantizing.mixes import MIXES
from .quantizing.policy import Choice, choose_types
from .quantizing.type_names import DTYPE_NAMES, checked_name
from .reports.divergence import Closeness
from .running.destination import check_destination, check_room, write_output
from .running.pipeline import Pipeline
from .sources import open_source
from .sources.gguf.codes import TYPES_ASSET
from .steps.adapters import merge_adapter, note_if_adapter, open_adapter
from .steps.editing import set_chat_template, set_known_keys
from .steps.prequantized import expand_weights, keep_packed_weights, repack_weights
from .steps.text_model import text_model
from .targets import OURS, TARGETS, check_options, suffix_warnings, target_name
from .targets.output_plan import OutputPlan, Request
from .tensors import Source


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
) -> Summary:
    """Convert a file, a folder or `hf://org/name` into `dst`, in constant memory.

    The options are the command's; `tensor_types` maps globs to types, and later ones win. With
    an `executor`, whose workers must see both paths, `threads` is the number of its workers.
    `alphas` is a .json of weights' names and multipliers, or a model with `_QuantMultA` tensors.
    `calibrate` is "self" or a text file. It and `size` hold one layer in memory at a time.

    Raises FormatError for bad input and OSError for trouble with the disk. Either way `dst` is
    as it was.
    """
    started = time.perf_counter()
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    path, target, layout = Path(dst), target_name(dst, to), layout.lower()
    dtype = checked_name(dtype, DTYPE_NAMES) if dtype else None
    mix = MIXES.get(dtype or "")
    request = Request(
        str(path),
        mix.base if mix else dtype,
        resolve_layout(layout),
        mix and mix.name,
        _bytes(max_shard_size, "max_shard_size"),
    )
    used = {
        "--layout": layout != "portable",
        "--max-shard-size": max_shard_size,
        "--set": metadata,
        "--chat-template": chat_template,
    }
    check_options(target, used)
    size = _bytes(size, "size")
    method = _calibration_method(dtype, calibrate, imatrix, size)

    source = open_source(
        os.fspath(src), key, config=config, no_limits=no_limits, announce_download=dry_run
    )
    source, earlier = take_provenance(source)
    if isinstance(adapters, str | os.PathLike):
        adapters = [adapters]
    opened = [open_adapter(os.fspath(adapter), no_limits) for adapter in adapters or ()]
    if dtype or size or opened or target == "gguf":
        source = expand_weights(source)
    source = note_if_adapter(reduce(merge_adapter, opened, source))
    check_destination(path, source, force=force)
    if chat_template is not None:
        source = set_chat_template(source, Path(chat_template))
    source, edits = set_known_keys(source, metadata or {}, keeps_gguf_keys=target in (OURS, "gguf"))
    if target == "gguf":
        source = text_model(source)
    source, given_alphas = add_alphas(source, None if alphas is None else Path(alphas), path)

    conventions, patterns = conventions_of(source, target), tensor_types or {}
    choices = choose_types(
        source, conventions, Q8_0.name if size else dtype, patterns, has_importance=bool(method)
    )
    keep_packed_weights(source, choices)
    if not size:
        source = repack_weights(source, choices, choose_type=target == "gguf" and not dtype)
    multipliers = choose_alphas(source, choices.changes, given_alphas, path)
    provenance = extend_provenance(
        source,
        earlier,
        adapters=[adapter.name for adapter in opened],
        dtype=request.file_type or dtype,
        calibration=method,
    )
    request = replace(
        request, metadata=edits, from_gguf=TYPES_ASSET in source.assets, provenance=provenance
    )

    def plan(typed: Source) -> OutputPlan:
        return TARGETS[target](typed, replace(request, dtype=main_type(typed)) if size else request)

    def draft(changes: Mapping[str, Choice]) -> OutputPlan:
        return plan(apply_types(source, changes, {}, multipliers))

    planned, calibration, quality = draft(choices.changes), None, None
    removed = check_room(path, planned, force=force)
    pipeline = Pipeline([source], path, threads=threads, executor=executor, progress=progress)
    with pipeline if size or not dry_run else nullcontext():
        if method:
            from .calibration.calibration import Calibration  # it brings in the runtime

            calibration = Calibration(source, choices, pipeline, calibrate, imatrix, size)
            if size:
                choices = calibration.fit(size, lambda changes: draft(changes).size)
                planned = draft(choices.changes)
                removed = check_room(path, planned, force=force)
        changes = choices.changes
        warned = _warn(
            suffix_warnings(dst, to),
            source.warnings,
            choices.warnings,
            accuracy_warnings(source, changes),
        )
        if not dry_run:
            largest = measure(source, changes, pipeline)
            warned += _warn(clamping_warnings(changes, largest))
            rounded = calibration.round(changes) if calibration else {}
            if largest or calibration:
                typed = apply_types(source, changes, largest, multipliers, rounded)
                planned, quality = plan(typed), calibration.assess(typed) if calibration else None
            write_output(path, planned, pipeline)
    notices = source.notices + choices.notices + (calibration.notices if calibration else [])
    folder = path if planned.is_folder else path.parent
    return Summary(
        planned.size,
        {name: (tensor.dtype.name, tensor.shape) for name, tensor in planned.tensors.items()},
        choices.unquantized,
        source.left_out,
        notices + planned.notices + removed,
        time.perf_counter() - started,
        [str(folder / file.name if file.name else path) for file in planned.files],
        warned,
        quality,
    )


def _calibration_method(
    dtype: str | None, calibrate: StrPath | None, imatrix: StrPath | None, size: int | None
) -> str | None:
    """Name the source of the statistics, as the provenance records it."""
    if size and dtype:
        raise ValueError("--size chooses the types itself; leave out --dtype, or use --tensor-type")
    if imatrix is not None and calibrate is not None:
        raise ValueError("--calibrate gathers all that --imatrix gives, and more; use only one")
    if imatrix is not None:
        return "imatrix"
    if calibrate is None:
        return "self" if size else None
    return "self" if calibrate == "self" else "text"


def _bytes(size: int | str | None, name: str) -> int | None:
    count = parse_size(size) if isinstance(size, str) else size
    if count is not None and count < 1:
        raise ValueError(f"{name} must be at least 1 byte, not {size}")
    return count


def _warn(*groups: Iterable[str]) -> list[str]:
    messages = [message for group in groups for message in group]
    for message in messages:
        warnings.warn(printable(message), stacklevel=3)
    return messages
