"""A conversion from end to end: open, choose types, plan, run, check, publish."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from ..format.container import StrPath
from ..format.errors import FormatError, printable
from ..format.layouts import resolve_layout
from ..format.sinks import FileSink
from .marian.alphas import (
    Alphas,
    activation_multipliers,
    alphas_in_json,
    alphas_in_tensors,
    with_alpha_items,
)
from .marian.layout import ALPHA_SUFFIX
from .quantizing.applying import apply_types, clamping_warnings, measure
from .quantizing.conventions import conventions_of, is_marian
from .quantizing.policy import Choices, choose_types
from .reports.notices import padding_notices
from .running.destination import check_destination, publishing_output
from .running.pipeline import Pipeline
from .sources import open_source
from .targets import OURS, TARGETS, target_name
from .targets.output_plan import Request
from .tensors import Source

_TARGETS_WITH_LAYOUTS = (OURS, "marian")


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
    alphas: StrPath | None = None,
    threads: int | None = None,
    executor: Executor | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: bool = False,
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
    path = Path(dst)
    target = target_name(dst, to)
    plan, request = TARGETS[target], Request(str(path), dtype, resolve_layout(layout))
    if layout != "portable" and target not in _TARGETS_WITH_LAYOUTS:
        raise ValueError(
            f"{target} output has no layouts; leave out --layout, which is only for "
            f"{' and '.join(_TARGETS_WITH_LAYOUTS)} files"
        )
    source = open_source(os.fspath(src), key)
    check_destination(path, source, force=force)
    given = {} if alphas is None else _read_alphas(Path(alphas), path)
    # Marian looks for alphas among the tensors; other models' code would reject them there.
    source = with_alpha_items(source, given, add=is_marian(source))
    choices = choose_types(source, conventions_of(source, target), dtype, tensor_types or {})
    multipliers = _choose_alphas(source, choices, given, path)
    _warn([*source.warnings, *_accuracy_warnings(source, choices)])
    planned = plan(apply_types(source, choices.changes, {}, multipliers), request)

    if not dry_run:
        pipeline = Pipeline([source], path, threads=threads, executor=executor, progress=progress)
        with publishing_output(path, planned) as partial, pipeline:
            if largest := measure(source, choices.changes, pipeline):
                _warn(clamping_warnings(choices.changes, largest))
                typed = apply_types(source, choices.changes, largest, multipliers)
                planned = plan(typed, request)
            pipeline.run("converting", planned.tasks, planned.consume, partial.path)
            pipeline.check_inputs()
            planned.finish(FileSink(partial.fd))
    padded = padding_notices(planned.tensors) if target == OURS else []
    return Summary(
        planned.size + sum(map(len, planned.companions.values())),
        {name: (tensor.dtype.name, tensor.shape) for name, tensor in planned.tensors.items()},
        choices.unquantized,
        source.left_out,
        source.notices + choices.notices + planned.notices + padded,
        time.perf_counter() - started,
    )


def _read_alphas(path: Path, near: Path) -> Alphas:
    if path.suffix.lower() == ".json":
        alphas = alphas_in_json(path)
    else:
        alphas = alphas_in_tensors(open_source(path), near)
    if not alphas:
        raise FormatError(f"{path}: it holds no alphas; their names end in {ALPHA_SUFFIX}")
    return alphas


def _choose_alphas(source: Source, choices: Choices, given: Alphas, near: Path) -> dict[str, float]:
    dtypes = {name: tensor.dtype for name, tensor in source.tensors.items()}
    dtypes |= {name: choice.dtype for name, choice in choices.changes.items()}
    weights = [name for name, dtype in dtypes.items() if dtype.has_alpha]
    if given and not weights and given.keys().isdisjoint(source.tensors):
        raise FormatError(
            f"{source.path}: no tensor would use the alphas; check their names, "
            "and add --dtype intgemm8shiftedAlpha"
        )
    return activation_multipliers(source, weights, given, near)


def _accuracy_warnings(source: Source, choices: Choices) -> list[str]:
    if not any(choice.dtype.has_multiplier for choice in choices.changes.values()) or is_marian(
        source
    ):
        return []
    return [
        f"{source.path} is not a Marian model, and intgemm's types, with one multiplier for a "
        "whole matrix, can ruin other models' accuracy; use q8_0"
    ]


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(printable(message), stacklevel=3)
