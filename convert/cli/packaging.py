"""The `package` command."""

import copy
import dataclasses
from contextlib import ExitStack
from typing import Any

import click

from ...format.errors import counted, size_text
from ..reports.packaging import NOT_FOR_RELEASES, PackageSummary
from ..reports.packaging import package as write_package
from .conversion import cluster_executor, convert_command
from .options import GroupedCommand, option_group, say, say_json, say_table

_release = option_group("The release")
_HELP = {
    "force": "Replace an earlier package of another model, or write beside other files.",
    "max_shard_size": "Split larger files into parts. The default is under the hub's 50 GB.",
    "dry_run": "Show the files and the space that they need; write nothing.",
}


@click.command(cls=GroupedCommand)
@click.argument("src", metavar="IN", type=click.Path(readable=False))
@click.argument("folder", type=click.Path(readable=False))
@_release(
    "--types",
    "--dtype",
    multiple=True,
    metavar="T,T,…",
    help="A file for each of these types or mixes. Without --types or --sizes, they suit the "
    "model's size.",
)
@_release(
    "--sizes",
    "--size",
    multiple=True,
    metavar="S,S,…",
    help="The closest file within each of these sizes, such as 4.5G.",
)
@_release("--name", help="The model's name, in the card and the files' names.")
@_release(
    "--base-model",
    metavar="ORG/NAME",
    help="The original's name on the hub, if IN did not come from there.",
)
@_release(
    "--text",
    type=click.Path(exists=True, dir_okay=False),
    help="Score the files on this UTF-8 text, instead of the built-in one.",
)
def package(
    src: str, folder: str, scheduler: str | None, quiet: bool, as_json: bool, **options: Any
) -> None:
    """Write a FOLDER of checked and scored GGUF files, with a model card and a Modelfile.

    One calibration serves every file, on the built-in text unless another is given. Run it again
    with more types to add them.

    \b
    Examples:
      llama-convert package model-folder release
      llama-convert package model-folder release --types q4_k_m,q8_0 --sizes 3G --work-dir work
    """
    with ExitStack() as stack:
        if scheduler and not options["dry_run"]:
            options["executor"], workers = stack.enter_context(cluster_executor(scheduler))
            options["threads"] = options["threads"] or workers
        summary = write_package(src, folder, progress=not quiet, **options)
    if as_json:
        say_json(dataclasses.asdict(summary))
    elif options["dry_run"] and not quiet:
        say_table(("file", "size"), ((n, size_text(size)) for n, size in summary.sizes.items()))
        say(f"Would write {folder}, which needs {size_text(summary.space)} of disk")
    elif not quiet:
        _report(summary, folder)


def _report(summary: PackageSummary, folder: str) -> None:
    rows = (
        (
            name,
            size_text(file["size"]),
            f"{file['bits_per_weight']:.2f}",
            f"{file['kl_divergence']:.5f}",
            f"{file['top1_agreement']:.1%}",
            "kept" if name in summary.kept else "",
        )
        for name, file in summary.quality.items()
    )
    say_table(("file", "size", "bits", "KL", "top-1", ""), rows)
    for notice in summary.notices:
        say(f"Note: {notice}")
    say(f"Wrote {folder}: {counted(len(summary.quality), 'model')}, in {summary.seconds:.0f} s")


for _option in convert_command.params:
    if isinstance(_option, click.Option) and _option.name not in NOT_FOR_RELEASES:
        package.params.append(_option := copy.copy(_option))
        _option.help = _HELP.get(str(_option.name), _option.help)
