"""A conversion from end to end: open, transform, choose types, plan, run, publish."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..format.container import StrPath
from ..format.errors import printable
from ..format.layouts import resolve_layout
from ..loader.memory.sizes import parse_size
from .marian.preparing import accuracy_warnings, add_alphas, choose_alphas
from .provenance import extend_provenance, take_provenance
from .quantizing.applying import apply_types, clamping_warnings, measure
from .quantizing.conventions import conventions_of
from .quantizing.mixes import MIXES
from .quantizing.policy import choose_types
from .quantizing.type_names import DTYPE_NAMES, checked_name
from .running.destination import check_destination, check_room, write_output
from .running.pipeline import Pipeline
from .sources import open_source
from .sources.gguf.codes import TYPES_ASSET
from .steps.editing import set_chat_template, set_known_keys
from .steps.text_model import text_model
from .targets import OURS, TARGETS, check_options, suffix_warnings, target_name
from .targets.output_plan import Request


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
) -> Summary:
    """Convert a file, a folder or `hf://org/name` into `dst`, in constant memory.

    The options are the command's; `tensor_types` maps globs to types, and later ones win. With
    an `executor`, whose workers must see both paths, `threads` is the number of its workers.
    `alphas` is a .json of weights' names and multipliers, or a model with `_QuantMultA` tensors.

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

    source = open_source(
        os.fspath(src), key, config=config, no_limits=no_limits, announce_download=dry_run
    )
    source, earlier = take_provenance(source)
    check_destination(path, source, force=force)
    if chat_template is not None:
        source = set_chat_template(source, Path(chat_template))
    source, edits = set_known_keys(source, metadata or {}, keeps_gguf_keys=target in (OURS, "gguf"))
    if target == "gguf":
        source = text_model(source)
    source, given_alphas = add_alphas(source, None if alphas is None else Path(alphas), path)

    choices = choose_types(source, conventions_of(source, target), dtype, tensor_types or {})
    changes = choices.changes
    multipliers = choose_alphas(source, changes, given_alphas, path)
    provenance = extend_provenance(
        source, earlier, adapters=[], dtype=request.file_type or dtype, calibration=None
    )
    warned = _warn(
        suffix_warnings(dst, to),
        source.warnings,
        choices.warnings,
        accuracy_warnings(source, changes),
    )

    request = replace(
        request, metadata=edits, from_gguf=TYPES_ASSET in source.assets, provenance=provenance
    )
    planned = TARGETS[target](apply_types(source, changes, {}, multipliers), request)
    removed = check_room(path, planned, force=force)
    if not dry_run:
        pipeline = Pipeline([source], path, threads=threads, executor=executor, progress=progress)
        with pipeline:
            if largest := measure(source, changes, pipeline):
                warned += _warn(clamping_warnings(changes, largest))
                planned = TARGETS[target](
                    apply_types(source, changes, largest, multipliers), request
                )
            write_output(path, planned, pipeline)
    folder = path if planned.is_folder else path.parent
    return Summary(
        planned.size,
        {name: (tensor.dtype.name, tensor.shape) for name, tensor in planned.tensors.items()},
        choices.unquantized,
        source.left_out,
        source.notices + choices.notices + planned.notices + removed,
        time.perf_counter() - started,
        [str(folder / file.name if file.name else path) for file in planned.files],
        warned,
    )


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
