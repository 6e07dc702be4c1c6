"""Turning one of Meta's Llama releases into Hugging Face's names, row order and files."""

import json
from dataclasses import replace
from typing import Any

from ...format.errors import FormatError, printable
from ...models import meta as meta_llama
from ...models.jsonfiles import parse_json_object
from ...models.tokenizers.llama3 import is_ranks_file
from ..arrays.rotary import deinterleave_rows
from ..tensors import Source
from .gguf import tiktoken
from .gguf.content import RefusalError, well_formed
from .gguf.tokenizer_json import LLAMA3_WORDS
from .gguf.vocabulary import CONTROL, Vocabulary

_PARAMS, _VOCABULARY = "params.json", "tokenizer.model"
_SENTENCEPIECE_OPTIONS = {
    "tokenizer_class": "LlamaTokenizer",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "add_bos_token": True,
    "add_eos_token": False,
    "legacy": False,
}


def from_meta(source: Source) -> tuple[Source, list[str]]:
    """Give the translated model, and notices of what had to be assumed."""
    if _PARAMS not in source.assets:
        raise FormatError(
            f"{source.path}: it has Meta's names but no {_PARAMS} to make a config.json from; "
            f"convert a folder that holds consolidated.00.pth and its {_PARAMS}"
        )
    params = parse_json_object(source.assets[_PARAMS], source.path, _PARAMS)
    shapes = {name: tensor.model_shape for name, tensor in source.tensors.items()}
    config, notices = meta_llama.hugging_face_config(params, shapes, source.path)
    tensors = {}
    for old, new in meta_llama.hugging_face_names(source.tensors, source.path).items():
        tensors[new] = source.tensors[old]
        if heads := meta_llama.rotary_heads(new, config):
            if shapes[old][:1] != (heads * config["head_dim"],):
                raise FormatError(
                    f"{source.path}: tensor '{old}' has shape {shapes[old]}, which does not fit "
                    f"{_PARAMS}; convert all of the model's shards, with its own {_PARAMS}"
                )
            tensors[new] = deinterleave_rows(tensors[new], heads)

    # With params.json beside them, some engines would expect Meta's names.
    assets = {name: content for name, content in source.assets.items() if name != _PARAMS}
    made = {"config.json": config}
    if _VOCABULARY not in assets:
        notices.append(f"the model has no {_VOCABULARY}, so the folder has no tokenizer")
    elif is_ranks_file(assets[_VOCABULARY]):
        # Left in place, it would be taken for a SentencePiece model.
        made |= _llama3_tokenizer(_ranked_vocabulary(source, assets.pop(_VOCABULARY), config))
    else:
        made["tokenizer_config.json"] = _SENTENCEPIECE_OPTIONS
    assets |= {name: json.dumps(content, indent=1).encode() for name, content in made.items()}
    return replace(source, tensors=tensors, assets=assets), list(map(printable, notices))


def _ranked_vocabulary(source: Source, content: bytes, config: dict[str, Any]) -> Vocabulary:
    since_3_1 = config["rope_scaling"] is not None
    try:
        with well_formed(_VOCABULARY):
            return tiktoken.from_ranks_file(content, config["vocab_size"], since_3_1=since_3_1)
    except RefusalError as error:
        raise FormatError(f"{source.path}: {error}") from None


def _llama3_tokenizer(vocabulary: Vocabulary) -> dict[str, dict[str, Any]]:
    """Give the contents of the tokenizers library's file and of transformers' options."""
    tokens = sorted(vocabulary.tokens.items())
    bos, eos = (vocabulary.tokens[vocabulary.special[role]].text for role in ("bos", "eos"))
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    split = {"type": "Split", "pattern": {"Regex": LLAMA3_WORDS}, "behavior": "Isolated"}
    spelling = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )

    def after_bos(text: str, type_id: int) -> list[dict[str, Any]]:
        pieces = {"SpecialToken": bos, "Sequence": text}
        return [{kind: {"id": name, "type_id": type_id}} for kind, name in pieces.items()]

    pipeline = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": token.text, "special": True, **matching}
            for number, token in tokens
            if token.kind == CONTROL
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split | {"invert": False}, spelling],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": after_bos("A", 0),
            "pair": after_bos("A", 0) + after_bos("B", 1),
            "special_tokens": {
                bos: {"id": bos, "ids": [vocabulary.special["bos"]], "tokens": [bos]}
            },
        },
        "decoder": spelling,
        "model": {
            "type": "BPE",
            "ignore_merges": True,  # tiktoken takes a word whole if it is a token
            "vocab": {token.text: number for number, token in tokens if token.kind != CONTROL},
            "merges": vocabulary.merges,
        },
    }
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    return {"tokenizer.json": pipeline, "tokenizer_config.json": options}
