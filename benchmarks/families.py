"""Hybrids and mixtures beside llama.cpp: converting, decoding and prompts. Linux only.

All but Granite have random weights, in the shapes of a published model with fewer layers.
"""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from llama_convert.convert import convert
from llama_convert.convert.sources import open_source
from llama_convert.models.tokenizers.from_gguf import tokenizer_assets

from . import llama_cpp
from .decoding import speeds
from .harness import WORK, Result
from .processes import COMMAND, MEGABYTE, writer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Each model's class, its settings, and the targets for decoding and for prompts.
RANDOM = {
    "Qwen3.5-0.8B": (
        "Qwen3_5ForCausalLM",
        {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
        | {"tie_word_embeddings": True},
        (1.3, 1.5),
    ),
    "Gemma 4 E2B, 10 layers": (
        "Gemma4ForCausalLM",
        {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 10}
        | {"num_key_value_heads": 1, "num_kv_shared_layers": 5, "use_double_wide_mlp": True}
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2},
        (1.2, 1.3),
    ),
    "LFM2-8B-A1B, 5 layers": (
        "Lfm2MoeForCausalLM",
        {"num_hidden_layers": 5, "layer_types": ["conv", "conv", "full_attention", "conv", "conv"]},
        (1.2, 1.3),
    ),
}
PLANNED_TENSORS = 60_000


def borrow_tokenizer(folder, architecture=""):
    """SmolLM2's stands in for the model's own, and both converters pad it.

    For Gemma, llama.cpp's converter takes only that family's kind. Its source has a copy.
    """
    if architecture.startswith("Gemma4"):
        path = Path(os.environ["LLAMA_CPP_DIR"], "models", "ggml-vocab-gemma-4.gguf")
        files, _ = tokenizer_assets(open_source(str(path)).metadata, path)
    else:
        paths = llama_cpp.smollm2("135M").glob("tokenizer*.json")
        files = {path.name: path.read_bytes() for path in paths}
    for name, content in files.items():
        (folder / name).write_bytes(content)


def random_model(architecture, settings):
    folder = WORK / architecture
    if not folder.exists():
        import torch
        import transformers

        model_class = getattr(transformers, architecture)
        torch.manual_seed(0)
        model = model_class._from_config(model_class.config_class(**settings), dtype=torch.bfloat16)
        model.save_pretrained(partial := folder.with_suffix(".partial"))
        borrow_tokenizer(partial, architecture)
        partial.rename(folder)
    return folder


def conversions(name, folder, theirs):
    """Leave llama.cpp's file at `theirs`. Each side runs once, since that one takes minutes."""
    output, floats = WORK / "output.gguf", WORK / "floats.gguf"
    ours = writer([[*COMMAND, folder, output, "--dtype", "q4_k_m", "--quiet"]], output)
    commands = [
        llama_cpp.convert_command(folder, floats) + ["--no-mtp"] * name.startswith("Qwen"),
        llama_cpp.quantize_command(floats, theirs, "Q4_K_M"),
        ["sync", theirs],
    ]
    subprocess.run(["cat", *folder.iterdir()], check=True, stdout=subprocess.DEVNULL)
    cost, peer = ours(), writer(commands, theirs, scratch=[floats])()
    output.unlink()
    work, tools = f"{name} to Q4_K_M", "convert_hf_to_gguf.py and llama-quantize"
    yield Result(
        work, tools, cost.seconds, peer.seconds, "s", inverse=True, at_least=5, headline=True
    )
    peak = cost.peak / MEGABYTE
    yield Result(f"{work}: peak memory", "the limit", peak, 200, "MB", at_most=1, headline=True)


def planning_seconds(tensors):
    """Time a dry run on a mixture of 50 layers, with as many experts as make up the tensors."""
    folder, experts = WORK / "planned", tensors // 150
    folder.mkdir(exist_ok=True)
    matrix, norm = np.zeros((32, 32), np.float16), np.zeros(32, np.float16)
    own = {f"self_attn.{name}_proj": matrix for name in "qkvo"}
    own |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), norm)
    own["block_sparse_moe.gate"] = np.zeros((experts, 32), np.float16)
    own |= {f"block_sparse_moe.experts.{n}.w{w}": matrix for n in range(experts) for w in "123"}
    weights = {f"layers.{n}.{name}": values for n in range(50) for name, values in own.items()}
    weights |= {"embed_tokens": np.zeros((49_152, 32), np.float16), "norm": norm}
    save_file(
        {f"model.{name}.weight": w for name, w in weights.items()}, folder / "model.safetensors"
    )
    config = {"model_type": "mixtral", "vocab_size": 49_152, "hidden_size": 32}
    config |= {"intermediate_size": 32, "num_hidden_layers": 50, "num_local_experts": experts}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    borrow_tokenizer(folder)
    start = time.perf_counter()
    convert(folder, WORK / "planned.gguf", dtype="q8_0", dry_run=True)
    return time.perf_counter() - start


def run():
    WORK.mkdir(parents=True, exist_ok=True)
    quarter, whole = map(planning_seconds, (PLANNED_TENSORS // 4, PLANNED_TENSORS))
    work = f"Plan {PLANNED_TENSORS:,} tensors"
    yield Result(work, "the limit", whole, 10, "s", at_most=1, headline=True)
    yield Result(work, "a quarter as many", whole, quarter, "s", at_most=4.8, headline=True)
    if not llama_cpp.is_available("the families"):
        return
    os.environ["LLAMA_CONVERT_CACHE"] = str(WORK / "cache")
    theirs = WORK / "theirs.gguf"
    for name, (architecture, settings, targets) in RANDOM.items():
        yield from conversions(name, random_model(architecture, settings), theirs)
        yield from speeds(f"{name} Q4_K_M", theirs, *targets)
    yield from conversions("Granite 1B-A400M", llama_cpp.hub_folder(GRANITE), theirs)
    yield from speeds("Granite 1B-A400M Q4_K_M", theirs, 1.3, 1.5)
    theirs.unlink()
