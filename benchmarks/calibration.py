"""The quality of SmolLM2-135M's files: plain, calibrated and refined, beside the peers'."""

import importlib.util
import sys
import tempfile

import numpy as np

from llama_convert.convert import convert

from . import llama_cpp
from .closeness import Model, encyclopedia_file
from .harness import WORK

NAME, JUDGED_WINDOWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4
PLAIN = ("iq4_nl", "q4_k_m")
TARGETS = {"q4_0": 0.72, "iq4_nl": 0.82, "q4_k_m": 0.80}  # of the peer's KL
SIZE_TARGET = 0.65
_ON_ITS_OWN_TEXT = ("--dtype", "q4_0", "--calibrate", "self")
# AutoRound's default is 200 steps of 8 rows of 2,048 tokens, which takes days on a few cores.
AUTO_ROUND = {"iters": 100, "batch_size": 2, "seqlen": 256}


def run_auto_round(folder, text, output, settings):
    """Round to q4_0's grid, on the tokens in `text`. The file holds the values as floats."""
    import torch
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = torch.from_numpy(np.load(text))[None].split(settings["seqlen"], 1)[:-1]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"dataset": list(rows), "nsamples": len(rows), "device_map": "cpu"}
    model, _ = AutoRound(
        model, tokenizer, scheme="W4A16", group_size=32, **options, **settings
    ).quantize()
    with tempfile.TemporaryDirectory(dir=WORK) as saved:
        model.save_pretrained(saved), tokenizer.save_pretrained(saved)
        convert(saved, output, dtype="f16", tensor_types={"*embed_tokens*": "q8_0"}, force=True)


def beside_auto_round(model):
    def command(path):
        np.save(text := model.path("builtin", ".npy"), np.concatenate(model.builtin_windows()[0]))
        call = f"run_auto_round(*{list(map(str, (model.folder, text, path)))}, {AUTO_ROUND})"
        return [sys.executable, "-c", f"from {__name__} import run_auto_round; {call}"]

    ours, theirs = model.calibrated("q4_0", refine=True), model.made("auto-round", command)
    if theirs.seconds < ours.seconds:
        raise RuntimeError("AutoRound had less time than we did; give it more steps")
    print(f"--refine took {ours.seconds:.0f} s, and AutoRound {theirs.seconds:.0f} s")
    return model.compare("`--refine`, Q4_0", ours.path, "AutoRound", theirs.path, 0.75)


def own_rows(model):
    builtin, own = model.calibrated("q4_0").path, model.ours("q4_0-self", *_ON_ITS_OWN_TEXT).path
    yield model.compare("Q4_0 on `builtin`", builtin, "`self`", own, 1)
    refined = model.calibrated("q4_0", refine=True).path
    yield model.compare("`--refine`, Q4_0", refined, "without it", builtin, 0.8)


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
    yield from (model.beside_peer(mix, target) for mix, target in TARGETS.items())
    yield model.beside_peer("q4_k_m", SIZE_TARGET, by_size=True)
    yield Model(NAME, JUDGED_WINDOWS, encyclopedia_file()).beside_peer("q4_0", None)
