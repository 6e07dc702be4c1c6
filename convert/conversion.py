"""A conversion from end to end: open, transform, arrange, choose types, round, plan, write."""

import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..format.atomic import check_space
from ..format.container import StrPath
from ..format.dtypes import Q8_0
from ..format.errors import printable
from ..format.inputs import parse_size
from ..format.specs import resolve_layout
from .divergence import Closeness
from .quantizing.apply_types import apply_types, main_type, measure
from .quantizing.marian import add_alphas, choose_alphas, conventions_of, warn_of_accuracy
from .quantizing.options import RUNTIME, CalibrationOptions, TypeOptions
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

if TYPE_CHECKING:
    from .calibration import Calibration

_CALLER_OF_CONVERT = 4  # as a warning's stack level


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


@dataclass(frozen=True)
class Conversion:
    """The arguments of `convert`."""

    src: StrPath
    dst: StrPath
    dtype: str | None = None
    layout: str = "portable"
    tensor_types: Mapping[str, str] | None = None
    key: str | None = None
    to: str | None = None
    alphas: StrPath | None = None
    threads: int | None = None
    executor: Executor | None = None
    dry_run: bool = False
    force: bool = False
    progress: bool = False
    metadata: Mapping[str, Any] | None = None
    chat_template: StrPath | None = None
    max_shard_size: int | str | None = None
    config: StrPath | None = None
    no_limits: bool = False
    calibrate: StrPath | None = None
    imatrix: StrPath | None = None
    size: int | str | None = None
    adapters: Sequence[StrPath] | StrPath = ()
    partial: bool = False
    engine: str = RUNTIME
    device: str | None = None
    work_dir: StrPath | None = None
    refine: bool = False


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
    engine: str = RUNTIME,
    device: str | None = None,
    work_dir: StrPath | None = None,
    refine: bool = False,
) -> Summary:
    """Convert a file, a folder or `hf://org/name` into `dst`, in constant memory.

    The options are the command's; `tensor_types` maps globs to types, and later ones win. With
    an `executor`, whose workers must see both paths, `threads` is the number of its workers.
    `alphas` is a .json of weights' names and multipliers, or a model with `_QuantMultA` tensors.
    `calibrate` is "builtin", "self" or a text file. It and `size` hold one layer in memory.
    `refine` takes several times as long for a closer file, and needs torch.
    A piece of a model is refused unless `partial` or `key` asks for it.

    Raises FormatError for bad input and OSError for trouble with the disk. Either way `dst` is
    as it was.
    """
    (summary,) = convert_all([Conversion(**locals())])
    return summary


def convert_all(conversions: Sequence[Conversion], *, assess: bool = True) -> Iterator[Summary]:
    """Make several outputs of one model, and yield each one's summary when it has been written.

    They may differ in `dst` and in their types or size, and some may leave calibration out. The
    rest share one: the text is collected once, and a tensor is rounded once to each type. Every
    output is checked before any long work. Without `assess`, a summary may lack its `quality`.
    """
    outputs = list(map(_Output, conversions))
    calibrated = [output for output in outputs if output.calibration_kind]
    lead = (calibrated or outputs)[0]
    first = lead.asked
    for output in calibrated:
        if output.original.tensors != lead.original.tensors or output.options != lead.options:
            raise ValueError("outputs that share a calibration need one model, format and text")
    room = sum(output.check_space() for output in outputs)
    if outputs[1:]:
        check_space(lead.path, room)
    pipeline = Pipeline(
        [lead.source],
        lead.path,
        threads=first.threads,
        executor=first.executor,
        progress=first.progress,
        given=[path for output in outputs for path in output.given],
        output_bytes=room,
    )
    with ExitStack() as stack:
        if any(output.types.size or not output.asked.dry_run for output in outputs):
            stack.enter_context(pipeline)
        calibration, notices = None, Notices()
        if calibrated:
            from .calibration import Calibration  # it brings in the runtime

            options = replace(lead.options, work_dir=None) if first.dry_run else lead.options
            source = replace(lead.original, notices=notices)
            calibration = Calibration(source, options, pipeline, stack)
            _choose_for_sizes(calibrated, calibration)
        for output in outputs:
            output.warn()
        if calibration and not first.dry_run:
            calibration.round([output.choices.changes for output in calibrated])
        for output in outputs:
            output.source.notices.tell(*(notices.told if output in calibrated else ()))
            yield output.write(pipeline, calibration if output in calibrated else None, assess)


