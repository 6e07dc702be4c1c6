"""The quality of SmolLM2-135M's files: plain, calibrated and refined, beside the peers'."""

import importlib.util
import sys
import tempfile
from pathlib import Path

import numpy as np

from llama_convert.convert import convert
from llama_convert.convert.calibration.layerwise import OnRuntime
from llama_convert.convert.calibration.texts import builtin_text
from llama_convert.convert.running.pipeline import Pipeline
from llama_convert.convert.sources import open_source

from . import llama_cpp
from .closeness import PEER, Model
from .harness import WORK

NAME, JUDGED_WINDOWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4
PLAIN = ("iq4_nl", "q4_k_m")
TARGETS = {"q4_0": 0.72, "iq4_nl": 0.82, "q4_k_m": 0.80}  # of the peer's KL
SIZE_TARGET = 0.65
# AutoRound's default is 200 steps of 8 rows of 2,048 tokens, which takes days on a few cores.
AUTO_ROUND = {"iters": 200, "batch_size": 2, "seqlen": 256}


def run_auto_round(folder, output, settings):
    """Round to q4_0's grid, on the built-in text's tokens. The file holds the values as floats."""
    import torch
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = open_source(folder)
    windows = builtin_text(OnRuntime(source, Pipeline([source], Path(output)))).calibration
    rows = torch.from_numpy(np.concatenate(windows))[None].split(settings["seqlen"], 1)[:-1]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"dataset": list(rows), "nsamples": len(rows), "device_map": "cpu", "amp": False}
    model, _ = AutoRound(
        model, tokenizer, scheme="W4A16", group_size=32, **options, **settings
    ).quantize()
    with tempfile.TemporaryDirectory(dir=WORK) as saved:
        model.save_pretrained(saved), tokenizer.save_pretrained(saved)
        convert(saved, output, dtype="f16", tensor_types={"*embed_tokens*": "q8_0"}, force=True)


def beside_auto_round(model):
    def command(path):
        call = f"run_auto_round({str(model.folder)!r}, {str(path)!r}, {AUTO_ROUND})"
        return [sys.executable, "-c", f"from {__name__} import run_auto_round; {call}"]

    ours, theirs = q4_0(model, "builtin-refined", "--refine"), model.made("auto-round", command)
    if theirs.seconds < ours.seconds:
        raise RuntimeError("AutoRound had less time than we did; give it more steps")
    return model.compare("Q4_0 on `builtin`, `--refine`", ours.path, "AutoRound", theirs.path, 0.75)


def q4_0(model, label, *options):
    return model.ours(f"q4_0-{label}", "--dtype", "q4_0", *options)


def own_rows(model):
    builtin, own = (q4_0(model, text, "--calibrate", text).path for text in ("builtin", "self"))
    yield model.compare("Q4_0 on `builtin`", builtin, "`self`", own, 1)
    refined = q4_0(model, "builtin-refined", "--refine").path
    yield model.compare("Q4_0 on `builtin`, `--refine`", refined, "without it", builtin, 0.8)


def run():
    model = Model(NAME, JUDGED_WINDOWS)
    yield from own_rows(model)
    if importlib.util.find_spec("auto_round"):
        yield beside_auto_round(model)
    else:
        print("skipped AutoRound: pip install auto-round", file=sys.stderr)
    if not llama_cpp.is_available("the quality of quantised files"):
        return
    for mix in PLAIN:
        ours, theirs = model.ours(f"{mix}-plain", "--dtype", mix), model.theirs(mix, plain=True)
        yield model.compare(f"plain {mix.upper()}", ours.path, "llama-quantize", theirs.path, 1)
    builtin = q4_0(model, "builtin", "--calibrate", "builtin").path
    yield model.compare("Q4_0 on `builtin`", builtin, PEER, model.theirs("q4_0").path, None)
    yield from (model.beside_peer(mix, target) for mix, target in TARGETS.items())
    yield model.beside_peer("q4_k_m", SIZE_TARGET, by_size=True)
