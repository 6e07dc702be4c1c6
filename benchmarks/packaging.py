"""Eight scored files of SmolLM2-1.7B: `package`, beside llama.cpp's four tools on the same text."""

import json

from llama_convert.convert.reports.packaging import scoring_text
from llama_convert.convert.reports.quality import compare_on_text

from . import llama_cpp
from .calibration_large import DENSE, JUDGED_WINDOWS
from .closeness import PEER, WINDOW, Model
from .codebooks import LADDER, TIMED_MIX
from .harness import WORK, Result
from .processes import MEGABYTE


def peers_steps(model):
    (text := WORK / "scoring.txt").write_text(scoring_text(), encoding="utf-8")
    judge = [llama_cpp.program("llama-perplexity"), "-c", str(WINDOW), "-t", str(llama_cpp.THREADS)]

    def logits_command(path):
        return [*judge, "-m", model.floats().path, "-f", text, "--kl-divergence-base", path]

    yield from (model.floats(), model.imatrix(), logits := model.made("logits", logits_command, ""))
    for mix in LADDER:
        yield (file := model.theirs(mix))
        options = ("-m", file.path, "--kl-divergence-base", logits.path, "--kl-divergence")
        yield model.made(
            f"{mix}-kl", lambda path, o=options: [*judge, *o, "--log-file", path], ".log"
        )


def run():
    if not llama_cpp.is_available("packaging"):
        return
    model = Model(DENSE, JUDGED_WINDOWS)
    ours, peer = model.package(LADDER), sum(step.seconds for step in peers_steps(model))
    work, name = f"Eight scored types of {model.name}", "llama.cpp's four tools"
    yield Result(work, name, ours.seconds, peer, "s", inverse=True, at_least=2, headline=True)
    peaks = ours.peak / MEGABYTE, model.calibrated(TIMED_MIX).peak / MEGABYTE
    yield Result(
        f"{work}: private memory", "one conversion", *peaks, "MB", at_most=1.5, headline=True
    )
    # The peer's files are scored as ours were, since llama-perplexity takes only half of a window.
    stated = json.loads((ours.path / "quality.json").read_bytes())
    files = [str(model.theirs(mix).path) for mix in LADDER]
    scores = compare_on_text(str(model.folder), files, scoring_text())
    pairs = {
        mix.upper(): (stated[f"ours-{mix.upper()}.gguf"]["kl_divergence"], score.kl_divergence)
        for mix, score in zip(LADDER, scores, strict=True)
    }
    worst = max(pairs, key=lambda mix: pairs[mix][0] / pairs[mix][1])
    for mix, pair in pairs.items():
        row = f"{work}: KL of {mix}" + ", which gains least" * (mix == worst)
        yield Result(row, PEER, *pair, "nats", at_most=1, headline=mix == worst)
