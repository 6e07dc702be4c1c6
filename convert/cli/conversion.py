"""The `convert` command, which is also what runs when no command is named."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from ...format.errors import A_FEW, counted, listed
from ...format.lazy import needs_extra
from ...format.specs import LAYOUTS
from ..conversion import Summary, convert
from ..quantizing.options import DTYPE_NAMES, ENGINES, KEEP, RUNTIME, TYPE_NAMES, canonical
from ..steps.editing import Untyped
from ..targets import TARGETS
from .options import (
    SIZE,
    GroupedCommand,
    Spelled,
    no_limits_option,
    option_group,
    say,
    say_json,
    say_table,
    shape_text,
    size_text,
)

_types, _inputs = option_group("Types and quality"), option_group("Input")
_output, _running = option_group("Output"), option_group("Running")


def _parse_tensor_types(_: click.Context, __: click.Parameter, rules: list[str]) -> dict[str, str]:
    types: dict[str, str] = {}
    for rule in rules:
        pattern, _equals, name = rule.rpartition("=")
        if not pattern or canonical(name) not in (*TYPE_NAMES, KEEP):
            raise click.BadParameter(
                f"{rule!r} is not GLOB=T with T in {', '.join(TYPE_NAMES)}, {KEEP}"
            )
        types.pop(pattern, None)  # so that a repeated pattern still counts as the later one
        types[pattern] = name
    return types


def _parse_edits(_: click.Context, __: click.Parameter, edits: list[str]) -> dict[str, Untyped]:
    parts = [edit.partition("=") for edit in edits]
    for key, equals, value in parts:
        if not key or not equals:
            raise click.BadParameter(f"{key + equals + value!r} is not KEY=VALUE")
    return {key: Untyped(value) for key, _equals, value in parts}


@click.command("convert", cls=GroupedCommand)
@click.argument("src", metavar="IN", type=click.Path(readable=False))
@click.argument("dst", metavar="OUT", type=click.Path(readable=False))
@_types(
    "--dtype",
    type=Spelled(DTYPE_NAMES, canonical),
    metavar="T",
    help=f"One of {', '.join(DTYPE_NAMES)}. Without it, every tensor stays as it came.",
)
@_types(
    "--tensor-type",
    "tensor_types",
    multiple=True,
    metavar="GLOB=T",
    callback=_parse_tensor_types,
    help=f"Another type, or '{KEEP}', for matching tensors. May be repeated; the last match wins.",
)
@_types(
    "--size",
    type=SIZE,
    help="Choose the types that give the closest model within this size, such as 4.5G. "
    "It implies --calibrate builtin unless another source is given.",
)
@_types(
    "--calibrate",
    metavar="builtin|self|FILE",
    help="Round for the closest output, by running the model on the built-in text, on text "
    "that it writes itself, or on a UTF-8 file.",
)
@_types(
    "--refine",
    is_flag=True,
    help="Take several times as long for a closer file, by the model's gradients. It needs torch, "
    "and implies --calibrate builtin unless another text is given.",
)
@_types(
    "--imatrix",
    type=click.Path(dir_okay=False),
    help="Weight the rounding by an importance matrix from llama-imatrix.",
)
@_types(
    "--alphas",
    type=click.Path(dir_okay=False),
    help="Activation multipliers for intgemm8shiftedAlpha.",
)
@_inputs("--key", help="The part of a training checkpoint to convert, such as 'ema'.")
@_inputs("--partial", is_flag=True, help="Take a piece of a model. --key implies it.")
@_inputs(
    "--config",
    metavar="PATH",
    help="Take the config and the tokenizer from this folder or hf:// name.",
)
@_inputs(
    "--adapter",
    "adapters",
    multiple=True,
    metavar="PATH",
    help="Merge this PEFT adapter, a folder or an hf:// name. May be repeated.",
)
@no_limits_option(_inputs)
@_output(
    "--to",
    type=Spelled(list(TARGETS), str.lower),
    metavar="FORMAT",
    help=f"One of {', '.join(TARGETS)}. The default follows OUT's suffix.",
)
@_output(
    "--layout",
    type=Spelled(["native", *LAYOUTS], str.lower),
    default="portable",
    metavar="L",
    help=f"The order of quantised weights: native (this CPU's), {', '.join(LAYOUTS)}. "
    "The default is portable. Every CPU loads every layout.",
)
@_output(
    "--max-shard-size", type=SIZE, help="Split a folder or a GGUF file into parts, such as 4G each."
)
@_output(
    "--set",
    "metadata",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_edits,
    help="Change a GGUF key, an entry of config.json or other metadata. May be repeated.",
)
@_output(
    "--chat-template",
    type=click.Path(dir_okay=False),
    help="Replace the chat template with this Jinja file.",
)
@_output("--force", is_flag=True, help="Replace OUT even if it is not a llama-convert file.")
@_running("--threads", type=click.IntRange(min=1), metavar="N", help="The default is all cores.")
@_running(
    "--scheduler",
    metavar="ADDRESS",
    help="Run on this Dask cluster, whose workers must see IN and OUT at the same paths.",
)
@_running(
    "--engine",
    type=Spelled(list(ENGINES), str.lower),
    default=RUNTIME,
    metavar="|".join(ENGINES),
    help="What runs the model to calibrate it. The default is the runtime; torch runs any decoder "
    "that transformers has.",
)
@_running("--device", help="Where --engine torch runs, such as cuda:0. The default is cpu.")
@_running(
    "--work-dir",
    type=click.Path(readable=False),
    metavar="DIR",
    help="Keep calibration's finished work here, so that a run can go on after a kill.",
)
@_running("--dry-run", is_flag=True, help="Show the plan and the exact size; write nothing.")
@_running("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
@_running("--json", "as_json", is_flag=True, help="Print the summary as one JSON object.")
def convert_command(
    src: str, dst: str, scheduler: str | None, quiet: bool, as_json: bool, **options: Any
) -> None:
    """Convert IN into OUT. The word 'convert' may be left out.

    \b
    Examples:
      llama-convert in.pth out.bin
      llama-convert in.pth q4.bin --dtype q4_0 --tensor-type '*.down_proj.weight=q8_0'
    """
    with ExitStack() as stack:
        if scheduler and not options["dry_run"]:
            options["executor"], workers = stack.enter_context(cluster_executor(scheduler))
            options["threads"] = options["threads"] or workers
        summary = convert(src, dst, progress=not quiet, **options)
    if as_json:
        say_json(dataclasses.asdict(summary))
    elif not quiet:
        _report(summary, dst, dry_run=options["dry_run"])


def _report(summary: Summary, dst: str, *, dry_run: bool) -> None:
    dtypes = Counter(dtype for dtype, _ in summary.tensors.values())
    by_type = ", ".join(f"{count} {dtype}" for dtype, count in dtypes.most_common())
    tensors = f"{counted(len(summary.tensors), 'tensor')} ({by_type})"
    if len(summary.files) > 1:
        dst = f"{summary.files[0]} and {counted(len(summary.files) - 1, 'more shard')}"
    if dry_run:
        rows = (
            (name, dtype, shape_text(shape)) for name, (dtype, shape) in summary.tensors.items()
        )
        say_table(("tensor", "dtype", "shape"), rows)
        say(f"Would write {dst}: {tensors}, {size_text(summary.size)} ({summary.size} bytes)")
    else:
        say(f"Wrote {dst}: {tensors}, {size_text(summary.size)}, in {summary.seconds:.2f} s")
    by_reason = defaultdict(list)
    for name, reason in summary.unquantized.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        say(f"Left unquantised ({reason}): {listed(names, A_FEW)}")
    if summary.left_out:
        say(f"Left out: {', '.join(summary.left_out)}")
    for notice in summary.notices:
        if notice not in summary.warnings:
            say(f"Note: {notice}")
    if quality := summary.quality:
        say(f"On {quality.tokens:,} held-out tokens: {quality}")


@contextmanager
def cluster_executor(address: str) -> Iterator[tuple[Executor, int | None]]:
    """Return an executor and the number of its threads, if any workers have joined yet."""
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
