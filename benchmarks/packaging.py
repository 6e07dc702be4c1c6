"""Eight scored files of SmolLM2-1.7B: `package`, beside llama.cpp's four tools on the same text."""

from dataclasses import replace

from llama_convert.convert.reports.packaging import scoring_text

from . import llama_cpp
from .calibration_large import DENSE, JUDGED_WINDOWS, MIX
from .closeness import PEER, WINDOW, Model
from .codebooks import LADDER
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
    peaks = ours.peak / MEGABYTE, model.calibrated(MIX).peak / MEGABYTE
    yield Result(
        f"{work}: private memory", "one conversion", *peaks, "MB", at_most=1.5, headline=True
    )
    # llama-perplexity takes only half of a window, so one judge scores both sides again.
    rows = [
        model.compare(mix.upper(), file, PEER, model.theirs(mix).path, 1)
        for mix, file in model.packaged_files(LADDER).items()
    ]
    worst = max(rows, key=lambda row: row.ratio)
    yield from (replace(row, headline=False) for row in rows if row is not worst)
    yield replace(worst, work=f"{worst.work}, of the type that gains least")
