"""SmolLM2-135M in q8_0 through load_model, beside transformers in bfloat16."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from llama_convert import native
from llama_convert.convert import convert
from llama_convert.loader.torch import load_model
from llama_convert.loader.torch.threads import share_torch_threads

from .harness import WORK, Result, interleave, timed

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = "transformers, bfloat16"
PROMPT = torch.randint(1000, 20000, (1, 256), generator=torch.Generator().manual_seed(0))
NEW_TOKENS, ROUNDS = 32, 15


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def decoding(model):
    """Make a contender that gives tokens a second, once a short prompt has been read."""

    def contender():
        clock = Clock()
        options = {"do_sample": False, "eos_token_id": None, "streamer": clock}
        model.generate(PROMPT[:, :8], max_new_tokens=NEW_TOKENS + 1, **options)
        return NEW_TOKENS / (clock.times[-1] - clock.times[1])

    return contender


def reading(model):
    return timed(lambda: model.generate(PROMPT, max_new_tokens=1, do_sample=False))


def on_own_threads(contender):
    def wrapped():
        native.share_threads(0)
        try:
            return contender()
        finally:
            share_torch_threads.__wrapped__()

    return wrapped


def private_bytes_of_a_model(path):
    """Load and run a model twice, so that imports and torch's own buffers are not counted."""
    models, used = [], []
    for _ in range(2):
        models.append(load_model(path))
        models[-1](PROMPT[:, :1])
        memory = psutil.Process().memory_info()
        used.append(memory.rss - memory.shared)
    return used[1] - used[0]


def run():
    folder = snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    path = WORK / "smollm2-q8_0.bin"
    WORK.mkdir(parents=True, exist_ok=True)
    convert(folder, path, dtype="q8_0")
    ours = load_model(path)
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for model in (ours, peer):
        reading(model)()  # faults the weights in

    contenders = {"ours": decoding(ours), "peer": decoding(peer)}
    rates = interleave(contenders | {"own threads": on_own_threads(decoding(ours))}, ROUNDS)
    work = "Decode SmolLM2-135M, q8_0"
    yield Result(work, PEER, rates["ours"], rates["peer"], "tokens/s", at_least=2.5, chart="Decode")
    yield Result(
        work, "a thread pool beside torch's", rates["ours"], rates["own threads"], "tokens/s"
    )

    times = interleave({"ours": reading(ours), "peer": reading(peer)}, ROUNDS)
    work = "Read a 256-token prompt"
    yield Result(work, PEER, times["ours"], times["peer"], "s", inverse=True, at_least=1)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        private = worker.submit(private_bytes_of_a_model, path).result()
    size = path.stat().st_size
    yield Result(
        "Private memory of a model", "its file", private / 1e6, size / 1e6, "MB", at_most=0.05
    )
