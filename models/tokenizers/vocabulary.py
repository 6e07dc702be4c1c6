"""One record of a tokenizer, whichever file it came from and whichever it goes to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from ...format.errors import FormatError
from ..malformed import raising_if_malformed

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
    notices: list[str] = field(default_factory=list)  # what this record cannot hold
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


def spell_bytes(content: bytes) -> str:
    """Byte-level BPE spells the bytes that are not printable with the characters from U+0100 on."""
    return content.decode("latin-1").translate(_SPELLING)


def splits(token: str, ids: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Give every way to make a token out of two others."""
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
