"""Results as table rows, and as the tables and the chart of the manual."""

import dataclasses
import importlib
import json
import re
from pathlib import Path

from . import charts
from .harness import WORK, Result

DOCS = Path(__file__).parent.parent / "docs"
HEADING = "| Work | Ours | Beside | Theirs | Ratio | Target |\n|---|---|---|---|---|---|"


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


def write(name):
    """Put a benchmark's latest headline rows between its markers in the manual."""
    results = [Result(**fields) for fields in json.loads(results_file(name).read_text())]
    table = "\n".join([HEADING, *(row(result) for result in results if result.headline)])
    marked = re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    for page in DOCS.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        page.write_text(marked.sub(lambda _: f"{table}\n", text, count=1), encoding="utf-8")
    if name == "codebooks":
        charts.quality(json.loads(charts.QUALITY_POINTS.read_text()), DOCS / "quality.svg")
