"""The tokenizer of one of Meta's or Mistral's releases, as the files that transformers reads."""

import json
from collections.abc import Mapping

from .building import tokenizer_files
from .files import TokenizerFiles
from .reading import read_vocabulary
from .tiktoken import is_ranks_file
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


def with_hugging_face_tokenizer(
    assets: Mapping[str, bytes], size: int | None, label: object
) -> dict[str, bytes]:
    """Return the assets of a model of `size` tokens, with the files that transformers needs."""
    content = assets.get("tokenizer.model")
    if content is not None and not is_ranks_file(content):
        options = json.dumps(_SENTENCEPIECE_OPTIONS, indent=1).encode()
        return {**assets, "tokenizer_config.json": options}
    with blamed_on(label), well_formed("its tokenizer"):
        files = tokenizer_files(read_vocabulary(TokenizerFiles(assets, label, {}), {}, size))
    # Llama 3's file is left out: transformers would take it for a SentencePiece model.
    return {name: assets[name] for name in assets if name != "tokenizer.model"} | files
