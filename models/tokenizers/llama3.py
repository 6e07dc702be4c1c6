"""Llama 3's tokenizer.model: byte strings in base64, each with its rank, as tiktoken keeps them."""

import base64
import itertools
import re

from .vocabulary import (
    CONTROL,
    Algorithm,
    Token,
    UnsupportedTokenizerError,
    Vocabulary,
    spell_bytes,
    splits,
)

_FIRST_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* [0-9]+\r?\n")
# The special tokens follow the ranked ones. They are in Meta's code, not in the file.
_SPECIAL_COUNT = 256
_SPECIAL = {
    0: "begin_of_text",
    1: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    9: "eot_id",
}
_SPECIAL_SINCE_3_1 = {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}
_ROLES = {
    "<|begin_of_text|>": "bos",
    "<|end_of_text|>": "eos",
    "<|eot_id|>": "eot",
    "<|eom_id|>": "eom",
}


def is_ranks_file(content: bytes) -> bool:
    return bool(_FIRST_LINE.match(content))


def parse_ranks(content: bytes) -> dict[bytes, int]:
    lines = (line.split() for line in content.decode("utf-8-sig").splitlines() if line)
    return {base64.b64decode(text, validate=True): int(rank) for text, rank in lines}


def special_tokens(*, since_3_1: bool) -> list[str]:
    named = _SPECIAL | (_SPECIAL_SINCE_3_1 if since_3_1 else {})
    reserved = (f"reserved_special_token_{number}" for number in itertools.count())
    return [f"<|{named.get(place) or next(reserved)}|>" for place in range(_SPECIAL_COUNT)]


def from_ranks_file(content: bytes, size: int | None, *, since_3_1: bool) -> Vocabulary:
    """`size`, where it is known, is the number of tokens that the model has."""
    ranks, controls = parse_ranks(content), special_tokens(since_3_1=since_3_1)
    ids = {spell_bytes(text): rank for text, rank in ranks.items()}
    if sorted(ids.values()) != list(range(len(ids))):
        raise ValueError("its ranks have gaps or repeats")
    if size not in (None, len(ids) + len(controls)):
        raise UnsupportedTokenizerError(
            f"tokenizer.model ranks {len(ids)} tokens, which with Llama 3's {len(controls)} "
            f"special ones do not make the model's {size}; use the model's own tokenizer"
        )
    tokens = {rank: Token(text) for text, rank in ids.items()}
    tokens |= {number: Token(text, CONTROL) for number, text in enumerate(controls, len(ids))}
    # tiktoken joins any two neighbours that make a token, the lowest-ranked token first.
    merges = [
        " ".join(pair)
        for text in sorted(ids, key=ids.__getitem__)
        for pair in sorted(splits(text, ids), key=lambda pair: ids[pair[0]])
    ]
    special = {_ROLES[text]: n for n, text in enumerate(controls, len(ids)) if text in _ROLES}
    return Vocabulary(
        Algorithm.BYTE_LEVEL, tokens, special, pre_tokenizer="llama-bpe", merges=merges
    )
