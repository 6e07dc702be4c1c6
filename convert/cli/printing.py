"""Output that the commands share. Text from files is escaped here."""

import json
from collections.abc import Iterable, Sequence

import click

from ...format.errors import printable


def say(line: str) -> None:
    click.echo(printable(line))


def say_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))  # all ASCII, so control codes are escaped


def size_text(size: int, step: int = 1000) -> str:
    from tqdm import tqdm  # slow to import, and a quiet run does without it

    return str(tqdm.format_sizeof(size, "B", step)) if size >= step else f"{size}B"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def say_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = [heading, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    click.echo("\n".join(lines))
