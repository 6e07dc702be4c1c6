"""Using GGUF's byte-level vocabulary as it is stored, without building a whole tokenizer.

Building one takes longer than a small model needs to start its answer. But BPE only makes tokens
that are part of its text, and decoding only looks tokens up.
"""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from . import gguf_keys as keys
from .building import build_tokenizer
from .from_gguf import gguf_vocabulary
from .vocabulary import ADDED_KINDS, CONTROL, UNKNOWN, Algorithm, spell_bytes

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_LONGEST_TEXT = 2000  # characters; searching a longer text for every token would save little
_TOKENS, _KINDS = f"{keys.PREFIX}tokens", f"{keys.PREFIX}token_type"


def apply_to(metadata: Mapping[str, Any]) -> bool:
    return metadata.get(f"{keys.PREFIX}model") == Algorithm.BYTE_LEVEL.value and _KINDS in metadata


def suit(text: str) -> bool:
    return len(text) <= _LONGEST_TEXT and unicodedata.is_normalized("NFC", text)


def tokenizer_for(text: str, metadata: Mapping[str, Any]) -> "Tokenizer":
    """Give a tokenizer that is right for this one text."""
    vocabulary = gguf_vocabulary(metadata, spell_bytes(text.encode()))
    # Looking the merges up is faster than taking each of them apart.
    splits = {f"{t[:at]} {t[at:]}" for t in vocabulary.ids() for at in range(1, len(t))}
    vocabulary.merges = list(filter(splits.__contains__, vocabulary.merges))
    return build_tokenizer(vocabulary, is_excerpt=True)


def decode(ids: Iterable[int], metadata: Mapping[str, Any], *, skip_special_tokens: bool) -> str:
    from tokenizers.decoders import ByteLevel

    texts, kinds = metadata[_TOKENS], metadata[_KINDS]
    skipped = (CONTROL, UNKNOWN) if skip_special_tokens else ()
    shown = (
        texts[number].encode(errors="replace").decode()  # a token may not be UTF-8
        for number in ids
        if number < len(texts)
        and texts[number] != keys.padding_text(number)
        and kinds[number] not in skipped
    )
    return str(ByteLevel().decode(list(shown)))


def added_text(number: int, metadata: Mapping[str, Any]) -> str | None:
    is_added = number < len(metadata[_KINDS]) and metadata[_KINDS][number] in ADDED_KINDS
    return metadata[_TOKENS][number].encode(errors="replace").decode() if is_added else None
