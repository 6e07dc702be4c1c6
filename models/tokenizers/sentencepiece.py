"""SentencePiece vocabularies: from tokenizer.model, or as legacy ggml files hold them."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from .content import OTHER_CONVERTER, RefusalError
from .vocabulary import BYTE, BYTE_TOKENS, CONTROL, NORMAL, SPACE, UNKNOWN, Token, Vocabulary

# Protocol buffers' wire types, then the field numbers of sentencepiece_model.proto.
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_IS_SUFFIX = 3, 24
_SPECIAL_FIELDS = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}  # with defaults
_CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES = 2, 3, 4
_UNIGRAM, _BPE = 1, 2
_ALGORITHMS = {_UNIGRAM: "unigram", _BPE: "BPE", 3: "word", 4: "character"}

# LLaMA's first tokens, whose text ggml files do not keep.
_LEGACY_FIRST = [
    Token("<unk>", UNKNOWN),
    Token("<s>", CONTROL),
    Token("</s>", CONTROL),
    *(Token(text, BYTE) for text in BYTE_TOKENS),
]


def from_model_file(content: bytes) -> Vocabulary:
    tokens: dict[int, Token] = {}
    specs: dict[int, dict[int, Any]] = {_TRAINER: {}, _NORMALIZER: {}}
    for number, value in _fields(content):
        if number == _PIECE:
            tokens[len(tokens)] = _token(dict(_fields(value)))
        elif number in specs:
            specs[number] |= dict(_fields(value))
    trainer, normalizer = specs[_TRAINER], specs[_NORMALIZER]
    # A file without a trainer's record is a bare list of pieces, with no algorithm to object to.
    algorithm = trainer.get(_ALGORITHM, _UNIGRAM) if trainer else _BPE
    if algorithm != _BPE or trainer.get(_SPACE_IS_SUFFIX):
        described = "space-as-suffix" if algorithm == _BPE else _ALGORITHMS[algorithm]
        raise RefusalError(
            f"tokenizer.model is a {described} model, which llama.cpp would split as plain BPE; "
            "export to another format"
        )
    ids = {role: trainer.get(*field) for role, field in _SPECIAL_FIELDS.items()}
    vocabulary = Vocabulary(
        tokens,
        special={role: number for role, number in ids.items() if number in tokens},
        adds_space=bool(normalizer.get(_ADDS_SPACE, True)),
    )
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_SQUEEZES_SPACES, True):
        vocabulary.notices.append(
            "tokenizer.model normalises characters or runs of spaces, which llama.cpp does not; "
            "normalise prompts yourself"
        )
    return vocabulary


def _token(piece: Mapping[int, Any]) -> Token:
    kind = piece.get(_KIND, NORMAL)
    if kind not in range(NORMAL, BYTE + 1):
        raise ValueError(f"a piece is of kind {kind}")
    return Token(piece[_TEXT].decode(), kind, struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0])


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Give each field's number, with its value as an integer or as bytes."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            value, position = _varint(message, position)
            yield number, value
            continue
        if wire_type == _DELIMITED:
            size, position = _varint(message, position)
        else:
            size = _FIXED_BYTES[wire_type]
        if position + size > len(message):
            raise ValueError("it is truncated")
        yield number, message[position : position + size]
        position += size


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 64, 7):
        byte = message[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a number does not end")


def from_legacy_metadata(metadata: Mapping[str, Any]) -> Vocabulary:
    if "ggml.scores" not in metadata:
        raise RefusalError(
            "unversioned ggml files lack the scores that tokenising needs; "
            "put the model's tokenizer.model beside the file"
        )
    texts, scores = metadata["ggml.tokens"], metadata["ggml.scores"]
    bytes_in_order = bytes(range(len(BYTE_TOKENS)))
    found = "".join(texts[len(_LEGACY_FIRST) - len(BYTE_TOKENS) : len(_LEGACY_FIRST)])
    if found.encode("utf-8", "surrogateescape") != bytes_in_order:
        raise RefusalError(f"its vocabulary does not start as LLaMA's does; {OTHER_CONVERTER}")
    tokens = {
        number: Token(text.replace(" ", SPACE), NORMAL, float(score))
        for number, (text, score) in enumerate(zip(texts, scores, strict=True))
        if text
    }
    return Vocabulary(
        tokens | dict(enumerate(_LEGACY_FIRST)), special={"unk": 0, "bos": 1, "eos": 2}
    )
