"""The runtime beside llama.cpp, on the weights that llama.cpp's own tools wrote. Linux only.

llama-bench gets the same threads, and the better of flash attention on and off. Like it, we time
the model alone, on random tokens. The rows for the first token and for memory run whole programs.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import psutil

from llama_convert.convert import convert
from llama_convert.runtime import Decoder

from . import llama_cpp, memory
from .harness import WORK, Result, interleave, timed
from .llama_cpp import THREADS
from .processes import COMMAND


class Case(NamedTuple):
    size: str
    mix: str
    prompt_target: float
    first_token_target: float | None

    def __str__(self):
        return f"SmolLM2-{self.size} {self.mix}"

    @property
    def gguf(self):
        return llama_cpp.peer_gguf(self.size, self.mix)

    @property
    def path(self):
        return WORK / f"SmolLM2-{self.size}-{self.mix}.bin"


CASES = (
    Case("135M", "Q8_0", 2, 0.8),
    Case("360M", "Q4_0", 1.5, None),
    Case("1.7B", "Q4_K_M", 1.5, 1),
)
PROMPT, DEPTH, NEW_TOKENS = 256, 2048, 32
ROUNDS, TEXTS = 3, 8
WORKERS, WORKER_MB = 4, 60
QUESTION = "What is the capital of France?"
STORY = "The ferry left before dawn. " * 42  # about PROMPT tokens
LIBRARIES = "click, jinja2.sandbox, ml_dtypes, numpy, tokenizers"  # that an answer needs
MB = 1e6
# Prints the size of its cache once it has read a prompt and answered, and then waits.
WORKER = """
import sys
from llama_convert.runtime import Decoder
context = Decoder(sys.argv[1]).context()
list(context.generate([{"role": "user", "content": sys.argv[2]}], max_tokens=8))
print(context.state_size(), flush=True)
sys.stdin.read()
"""


def tokens(count):
    return np.random.default_rng(0).integers(1000, 20000, count).tolist()


def decoding_rate(context):
    return 1 / timed(lambda: context.feed([1000]), NEW_TOKENS)()


def llama_bench(case, *, prompt=0, depth=0, repetitions=1):
    """Return each sample of tokens a second, by "prompt" or "decode", then by flash attention."""
    options = {"-p": prompt, "-n": NEW_TOKENS, "-d": depth, "-r": repetitions, "-t": THREADS}
    command = [llama_cpp.program("llama-bench"), "-m", case.gguf, "-fa", "on,off", "-o", "json"]
    command += [str(word) for option in options.items() for word in option]
    samples = {}
    for test in json.loads(subprocess.run(command, check=True, capture_output=True).stdout):
        work, flash = "prompt" if test["n_prompt"] else "decode", test["flash_attn"]
        samples[work, "on" if flash else "off"] = test["samples_ts"]
    return samples


def beside_best(work, ours, rounds, kind, **options):
    """Compare medians: of our samples, and of llama-bench's over `rounds` at its better setting."""
    rates = {
        flash: statistics.median(rate for samples in rounds for rate in samples[kind, flash])
        for flash in ("on", "off")
    }
    flash = max(rates, key=rates.get)
    peer = f"llama.cpp, flash attention {flash}"
    speed = statistics.median(ours)
    return Result(work, peer, speed, rates[flash], "tokens/s", headline=True, **options)


def speeds(case):
    decoder, prompt = Decoder(case.path, threads=THREADS), tokens(PROMPT)
    decoder.context().feed(prompt)  # llama-bench warms up too
    reading, decoding, read_speeds, peer = [], [], [], []
    for _ in range(ROUNDS):
        reading.append(PROMPT / timed(lambda: decoder.context().feed(prompt))())
        decoding.append(decoding_rate(decoder.context()))
        read_speeds.append(memory.read_speed(THREADS))
        peer.append(llama_bench(case, prompt=PROMPT))
    work = f"Decode, {case}"
    yield (decode := beside_best(work, decoding, peer, "decode", at_least=1.2, chart=work))
    # The embedding is also the head, so each token reads every tensor.
    weights = sum(tensor.nbytes for tensor in decoder._model.values())
    rates = decode.ours * weights / 1e9, statistics.median(read_speeds) / 1e9
    yield Result(f"{work}: weights read", "the memory's read speed", *rates, "GB/s", headline=True)
    work = f"Prompt of {PROMPT} tokens, {case}"
    yield beside_best(work, reading, peer, "prompt", at_least=case.prompt_target, chart=work)

    deep = decoder.context()
    deep.feed(tokens(DEPTH))
    deep.save(state := bytearray(deep.state_size()))
    decoding = [decoding_rate(decoder.context(state)) for _ in range(ROUNDS)]
    peer = [llama_bench(case, depth=DEPTH, repetitions=ROUNDS)]
    yield beside_best(f"Decode at depth {DEPTH:,}, {case}", decoding, peer, "decode", at_least=1.3)


