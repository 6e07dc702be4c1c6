"""Mistral's own tokenizer files."""

import base64
import json

import pytest
import tiktoken

from llama_convert.models.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from llama_convert.runtime.text import Text
from support import gguf_llamas as tiny
from support.vocabularies import AWKWARD_TEXTS, as_metadata, to_fields

SPECIAL, UNUSED = 30, 5


@pytest.mark.parametrize("lists_special_tokens", [False, True])
def test_tekken_splits_as_tiktoken_does(lists_special_tokens):
    ranks, (pattern,) = tiny.tiktoken_ranks(), PRE_TOKENIZERS["tekken"].patterns
    size = SPECIAL + len(ranks) - UNUSED
    config = {"pattern": pattern, "default_vocab_size": size, "default_num_special_tokens": SPECIAL}
    listed = [{"token_bytes": base64.b64encode(t).decode()} for t in sorted(ranks, key=ranks.get)]
    file = {"config": config, "vocab": listed}
    if lists_special_tokens:
        names = enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        file["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in names]
    used = {text: rank for text, rank in ranks.items() if rank < size - SPECIAL}
    wanted = tiktoken.Encoding("tekken", pat_str=pattern, mergeable_ranks=used, special_tokens={})
    assets = {"tekken.json": json.dumps(file).encode()}
    for text in (Text(assets, {}, "m"), Text({}, as_metadata(to_fields(assets, size)[0]), "m")):
        assert (text.stop_tokens, text.tokenize("[INST]")) == ({2}, [1, 3])
        for sample in AWKWARD_TEXTS:
            assert text.tokenize(sample) == [1, *(SPECIAL + n for n in wanted.encode(sample))]


def test_a_numbered_sentencepiece_file_is_read():
    plain, numbered = (
        Text({name: tiny.sentencepiece_model()}, {}, "m")
        for name in ("tokenizer.model", "tokenizer.model.v3")
    )
    assert numbered.tokenize("The ferry left") == plain.tokenize("The ferry left")
