"""Between text and a model's tokens: tokenising, chat templates and streaming output."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ..format.errors import FormatError, listed
from ..format.lazy import cached_property, once_property
from ..models.generation import generation_settings

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

    from ..models.tokenizers.chat_template import ChatTemplate
    from ..models.tokenizers.loading import ModelTokenizer

Messages = Sequence[Mapping[str, Any]]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes
_ID_LIMIT = 1 << 32  # the tokenizers library's ids are u32
# Tokenising takes about 200 bytes a character, so a long text is first looked at in parts.
_PART_CHARACTERS = 1 << 15
_CHARACTERS_A_TOKEN = 6  # a little over the usual
_TOKENS_NEAR_A_CUT = 128  # those that may change if a text is cut: a whole word of WordPiece's


class Text:
    """A model's tokenizer and generation settings. Nothing is read or imported until it is used.

    Any number of threads may share one.
    """

    def __init__(
        self,
        assets: Mapping[str, bytes],
        metadata: Mapping[str, Any],
        label: object,
        *,
        lowercases: bool = False,
    ) -> None:
        self._lowercases = lowercases
        self._assets, self._metadata, self._label = assets, metadata, label

    @once_property
    def _own(self) -> "ModelTokenizer":
        from ..models.tokenizers.loading import ModelTokenizer

        return ModelTokenizer(
            self._assets, self._metadata, self._label, lowercases=self._lowercases
        )

    @property
    def has_tokenizer(self) -> bool:
        return self._own.exists

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._own.tokenizer

    @cached_property
    def generation_settings(self) -> Mapping[str, Any]:
        return generation_settings(self._assets, self._metadata, self._label)

    @cached_property
    def stop_strings(self) -> list[str]:
        return stop_strings(self.generation_settings, self._label)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """A stop string that is a special token counts too, since those never reach the text."""
        spelled = (self.tokenize(text, add_special_tokens=False) for text in self.stop_strings)
        special = (ids for ids in spelled if not self.detokenize(ids, skip_special_tokens=True))
        return self._own.stop_tokens | {ids[0] for ids in special if len(ids) == 1}

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._encode(text, add_special_tokens).ids)

    def truncated_tokens(self, text: str, max_length: int, side: str = "right") -> list[int]:
        """Cut a text at one side so that, with its special tokens, it has at most `max_length`."""
        room = max(0, max_length - self.tokenizer.num_special_tokens_to_add(False))
        characters = (room + _TOKENS_NEAR_A_CUT) * _CHARACTERS_A_TOKEN
        while True:
            part = text[:characters] if side == "right" else text[-characters:]
            encoding = self._encode(part, add_special_tokens=False)
            if len(part) == len(text) or len(encoding) >= room + _TOKENS_NEAR_A_CUT:
                break
            characters *= 2
        # The library's own truncation is a setting that all threads would share.
        encoding.truncate(room, direction=side)
        return list(self.tokenizer.post_process(encoding).ids)

    def _encode(self, text: str, add_special_tokens: bool) -> "Encoding":
        if not isinstance(text, str):
            raise TypeError(f"expected a str, not {type(text).__name__}")
        text.encode()  # explains a lone surrogate, which the library calls a wrong type
        tokenizer = self._own.tokenizer_for(text)
        try:
            return tokenizer.encode(text, add_special_tokens=add_special_tokens)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # the library raises plain Exception, and panics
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

    @once_property
    def _template(self) -> "ChatTemplate":
        from ..models.tokenizers.chat_template import ChatTemplate

        templates = self._own.chat_templates
        if "default" not in templates:
            others = f" called default, only {listed(templates)}" * bool(templates)
            raise FormatError(
                f"{self._label}: it has no chat template{others}; give the prompt as plain text, "
                "or convert the model with --chat-template"
            )
        return ChatTemplate(templates["default"], self._label)

    def render_chat(self, messages: Messages, *, add_generation_prompt: bool = True) -> str:
        template, own = self._template, self._own
        return template.render(
            messages,
            own.guarded_tokens,
            **own.named_tokens,
            add_generation_prompt=add_generation_prompt,
        )

    def prompt_tokens(self, prompt: str | Messages, limit: int, *, first: bool = True) -> list[int]:
        """Return a prompt's tokens, but refuse at once one that has far more than `limit`.

        A string gets a BOS token only if it is the `first` text of its context.
        """
        if not isinstance(prompt, Iterable):
            raise TypeError(f"a prompt is a str or a list of messages, not {type(prompt).__name__}")
        text = prompt if isinstance(prompt, str) else self.render_chat(prompt)
        check_not_far_past(limit, text, lambda part: len(self._encode(part, False)))
        # A template writes the special tokens itself.
        return self.tokenize(text, add_special_tokens=first and isinstance(prompt, str))

    def stream(self, before: Sequence[int] = ()) -> "TextStream":
        return TextStream(partial(self._own.decode, skip_special_tokens=True), before)


def check_not_far_past(limit: int, text: str, count_tokens: Callable[[str], int]) -> None:
    if len(text) <= max(limit, _PART_CHARACTERS):
        return
    tokens = 0
    for start in range(0, len(text), _PART_CHARACTERS):
        tokens += count_tokens(text[start : start + _PART_CHARACTERS]) - _TOKENS_NEAR_A_CUT
        if tokens > limit:
            raise ValueError(
                f"the prompt's {len(text):,} characters exceed the model's context length of "
                f"{limit} tokens; shorten the text"
            )


def stop_strings(settings: Mapping[str, Any], label: object) -> list[str]:
    stated = settings.get("stop_strings", [])
    strings = [stated] if isinstance(stated, str) else stated
    if not isinstance(strings, list) or not all(isinstance(text, str) for text in strings):
        raise FormatError(f"{label}: its stop_strings are not texts; mend generation_config.json")
    return list(filter(None, strings))


class UntilStop:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.stopped = False

    def add(self, piece: str, *, is_last: bool = False) -> str:
        if self.stopped:
            return ""
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        begun = (at for at in range(len(text)) for s in self._stops if s.startswith(text[at:]))
        end = len(text) if is_last else next(begun, len(text))
        self._held = text[end:]
        return text[:end]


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
        """Return what is held back, with U+FFFD for a character that was never completed."""
        lead, whole = self._decode(self._lead), self._decode(self._lead + self._held)
        # With SentencePiece, a byte that is not UTF-8 spoils the bytes before it too.
        return whole[len(lead) :] if whole.startswith(lead) else self._decode(self._held)
