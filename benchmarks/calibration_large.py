"""Calibrating larger models: SmolLM2-1.7B, a mixture, and random layers of an 8B and a 30B-A3B."""

import json
import shutil

import numpy as np

from llama_convert.format import save
from llama_convert.format.dtypes import BF16
from llama_convert.models.binding import slots, stored_shape
from llama_convert.models.config import spec_from_config
from llama_convert.models.naming import hugging_face_naming

from . import llama_cpp
from .closeness import Model, cost_of
from .harness import WORK, Result
from .processes import COMMAND, MEGABYTE

DENSE, MIXTURE = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
JUDGED_WINDOWS, MIX = 2, "q4_k_m"
DEPTHS = (2, 8)
# SmolLM2's vocabulary, whose tokenizer they borrow. The head's cost does not depend on the depth.
_COMMON = {"vocab_size": 49152, "max_position_embeddings": 8192, "num_attention_heads": 32}
LAYERS = {
    "an 8B": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
    },
    "a 30B-A3B": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "head_dim": 128,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
_MOST_MEGABYTES = 3000  # for the 8B


def random_model(path, config):
    """Every layer has the same weights in memory, and its own in the file."""
    spec, random, made = spec_from_config(config), np.random.default_rng(0), {}
    naming, tensors = hugging_face_naming(spec.family), {}
    for slot in slots(spec, naming, numbered=naming.numbers_experts()):
        shape, key = stored_shape(spec, naming, slot), slot._replace(layer=None)
        if key not in made:
            made[key] = random.standard_normal(np.prod(shape) + max(DEPTHS), np.float32) * 0.02
            made[key] = (made[key] + (spec.weight(slot).kind == "norm")).astype(BF16.array_dtype)
        # A shift, or equal tensors would be tied.
        tensors[naming.name(slot)] = made[key][slot.layer or 0 :][: np.prod(shape)].reshape(shape)
    names = ("tokenizer.json", "tokenizer_config.json")
    assets = {name: (llama_cpp.smollm2("135M") / name).read_bytes() for name in names}
    save(tensors, path, assets={"config.json": json.dumps(config).encode(), **assets})


def cost_at_depth(kind, depth, text="builtin"):
    """Return seconds and peak memory. The tables stay in floats, to leave only the layers."""
    folder = WORK / "random-layers"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        random_model(folder / "in.bin", _COMMON | LAYERS[kind] | {"num_hidden_layers": depth})
        tables = ("--tensor-type", "*embed_tokens*=keep", "--tensor-type", "lm_head*=keep")
        files = (folder / "in.bin", folder / "out.bin")
        return cost_of([*COMMAND, *files, "--dtype", MIX, *tables, "--calibrate", text])
    finally:
        shutil.rmtree(folder)


def by_depth(kind):
    (few_seconds, few_peak), (seconds, peak) = (cost_at_depth(kind, depth) for depth in DEPTHS)
    work, peer = f"{DEPTHS[1]} layers of {kind}", f"{DEPTHS[0]} layers"
    each = seconds / DEPTHS[1], few_seconds / DEPTHS[0]
    yield Result(f"{work}: time for each", peer, *each, "s", at_most=1.2, headline=True)
    work, peak = f"{work}: private memory", peak / MEGABYTE
    yield Result(work, peer, peak, few_peak / MEGABYTE, "MB", at_most=1.05, headline=True)
    if kind == "an 8B":
        yield Result(work, "the limit", peak, _MOST_MEGABYTES, "MB", at_most=1)


def run():
    for kind in LAYERS:
        yield from by_depth(kind)
    if not llama_cpp.is_available("the calibration of larger models"):
        return
    model = Model(DENSE, JUDGED_WINDOWS)
    yield model.time_beside_peer(MIX, 0.8)
    yield model.time_beside_peer(MIX, 1.5, by_size=True)
    yield model.beside_peer(MIX, 0.7)
    yield model.beside_peer(MIX, 0.58, by_size=True)
    yield model.beside_peer(MIX, 0.58, refine=True)
    yield Model(MIXTURE, JUDGED_WINDOWS).beside_peer(MIX, 0.7)
