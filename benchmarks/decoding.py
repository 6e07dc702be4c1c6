"""The runtime beside llama.cpp, on the weights that llama.cpp's own tools wrote. Linux only.

llama-bench gets the same threads, and the best of its settings. Like it, we time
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
from dataclasses import replace
from pathlib import Path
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
    model: str
    mix: str
    first_token_target: float | None = None

    def __str__(self):
        return f"{self.model} {self.mix}"

    @property
    def gguf(self):
        return llama_cpp.peer_gguf(self.model.removeprefix("SmolLM2-"), self.mix)

    @property
    def path(self):
        return WORK / f"{self.model}-{self.mix}.bin"


SMALL = Case("SmolLM2-135M", "Q8_0", first_token_target=0.8)
LARGE = Case("SmolLM2-1.7B", "Q4_K_M", first_token_target=1)
DENSE = (SMALL, Case("SmolLM2-135M", "Q4_K_M"), Case("SmolLM2-1.7B", "Q8_0"), LARGE)
PROMPT, DEPTH, NEW_TOKENS = 512, 8192, 32
ROUNDS, TEXTS = 3, 8
MEMORY_BOUND = 0.85  # decoding at this share of the memory's speed needs no lead over the peer
WORKERS, WORKER_MB = 4, 60
QUESTION = "What is the capital of France?"
STORY = "The ferry left before dawn. " * 42  # about 256 tokens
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
# Each peer's variable, and the settings that it is tried with.
PEERS = {
    "llama.cpp": ("LLAMA_CPP_DIR", (["-fa", "on"], ["-fa", "off"])),
    "ik_llama.cpp": ("IK_LLAMA_CPP_DIR", (["-fa", "1", "-rtr", "1"], ["-fa", "1"])),
}


class Rates(NamedTuple):
    """Tokens a second."""

    prompt: float
    decode: float


def tokens(count):
    return np.random.default_rng(0).integers(1000, 20000, count).tolist()


def decoding_rate(context):
    return 1 / timed(lambda: context.feed([1000]), NEW_TOKENS)()


def llama_bench(variable, gguf, *options):
    """Return each test's median rate, in order."""
    program = Path(os.environ[variable], "build", "bin", "llama-bench")
    command = [program, "-m", gguf, "-t", THREADS, "-o", "json", *options]
    printed = subprocess.run([*map(str, command)], check=True, capture_output=True).stdout
    tests = json.loads(printed[printed.index(b"[\n") :])
    return [statistics.median(test["samples_ts"]) for test in tests]


def speeds(name, gguf, decode_target, prompt_target, peers=("llama.cpp",), *, is_dense=False):
    """After the first round, a peer runs only at those settings that were best at something."""
    convert(gguf, path := WORK / "decoded.bin")
    decoder, prompt = Decoder(path, threads=THREADS), tokens(PROMPT)
    decoding_rate(decoder.context())  # llama-bench warms up too

    def ours():
        seconds = timed(lambda: decoder.context().feed(prompt))()
        return Rates(PROMPT / seconds, decoding_rate(decoder.context()))

    def theirs(variable, setting):
        options = "-p", PROMPT, "-n", NEW_TOKENS, "-r", 1, *setting
        return lambda: Rates(*llama_bench(variable, gguf, *options))

    contenders = {
        (peer, " ".join(setting)): theirs(PEERS[peer][0], setting)
        for peer in peers
        for setting in PEERS[peer][1]
    }
    samples = {key: [] for key in ("ours", *contenders)}

    def median(key, kind):
        return statistics.median(getattr(rates, kind) for rates in samples[key])

    def best(peer, kind):
        return max((key for key in contenders if key[0] == peer), key=lambda k: median(k, kind))

    for _ in range(ROUNDS):
        for key, contender in ({"ours": ours} | contenders).items():
            samples[key].append(contender())
        kept = {best(peer, kind) for peer in peers for kind in Rates._fields}
        contenders = {key: contenders[key] for key in contenders if key in kept}
    reading = None
    if is_dense:  # the embedding is also the head, so each token reads every tensor
        weights = sum(tensor.nbytes for tensor in decoder._model.values())
        rates = median("ours", "decode") * weights / 1e9, memory.read_speed(THREADS) / 1e9
        work, peer = f"Decode, {name}: weights read", "the memory's read speed"
        reading = Result(work, peer, *rates, "GB/s", headline=True)
        if reading.ratio >= MEMORY_BOUND:
            reading, decode_target = replace(reading, at_least=MEMORY_BOUND), None
    works = ("decode", "Decode", decode_target), ("prompt", f"Prompt of {PROMPT}", prompt_target)
    for kind, work, target in works:
        for peer in peers:
            key, least = best(peer, kind), target if peer == "llama.cpp" else 1
            rates, label = (median("ours", kind), median(key, kind)), f"{peer} `{key[1]}`"
            yield Result(
                f"{work}, {name}", label, *rates, "tokens/s", at_least=least, headline=True
            )
    if reading:
        yield reading
    decoder.close()


