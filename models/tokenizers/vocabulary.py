"""One record of a tokenizer, whichever file it came from and whichever it goes to."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from ...format.errors import FormatError
from ..values import raising_if_malformed

Json = dict[str, Any]

# Kinds of token, numbered alike by SentencePiece and GGUF.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ADDED_KINDS = (UNKNOWN, CONTROL, USER_DEFINED)  # found in the raw text, before it is split
MATCHING_RULES = ("lstrip", "rstrip", "single_word", "normalized")  # of added tokens
SPACE = "▁"  # as SentencePiece writes it
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}  # steps of tokenizer.json
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
CONTINUATION = "##"  # starts a WordPiece token that continues a word
OTHER_CONVERTER = "use llama.cpp's own converter, or export to another format"
MAX_VOCABULARY = 1 << 22
# Models often leave these out of their stop tokens, and llama.cpp stops at them by name.
TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<|eot|>"),
)
TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>")
# GLM's turns have no end of their own, so the next one's start serves.
_GLM_START, _GLM_TURN_ENDS = "[gMASK]", ("<|observation|>", "<|user|>")
# llama.cpp's chat parser finds these only if they are user-defined, although they are special.
GEMMA4_MARKERS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
CODE_LLAMA_END = f"{SPACE}<EOT>"  # ends an infilled passage
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_SPELLING = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}
_MAX_TOKEN_LENGTH = 1024  # finding a token's splits takes the square of this


class Algorithm(Enum):
    """The values are those of GGUF's `tokenizer.ggml.model`."""

    BYTE_LEVEL = "gpt2"
    SENTENCEPIECE = "llama"
    CHARACTER_LEVEL = "gemma4"  # BPE by listed merges, on text spelled as SentencePiece spells it
    UNIGRAM = "t5"
    WORDPIECE = "bert"


class Token(NamedTuple):
    text: str
    kind: int = NORMAL
    score: float = 0.0  # BPE makes the highest first; Unigram takes the highest sum


@dataclass
class Vocabulary:
    algorithm: Algorithm
    tokens: dict[int, Token]
    special: dict[str, int] = field(default_factory=dict)  # "bos", "eos" and so on: id
    more_stops: list[int] = field(default_factory=list)  # beyond "eos", "eot" and "eom"
    matching: dict[int, set[str]] = field(default_factory=dict)  # id: its MATCHING_RULES
    adds_bos: bool = True
    adds_eos: bool = False
    # Where a text ends with EOS, a pair of texts is framed as BOS, A, EOS, B, EOS.
    adds_sep: bool = False  # a separator follows the first EOS, as in RoBERTa
    types_pairs: bool = False  # the second text has the token type 1
    options: Json = field(default_factory=dict)  # of tokenizer_config.json, beyond all the above
    notices: list[str] = field(default_factory=list)  # what had to be assumed
    differences: list[str] = field(default_factory=list)  # where llama.cpp will do otherwise
    # Byte-level and character-level BPE
    pre_tokenizer: str = "default"  # llama.cpp's name for the way that text is split
    merges: list[str] = field(default_factory=list)  # "left right"
    whole_words: bool = False  # a word that is a token skips merging (`ignore_merges`)
    composes_accents: bool = False  # NFC
    folds_variants: bool = False  # NFKC in its place, which also makes "1/2" of "½" and so on
    # SentencePiece
    adds_space: bool = True  # before the text, and after each added token
    # If set, that space is added as tokenizers' Metaspace step does it: only where there is
    # none yet and, with "first" in place of "always", not after added tokens.
    prepend_scheme: str | None = None
    # Unigram, which also has `adds_space`
    charsmap: bytes = b""  # SentencePiece's compiled table of replacements, which comes first
    collapses_spaces: bool = False  # a run counts as one, and those at the ends are dropped
    spacing: Json | None = None  # tokenizer.json's steps for spaces, if not `usual_spacing`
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

    @property
    def usual_spacing(self) -> Json:
        """The tokenizers library's steps for what Unigram's two switches say of spaces."""
        if not self.collapses_spaces:
            return {
                "normalizer": [PREPEND_SPACE] * self.adds_space + [MARK_SPACES],
                "pre_tokenizer": [],
            }
        # SentencePiece takes only U+0020 for a space. Its usual table turns the others into that.
        at_spaces = {"type": "Split", "pattern": {"String": " "}, "behavior": "Removed"}
        split = {"type": "WhitespaceSplit"} if self.charsmap else at_spaces | {"invert": False}
        mark = {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": "always",
            "split": True,
        }
        return {"normalizer": [], "pre_tokenizer": [split, mark]}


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


@contextmanager
def well_formed(what: str) -> Iterator[None]:
    """Blame `what` for a missing or mistyped member, and for a panic in the tokenizers library."""
    with raising_if_malformed(MalformedTokenizerError, what):
        try:
            yield
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # it cannot be imported
                raise
            raise ValueError(error) from None


def stop_tokens(stated: Iterable[int], find: Callable[[str], int | None], chat: str) -> list[int]:
    """Return every token that ends a generation. This is the rule for all formats.

    They are those that any of the model's files state, the usual ends of a text, and the usual
    ends of a turn that its `chat` template writes. `find` returns a text's id.
    """
    turns = [text for text in TURN_ENDS if text in chat]
    if "<|end|>" in turns and {"<|return|>", "<|calls|>"} & {*turns}:
        turns.remove("<|end|>")  # in gpt-oss's chats, it only closes one of a turn's messages
    if _GLM_START in chat:
        turns += _GLM_TURN_ENDS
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
