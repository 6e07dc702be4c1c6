"""Between text and a model's tokens: tokenising, chat templates and streaming output."""

import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..format.errors import FormatError, listed
from ..format.lazy import cached_property, once_property
from ..models.generation import generation_settings

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

    from ..models.tokenizers.chat_template import ChatTemplate
    from ..models.tokenizers.loading import ModelTokenizer

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]  # each a JSON schema

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # how part of a character decodes
_ID_LIMIT = 1 << 32  # the tokenizers library's ids are u32
# Tokenising takes about 200 bytes a character, so a long text is first looked at in parts.
_PART_CHARACTERS = 1 << 15
_CHARACTERS_A_TOKEN = 6  # a little over the usual
_TOKENS_NEAR_A_CUT = 128  # those that may change if a text is cut: a whole word of WordPiece's
# Special tokens that set a reply's reasoning or its tool calls apart from its answer.
_MARKER = re.compile(r'(?i)think|channel|tool_call|^<\|(start|message|constrain|end|eom|")\|>$')
# Arguments of transformers' apply_chat_template that are no variables of a template.
_NOT_VARIABLES = ("messages", "tools", "chat_template", "continue_final_message")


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
        self._compiled: dict[str, ChatTemplate] = {}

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
        skipped = self._own.special_tokens if skip_special_tokens else ()
        return self._own.decode([number for number in numbers if number not in skipped])

    @property
    def has_chat_template(self) -> bool:
        return bool(self._own.chat_templates)

    def _template(self, has_tools: bool) -> "ChatTemplate":
        from ..models.tokenizers.chat_template import ChatTemplate

        templates = self._own.chat_templates
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
        if name not in templates:
            others = f" called default, only {listed(templates)}" * bool(templates)
            raise FormatError(
                f"{self._label}: it has no chat template{others}; give the prompt as plain text, "
                "or convert the model with --chat-template"
            )
        if name not in self._compiled:
            self._compiled[name] = ChatTemplate(templates[name], self._label)
        return self._compiled[name]

    def render_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        template, own = self._template(tools is not None), self._own
        variables = own.named_tokens | chat_variables(tools, arguments)
        return template.render(messages, own.guarded_tokens, **variables)

    def prompt_tokens(
        self,
        prompt: str | Messages,
        limit: int,
        *,
        first: bool = True,
        tools: Tools | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Return a prompt's tokens, but refuse at once one that has far more than `limit`.

        A string gets a BOS token only if it is the `first` text of its context.
        """
        if not isinstance(prompt, Iterable):
            raise TypeError(f"a prompt is a str or a list of messages, not {type(prompt).__name__}")
        if not isinstance(prompt, str):
            text = self.render_chat(prompt, tools=tools, arguments=arguments)
        elif tools or arguments:
            raise ValueError(
                "tools and template_arguments go to the chat template, so they need a list of "
                "messages and not plain text"
            )
        else:
            text = prompt
        check_not_far_past(limit, text, lambda part: len(self._encode(part, False)))
        # A template writes the special tokens itself.
        return self.tokenize(text, add_special_tokens=first and isinstance(prompt, str))

    def stream(
        self, before: Sequence[int] = (), stops: Sequence[str] = (), *, has_tools: bool = False
    ) -> "TextStream":
        """Return a stream for what follows `before`, which also ends at the model's own stops."""
        stops = [*self.stop_strings, *stops]
        special = self._own.special_tokens
        hidden = hidden_tokens(special, stops, has_tools=has_tools)
        return TextStream(self._own.decode, before, hidden, self.stop_tokens, stops)


def chat_variables(tools: Tools | None, arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check what a caller has for a chat template, besides the messages."""
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
    ):
        raise TypeError(
            'tools must be a list of JSON schemas, such as {"type": "function", "function": …}'
        )
    arguments = {} if arguments is None else arguments
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise TypeError("template_arguments must be a dict from names to values")
    for key in filter(arguments.__contains__, _NOT_VARIABLES):
        remedy = "pass them as tools" if key == "tools" else "leave it out"
        raise ValueError(f"template_arguments cannot set '{key}'; {remedy}")
    return {"add_generation_prompt": True, **arguments, "tools": tools}


def hidden_tokens(special: Mapping[int, str], stops: Sequence[str], *, has_tools: bool) -> set[int]:
    """Return the special tokens that a reply's text leaves out.

    Models mark their tool calls in many ways, so with tools every one is shown.
    """
    return {
        number
        for number, text in special.items()
        if not (has_tools or _MARKER.search(text) or any(text in stop for stop in stops))
    }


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


def checked_stops(stop: str | Iterable[str] | None) -> list[str]:
    """Return a caller's stop strings: one, several or none."""
    if stop is None:
        return []
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if wrong := [type(text).__name__ for text in stops if not isinstance(text, str)]:
        raise TypeError(f"stop must be a str or a list of them, not {wrong[0]}")
    if "" in stops:
        raise ValueError("a stop string is empty, so it would end every text at once; leave it out")
    return stops


class TextStream:
    """Turns a reply's tokens into text one at a time, in whole characters, up to its first stop.

    It holds back what may be the start of a stop string. `hidden` tokens give no text.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        before: Sequence[int] = (),
        hidden: Collection[int] = (),
        stop_tokens: Collection[int] = (),
        stops: Sequence[str] = (),
    ) -> None:
        self._decode, self._hidden = decode, hidden
        self._stop_tokens, self._stops = stop_tokens, stops
        self._undecoded: list[int] = []  # tokens that have given no text yet
        self._unshown = ""
        self.stopped = False
        # Decoders drop the space that starts a text, so they must see that some came before.
        self._lead: list[int] = []
        for token in map(int, reversed(before)):
            if token not in hidden and (text := decode([token])) and _INCOMPLETE not in text:
                self._lead = [token]
                break

    def add(self, token: int, *, is_last: bool = False) -> str:
        """Return the text that can now be shown. An end lets out all that was held back."""
        self.stopped = token in self._stop_tokens
        if not self.stopped and token not in self._hidden:
            self._undecoded.append(token)
        is_last = is_last or self.stopped
        new = self._decoded()
        text = self._unshown + new
        certain = text if is_last else text.rstrip(_INCOMPLETE)
        if found := [at for stop in self._stops if (at := certain.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        if is_last:
            return text
        if not new or new.endswith(_INCOMPLETE):
            return ""
        self._lead, self._undecoded = self._undecoded, []
        begun = (at for at in range(len(text)) for s in self._stops if s.startswith(text[at:]))
        end = next(begun, len(text))
        self._unshown = text[end:]
        return text[:end]

    def _decoded(self) -> str:
        """Return the new tokens' text, with U+FFFD for a character that is not complete."""
        lead, whole = self._decode(self._lead), self._decode(self._lead + self._undecoded)
        # With SentencePiece, a byte that is not UTF-8 spoils the bytes before it too.
        return whole[len(lead) :] if whole.startswith(lead) else self._decode(self._undecoded)
