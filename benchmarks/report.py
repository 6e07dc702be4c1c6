"""Results as table rows, and as the tables and the chart of docs/performance.md."""

import dataclasses
import importlib
import json
import re
from pathlib import Path

from llama_convert import native

from .harness import WORK, Result

DOCS = Path(__file__).parent.parent / "docs"
HEADING = "| Work | Ours | Beside | Theirs | Ratio | Target |\n|---|---|---|---|---|---|"
_WIN, _MISS = "#2a7ab0", "#d9822b"


def row(result):
    def figure(value):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    ours, peer = (f"{figure(value)} {result.unit}" for value in (result.ours, result.peer))
    ratio = figure(result.ratio) + (" times as fast" if result.inverse else "")
    target = f"**{result.target}, missed**" if result.missed else result.target
    return f"| {' | '.join((result.work, ours, result.peer_name, peer, ratio, target))} |"


def results_file(name):
    return WORK / f"{name}.json"


def collect(name):
    """Run one benchmark, printing its rows, and keep them for `write`."""
    results = []
    for result in importlib.import_module(f"benchmarks.{name}").run():
        print(row(result), flush=True)
        results.append(dataclasses.asdict(result))
    WORK.mkdir(parents=True, exist_ok=True)
    results_file(name).write_text(json.dumps(results, default=float))


def write(names):
    """Put each benchmark's latest rows between its markers, and draw the chart.

    A marker that also names an ISA is filled only on a CPU that uses it.
    """
    page = DOCS / "performance.md"
    text, charted = page.read_text(encoding="utf-8"), []
    for name in names:
        results = [Result(**fields) for fields in json.loads(results_file(name).read_text())]
        table = "\n".join([HEADING, *map(row, results)])
        markers = f"(?s)(<!-- {name}(?: {native.isa()})? -->\n).*?(<!-- end -->)"
        text = re.sub(markers, rf"\g<1>{table}\n\2", text)
        charted += [result for result in results if result.chart]
    page.write_text(text, encoding="utf-8")
    _draw(charted, DOCS / "performance.svg")


def _draw(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.9 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [result.chart for result in results],
        [result.ratio - 1 for result in results],
        left=1,
        color=[_MISS if result.missed or result.ratio < 1 else _WIN for result in results],
    )
    axes.bar_label(bars, [f"{result.ratio:.1f}" for result in results], padding=3)
    axes.set(xscale="log", xlabel="times as fast as the peer (orange: short of its target)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stable"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
