"""Llama 3's tokenizer.model: byte strings in base64, each with its rank."""

import base64
import itertools
import re

from .content import RefusalError
from .vocabulary import CONTROL, Token, Vocabulary, splits

_FIRST_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* [0-9]+\r?\n")
# The special tokens follow the ranked ones. They are in Meta's code, not in the file.
_SPECIAL_COUNT = 256
_BOS, _END_OF_TEXT, _END_OF_MESSAGE, _END_OF_TURN = 0, 1, 8, 9
_LLAMA3_SPECIAL = {
    _BOS: "begin_of_text",
    _END_OF_TEXT: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    _END_OF_TURN: "eot_id",
}
_LLAMA3_1_SPECIAL = {4: "finetune_right_pad_id", _END_OF_MESSAGE: "eom_id", 10: "python_tag"}
# Byte-level BPE spells the bytes that are not printable with the characters from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_SPELLING = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}


def is_ranks_file(content: bytes) -> bool:
    return bool(_FIRST_LINE.match(content))


def from_ranks_file(content: bytes, size: int, *, since_3_1: bool) -> Vocabulary:
    lines = [line.split() for line in content.decode("utf-8-sig").splitlines() if line]
    ids = {
        base64.b64decode(text, validate=True).decode("latin-1").translate(_SPELLING): int(rank)
        for text, rank in lines
    }
    if len(ids) + _SPECIAL_COUNT != size or sorted(ids.values()) != list(range(len(ids))):
        raise RefusalError(
            f"tokenizer.model ranks {len(ids)} tokens, which with Llama 3's {_SPECIAL_COUNT} "
            f"special ones do not make the model's {size}; use the model's own tokenizer"
        )
    tokens = {rank: Token(text) for text, rank in ids.items()}
    named = _LLAMA3_SPECIAL | (_LLAMA3_1_SPECIAL if since_3_1 else {})
    reserved = (f"reserved_special_token_{number}" for number in itertools.count())
    for place in range(_SPECIAL_COUNT):
        tokens[len(ids) + place] = Token(f"<|{named.get(place) or next(reserved)}|>", CONTROL)
    # tiktoken joins any two neighbours that make a token, the lowest-ranked token first.
    merges = [
        " ".join(pair)
        for text in sorted(ids, key=ids.__getitem__)
        for pair in sorted(splits(text, ids), key=lambda pair: ids[pair[0]])
    ]
    places = {"bos": _BOS, "eos": _END_OF_TEXT, "eot": _END_OF_TURN, "eom": _END_OF_MESSAGE}
    special = {role: len(ids) + place for role, place in places.items() if place in named}
    return Vocabulary(tokens, "llama-bpe", merges, special)
