"""The `diff` command."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ...format.errors import counted
from ..reports.description import bits_per_weight
from ..reports.settings_diff import compare_settings
from ..reports.tensor_diff import Comparison, compare, named_alike
from ..source import Source
from ..sources import open_source
from ..targets.destination import recover
from .options import no_limits_option, read_text, say, say_json, say_table, shape_text, size_text

if TYPE_CHECKING:
    from ..reports.quality import Quality

_NOISE = 1e-4  # nats of KL; adding in another order, as under GGUF's names, gives far less


@click.command()
@click.argument("a", type=click.Path(readable=False))
@click.argument("others", metavar="B...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Also run the models on this UTF-8 text: perplexity, KL divergence and top-1 agreement.",
)
@click.option("--key-a", metavar="KEY", help="The part of training checkpoint A to compare.")
@click.option("--key-b", metavar="KEY", help="The part of training checkpoint B to compare.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
@no_limits_option()
@click.pass_context
def diff(
    ctx: click.Context,
    a: str,
    others: tuple[str, ...],
    text: Path | None,
    key_a: str | None,
    key_b: str | None,
    as_json: bool,
) -> None:
    """Compare models: tensors, settings, tokenizer and chat templates.

    A and B may be in any format that can be converted. Several B give one table, with a row for
    each. It exits 0 if all are equal, 1 if any differs, and 2 if they cannot be compared.

    \b
    Examples:
      llama-convert diff in.pth out.bin
      llama-convert diff model-folder q8.bin --text sample.txt
      llama-convert diff model-folder q4.gguf q5.gguf q8.gguf --text sample.txt --json
    """
    prose = read_text(text) if text else None
    recover(a, *others)
    original = open_source(a, key_a)
    # A shell's *.gguf names every part of a split file, and each part opens the whole.
    sources: dict[object, tuple[str, Source]] = {}
    for path in others:
        source = open_source(path, key_b)
        sources.setdefault(frozenset(source.files), (path, source))
    if len(others) > 1:
        ctx.exit(int(_diff_many(a, original, dict(sources.values()), prose, key_a, key_b, as_json)))
    ((b, source),) = sources.values()
    comparison, left, right = _compared(original, source)
    if not as_json:
        _report(comparison, left, right)
    (quality,) = _scores(a, [b], prose, key_a, key_b)
    differs = comparison.differs or _is_apart(quality)
    if as_json:
        scores = quality and _finite(quality._asdict())
        say_json(_json_report(comparison, left, right) | {"differs": differs, "text": scores})
    elif quality:
        say(f"On {counted(quality.tokens, 'token')} of {text}:")
        say(f"  perplexity       {quality.perplexity_a:.3f} -> {quality.perplexity_b:.3f}")
        say(f"  KL divergence    {quality.kl_divergence:.5f} ± {quality.kl_standard_error:.5f}")
        say(f"  99% of KL under  {quality.kl_99th_percentile:.5f}")
        say(f"  top-1 agreement  {quality.top1_agreement:.1%}")
    ctx.exit(int(differs))


def _compared(a: Source, b: Source) -> tuple[Comparison, Source, Source]:
    left, right = named_alike(a, b)
    comparison = compare(left, right, progress=True)
    comparison.settings = compare_settings(a, b)
    return comparison, left, right


def _scores(
    a: str, others: list[str], prose: str | None, key_a: str | None, key_b: str | None
) -> "Sequence[Quality | None]":
    if prose is None:
        return [None] * len(others)
    from ..reports.quality import compare_on_text  # it brings in the runtime

    return compare_on_text(a, others, prose, key_a, key_b, progress=True)


def _is_apart(quality: "Quality | None") -> bool:
    return bool(quality and not quality.kl_divergence < _NOISE)


def _diff_many(
    a: str,
    original: Source,
    sources: dict[str, Source],
    prose: str | None,
    key_a: str | None,
    key_b: str | None,
    as_json: bool,
) -> bool:
    """Print a row for each model, and return whether any differs."""
    qualities = _scores(a, list(sources), prose, key_a, key_b)
    reports, rows = [], []
    for (path, source), quality in zip(sources.items(), qualities, strict=True):
        size, bits = sum(file.size for file in source.files), bits_per_weight(source)
        # Where the predictions already differ, reading every tensor again would add nothing.
        differs = _is_apart(quality) or _compared(original, source)[0].differs
        report = {"path": path, "differs": differs, "size": size, "bits_per_weight": bits}
        reports.append(report | {"text": quality and _finite(quality._asdict())})
        cells = _quality_cells(quality) if quality else ["differs" if differs else "equal"]
        rows.append([path, size_text(size), f"{bits or 0:.2f}", *cells])
    differs = any(report["differs"] for report in reports)
    if as_json:
        say_json({"differs": differs, "models": reports})
    elif first := qualities[0]:
        tokens = counted(first.tokens, "token")
        say(f"On {tokens}, against {a}, whose perplexity is {first.perplexity_a:.3f}:")
        say_table(("model", "size", "bits", "KL", "± error", "99% KL", "top-1", "perplexity"), rows)
    else:
        say_table(("model", "size", "bits", f"beside {a}"), rows)
    if not as_json:
        count = sum(bool(report["differs"]) for report in reports)
        say(f"{counted(len(reports) - count, 'model')} equal; {count} different")
    return differs


def _quality_cells(quality: "Quality") -> list[str]:
    kl = quality.kl_divergence, quality.kl_standard_error, quality.kl_99th_percentile
    others = f"{quality.top1_agreement:.1%}", f"{quality.perplexity_b:.3f}"
    return [*(f"{value:.5f}" for value in kl), *others]


def _report(comparison: Comparison, a: Source, b: Source) -> None:
    for source, names in ((a, comparison.only_in_a), (b, comparison.only_in_b)):
        for name in names:
            say(f"only in {source.path}: {name}")

    def dtypes(name: str) -> str:
        return " -> ".join(dict.fromkeys(source.tensors[name].dtype.name for source in (a, b)))

    for name in comparison.reshaped:
        shapes = " -> ".join(shape_text(source.tensors[name].model_shape) for source in (a, b))
        say(f"shape of {name} ({dtypes(name)}): {shapes}")
    if comparison.errors:
        rows = (
            (name, dtypes(name), f"{error.relative:.3g}", f"{error.largest:.3g}")
            for name, error in comparison.errors.items()
        )
        say_table(("tensor", "dtype", "relative error", "largest error"), rows)
    missing = len(comparison.only_in_a) + len(comparison.only_in_b)
    differing = missing + len(comparison.reshaped) + len(comparison.errors)
    tail = f"; {differing:,} missing or different" if differing else ""
    for difference in comparison.settings or ():
        say(f"differs: {difference}")
    if comparison.settings is None and (a.assets or b.assets):
        say("only tensors are compared, since one of the two has no settings or tokenizer")
    say(f"{counted(comparison.identical, 'tensor')} identical{tail}")


def _json_report(comparison: Comparison, a: Source, b: Source) -> dict[str, Any]:
    def described(name: str) -> dict[str, Any]:
        pair = a.tensors[name], b.tensors[name]
        return {"dtypes": [t.dtype.name for t in pair], "shapes": [t.model_shape for t in pair]}

    return {
        "differs": comparison.differs,
        "identical": comparison.identical,
        "settings": comparison.settings,
        "only_in_a": comparison.only_in_a,
        "only_in_b": comparison.only_in_b,
        "reshaped": {name: described(name) for name in comparison.reshaped},
        "errors": {
            name: described(name) | _finite(error._asdict())
            for name, error in comparison.errors.items()
        },
    }


def _finite(numbers: dict[str, float]) -> dict[str, float | None]:
    """JSON has neither infinity nor NaN."""
    return {key: number if math.isfinite(number) else None for key, number in numbers.items()}
