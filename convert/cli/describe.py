"""The `inspect` and `verify` commands."""

import json
from typing import Any

import click

from ...format.container import map_container
from ...format.validation import check_data
from ...format.wording import A_FEW, counted, listed
from ..reports.description import describe
from .options import no_limits_option
from .printing import say, say_table, shape_text, size_text


@click.command()
@click.argument("file", type=click.Path(readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the metadata in full.")
@click.option("--key", help="The part of a training checkpoint to describe.")
@no_limits_option()
def inspect(file: str, as_json: bool, key: str | None) -> None:
    """Describe a converted file, or anything that can be converted.

    \b
    Examples:
      llama-convert inspect model.bin
      llama-convert inspect in.pth --json
    """
    report = describe(file, key)
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    for label, value in _facts(report).items():
        if value:
            say(f"{label + ':':12}{value}")
    click.echo()
    say_table(("tensor", "dtype", "shape", "size", ""), map(_row, report["tensors"]))


def _facts(report: dict[str, Any]) -> dict[str, Any]:
    facts = {
        "file": report["path"],
        "format": report["format"],
        "size": f"{size_text(report['size'])}, {counted(len(report['tensors']), 'tensor')}",
        "dtype": report["dtype"],
        "layout": report.get("layout"),
        "this CPU": f"{report['isa']}, fastest with the {report['native_layout']} layout",
    }
    if "content_id" in report:
        facts["format"] += f" {report['kind']}, version {report['version']}"
        facts["content id"] = report["content_id"]
        facts["padding"] = (
            f"{size_text(report['padding'])} ({report['padding'] / report['size']:.3%})"
        )
        facts["extents"] = report["extents"] or "unknown"
    return facts | {
        "metadata": listed(report["metadata"], A_FEW),
        "assets": ", ".join(report["assets"]),
        "left out": ", ".join(report["left_out"]),
        "warnings": "; ".join(report["warnings"]),
    }


def _row(tensor: dict[str, Any]) -> tuple[str, ...]:
    remarks = [
        "transposed" if tensor["transposed"] else "",
        f"tied to {tensor['tied_to']}" if tensor["tied_to"] is not None else "",
        f"expert layer {tensor['expert']['layer']}" if tensor.get("expert") else "",
    ]
    shape, size = shape_text(tensor["shape"]), size_text(tensor["size"])
    return tensor["name"], tensor["dtype"], shape, size, ", ".join(filter(None, remarks))


@click.command()
@click.argument("file", type=click.Path(readable=False))
def verify(file: str) -> None:
    """Check every byte of a converted file.

    \b
    Example:
      llama-convert verify model.bin
    """
    container = map_container(file)
    check_data(container)
    header = container.header
    say(f"{file}: OK ({counted(header.tensor_count, 'tensor')}, {size_text(header.file_size)})")
