"""One record of a tokenizer, whichever file it came from and whichever it goes to."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from ...format.errors import FormatError
from ..values import raising_if_malformed

Json = dict[str, Any]

# Kinds of token, numbered alike by SentencePiece and GGUF.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ADDED_KINDS = (UNKNOWN, CONTROL, USER_DEFINED)  # found in the raw text, before it is split
MATCHING_RULES = ("lstrip", "rstrip", "single_word", "normalized")  # of added tokens
SPACE = "▁"  # as SentencePiece writes it
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
CONTINUATION = "##"  # starts a WordPiece token that continues a word
OTHER_CONVERTER = "use llama.cpp's own converter, or export to another format"
MAX_VOCABULARY = 1 << 22
# Models often leave these out of their stop tokens, and llama.cpp stops at them by name.
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>")
TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>")
CODE_LLAMA_END = f"{SPACE}<EOT>"  # ends an infilled passage
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_SPELLING = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}
_MAX_TOKEN_LENGTH = 1024  # finding a token's splits takes the square of this


class Algorithm(Enum):
    """The values are those of GGUF's `tokenizer.ggml.model`."""

    BYTE_LEVEL = "gpt2"
    SENTENCEPIECE = "llama"
    WORDPIECE = "bert"


class Token(NamedTuple):
    text: str
    kind: int = NORMAL
    score: float = 0.0  # SentencePiece makes the token with the highest score first


@dataclass
class Vocabulary:
    algorithm: Algorithm
    tokens: dict[int, Token]
    special: dict[str, int] = field(default_factory=dict)  # "bos", "eos" and so on: id
    more_stops: list[int] = field(default_factory=list)  # beyond "eos", "eot" and "eom"
    matching: dict[int, set[str]] = field(default_factory=dict)  # id: its MATCHING_RULES
    adds_bos: bool = True
    adds_eos: bool = False
    options: Json = field(default_factory=dict)  # of tokenizer_config.json, beyond all the above
    notices: list[str] = field(default_factory=list)  # what had to be assumed
    differences: list[str] = field(default_factory=list)  # where llama.cpp will do otherwise
    # Byte-level BPE
    pre_tokenizer: str = "default"  # llama.cpp's name for the way that text is split
    merges: list[str] = field(default_factory=list)  # "left right"
    composes_accents: bool = False  # NFC
    # SentencePiece
    adds_space: bool = True  # before the text, and after each added token
    # If set, that space is added as tokenizers' Metaspace step does it: only where there is
    # none yet and, with "first" in place of "always", not after added tokens.
    prepend_scheme: str | None = None
    # WordPiece
    lowercases: bool = True
    strips_accents: bool = True
    cleans_spaces: bool = True  # decoding drops the space before punctuation

    @property
    def stops(self) -> list[int]:
        named = (self.special[role] for role in ("eos", "eom", "eot") if role in self.special)
        return list(dict.fromkeys([*named, *self.more_stops]))

    def ids(self) -> dict[str, int]:
        return {token.text: number for number, token in self.tokens.items()}


class UnsupportedTokenizerError(FormatError):
    """A tokenizer that may be sound, but that the record or its destination cannot express."""


class MalformedTokenizerError(FormatError):
    """A tokenizer's file has a missing or mistyped member."""


@contextmanager
def blamed_on(label: object) -> Iterator[None]:
    """Put the model's name before the message of an error about its tokenizer."""
    try:
        yield
    except (UnsupportedTokenizerError, MalformedTokenizerError) as error:
        raise type(error)(f"{label}: {error}") from None


well_formed = partial(raising_if_malformed, MalformedTokenizerError)


def stop_tokens(stated: Iterable[int], find: Callable[[str], int | None], chat: str) -> list[int]:
    """Return every token that ends a generation. This is the rule for all formats.

    They are those that any of the model's files state, the usual ends of a text, and the usual
    ends of a turn that its `chat` template writes. `find` returns a text's id.
    """
    # In gpt-oss's chats, <|end|> only closes one of a turn's messages.
    turns = (t for t in TURN_ENDS if t in chat and not (t == "<|end|>" and "<|return|>" in chat))
    named = map(find, (*turns, *TEXT_ENDS, CODE_LLAMA_END))
    return list(dict.fromkeys([*stated, *(number for number in named if number is not None)]))


def spell_bytes(content: bytes) -> str:
    """Byte-level BPE spells the bytes that are not printable with the characters from U+0100 on."""
    return content.decode("latin-1").translate(_SPELLING)


def splits(token: str, ids: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Return every way to make a token out of two others."""
    if len(token) > _MAX_TOKEN_LENGTH:
        raise UnsupportedTokenizerError(
            f"a token is over the limit of {_MAX_TOKEN_LENGTH} characters"
        )
    for cut in range(1, len(token)):
        if token[:cut] in ids and token[cut:] in ids:
            yield token[:cut], token[cut:]


def numbered(ids: Mapping[str, int]) -> dict[int, Token]:
    tokens = {number: Token(text) for text, number in ids.items()}
    if len(tokens) < len(ids):
        raise ValueError("two tokens have one id")
    if any(type(number) is not int for number in tokens):
        raise TypeError("an id is not an integer")
    return tokens
