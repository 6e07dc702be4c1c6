"""A language model, ready to run."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..format.container import StrPath
from ..format.errors import FormatError
from ..format.index import UNSET
from ..format.lazy import cached_property
from ..loader.experts.cache import ExpertCache
from ..loader.opening import Options
from ..models.ops.mixture import Mixture
from ..models.roles import Role, Slot
from ..models.values import UnsupportedModelError
from .context import Context, checked_ids, state_for
from .network import Feed, Network, checked_threads, label_of, open_bound
from .replies import Processor, Reply, Request
from .sampling import Constraints
from .state import State
from .text import Messages, Text, Tools
from .weights import unmarked_experts

if TYPE_CHECKING:
    from ..loader.state import Place

_MOST_TEXTS = 32  # that run at a time; more would take memory and gain no speed


class Decoder:
    """Runs one of our files, or a GGUF file. One Decoder serves all threads and forks.

    threads: the most that one call uses; by default, the cores this process may use.
    expert_budget: memory for a mixture's experts, as bytes or text such as "2G". They are then read
        on demand into `expert_cache`, which is otherwise None.
    layout: the order for packed tensors; "auto" is this CPU's.

    A family, setting or type that the runtime lacks raises UnsupportedModelError, and a missing
    or misshapen tensor FormatError.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        threads: int | None = None,
        expert_budget: int | str | None = None,
        layout: str = "auto",
    ) -> None:
        label, threads = label_of(path), checked_threads(threads)
        with ExitStack() as opened:
            options = Options(layout, skip_experts=expert_budget is not None)
            mapped, model, binding = open_bound(path, options, opened)
            self._model = model
            spec = binding.spec
            has_head = Slot(Role.HEAD) in binding.names or spec.config.get("tie_word_embeddings")
            if not (spec.family.causal and has_head) or spec.classifier:
                other = "Reranker" if spec.classifier else "Encoder"
                raise UnsupportedModelError(
                    f"{label}: a {spec.family} model does not generate text; use {other}"
                )
            self.expert_cache: ExpertCache | None = None
            if expert_budget is not None:
                self._check_pageable(label, len(spec.ops(Mixture)))
                cache = ExpertCache(mapped, budget=expert_budget, layout=layout)
                self.expert_cache = opened.enter_context(cache)
                if cache.content_id != model.content_id:
                    raise FormatError(f"{label}: it was replaced while being opened; try again")
            self._network = Network(
                binding, model, label, threads=threads, expert_cache=self.expert_cache
            )
            self._network.check()
            self._opened = opened.pop_all()
        self.text = Text(model.assets, model.metadata, label)  # it loads nothing until it is used
        self.vocabulary_size: int = spec.vocabulary
        self.context_length: int = self._network.context_length

    @cached_property
    def _constraints(self) -> Constraints:
        text, label = self.text, self._network.label
        return Constraints(text.generation_settings, text.stop_tokens, self.vocabulary_size, label)

    def context(self, state: "Place | None" = None) -> Context:
        """Start an empty context, or resume one from the path or buffer that it was saved to."""
        return Context(self, state)

    def generate(
        self,
        prompts: Iterable[str | Messages],
        *,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = (),
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        tools: Tools | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        logits_processor: Processor | Sequence[Processor] | None = None,
    ) -> list[str]:
        """Return for each prompt what a new context's `generate` would, with the same options.

        The texts share each pass over the weights. Every prompt is checked before any is read.
        """
        if isinstance(prompts, str | bytes):
            raise TypeError("generate takes a list of prompts; for one, pass [prompt]")
        request = Request(
            self,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            tools=tools,
            template_arguments=template_arguments,
            logits_processor=logits_processor,
        )
        texts = []
        for number, prompt in enumerate(prompts):
            try:
                texts.append(checked_ids(request.prompt_tokens(prompt), 0, self._network))
            except (TypeError, ValueError) as error:
                kind = ValueError if isinstance(error, UnicodeError) else type(error)
                raise kind(f"prompt {number}: {error}") from None
        _ = request.constraints  # refuses the model's settings before any work
        return self._together(request, texts)

    def _together(self, request: Request, texts: list[list[int]]) -> list[str]:
        """Step the texts that are running. As one ends, the next that waits takes its place."""
        network = self._network
        pieces: list[list[str]] = [[] for _ in texts]
        replies = ((number, Reply(request, tokens)) for number, tokens in enumerate(texts))
        waiting = (
            (n, reply, State(network.layout)) for n, reply in replies if not reply.finish_reason
        )
        running = list(islice(waiting, _MOST_TEXTS))
        while running:
            running = [(n, reply, state_for(len(texts[n]), s, network)) for n, reply, s in running]
            feeds = [Feed(state, np.array(texts[n][state.length :])) for n, _, state in running]
            for (number, reply, _), logits in zip(running, network.step(feeds), strict=True):
                pieces[number].append(reply.advance(logits[0]))
            running = [(n, reply, state) for n, reply, state in running if not reply.finish_reason]
            running += islice(waiting, _MOST_TEXTS - len(running))
        return list(map("".join, pieces))

    def tokenize(self, text: str) -> list[int]:
        return self.text.tokenize(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.text.detokenize(ids)

    def close(self) -> None:
        """Stop reading ahead and release the expert cache. Don't use the contexts afterwards."""
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        network = self._network
        return f"<Decoder '{network.label}': {network.spec.family}, {self._model.dtype}>"

    def _check_pageable(self, label: str, experts: int) -> None:
        if not experts:
            raise FormatError(f"{label}: the model has no experts; run it without an expert budget")
        if (self._model._container.index.records["expert_layer"] == UNSET).all():
            raise unmarked_experts(label)
