"""A vocabulary as llama.cpp takes it, whichever file it came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .content import RefusalError

# Kinds of token, numbered alike by SentencePiece and GGUF.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "▁"  # as SentencePiece writes it
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_MAX_TOKEN_LENGTH = 1024  # finding a token's splits takes the square of this


class Token(NamedTuple):
    text: str
    kind: int = NORMAL
    score: float = 0.0


@dataclass
class Vocabulary:
    tokens: dict[int, Token]
    pre_tokenizer: str | None = None  # llama.cpp's name for it; None means SentencePiece
    merges: list[str] = field(default_factory=list)
    special: dict[str, int] = field(default_factory=dict)  # "bos", "eos" and so on: id
    adds_bos: bool = True
    adds_space: bool = True  # SentencePiece only: before the text
    notices: list[str] = field(default_factory=list)


def splits(token: str, ids: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Give every way to make a token out of two others."""
    if len(token) > _MAX_TOKEN_LENGTH:
        raise RefusalError(f"a token is over the limit of {_MAX_TOKEN_LENGTH} characters")
    for cut in range(1, len(token)):
        if token[:cut] in ids and token[cut:] in ids:
            yield token[:cut], token[cut:]
