"""What `generate` needs from an engine, and the engine that it prefers: the runtime."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol, TypedDict

from ... import native
from ...loader.experts.cache import ExpertCache
from ...runtime.decoder import Decoder
from ...runtime.text import Messages

Prompt = str | Messages
Write = Callable[[str, int], None]  # gets new text, and the number of tokens so far


class Sampling(TypedDict):
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None


class Setup(NamedTuple):
    path: Path
    threads: int | None
    expert_budget: int | None


class Engine(Protocol):
    kernel: str  # what multiplies the weights
    threads: int
    context_length: int | None
    has_chat_template: bool
    expert_cache: ExpertCache | None

    def tokenize(self, prompt: Prompt) -> list[int]: ...

    def run(self, prompt: Prompt, max_tokens: int, sampling: Sampling, write: Write) -> None: ...


class RuntimeEngine:
    def __init__(self, setup: Setup) -> None:
        decoder = Decoder(setup.path, threads=setup.threads, expert_budget=setup.expert_budget)
        self._decoder, text = decoder, decoder.text
        self.kernel = f"{native.isa()} ({decoder._model.dtype})"
        self.threads = decoder._network.threads
        self.context_length: int | None = decoder.context_length
        self.has_chat_template = text.has_chat_template
        self.expert_cache = decoder.expert_cache

    def tokenize(self, prompt: Prompt) -> list[int]:
        return self._decoder.text.prompt_tokens(prompt, self._decoder.context_length)

    def run(self, prompt: Prompt, max_tokens: int, sampling: Sampling, write: Write) -> None:
        context, start = self._decoder.context(), len(self.tokenize(prompt))
        for piece in context.generate(prompt, max_tokens=max_tokens, **sampling):
            write(piece, len(context.tokens) - start)
        write("", len(context.tokens) - start)
