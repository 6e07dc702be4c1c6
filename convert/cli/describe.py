"""The `inspect` and `verify` commands."""

import os
from pathlib import Path
from typing import Any

import click

from ...format import gguf
from ...format.container import map_container
from ...format.errors import A_FEW, counted, listed
from ...format.header import MAGIC
from ...format.inputs import InputFile
from ...format.validation import check_data
from .options import no_limits_option, say, say_json, say_table, shape_text, size_text

_SCREEN_LINES = 40
_ASSETS_SHOWN = 6


@click.command()
@click.argument("file", type=click.Path(readable=False))
@click.option("--all", "in_full", is_flag=True, help="List every tensor and file.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the metadata in full.")
@click.option("--key", help="The part of a training checkpoint to describe.")
@no_limits_option()
def inspect(file: str, in_full: bool, as_json: bool, key: str | None) -> None:
    """Describe a converted file, or anything that can be converted.

    \b
    Examples:
      llama-convert inspect model.bin
      llama-convert inspect in.pth --json
    """
    from ..reports.description import describe, folded  # `verify` starts without the readers

    report = describe(file, key)
    if as_json:
        say_json(report)
        return
    facts = {label: value for label, value in _facts(report, in_full).items() if value}
    for label, value in facts.items():
        say(f"{label + ':':12}{value}")
    click.echo()
    rows = report["tensors"] if in_full else folded(report["tensors"])
    room = _SCREEN_LINES - len(facts) - 2  # less the blank line and the table's heading
    shown = rows if in_full or len(rows) <= room else rows[: room - 1]
    say_table(("tensor", "dtype", "shape", "size", ""), map(_row, shown))
    if hidden := sum(row["count"] for row in rows[len(shown) :]):
        say(f"and {counted(hidden, 'more tensor')}; --all lists them")


def _facts(report: dict[str, Any], in_full: bool) -> dict[str, Any]:
    bits, context, mix = report["bits_per_weight"], report["context_length"], report["mix"]
    facts = {
        "file": report["path"],
        "format": report["format"],
        "size": f"{size_text(report['size'])}, {counted(len(report['tensors']), 'tensor')}",
        "family": report["family"],
        "parameters": bits and f"{report['parameters']:,}, at {bits:.2f} bits a weight",
        "context": context and f"{context} tokens",
        "tokenizer": report["tokenizer"],
        "dtype": f"{mix} (a mix of types)" if mix else report["dtype"],
        "layout": report.get("layout"),
        "this CPU": f"{report['isa']}, fastest with the {report['native_layout']} layout",
    }
    if "content_id" in report:
        facts["format"] += f" {report['kind']}, version {report['version']}"
        facts["content id"] = report["content_id"]
        facts["padding"] = (
            f"{size_text(report['padding'])} ({report['padding'] / report['size']:.3%}), "
            f"extents on disk: {report['extents'] or 'unknown'}"
        )
    return facts | {
        "provenance": _plain_text(report["provenance"]),
        "metadata": listed(report["metadata"], len(report["metadata"]) if in_full else A_FEW),
        "assets": listed(report["assets"], len(report["assets"]) if in_full else _ASSETS_SHOWN),
        "left out": ", ".join(report["left_out"]),
        "warnings": "; ".join(report["warnings"]),
    }


def _plain_text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_plain_text(part)}" for key, part in value.items() if part)
    return f"({'; '.join(map(_plain_text, value))})" if isinstance(value, list) else str(value)


def _row(tensor: dict[str, Any]) -> tuple[str, ...]:
    count, expert = tensor.get("count", 1), tensor.get("expert")
    remarks = [
        counted(count, "tensor") if count > 1 else "",
        "transposed" if tensor["transposed"] else "",
        f"tied to {tensor['tied_to']}" if tensor["tied_to"] is not None else "",
        ("experts" if count > 1 else f"expert layer {expert['layer']}") if expert else "",
    ]
    shape, size = shape_text(tensor["shape"]), size_text(tensor["size"])
    return tensor["name"], tensor["dtype"], shape, size, ", ".join(filter(None, remarks))


@click.command()
@click.argument("file", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as one JSON object.")
@no_limits_option()
@click.pass_context
def verify(ctx: click.Context, file: str, as_json: bool) -> None:
    """Check a GGUF file from any tool, or every byte of one of ours.

    For GGUF it checks the structure, the values, the tensors that the family needs, the tokenizer
    and the chat template, and names the command that mends a fault. It exits 1 on a fault.

    \b
    Examples:
      llama-convert verify model.gguf
      llama-convert verify model.bin --json
    """
    try:
        if _is_gguf(file):
            ctx.exit(0 if _verify_gguf(file, as_json) else 1)
        _verify_ours(file, as_json)
    except (OSError, ValueError) as error:
        if as_json:
            say_json({"path": file, "ok": False, "error": str(error)})
        raise


def _is_gguf(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as stream:
        head = stream.read(len(MAGIC))
    if head.startswith((gguf.MAGIC, MAGIC)) or not path.lower().endswith(".gguf"):
        return head.startswith(gguf.MAGIC)
    from ..sources.bad_input import check_not_stand_in, read_head

    file = InputFile.at(Path(path))
    check_not_stand_in(file, read_head(file))  # such as the web page that a failed download saves
    return True


def _verify_gguf(file: str, as_json: bool) -> bool:
    from ..reports.gguf_checks import check_gguf

    verdict = check_gguf(file)
    faults = verdict.faults
    if as_json:
        findings = [finding._asdict() for finding in verdict.findings]
        error = {"error": "; ".join(fault.problem for fault in faults)} if faults else {}
        say_json({"ok": not faults} | vars(verdict) | {"findings": findings} | error)
        return not faults
    facts = [
        " ".join(filter(None, (verdict.architecture, verdict.kind))),
        counted(verdict.tensors, "tensor"),
        size_text(verdict.size) + (f" in {verdict.parts} parts" if verdict.parts > 1 else ""),
    ]
    state = counted(len(faults), "fault") if faults else "OK"
    say(f"{file}: {state}" + (f" ({', '.join(facts)})" if verdict.parts else ""))
    for check, severity, problem, remedy in verdict.findings:
        say(f"{severity} ({check}): {problem}")
        say(f"  remedy: {remedy}")
    say(f"checked: {', '.join(verdict.checked)}")
    for check, reason in verdict.unchecked.items():
        say(f"not checked: {check} ({reason})")
    return not faults


def _verify_ours(file: str, as_json: bool) -> None:
    from ...loader.opening import check_variants

    container = map_container(file)
    check_data(container)
    variants, header = check_variants(container), container.header
    if as_json:
        facts = {"tensors": header.tensor_count, "size": header.file_size, "variants": variants}
        say_json({"path": file, "ok": True, "content_id": header.content_id.hex(), **facts})
        return
    say(f"{file}: OK ({counted(header.tensor_count, 'tensor')}, {size_text(header.file_size)})")
    for path in variants:
        say(f"{path}: OK (its variant for this CPU)")
