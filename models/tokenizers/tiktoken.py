"""Vocabularies of ranked byte strings: Llama 3's tokenizer.model, and Mistral's tekken.json."""

import base64
import itertools
import re

from .pre_tokenizers import name_for
from .vocabulary import (
    CONTROL,
    MAX_VOCABULARY,
    OTHER_CONVERTER,
    Algorithm,
    Json,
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
    "<unk>": "unk",
    "<s>": "bos",
    "</s>": "eos",
    "<pad>": "pad",
}
# Those of a tekken.json from before it listed them.
_TEKKEN_SPECIAL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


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
    special = {_ROLES[text]: n for n, text in enumerate(controls, len(ids)) if text in _ROLES}
    return Vocabulary(
        Algorithm.BYTE_LEVEL,
        tokens,
        special,
        pre_tokenizer="llama-bpe",
        merges=_merges(ids),
        whole_words=True,
    )


def from_tekken(file: Json) -> Vocabulary:
    """The special tokens come first, and the file lists more ranks than the model uses."""
    config = file["config"]
    first, size = config["default_num_special_tokens"], config["default_vocab_size"]
    name = name_for([config["pattern"]], whole_words=True)
    if name is None:
        raise UnsupportedTokenizerError(
            f"the pattern in tekken.json is unknown: {config['pattern']:.400}; {OTHER_CONVERTER}"
        )
    if not 0 <= first < size <= MAX_VOCABULARY:
        raise ValueError("its counts of tokens are impossible")
    listed = {token["rank"]: token["token_str"] for token in file.get("special_tokens") or ()}
    named = listed or dict(enumerate(_TEKKEN_SPECIAL.split()))
    tokens = {n: Token(named.get(n, f"<SPECIAL_{n}>"), CONTROL) for n in range(first)}
    ranked = (base64.b64decode(token["token_bytes"]) for token in file["vocab"][: size - first])
    ids = {spell_bytes(text): number for number, text in enumerate(ranked, first)}
    tokens |= {number: Token(text) for text, number in ids.items()}
    special = {_ROLES[text]: number for number, text in named.items() if text in _ROLES}
    return Vocabulary(
        Algorithm.BYTE_LEVEL,
        tokens,
        special,
        pre_tokenizer=name,
        merges=_merges(ids),
        whole_words=True,
    )


def _merges(ids: dict[str, int]) -> list[str]:
    """tiktoken joins any two neighbours that make a token, the lowest-ranked token first."""
    return [
        " ".join(pair)
        for text in sorted(ids, key=ids.__getitem__)
        for pair in sorted(splits(text, ids), key=lambda pair: ids[pair[0]])
    ]
