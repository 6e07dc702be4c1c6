"""Choosing which of a model's files holds its vocabulary, and reading that one."""

import itertools
from collections.abc import Mapping
from typing import Any

from ...format.errors import FormatError
from . import sentencepiece, tiktoken, tokenizer_json
from .files import TokenizerFiles
from .vocabulary import (
    CONTROL,
    OTHER_CONVERTER,
    UNKNOWN,
    Algorithm,
    Token,
    UnsupportedTokenizerError,
    Vocabulary,
    numbered,
    well_formed,
)

_END = "<|endoftext|>"
# transformers' classes that read vocab.json with merges.txt: the name of the split, and NFC.
_BYTE_LEVEL_CLASSES = {"GPT2Tokenizer": ("gpt-2", False), "Qwen2Tokenizer": ("qwen2", True)}
_BERT_TOKENS = {role: f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}


def base_vocabulary(
    files: TokenizerFiles, metadata: Mapping[str, Any], size: int | None
) -> Vocabulary:
    """Give the tokens and the pipeline, as yet without the added tokens."""
    if files.pipeline:
        with well_formed("tokenizer.json"):
            vocabulary = tokenizer_json.from_tokenizer_json(files.pipeline, files.bert_settings)
            if vocabulary.algorithm is Algorithm.SENTENCEPIECE:
                _take_original_scores(vocabulary, files)
            return vocabulary
    if "tekken.json" in files.assets:
        with well_formed("tekken.json"):
            return tiktoken.from_tekken(files.json("tekken.json"))
    if files.model_file is not None:
        with well_formed("tokenizer.model"):
            return _from_model_file(files, size)
    if "vocab.json" in files.assets and "merges.txt" in files.assets:
        with well_formed("vocab.json or merges.txt"):
            return _from_merges(files)
    if "vocab.txt" in files.assets:
        with well_formed("vocab.txt"):
            return _from_word_list(files)
    if "ggml.tokens" in metadata:
        with well_formed("the ggml vocabulary"):
            return sentencepiece.from_legacy_metadata(metadata)
    raise UnsupportedTokenizerError(
        "it has neither tokenizer.json nor tokenizer.model, nor tekken.json, nor vocab.json with "
        "merges.txt, nor vocab.txt; put the model's tokenizer in its folder"
    )


def _take_original_scores(vocabulary: Vocabulary, files: TokenizerFiles) -> None:
    """Prefer tokenizer.model's scores and kinds if tokenizer.json was made from it.

    They hold ties, and mark control tokens, which the merges cannot.
    """
    content = files.model_file
    if not content or tiktoken.is_ranks_file(content):
        return
    try:
        with well_formed("tokenizer.model"):
            original = sentencepiece.from_model_file(content)
    except FormatError:
        original = Vocabulary(Algorithm.SENTENCEPIECE, {})
    added = {token["id"] for token in files.pipeline.get("added_tokens", ())}

    def ordinary(tokens: dict[int, Token]) -> dict[int, str]:
        return {number: token.text for number, token in tokens.items() if number not in added}

    scores = {token.text: token.score for token in original.tokens.values()}
    made = (left + right for left, right in tokenizer_json.merges_of(files.pipeline))
    in_order = (scores[text] for text in made if text in scores)
    if ordinary(original.tokens) != ordinary(vocabulary.tokens):
        differing = "tokens"
    elif any(first < second for first, second in itertools.pairwise(in_order)):
        differing = "order of merging"
    else:
        # A control token that tokenizer.json does not list as added is not matched in text.
        for number, token in original.tokens.items():
            if number in added or token.kind not in (CONTROL, UNKNOWN):
                vocabulary.tokens[number] = token
        vocabulary.special = original.special
        return
    vocabulary.notices.append(
        f"tokenizer.model and tokenizer.json differ in their {differing}; tokenizer.json is used"
    )


def _class_name(files: TokenizerFiles) -> str:
    """Give the class that AutoTokenizer would use, where that decides the pipeline."""
    family = str(files.config.get("model_type"))
    stated = files.options.get("tokenizer_class") or files.config.get("tokenizer_class")
    if family == "qwen2" or (not stated and family.startswith("qwen")):
        return "Qwen2Tokenizer"
    if not stated and family.startswith("gemma"):
        return "GemmaTokenizer"
    return str(stated or "").removesuffix("Fast")


def _from_model_file(files: TokenizerFiles, size: int | None) -> Vocabulary:
    content, config, options = files.model_file or b"", files.config, files.options
    if tiktoken.is_ranks_file(content):
        scaled = config.get("rope_scaling") or config.get("rope_parameters") or {}
        since_3_1 = scaled.get("rope_type") == "llama3" or files.json("params.json").get(
            "use_scaled_rope"
        )
        return tiktoken.from_ranks_file(content, size, since_3_1=bool(since_3_1))
    vocabulary = sentencepiece.from_model_file(content)
    if _class_name(files) == "GemmaTokenizer":
        vocabulary.adds_space = False
    elif options.get("add_prefix_space") is not None:
        vocabulary.adds_space = bool(options["add_prefix_space"])
    # Without options for transformers, SentencePiece's own rule holds.
    if vocabulary.adds_space and "tokenizer_config.json" in files.assets:
        is_llama = config.get("model_type", "llama") == "llama"
        if not options.get("legacy", not is_llama):
            vocabulary.prepend_scheme = "first"
        elif is_llama:
            vocabulary.prepend_scheme = "always"
    return vocabulary


def _unknown_class(name: str, file: str) -> UnsupportedTokenizerError:
    return UnsupportedTokenizerError(
        f"the way that {name:.80} splits text for {file} is unknown; save the tokenizer with "
        f"transformers, which writes tokenizer.json, or {OTHER_CONVERTER}"
    )


def _from_merges(files: TokenizerFiles) -> Vocabulary:
    name = _class_name(files) or "GPT2Tokenizer"
    if files.options.get("add_prefix_space"):
        name += " with add_prefix_space"
    if name not in _BYTE_LEVEL_CLASSES:
        raise _unknown_class(name, "vocab.json")
    pre_tokenizer, composes_accents = _BYTE_LEVEL_CLASSES[name]
    ids = files.json("vocab.json")
    merges = [
        line for line in files.lines("merges.txt") if line and not line.startswith("#version")
    ]
    if not merges or any(merge.count(" ") != 1 for merge in merges):
        raise ValueError("each merge must be two tokens with a space between them")
    return Vocabulary(
        Algorithm.BYTE_LEVEL,
        numbered(ids),
        special={role: ids[_END] for role in ("bos", "eos", "unk") if _END in ids},
        adds_bos=False,
        pre_tokenizer=pre_tokenizer,
        merges=merges,
        composes_accents=composes_accents,
    )


def _from_word_list(files: TokenizerFiles) -> Vocabulary:
    name = _class_name(files) or "BertTokenizer"
    if name not in ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"):
        raise _unknown_class(name, "vocab.txt")
    ids = {text.rstrip(): number for number, text in enumerate(files.lines("vocab.txt"))}
    settings = {"lowercase": True} | files.bert_settings
    vocabulary = tokenizer_json.wordpiece_vocabulary(ids, settings)
    vocabulary.special = {role: ids[text] for role, text in _BERT_TOKENS.items() if text in ids}
    return vocabulary