def batched_bench(case, prompt_tokens, flash):
    """Return new tokens a second, over the time of the prompts and of decoding together."""
    options = {"-npp": prompt_tokens, "-ntg": NEW_TOKENS, "-npl": TEXTS, "-c": 2048, "-fa": flash}
    command = [llama_cpp.program("llama-batched-bench"), "-m", case.gguf, "-t", THREADS]
    command += [word for option in options.items() for word in option]
    command += ["--output-format", "jsonl"]
    done = subprocess.run([*map(str, command)], check=True, capture_output=True)
    return TEXTS * NEW_TOKENS / json.loads(done.stdout.splitlines()[-1])["t"]


def together(case):
    """Time whole calls, with tokenising and choosing. No text may end early."""
    decoder = Decoder(case.path, threads=THREADS)
    prompts = [f"{number} boats left" for number in range(TEXTS)]
    stops = list(decoder.text.stop_tokens)

    def never_stop(_, scores):
        scores[stops] = -np.inf
        return scores

    options = {"max_tokens": NEW_TOKENS, "logits_processor": never_stop}

    def one_by_one():
        return ["".join(decoder.context().generate(prompt, **options)) for prompt in prompts]

    def rate(generate):
        return lambda: TEXTS * NEW_TOKENS / timed(generate)()

    if decoder.generate(prompts, **options) != one_by_one():  # also warms up
        raise RuntimeError("the texts of a batch differ from those made alone")
    length = len(decoder.tokenize(prompts[0]))
    contenders = {
        "together": rate(lambda: decoder.generate(prompts, **options)),
        "alone": rate(one_by_one),
        **{flash: functools.partial(batched_bench, case, length, flash) for flash in ("on", "off")},
    }
    rates = interleave(contenders, ROUNDS)
    work, flash = f"{TEXTS} texts together, {case}", max(("on", "off"), key=rates.get)
    row = functools.partial(Result, work, ours=rates["together"], unit="tokens/s", headline=True)
    yield row("ours, one by one", peer=rates["alone"], at_least=3)
    yield row(f"llama-batched-bench, flash attention {flash}", peer=rates[flash], at_least=1)


def completion_command(case, prompt, *options):
    """Ask llama-completion for one turn of chat, with no warm-up and no spare cache."""
    return [
        *(llama_cpp.program("llama-completion"), "-m", case.gguf, "-p", prompt, "--single-turn"),
        *("--no-display-prompt", "--no-warmup", "--fit", "off", "--temp", "0", "-c", "512"),
        *("-t", str(THREADS), *options),
    ]


@contextmanager
def answering(command):
    """Start a program, and yield its process and its first output. It is killed afterwards."""
    pipe = subprocess.PIPE
    with psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        try:
            while (output := process.stdout.read1()).isspace():
                pass
            if not output:
                raise RuntimeError(f"{command} printed nothing")
            yield process, output
        finally:
            process.kill()


def until_first_token(command):
    def contender():
        start = time.perf_counter()
        with answering(command):
            return time.perf_counter() - start

    return contender


def first_token(case):
    commands = {
        "ours": [*COMMAND, "generate", case.path, QUESTION, "--threads", str(THREADS)],
        "repacking": completion_command(case, QUESTION),
        "mapping": completion_command(case, QUESTION, "--no-repack"),
        "imports": [sys.executable, "-uc", f"import {LIBRARIES}; print(0)"],
    }
    contenders = {name: until_first_token(command) for name, command in commands.items()}
    interleave(contenders, 1)  # warms the page cache
    times = interleave(contenders, 2 * ROUNDS + 1)
    work, ours = f"From start to first token, {case}", times["ours"]
    row = functools.partial(Result, work, ours=ours, unit="s", inverse=True, headline=True)
    chart, target = f"First token, {case}", case.first_token_target
    yield row("llama-completion", peer=times["repacking"])
    yield row("llama-completion --no-repack", peer=times["mapping"], at_least=target, chart=chart)
    yield row("Python, only importing our libraries", peer=times["imports"], headline=False)


def paused_workers(command):
    """Return each worker's memory and first output, once all of them have read their prompts."""
    with ExitStack() as stack:
        workers = []
        for _ in range(WORKERS):
            workers.append(stack.enter_context(answering(command)))
            workers[-1][0].suspend()
        return [(process.memory_full_info(), output) for process, output in workers]


def worker_memory(case):
    ours = paused_workers([sys.executable, "-c", WORKER, case.path, STORY])
    private = max(used.uss - int(cache) for used, cache in ours) / MB
    work = f"Private memory of a worker, less its KV cache, {case}"
    is_largest = case is CASES[-1]
    yield Result(work, "the limit", private, WORKER_MB, "MB", at_most=1, headline=is_largest)
    if is_largest:
        peers = paused_workers(completion_command(case, STORY, "--ignore-eos"))
        totals = (sum(used.pss for used, _ in workers) / MB for workers in (ours, peers))
        work = f"Memory of {WORKERS} workers, {case}"
        yield Result(work, "llama-completion", *totals, "MB", headline=True)


def run():
    if not llama_cpp.is_available("decoding"):
        return
    os.environ["LLAMA_CONVERT_CACHE"] = str(WORK / "cache")
    for case in CASES:
        convert(case.gguf, case.path)
        Decoder(case.path).close()  # builds this CPU's variant
        yield from worker_memory(case)  # before this process maps the file and takes a share of it
        if case.first_token_target:
            yield from first_token(case)
            yield from together(case)
        yield from speeds(case)
