"""A generation apart from the network: its checked options, its choice of tokens, and its text."""

import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..format.lazy import cached_property
from ..loader.packed import Floats
from .sampling import Constraints, Sampler, check_penalty
from .text import Messages, Tools, checked_stops

if TYPE_CHECKING:
    from .decoder import Decoder

# Gets every token so far and the scores, (vocabulary,), which it may change. Returns the scores.
Processor = Callable[[list[int], Floats], Any]
FinishReason = Literal["stop", "length"]


class Request:
    """The options of `generate`, checked. Any number of replies may share one."""

    def __init__(
        self,
        decoder: "Decoder",
        *,
        max_tokens: int,
        stop: str | Iterable[str] | None,
        repetition_penalty: float | None,
        tools: Tools | None,
        template_arguments: Mapping[str, Any] | None,
        logits_processor: Processor | Sequence[Processor] | None,
        **drawing: Any,
    ) -> None:
        if operator.index(max_tokens) < 0:
            raise ValueError(f"max_tokens must be at least 0, not {max_tokens}")
        self.decoder, self.max_tokens, self.tools = decoder, max_tokens, tools
        self._arguments, self._penalty = template_arguments, check_penalty(repetition_penalty)
        self.stops, self.processors = checked_stops(stop), _checked_processors(logits_processor)
        settings, label = decoder.text.generation_settings, decoder._network.label
        self.new_sampler = partial(Sampler, **drawing, settings=settings, label=label)
        self.new_sampler()  # checks its options

    def prompt_tokens(self, prompt: str | Messages, *, first: bool = True) -> list[int]:
        text, limit = self.decoder.text, self.decoder.context_length
        return text.prompt_tokens(
            prompt, limit, first=first, tools=self.tools, arguments=self._arguments
        )

    @cached_property
    def constraints(self) -> Constraints:
        own = self.decoder._constraints
        return own if self._penalty is None else own.with_penalty(self._penalty)


class Reply:
    """Continues `tokens`, which it adds to. `finish_reason` is None until it has ended."""

    def __init__(self, request: Request, tokens: list[int]) -> None:
        text, room = request.decoder.text, request.decoder.context_length - len(tokens)
        self._request, self._sampler = request, request.new_sampler()
        self._stream = text.stream(tokens, request.stops, has_tools=bool(request.tools))
        self._most = min(request.max_tokens, room)
        self._tokens = tokens
        self.count = 0  # of new tokens
        self.finish_reason: FinishReason | None = None if self._most else "length"

    def advance(self, logits: Floats) -> str:
        """Choose the token that follows, and return the text that can now be shown."""
        request, count = self._request, self.count
        is_last = count + 1 == self._most
        scores = request.constraints.apply(logits, self._tokens, count, is_last=is_last)
        for processor in request.processors:
            scores = _checked_scores(processor(self._tokens.copy(), scores), logits)
        token = self._sampler.pick(scores)
        self.count += 1
        self._tokens.append(token)
        piece = self._stream.add(token, is_last=is_last)
        if self._stream.stopped or is_last:
            self.finish_reason = "stop" if self._stream.stopped else "length"
        return piece


def _checked_processors(given: Processor | Sequence[Processor] | None) -> list[Processor]:
    if given is None:
        return []
    processors: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(map(callable, processors)):
        raise TypeError(
            "logits_processor must be a function of tokens and scores, or a list of them"
        )
    return [partial(_in_torch, each) if _is_transformers(each) else each for each in processors]


def _is_transformers(processor: object) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(processor).__mro__)


def _in_torch(processor: Callable[[Any, Any], Any], tokens: list[int], scores: Floats) -> Any:
    """transformers' processors take a batch of tensors. Whoever has one has imported torch."""
    torch = sys.modules["torch"]
    return processor(torch.tensor([tokens]), torch.from_numpy(scores[None]))[0].numpy()


def _checked_scores(returned: Any, logits: Floats) -> Floats:
    if (shape := np.shape(returned)) != logits.shape:
        found = "None" if returned is None else f"the shape {shape}"
        raise ValueError(
            f"logits_processor must return scores of shape {logits.shape}, not {found}"
        )
    scores = np.array(returned, np.float32)
    if not np.isfinite(scores.max()):  # the maximum is NaN if any score is
        raise ValueError("logits_processor banned every token, or returned NaN or infinity")
    return scores
