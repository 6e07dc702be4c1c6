"""Between text and a model's tokens: tokenising, chat templates and streaming output."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ..format.errors import FormatError
from ..format.extras import needs_extra
from ..format.wording import listed

if TYPE_CHECKING:
    from jinja2 import Template
    from tokenizers import Encoding, Tokenizer

    from ..models.tokenizers.loading import ModelTokenizer

Messages = Sequence[Mapping[str, Any]]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes
_ID_LIMIT = 1 << 32  # the tokenizers library's ids are u32


class Text:
    """A model's tokenizer and generation settings. Nothing is read or imported until it is used.

    Any number of threads may share one.
    """

    def __init__(
        self, assets: Mapping[str, bytes], metadata: Mapping[str, Any], label: object
    ) -> None:
        self._assets, self._metadata, self._label = assets, metadata, label

    @cached_property
    def _own(self) -> "ModelTokenizer":
        from ..models.tokenizers.loading import ModelTokenizer

        return ModelTokenizer(self._assets, self._metadata, self._label)

    @property
    def has_tokenizer(self) -> bool:
        return self._own.exists

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._own.tokenizer

    @property
    def stop_tokens(self) -> frozenset[int]:
        return self._own.stop_tokens

    @property
    def generation_settings(self) -> Mapping[str, Any]:
        """Older models keep them in config.json, and GGUF in keys of its own."""
        from_gguf = {"repetition_penalty": self._metadata.get("general.sampling.penalty_repeat")}
        return {**from_gguf, **(self._own.files.generation_config or self._own.files.config)}

    @property
    def repetition_penalty(self) -> float:
        penalty = self.generation_settings.get("repetition_penalty")
        if penalty is None:
            return 1.0
        if type(penalty) not in (int, float) or not 0 < penalty < math.inf:
            raise FormatError(
                f"{self._label}: its repetition_penalty is {penalty!r:.40}, not a number above 0; "
                "mend generation_config.json"
            )
        return float(penalty)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._encode(text, add_special_tokens).ids)

    def tokenize_batch(self, texts: Iterable[str], max_length: int) -> list[list[int]]:
        """Cut each text so that, with its special tokens, it has at most `max_length`."""
        room = max(0, max_length - self.tokenizer.num_special_tokens_to_add(False))
        # The library's own truncation is a setting that all threads would share.
        encodings = [self._encode(text, add_special_tokens=False) for text in texts]
        for encoding in encodings:
            encoding.truncate(room)
        return [self.tokenizer.post_process(encoding).ids for encoding in encodings]

    def _encode(self, text: str, add_special_tokens: bool) -> "Encoding":
        if not isinstance(text, str):
            raise TypeError(f"expected a str, not {type(text).__name__}")
        text.encode()  # explains a lone surrogate, which the library calls a wrong type
        tokenizer = self._own.tokenizer_for(text)
        try:
            return tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:  # the library has no narrower class
            raise FormatError(f"{self._label}: its tokenizer fails: {error!s:.200}") from None

    def detokenize(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """Ids that only pad the embedding give no text."""
        numbers = list(map(operator.index, ids))
        if wrong := [number for number in numbers if not 0 <= number < _ID_LIMIT]:
            raise ValueError(f"token id {wrong[0]} is out of range")
        return self._own.decode(numbers, skip_special_tokens=skip_special_tokens)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._own.chat_templates)

    @cached_property
    def _template(self) -> "Template":
        with needs_extra("text"):
            from .chat import compile_template

        return compile_template(self._own.chat_templates["default"])

    def render_chat(self, messages: Messages, *, add_generation_prompt: bool = True) -> str:
        if not messages or not all(isinstance(message, Mapping) for message in messages):
            raise ValueError('a chat is a list of messages, such as {"role": …, "content": …}')
        templates, named = self._own.chat_templates, self._own.named_tokens
        if "default" not in templates:
            others = f" called default, only {listed(templates)}" * bool(templates)
            raise FormatError(
                f"{self._label}: it has no chat template{others}; give the prompt as plain text, "
                "or convert the model with --chat-template"
            )
        try:
            return self._template.render(
                named,
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
            )
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise FormatError(
                f"{self._label}: cannot use its chat template "
                f"({type(error).__name__}: {error!s:.300})"
            ) from None

    def prompt_tokens(self, prompt: str | Messages, *, before: Sequence[int] = ()) -> list[int]:
        """Give the tokens to feed after `before`. Only the start of a context gets a BOS token."""
        if isinstance(prompt, str):
            return self.tokenize(prompt, add_special_tokens=not len(before))
        if not isinstance(prompt, Iterable):
            raise TypeError(f"a prompt is a str or a list of messages, not {type(prompt).__name__}")
        chat = self.render_chat(list(prompt))  # the template writes the special tokens itself
        tokens = self.tokenize(chat, add_special_tokens=False)
        if len(before) and (rest := self._unread(chat, tokens, list(before))):
            return rest
        # Where BOS is also the token that starts each turn, it is not one that `tokenize` adds.
        start = self.tokenize("")[:1] if len(before) else []
        return tokens[len(start) :] if tokens[:1] == start else tokens

    def _unread(self, chat: str, tokens: list[int], before: list[int]) -> list[int]:
        """If a chat starts with what was read before, give the tokens of the rest."""
        if tokens[: len(before)] == before:
            return tokens[len(before) :]
        read = self.detokenize(before)  # a model may split its answer unlike the tokenizer
        rest = chat[len(read) :] if read and chat.startswith(read) else ""
        return self.tokenize(rest, add_special_tokens=False)

    def stream(self, before: Sequence[int] = ()) -> "TextStream":
        return TextStream(partial(self._own.decode, skip_special_tokens=True), before)


class TextStream:
    """Turns tokens into text one at a time, in whole characters and without special tokens."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        self._held: list[int] = []  # tokens that have given no text yet
        # Decoders drop the space that starts a text, so they must see that some came before.
        self._lead: list[int] = []
        for token in map(int, reversed(before)):
            if (text := decode([token])) and _INCOMPLETE not in text:
                self._lead = [token]
                break

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self.finish()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._lead, self._held = self._held, []
        return text

    def finish(self) -> str:
        """Give what is held back, with U+FFFD for a character that was never completed."""
        lead, whole = self._decode(self._lead), self._decode(self._lead + self._held)
        # With SentencePiece, a byte that is not UTF-8 spoils the bytes before it too.
        return whole[len(lead) :] if whole.startswith(lead) else self._decode(self._held)
