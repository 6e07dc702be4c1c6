"""One text's progress through a Decoder."""

import operator
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from ..loader.packed import Floats
from ..loader.state import save_state, state_size
from .network import Feed
from .sampling import Constraints, Sampler
from .saving import describe_context, resume_context
from .state import State
from .text import UntilStop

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
        if state is not None:
            self._tokens = resume_context(state, decoder._model, self._network, self._state)

    @property
    def tokens(self) -> list[int]:
        """A copy of every id that was fed or generated."""
        return self._tokens.copy()

    def feed(self, ids: npt.ArrayLike, *, all_logits: bool = False) -> Floats:
        """Read tokens, and give the logits that follow the last: (vocabulary,).

        With `all_logits`, give those that follow each: (len(ids), vocabulary).
        """
        with self._alone():
            new = self._checked(ids, len(self._tokens))
            logits = self._read(new, len(new) if all_logits else 1)
            return logits if all_logits else logits[0]

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Continue plain text, or answer chat messages, and yield the text as it comes.

        It ends at one of the model's stop tokens or stop strings, after `max_tokens`, or when the
        context is full. Temperature 0 takes the likeliest token that the model's generation
        settings allow. A chat replaces what the context holds, and only what is new is read.
        """
        if operator.index(max_tokens) < 0:
            raise ValueError(f"max_tokens must be at least 0, not {max_tokens}")
        text, network = self._decoder.text, self._network
        sampler = Sampler(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            settings=text.generation_settings,
            label=network.label,
        )
        is_chat = not isinstance(prompt, str)
        start = 0 if is_chat else len(self._tokens)
        ids = text.prompt_tokens(prompt, network.context_length, first=not start)
        edits = None if is_chat else self._edits
        constraints = self._decoder._constraints
        return self._stream(self._checked(ids, start), edits, constraints, sampler, max_tokens)

    def state_size(self) -> int:
        """Return the exact number of bytes that `save` would write, without reading the state."""
        with self._alone():
            arrays, metadata = describe_context(self._tokens, self._state, self._network)
            return state_size(arrays, metadata=metadata)

    def save(self, target: "Place") -> int:
        """Write the context to the front of a buffer, or atomically to a path; give its size."""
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
        return other

    def __deepcopy__(self, memo: object) -> "Context":
        return self.__copy__()

    def _stream(
        self,
        prompt: list[int],
        edits: int | None,
        constraints: Constraints,
        sampler: Sampler,
        max_tokens: int,
    ) -> Iterator[str]:
        """`edits` is the count at which a text that continues the context was given."""
        with self._alone(edits):
            is_chat = edits is None
            prompt = self._keep_common_prefix(prompt) if is_chat else prompt
            logits, edits = self._read(prompt, 1, marked=is_chat)[0], self._edits
        text = self._decoder.text
        stream, shown = text.stream(self._tokens), UntilStop(text.stop_strings)
        most = min(max_tokens, self._network.context_length - len(self._tokens))
        for count in range(most):
            with self._alone(edits):
                logits = self._read([], 1)[0] if count else logits
                scores = constraints.apply(logits, self._tokens, count, is_last=count + 1 == most)
                self._tokens.append(token := sampler.pick(scores))
                edits = self._edits = self._edits + 1
            if token in text.stop_tokens:
                break
            if piece := shown.add(stream.add(token)):
                yield piece
            if shown.stopped:
                break
        if rest := shown.add(stream.finish(), is_last=True):
            yield rest

    def _keep_common_prefix(self, chat: list[int]) -> list[int]:
        """Forget what the chat does not start with, and return the rest: one token or more."""
        pairs = enumerate(zip(self._tokens, chat[:-1], strict=False))
        shorter = min(len(self._tokens), len(chat) - 1)
        kept = next((at for at, (old, new) in pairs if old != new), shorter)
        self._edits += 1
        self._state.rewind(kept)
        del self._tokens[kept:]
        return chat[kept:]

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

    def _checked(self, ids: npt.ArrayLike, start: int) -> list[int]:
        array, network = np.asarray(ids), self._network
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
                f"{len(values)} tokens after {start} exceed the model's context length "
                f"of {network.context_length}; shorten the text or start a new context"
            )
        return values

    def _read(self, new: list[int], wanted: int, *, marked: bool = False) -> Floats:
        """Add tokens, bring the state up to date, and return the last `wanted` rows of logits."""
        network, before, known = self._network, self._state, len(self._tokens)
        state, long = before, known + len(new) > network.short_length
        if long != state.long:  # LongRoPE needs all of the keys under its other frequencies
            state = State(network.layout)
            state.long = long
        try:
            unread = np.array(self._tokens[state.length :] + new, np.int64)
            if marked and network.layout.forgets:
                early, unread = np.split(unread, [max(len(unread) - _MARK_BEFORE_END, 0)])
                network.step([Feed(state, early, 0)])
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
