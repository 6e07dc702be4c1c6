"""What `generate` needs from an engine, and the engine that it prefers: the runtime."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypedDict

from ... import native
from ...loader.experts.cache import ExpertCache
from ...runtime.decoder import Decoder
from ...runtime.text import Messages, Tools

Prompt = str | Messages
Write = Callable[[str, int], None]  # gets new text, and the number of tokens so far


class Sampling(TypedDict):
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None


class Job(NamedTuple):
    prompt: Prompt
    max_tokens: int
    sampling: Sampling
    repetition_penalty: float | None
    stop: list[str]
    tools: Tools | None
    template_arguments: dict[str, Any]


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

    def tokenize(self, job: Job) -> list[int]: ...

    def run(self, job: Job, write: Write) -> bool:
        """Return whether the text reached a stop, and was not cut off."""


class RuntimeEngine:
    def __init__(self, setup: Setup) -> None:
        decoder = Decoder(setup.path, threads=setup.threads, expert_budget=setup.expert_budget)
        self._decoder, text = decoder, decoder.text
        self.kernel = f"{native.isa()} ({decoder._model.dtype})"
        self.threads = decoder._network.threads
        self.context_length: int | None = decoder.context_length
        self.has_chat_template = text.has_chat_template
        self.expert_cache = decoder.expert_cache

    def tokenize(self, job: Job) -> list[int]:
        text, limit = self._decoder.text, self._decoder.context_length
        arguments = job.template_arguments
        return text.prompt_tokens(job.prompt, limit, tools=job.tools, arguments=arguments)

    def run(self, job: Job, write: Write) -> bool:
        context, options = self._decoder.context(), job._asdict()
        for piece in context.generate(**options.pop("sampling"), **options):
            write(piece, len(context.logprobs))
        write("", len(context.logprobs))
        return context.finish_reason == "stop"
