"""The options and the output that the commands share. Text from files is escaped here."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import click

from ...format.errors import printable
from ...format.errors import size_text as size_text
from ...format.inputs import parse_size
from ...format.inputs import read_text as read_text


class Spelled(click.Choice[str]):
    """A choice that also takes whatever `canonical` turns into one of its values."""

    def __init__(self, choices: Iterable[str], canonical: Callable[[str], str]) -> None:
        super().__init__(choices)
        self._canonical = canonical

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(self._canonical(value), param, ctx)


SIZE = click.types.FuncParamType(parse_size)
SIZE.name = "size"


def no_limits_option(
    option: Callable[..., Callable[[Any], Any]] = click.option,
) -> Callable[[Any], Any]:
    """Return `--no-limits`, which holds for every input that its command opens."""
    from ...format.inputs import limits_lifted  # brings in every reader

    return option(
        "--no-limits",
        is_flag=True,
        expose_value=False,
        callback=lambda ctx, _, lift: ctx.with_resource(limits_lifted(lift)),
        help="Lift the limits on an input's size, for a file that you trust.",
    )


class _GroupedOption(click.Option):
    def __init__(self, *names: Any, heading: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.heading = heading


def option_group(heading: str) -> Callable[..., Callable[[Any], Any]]:
    """Return a stand-in for `click.option` whose options `--help` lists under one heading."""
    return partial(click.option, cls=_GroupedOption, heading=heading)


def write_option_groups(
    command: click.Command, ctx: click.Context, formatter: click.HelpFormatter
) -> None:
    options = (param for param in command.params if isinstance(param, _GroupedOption))
    for heading, group in groupby(options, lambda option: option.heading):
        with formatter.section(heading):
            formatter.write_dl(list(filter(None, (o.get_help_record(ctx) for o in group))))


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_option_groups(self, ctx, formatter)


def say(line: str) -> None:
    click.echo(printable(line))


def say_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))  # all ASCII, so control codes are escaped


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def say_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = [heading, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    click.echo("\n".join(lines))
