"""Llama 3's ranked byte strings as a byte-level BPE vocabulary."""

from ....models.tokenizers.llama3 import parse_ranks, special_tokens
from .content import RefusalError
from .vocabulary import CONTROL, Token, Vocabulary, splits

_ROLES = {
    "<|begin_of_text|>": "bos",
    "<|end_of_text|>": "eos",
    "<|eot_id|>": "eot",
    "<|eom_id|>": "eom",
}
# Byte-level BPE spells the bytes that are not printable with the characters from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_SPELLING = {byte: 256 + place for place, byte in enumerate(_UNPRINTABLE)}


def from_ranks_file(content: bytes, size: int, *, since_3_1: bool) -> Vocabulary:
    ranks, controls = parse_ranks(content), special_tokens(since_3_1=since_3_1)
    ids = {text.decode("latin-1").translate(_SPELLING): rank for text, rank in ranks.items()}
    if len(ids) + len(controls) != size or sorted(ids.values()) != list(range(len(ids))):
        raise RefusalError(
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
    return Vocabulary(tokens, "llama-bpe", merges, special)
