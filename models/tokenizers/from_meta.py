"""The tokenizer.model of one of Meta's releases, as the files that transformers reads."""

import json

from .building import tokenizer_files
from .llama3 import from_ranks_file, is_ranks_file
from .vocabulary import blamed_on, well_formed

_SENTENCEPIECE_OPTIONS = {
    "tokenizer_class": "LlamaTokenizer",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "add_bos_token": True,
    "add_eos_token": False,
    "legacy": False,
}


def meta_tokenizer_assets(
    content: bytes, size: int | None, label: object, *, since_3_1: bool
) -> dict[str, bytes]:
    """Give the files that take the place of tokenizer.model, for a model of `size` tokens."""
    if not is_ranks_file(content):
        options = json.dumps(_SENTENCEPIECE_OPTIONS, indent=1).encode()
        return {"tokenizer.model": content, "tokenizer_config.json": options}
    # Llama 3's file is left out: transformers would take it for a SentencePiece model.
    with blamed_on(label), well_formed("tokenizer.model"):
        return tokenizer_files(from_ranks_file(content, size, since_3_1=since_3_1))