def at_depth(case):
    """Each side reads the long prompt once, since that takes a minute."""
    decoder, steps = Decoder(case.path, threads=THREADS), NEW_TOKENS * ROUNDS
    decoding_rate(decoder.context())
    context = decoder.context()
    reading = (DEPTH - steps) / timed(lambda: context.feed(tokens(DEPTH - steps)))()
    ours = Rates(reading, statistics.median(decoding_rate(context) for _ in range(ROUNDS)))
    theirs = {}
    for setting in PEERS["llama.cpp"][1]:
        bench = functools.partial(llama_bench, "LLAMA_CPP_DIR", case.gguf, "--no-warmup", *setting)
        (reading,) = bench("-p", DEPTH - steps, "-n", 0, "-r", 1)
        (decoding,) = bench("-p", 0, "-n", NEW_TOKENS, "-d", DEPTH - steps, "-r", ROUNDS)
        theirs[f"llama.cpp `{' '.join(setting)}`"] = Rates(reading, decoding)
    for kind, work, target in (("decode", "Decode at depth", 2), ("prompt", "Prompt of", 1.5)):
        peer = max(theirs, key=lambda name: getattr(theirs[name], kind))
        rates = getattr(ours, kind), getattr(theirs[peer], kind)
        yield Result(
            f"{work} {DEPTH:,}, {case}", peer, *rates, "tokens/s", at_least=target, headline=True
        )


def batched_bench(case, prompt_tokens, flash):
    """Return new tokens a second, over the time of the prompts and of decoding together."""
    options = {"-npp": prompt_tokens, "-ntg": NEW_TOKENS, "-npl": TEXTS, "-c": 2048, "-fa": flash}
    command = [llama_cpp.program("llama-batched-bench"), "-m", case.gguf, "-t", THREADS]
    command += [word for option in options.items() for word in option]
    command += ["--output-format", "jsonl"]
    done = subprocess.run([*map(str, command)], check=True, capture_output=True)
    (record,) = (line for line in done.stdout.splitlines() if line.startswith(b"{"))
    return TEXTS * NEW_TOKENS / json.loads(record)["t"]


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
    yield row("llama-completion", peer=times["repacking"])
    yield row(
        "llama-completion --no-repack", peer=times["mapping"], at_least=case.first_token_target
    )
    yield row("Python, only importing our libraries", peer=times["imports"])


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
    is_largest = case is LARGE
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
    for case in SMALL, LARGE:
        convert(case.gguf, case.path)
        Decoder(case.path).close()  # builds this CPU's variant
        yield from worker_memory(case)  # before this process maps the file and takes a share of it
        yield from first_token(case)
        yield from together(case)
    yield from at_depth(SMALL)
    peers = [peer for peer, (variable, _) in PEERS.items() if variable in os.environ]
    if "ik_llama.cpp" not in peers:
        print("skipped ik_llama.cpp: set IK_LLAMA_CPP_DIR to a native build", file=sys.stderr)
    for case in DENSE:
        yield from speeds(case, case.gguf, 1.4, 2, peers, is_dense=True)
