"""Decoding SmolLM2-135M while another process takes a core, beside doing so on one thread."""

import subprocess
import sys
import time
from contextlib import contextmanager

import torch
from huggingface_hub import snapshot_download

from llama_convert import native
from llama_convert.convert import convert
from llama_convert.loader.torch import load_model
from llama_convert.runtime import Decoder

from .harness import WORK, Result, interleave, timed

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(1000, 1008))
NEW_TOKENS, ROUNDS = 32, 7


@contextmanager
def a_core_taken():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            time.sleep(0.5)
            yield
        finally:
            other.kill()


def in_runtime(path):
    def decoding(threads):
        decoder = Decoder(path, threads=threads)

        def decode():
            context = decoder.context()
            logits = context.feed(PROMPT)
            for _ in range(NEW_TOKENS - 1):
                logits = context.feed([int(logits.argmax())])

        return decode

    return decoding(None), decoding(1)


def in_torch(path):
    model = load_model(path)

    def decoding(threads):
        def decode():
            torch.set_num_threads(threads)
            options = {"do_sample": False, "eos_token_id": None}
            model.generate(torch.tensor([PROMPT]), max_new_tokens=NEW_TOKENS, **options)

        return decode

    return decoding(native.usable_cores()), decoding(1)


def run():
    folder = snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    path = WORK / "smollm2-q8_0.bin"
    WORK.mkdir(parents=True, exist_ok=True)
    convert(folder, path, dtype="q8_0")
    # The runtime goes first: once torch has a model, every kernel runs on torch's threads.
    for engine, prepare in (("the runtime", in_runtime), ("torch", in_torch)):
        default, single = prepare(path)
        single()  # faults the weights in
        with a_core_taken():
            seconds = interleave({"default": timed(default), "one": timed(single)}, ROUNDS)
        rates = (NEW_TOKENS / taken for taken in seconds.values())
        work = f"Decode SmolLM2-135M, q8_0, in {engine} with a core taken"
        yield Result(work, "one thread", *rates, "tokens/s", at_least=0.8)
