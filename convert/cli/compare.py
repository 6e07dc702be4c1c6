"""The `diff` command."""

import math
from pathlib import Path
from typing import Any

import click

from ...format.errors import counted
from ..reports.settings_diff import compare_settings
from ..reports.tensor_diff import Comparison, compare, named_alike
from ..source import Source
from ..sources import open_source
from ..targets.destination import recover
from .options import no_limits_option, say, say_json, say_table, shape_text

_NOISE = 1e-4  # nats of KL; adding in another order, as under GGUF's names, gives far less


@click.command()
@click.argument("a", type=click.Path(readable=False))
@click.argument("b", type=click.Path(readable=False))
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Also run both on this UTF-8 text: perplexity, KL divergence and top-1 agreement.",
)
@click.option("--key-a", metavar="KEY", help="The part of training checkpoint A to compare.")
@click.option("--key-b", metavar="KEY", help="The part of training checkpoint B to compare.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
@no_limits_option()
@click.pass_context
def diff(
    ctx: click.Context,
    a: str,
    b: str,
    text: Path | None,
    key_a: str | None,
    key_b: str | None,
    as_json: bool,
) -> None:
    """Compare two models: tensors, settings, tokenizer and chat templates.

    A and B may be in any format that can be converted. It exits 0 if they are equal, 1 if they
    differ, and 2 if they cannot be compared.

    \b
    Examples:
      llama-convert diff in.pth out.bin
      llama-convert diff model-folder q8.bin --text sample.txt
      llama-convert diff model-folder q4.gguf --text sample.txt --json
    """
    prose = _read_text(text) if text else None
    recover(a, b)
    sources = open_source(a, key_a), open_source(b, key_b)
    left, right = named_alike(*sources)
    comparison = compare(left, right, progress=True)
    comparison.settings = compare_settings(*sources)
    if not as_json:
        _report(comparison, left, right)
    quality = None
    if prose is not None:
        from ..reports.quality import compare_on_text

        quality = compare_on_text(a, b, prose, key_a, key_b)
    differs = comparison.differs or bool(quality and not quality.kl_divergence < _NOISE)
    if as_json:
        scores = quality and _finite(quality._asdict())
        say_json(_json_report(comparison, left, right) | {"differs": differs, "text": scores})
    elif quality:
        say(f"On {counted(quality.tokens, 'token')} of {text}:")
        say(f"  perplexity       {quality.perplexity_a:.3f} -> {quality.perplexity_b:.3f}")
        say(f"  KL divergence    {quality.kl_divergence:.5f}")
        say(f"  top-1 agreement  {quality.top1_agreement:.1%}")
    ctx.exit(int(differs))


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 at byte {error.start}; save it as UTF-8") from None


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