def _choose_for_sizes(outputs: list["_Output"], calibration: "Calibration") -> None:
    sized = [(output, output.types.size) for output in outputs if output.types.size]
    for output, limit in sized:
        calibration.check_size(output.choices, limit, output.size_with)
    if not outputs[0].asked.dry_run:
        calibration.check([output.choices.changes for output in outputs])
    for output, limit in sized:
        output.choices = calibration.choose(output.choices, limit, output.size_with)
        output.check_room()


class _Output:
    """One conversion. Making it takes every step up to the choice of types."""

    def __init__(self, asked: Conversion) -> None:
        self._started, self.asked, self.path = time.perf_counter(), asked, Path(asked.dst)
        recover(asked.src, asked.dst)
        if asked.threads is not None and asked.threads < 1:
            raise ValueError(f"threads must be at least 1, not {asked.threads}")
        self._target = target = target_name(asked.dst, asked.to)
        self.types = types = TypeOptions(
            asked.dtype, asked.tensor_types or {}, _bytes(asked.size, "size")
        )
        self.options = CalibrationOptions(
            asked.calibrate, asked.imatrix, asked.engine, asked.device, asked.work_dir, asked.refine
        )
        is_implied = self.options.kind is None and (
            types.size or types.needing_importance or asked.refine
        )
        if asked.calibrate is None and not (types.size or is_implied):
            self.options.check_unused()
        request = Request(
            str(self.path),
            types.main_type,
            resolve_layout(asked.layout.lower()),
            types.mix_name,
            _bytes(asked.max_shard_size, "max_shard_size"),
        )
        used = {
            "--layout": asked.layout.lower() != "portable",
            "--max-shard-size": asked.max_shard_size,
            "--set": asked.metadata,
            "--chat-template": asked.chat_template,
        }
        check_options(target, used)
        check_types(target, types.asked_for)

        # Open.
        source = open_source(
            os.fspath(asked.src),
            asked.key,
            config=asked.config,
            no_limits=asked.no_limits,
            announce_download=asked.dry_run,
        )
        source, earlier = take_provenance(source)
        adapters = asked.adapters
        adapters = [adapters] if isinstance(adapters, str | os.PathLike) else adapters or ()
        opened = [open_adapter(os.fspath(adapter), asked.no_limits) for adapter in adapters]
        files = (asked.config, asked.chat_template, asked.alphas, asked.calibrate, asked.imatrix)
        self.given = (asked.src, *adapters, *files)

        # Transform.
        source, edits = transform(
            source,
            adapters=opened,
            chat_template=asked.chat_template,
            edits=asked.metadata or {},
            retyping=bool(types.dtype or types.size),
            target=target,
            partial=asked.partial or asked.key is not None,
        )
        check_destination(self.path, source, force=asked.force)

        # Arrange. What the target cannot hold is refused here, before any long work.
        self.calibration_kind = self.options.kind
        if is_implied:
            from .calibration import implied_text

            self.calibration_kind = implied_text(source)
            if types.needing_importance and not types.size:
                source.notices.tell(
                    f"{types.needing_importance} is too coarse to round without calibration, so "
                    f"--calibrate {self.calibration_kind} is implied"
                )
        provenance = extend_provenance(
            source,
            earlier,
            adapters=[adapter.name for adapter in opened],
            dtype=types.mix_name or types.dtype,
            calibration=self.calibration_kind,
        )
        self._request = replace(request, metadata=edits, provenance=provenance)
        alphas = None if asked.alphas is None else Path(asked.alphas)
        source, given_alphas = add_alphas(source, alphas, self.path)
        self.original, self._planner = TARGETS[target](source, self._request)

        # Choose types.
        self.source, self.choices = self._choose_types(self.original)
        changes = self.choices.changes
        self._multipliers = choose_alphas(self.source, changes, given_alphas, self.path)
        has_multipliers = any(choice.dtype.has_multiplier for choice in changes.values())
        self._reads_first = bool(self.calibration_kind) or has_multipliers
        self.check_room()

    def _choose_types(self, source: Source) -> tuple[Source, Choices]:
        """Return the source too: weights that can keep another tool's codes get them at once."""
        types, is_calibrated = self.types, bool(self.calibration_kind)
        choices = choose_types(
            source,
            conventions_of(source, self._target),
            Q8_0.name if types.size else types.dtype,  # a size is reached downwards from q8_0
            types.patterns,
            has_importance=is_calibrated,
        )
        keep_packed_weights(source, choices)
        if not types.size:
            choose_type = self._target == "gguf" and not types.dtype
            source = repack_weights(source, choices, choose_type=choose_type)
            is_asked = self.options.kind or self.options.refine
            if is_asked and not any(c.dtype.has_blocks for c in choices.changes.values()):
                raise ValueError(
                    "--calibrate, --refine and --imatrix improve rounding, but no tensor is being "
                    "rounded to blocks; add --size, or a --dtype such as q4_k_m"
                )
        return source, choices

    def _plan(self, typed: Source, *, is_final: bool = False) -> OutputPlan:
        typed = typed if is_final else replace(typed, notices=Notices())
        is_sized, request = self.types.size, self._request
        return self._planner(
            typed, replace(request, dtype=main_type(typed)) if is_sized else request
        )

    def _draft(self, changes: Mapping[str, Choice]) -> Source:
        """Return tensors of the right types and shapes, which is enough to know their sizes."""
        return apply_types(self.source, changes, {}, self._multipliers)

    def size_with(self, changes: Mapping[str, Choice]) -> int:
        return self._plan(self._draft(changes)).size

    def check_room(self) -> None:
        self._planned = self._plan(
            self._draft(self.choices.changes), is_final=not self._reads_first
        )
        self._removed = check_room(self.path, self._planned, force=self.asked.force)

    def check_space(self) -> int:
        """Return the bytes that will be written."""
        if self.asked.dry_run:
            return 0
        return check_output_space(self.path, self._planned, self.types.size)

    def warn(self) -> None:
        warn_of_requantizing(self.source, self.choices)
        warn_of_accuracy(self.source, self.choices.changes)
        for message in self.source.notices.warnings:
            warnings.warn(printable(message), stacklevel=_CALLER_OF_CONVERT)

    def write(self, pipeline: Pipeline, calibration: "Calibration | None", assess: bool) -> Summary:
        """Round, plan and write."""
        source, changes, planned, quality = self.source, self.choices.changes, self._planned, None
        if self._reads_first and self.asked.dry_run:
            planned = self._plan(self._draft(changes), is_final=True)
        elif self._reads_first:
            largest = measure(source, changes, pipeline)
            rounded = calibration.rounded(changes, source.notices) if calibration else {}
            typed = apply_types(source, changes, largest, self._multipliers, rounded)
            if calibration and (assess or self.options.refine):
                typed, quality = calibration.finish(typed, changes)
            planned = self._plan(typed, is_final=True)
        if not self.asked.dry_run:
            write_output(self.path, planned, pipeline)

        folder = self.path if planned.is_folder else self.path.parent
        return Summary(
            planned.size,
            {name: (tensor.dtype.name, tensor.shape) for name, tensor in planned.tensors.items()},
            {
                given: why
                for name, why in self.choices.unquantized.items()
                for given in source.origins.get(name, [name])
            },
            source.left_out,
            source.notices.told + self._removed,
            time.perf_counter() - self._started,
            [str(folder / file.name if file.name else self.path) for file in planned.files],
            source.notices.warnings,
            quality,
        )


def _bytes(size: int | str | None, name: str) -> int | None:
    count = parse_size(size) if isinstance(size, str) else size
    if count is not None and count < 1:
        raise ValueError(f"{name} must be at least 1 byte, not {size}")
    return count
