"""One text's progress through a Decoder."""

import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from ..loader.packed import Floats
from ..loader.state import save_state, state_size
from .network import Feed, Network
from .replies import FinishReason, Processor, Reply, Request
from .sampling import log_probability
from .saving import describe_context, resume_context
from .state import State
from .text import Messages, Tools

if TYPE_CHECKING:
    from ..loader.state import Place
    from .decoder import Decoder

# A template may rewrite the end of a chat when the next turn is added, so the state is marked this
# many tokens before the end.
_MARK_BEFORE_END = 16


class Context:
    """The tokens read so far, with what the model remembers of them. `Decoder.context` makes one.

    It serves one thread at a time. A `feed` that raises, even for Ctrl-C, leaves it as it was.
    """

    def __init__(self, decoder: "Decoder", state: "Place | None" = None) -> None:
        self._decoder, self._network = decoder, decoder._network
        self._busy: dict[int, threading.Lock] = {}  # by process id
        self._edits = 0  # counts the changes to the tokens
        # The state may stand for fewer tokens than these. The next call reads the rest.
        self._tokens: list[int] = []
        self._state = State(self._network.layout)
        self._finish_reason: FinishReason | None = None
        self._logprobs: list[float] = []
        if state is not None:
            self._tokens = resume_context(state, decoder._model, self._network, self._state)

    @property
    def tokens(self) -> list[int]:
        """A copy of every id that was fed or generated."""
        return self._tokens.copy()

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the last generation ended, "stop" or "length". None if it has not."""
        return self._finish_reason

    @property
    def logprobs(self) -> list[float]:
        """The natural log of the model's own probability for each token of the last generation."""
        return self._logprobs.copy()

    def feed(self, ids: npt.ArrayLike, *, all_logits: bool = False) -> Floats:
        """Read tokens, and return the logits that follow the last: (vocabulary,).

        With `all_logits`, return those that follow each: (len(ids), vocabulary).
        """
        with self._alone():
            new = checked_ids(ids, len(self._tokens), self._network)
            logits = self._read(new, len(new) if all_logits else 1)
            return logits if all_logits else logits[0]

    def generate(
        self,
        prompt: str | Messages,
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
    ) -> Iterator[str]:
        """Continue plain text, or answer chat messages, and yield the text as it comes.

        It ends at a stop token, before a stop string, after `max_tokens`, or when the context is
        full. Temperature 0 takes the likeliest token that the settings allow. The model's own
        settings stand in for those that are None. A chat replaces what the context holds, and only
        what is new is read. An empty string goes on from the tokens that are there.
        """
        request = Request(
            self._decoder,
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
        is_chat = not isinstance(prompt, str)
        start = 0 if is_chat else len(self._tokens)
        ids = request.prompt_tokens(prompt, first=not start)
        if ids or not start:
            checked_ids(ids, start, self._network)
        _ = request.constraints  # refuses the model's settings now, and not at the first piece
        return self._stream(ids, None if is_chat else self._edits, request)

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. What follows is as if the rest had never been."""
        with self._alone():
            if not 0 <= operator.index(length) <= len(self._tokens):
                raise ValueError(
                    f"cannot rewind to {length}: the length must be from 0 to the context's "
                    f"{len(self._tokens)} tokens"
                )
            if length < len(self._tokens):
                self._cut(operator.index(length))

    def state_size(self) -> int:
        """Return the exact number of bytes that `save` would write, without reading the state."""
        with self._alone():
            arrays, metadata = describe_context(self._tokens, self._state, self._network)
            return state_size(arrays, metadata=metadata)

    def save(self, target: "Place") -> int:
        """Write the context to the front of a buffer, or atomically to a path; return its size."""
        with self._alone():
            arrays, metadata = describe_context(self._tokens, self._state, self._network)
            return save_state(arrays, target, model=self._decoder._model, metadata=metadata)

    def __repr__(self) -> str:
        return f"<Context of {len(self._tokens)} tokens>"

    def __copy__(self) -> "Context":
        """Return a context that goes its own way."""
        other = Context(self._decoder)
        with self._alone():
            other._tokens, other._state = self._tokens.copy(), self._state.fork()
            other._finish_reason, other._logprobs = self._finish_reason, self.logprobs
        return other

    def __deepcopy__(self, memo: object) -> "Context":
        return self.__copy__()

    def _stream(self, prompt: list[int], edits: int | None, request: Request) -> Iterator[str]:
        """`edits` is the count at which a text that continues the context was given."""
        with self._alone(edits):
            if edits is None:
                prompt = self._keep_common_prefix(prompt)
                mark = len(self._tokens) + len(prompt) - _MARK_BEFORE_END
            else:  # a caller that asks several things about one text rewinds to here
                mark = len(self._tokens) - (not prompt)
            logits, edits = self._read(prompt, 1, mark)[0], self._edits
            reply = Reply(request, self._tokens)
            self._finish_reason, self._logprobs = reply.finish_reason, []
        while not reply.finish_reason:
            with self._alone(edits):
                edits = self._edits = self._edits + 1
                logits = self._read([], 1)[0] if reply.count else logits
                piece = reply.advance(logits)
                self._logprobs.append(log_probability(logits, self._tokens[-1]))
                self._finish_reason = reply.finish_reason
            if piece:
                yield piece

    def _keep_common_prefix(self, chat: list[int]) -> list[int]:
        """Forget what the chat does not start with, and return the rest: one token or more."""
        pairs = enumerate(zip(self._tokens, chat[:-1], strict=False))
        shorter = min(len(self._tokens), len(chat) - 1)
        kept = next((at for at, (old, new) in pairs if old != new), shorter)
        self._cut(kept)
        return chat[kept:]

    def _cut(self, length: int) -> None:
        self._edits += 1
        self._state.rewind(length)
        del self._tokens[length:]

    @contextmanager
    def _alone(self, edits: int | None = None) -> Iterator[None]:
        """Keep other threads out. With `edits`, the tokens must not have changed since then."""
        # The child of a fork has a lock of its own, and lacks the thread that may have been here.
        busy = self._busy.setdefault(os.getpid(), threading.Lock())
        if busy.locked():
            raise RuntimeError("this context is in use; give each thread a context of its own")
        with busy:
            if edits not in (None, self._edits):
                raise RuntimeError(
                    "the context read other tokens while this text was being generated; "
                    "call generate again to go on from them"
                )
            self._state.rewind(len(self._tokens))  # after a call that raised
            yield

    def _read(self, new: list[int], wanted: int, mark: int | None = None) -> Floats:
        """Add tokens, bring the state up to date, and return the last `wanted` rows of logits.

        The state is marked on the way, after `mark` tokens.
        """
        network, before, known = self._network, self._state, len(self._tokens)
        before.rewind(
            known + len(new) - wanted
        )  # logits are not kept, so a token may be read again
        state = state_for(known + len(new), before, network)
        if (
            mark is None and new and state.length < known - 1
        ):  # no mark was here, so leave one for next time
            mark = known
        try:
            unread = np.array(self._tokens[state.length :] + new, np.int64)
            if mark is not None and network.layout.forgets:
                early, unread = np.split(unread, [max(mark - state.length, 0)])
                network.step([Feed(state, early, 0)])
                if state.length:
                    state.mark()
            (logits,) = network.step([Feed(state, unread, wanted)])
            self._state = state
            self._tokens += new
            self._edits += bool(new)
        except BaseException:
            del self._tokens[known:]
            self._state = before
            raise
        return logits


def state_for(length: int, state: State, network: Network) -> State:
    """Return the state itself, or an empty one if LongRoPE needs other keys for `length` tokens."""
    if (long := length > network.short_length) != state.long:
        state = State(network.layout)
        state.long = long
    return state


def checked_ids(ids: npt.ArrayLike, start: int, network: Network) -> list[int]:
    """Refuse ids that cannot follow `start` others."""
    array = np.asarray(ids)
    if array.ndim != 1:
        raise ValueError(f"ids must be a sequence of token ids, not of shape {array.shape}")
    if not len(array):
        raise ValueError("there are no tokens to feed; give at least one")
    values: list[int] = array.tolist()
    if array.dtype.kind not in "iu" and any(type(value) is not int for value in values):
        raise TypeError(f"ids must be integers, not {array.dtype}")
    size = network.spec.vocabulary
    if not 0 <= min(values) <= max(values) < size:
        stray = next(value for value in values if not 0 <= value < size)
        raise ValueError(f"token id {stray} is out of range: the vocabulary has {size}")
    if start + len(values) > network.context_length:
        raise ValueError(
            f"{len(values)} tokens{f' after {start}' * bool(start)} exceed the model's context "
            f"length of {network.context_length}; shorten the text"
            + " or start a new context"
            * bool(start)
        )
    return values
