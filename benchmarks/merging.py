"""Merging a rank-16 adapter and writing a folder: into SmolLM2-1.7B, and into many experts."""

import json
import shutil

import numpy as np

from .harness import WORK, Result, interleave
from .llama_cpp import smollm2
from .processes import MEGABYTE, run_timing_itself, timed_python, writer

ROUNDS = 3
RANK = 16
# Qwen3-30B-A3B's experts, in fewer layers and a quarter as wide each way: 2 GB.
LAYERS, EXPERTS, WIDTH, EXPERT_WIDTH = 26, 128, 512, 192
# Each library's imports, and the work. All keep bf16, and flush what they write.
ROUTES = {
    "ours": (
        "from llama_convert.convert import convert",
        "convert(base, output, to='hf', adapters=[adapter])",
    ),
    "PEFT": (
        "import os; from peft import PeftModel; from transformers import LlamaForCausalLM",
        "model = LlamaForCausalLM.from_pretrained(base, dtype='auto')\n"
        "PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)\n"
        "for file in os.scandir(output): os.fsync(os.open(file, os.O_RDWR))",
    ),
    "copy": (
        "import os, shutil",
        "os.mkdir(output); copy = shutil.copy(f'{base}/model.safetensors', output)\n"
        "os.fsync(os.open(copy, os.O_RDONLY))",
    ),
}


def random_adapter(base):
    """Return an adapter of every linear layer, as PEFT saves it, making it on first use."""
    folder = WORK / f"lora-{RANK}"
    if not (folder / "adapter_config.json").exists():  # PEFT writes this last
        import peft
        import torch
        from transformers import LlamaForCausalLM

        torch.manual_seed(0)
        config = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(LlamaForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


def many_experts(width=WIDTH, expert_width=EXPERT_WIDTH):
    """Return a Qwen3 mixture in bf16 and an adapter of 20,000 tensors, two for each matrix."""
    folder = WORK / f"many-experts-{width}x{expert_width}"
    base, adapter = folder / "base", folder / "adapter"
    if (adapter / "adapter_config.json").exists():
        return base, adapter
    import ml_dtypes
    from safetensors.numpy import save_file

    noise = np.random.default_rng(0).standard_normal(width * width, np.float32) / 50
    narrow = noise.astype(ml_dtypes.bfloat16)

    def values(pool, *shape):
        return pool[: np.prod(shape)].reshape(shape)

    weights = {"model.embed_tokens.weight": values(narrow, width, width)}
    weights["model.norm.weight"], factors = values(narrow, width), {}
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        norms = {"input_layernorm": width, "post_attention_layernorm": width}
        norms |= {"self_attn.q_norm": width // 4, "self_attn.k_norm": width // 4}
        weights |= {f"{layer}.{name}.weight": values(narrow, n) for name, n in norms.items()}
        weights[f"{layer}.mlp.gate.weight"] = values(narrow, EXPERTS, width)
        matrices = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
        for expert in (f"mlp.experts.{number}" for number in range(EXPERTS)):
            matrices[f"{expert}.gate_proj"] = matrices[f"{expert}.up_proj"] = expert_width, width
            matrices[f"{expert}.down_proj"] = width, expert_width
        for name, (outputs, inputs) in matrices.items():
            weights[f"{layer}.{name}.weight"] = values(narrow, outputs, inputs)
            stem = f"base_model.model.{layer}.{name}"
            factors[f"{stem}.lora_A.weight"] = values(noise, RANK, inputs)
            factors[f"{stem}.lora_B.weight"] = values(noise, outputs, RANK)
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": width,
        "hidden_size": width,
        "moe_intermediate_size": expert_width,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_experts": EXPERTS,
        "tie_word_embeddings": True,
    }
    for path in base, adapter:
        path.mkdir(parents=True, exist_ok=True)
    save_file(weights, base / "model.safetensors")
    (base / "config.json").write_text(json.dumps(config))
    save_file(factors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    return base, adapter


def _many_tensors():
    (base, adapter), output = many_experts(), WORK / "merged"
    imports, merging = ROUTES["ours"]
    paths = {"base": base, "adapter": adapter, "output": output}
    contenders = {
        work: writer([timed_python(imports, work, **paths)], output, run_timing_itself)
        for work in (merging, "convert(base, output, to='hf')")
    }
    contenders[merging]()
    merged, plain = interleave(contenders, ROUNDS).values()
    shutil.rmtree(output)
    work, peer = "Merge a LoRA of 20,000 tensors into a mixture", "converting without it"
    yield Result(work, peer, merged.seconds, plain.seconds, "s", at_most=2, headline=True)


def run():
    yield from _many_tensors()
    base, output = smollm2("1.7B"), WORK / "merged"
    paths = {"base": base, "adapter": random_adapter(base), "output": output}
    contenders = {
        name: writer([timed_python(*code, **paths)], output, run_timing_itself)
        for name, code in ROUTES.items()
    }
    contenders["ours"]()  # all then find the model in the page cache
    ours, peft, copy = interleave(contenders, ROUNDS).values()
    shutil.rmtree(output)

    work, peer = f"Merge a rank-{RANK} LoRA into SmolLM2-1.7B", "PEFT's merge_and_unload and save"
    times = ours.seconds, peft.seconds
    yield Result(work, peer, *times, "s", inverse=True, at_least=3, headline=True)
    work_only = f"{work}, without imports"
    yield Result(work_only, peer, ours.work, peft.work, "s", inverse=True, headline=True)
    yield Result(work_only, "copying the base", ours.work, copy.work, "s")
    memory, peak = f"{work}: peak memory", ours.peak / MEGABYTE
    yield Result(memory, peer, peak, peft.peak / MEGABYTE, "MB")
    yield Result(memory, "the limit", peak, 200, "MB", at_most=1, headline=True)
