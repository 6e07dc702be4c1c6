"""Merging a rank-16 adapter into SmolLM2-1.7B and writing a folder, beside PEFT."""

import shutil

from .harness import WORK, Result, interleave
from .llama_cpp import smollm2
from .processes import MEGABYTE, run_timing_itself, timed_python, writer

ROUNDS = 3
RANK = 16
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


def run():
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
