"""A model's whole tokenizer, gathered from its files into one record.

The reference is tokenizer.json as the tokenizers library runs it or, where there is no such
file, what AutoTokenizer makes of the others.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from ...format.errors import FormatError
from . import sentencepiece, tiktoken, tokenizer_json
from .files import DEFAULT_TEMPLATE, GENERIC_CLASSES, TokenizerFiles, stated_ids
from .vocabulary import (
    CODE_LLAMA_END,
    CONTROL,
    MATCHING_RULES,
    MAX_VOCABULARY,
    NORMAL,
    OTHER_CONVERTER,
    TEXT_ENDS,
    TURN_ENDS,
    UNKNOWN,
    USER_DEFINED,
    Algorithm,
    Json,
    Token,
    UnsupportedTokenizerError,
    Vocabulary,
    numbered,
    stop_tokens,
    well_formed,
)

_ROLES = ("bos", "eos", "unk", "pad", "eot")
_WORDPIECE_ROLES = ("cls", "sep", "mask")

_END = "<|endoftext|>"
# transformers' classes that read vocab.json with merges.txt: the name of the split, and NFC.
_BYTE_LEVEL_CLASSES = {
    "GPT2Tokenizer": ("gpt-2", False),
    "RobertaTokenizer": ("gpt-2", False),
    "Qwen2Tokenizer": ("qwen2", True),
    "Qwen3_5Tokenizer": ("qwen35", True),
}
# The class of a family whose files name none, by the start of its model_type.
_USUAL_CLASSES = {
    "qwen": "Qwen2Tokenizer",
    "gemma": "GemmaTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
_ROBERTA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"} | {
    f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")
}
_MAIN_TURN_ENDS = ("<turn|>", "<|user|>")  # configs list these before the end of a tool call
_FAIRSEQ_FILE = "sentencepiece.bpe.model"
_BERT_TOKENS = {role: f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}


def read_vocabulary(
    files: TokenizerFiles, metadata: Mapping[str, Any], size: int | None = None
) -> Vocabulary:
    """`size`, where it is known, is the number of rows of the model's embedding."""
    vocabulary = base_vocabulary(files, metadata, size)
    limit = MAX_VOCABULARY if size is None else size
    with well_formed("its tokenizer"):
        if max(vocabulary.tokens) >= limit or min(vocabulary.tokens) < 0:
            raise UnsupportedTokenizerError(
                f"its tokenizer has {len(vocabulary.tokens)} tokens but its embedding has {limit} "
                "rows; use the model's own tokenizer"
            )
        _add_tokens(vocabulary, _added_tokens(files, vocabulary), limit)
        if not files.pipeline:
            _add_tokens(vocabulary, _named_but_not_added(files, vocabulary), limit)
        _find_special_ids(vocabulary, files)
        _find_framing(vocabulary, files)
        _find_stops(vocabulary, files)
    return vocabulary


def _is_roberta(files: TokenizerFiles) -> bool:
    """Whether the tokenizer has RoBERTa's special tokens and framing, though no file says so."""
    is_fairseq = _FAIRSEQ_FILE in files.assets and not files.pipeline
    return is_fairseq or _class_name(files).endswith("RobertaTokenizer")


def _named_tokens(files: TokenizerFiles) -> dict[str, str]:
    return (_ROBERTA_TOKENS if _is_roberta(files) else {}) | files.named_tokens()


def _added_tokens(files: TokenizerFiles, vocabulary: Vocabulary) -> dict[int, Json]:
    own = {int(token["id"]): token for token in files.pipeline.get("added_tokens", ())}
    configured = files.configured_tokens()
    if files.pipeline and (more := [n for n in configured if n not in own]):
        vocabulary.notices.append(
            f"{len(more)} added tokens that tokenizer.json lacks are taken from the files beside "
            f"it, as transformers does, such as {configured[more[0]]['content']:.40}"
        )
    return configured | own


def _named_but_not_added(files: TokenizerFiles, vocabulary: Vocabulary) -> dict[int, Json]:
    """transformers makes every token that the options name special, and appends unknown ones."""
    ids, tokens = vocabulary.ids(), vocabulary.tokens
    texts = [tokens[number].text for number in vocabulary.special.values()]
    texts += [*_named_tokens(files).values(), *files.listed_tokens()]
    added, free = {}, max(tokens) + 1
    for text in dict.fromkeys(filter(None, texts)):
        number = ids.get(text, free)
        free += number == free
        if number not in vocabulary.matching:
            added[number] = {"content": text, "special": True}
    return added


def _add_tokens(vocabulary: Vocabulary, added: dict[int, Json], limit: int) -> None:
    beyond = []
    for number, token in added.items():
        text, old = token["content"], vocabulary.tokens.get(number, Token(""))
        if not isinstance(text, str):
            raise TypeError(f"the added token {number} is not text")
        if not 0 <= number < limit:
            beyond.append(text)
            continue
        kind = CONTROL if token.get("special", old.kind == CONTROL) else USER_DEFINED
        vocabulary.tokens[number] = Token(text, UNKNOWN if old.kind == UNKNOWN else kind, old.score)
        vocabulary.matching[number] = set(filter(token.get, MATCHING_RULES))
    if beyond:
        vocabulary.notices.append(
            f"{len(beyond)} added tokens have no embedding and are left out, such as {beyond[0]}"
        )


def _find_special_ids(vocabulary: Vocabulary, files: TokenizerFiles) -> None:
    """Trust the tokenizer's options, then its own file, then the model's configs."""
    special, tokens, ids = vocabulary.special, vocabulary.tokens, vocabulary.ids()
    named = _named_tokens(files)
    is_wordpiece = vocabulary.algorithm is Algorithm.WORDPIECE
    for role in _ROLES + _WORDPIECE_ROLES * is_wordpiece:
        number = ids.get(named.get(f"{role}_token", ""))
        if number is not None:
            special[role] = number
            if tokens[number].kind == USER_DEFINED:
                tokens[number] = tokens[number]._replace(kind=CONTROL)
        elif stated := _configured_ids(files, role, tokens):
            special.setdefault(role, stated[0])


def _configured_ids(files: TokenizerFiles, role: str, tokens: Mapping[int, Token]) -> list[int]:
    numbers = stated_ids(files.config, role) + stated_ids(files.generation_config, role)
    return [number for number in dict.fromkeys(numbers) if number in tokens]


def _find_framing(vocabulary: Vocabulary, files: TokenizerFiles) -> None:
    """Find what is put around a text. As in transformers, tokenizer.json overrules the options."""
    special, options = vocabulary.special, files.options
    is_wordpiece = vocabulary.algorithm is Algorithm.WORDPIECE
    if files.pipeline:
        before, after = tokenizer_json.surrounding_ids(files.pipeline)
        if not vocabulary.tokens.keys() >= {*before, *after}:
            raise ValueError("the post-processor adds a token that is not in the vocabulary")
        between, types_pairs = tokenizer_json.pair_framing(files.pipeline) if after else ([], False)
        vocabulary.adds_sep, vocabulary.types_pairs = between == after * 2 != [], types_pairs
    elif is_wordpiece:
        before, after = [special["cls"]], [special["sep"]]
    elif _is_roberta(files):
        before, after, vocabulary.adds_sep = [special["bos"]], [special["eos"]], True
    else:
        adds_bos = options.get("add_bos_token", vocabulary.adds_bos)
        before = [special["bos"]] if adds_bos and "bos" in special else []
        after = [special["eos"]] if options.get("add_eos_token") and "eos" in special else []
        unstated = "tokenizer_config.json" in files.assets and "add_bos_token" not in options
        if before and unstated:
            vocabulary.notices.append(
                "tokenizer_config.json has no add_bos_token, so each text starts with the BOS "
                "token as in transformers 4; transformers 5 adds none"
            )
    vocabulary.adds_bos, vocabulary.adds_eos = bool(before), bool(after)
    special |= zip(["bos"], before, strict=False)
    if after and is_wordpiece:
        special["sep"] = after[0]
    elif after:  # llama.cpp can only add its EOS, so another one is kept as a stop token
        vocabulary.more_stops += [special["eos"]] if "eos" in special else []
        special["eos"] = after[0]
        mask = vocabulary.ids().get(_named_tokens(files).get("mask_token", ""))
        if vocabulary.adds_sep or mask is not None:  # an encoder's
            special |= {"sep": after[0]} | ({} if mask is None else {"mask": mask})
    if "eos" in special:
        special.setdefault("bos", special["eos"])  # or llama.cpp would take some fixed id for it


def _find_stops(vocabulary: Vocabulary, files: TokenizerFiles) -> None:
    """Generation also stops at the end of a turn and of a message. Configs list the turn's last."""
    special, tokens, known = vocabulary.special, vocabulary.tokens, TURN_ENDS + TEXT_ENDS
    stated = [*vocabulary.more_stops, *_configured_ids(files, "eos", tokens)]
    # llama.cpp finds the usual ends by their names, so those need no place in the file.
    unusual = {t.text: n for n, t in tokens.items() if t.kind != NORMAL and t.text not in known}
    stops = stop_tokens(stated, unusual.get, files.chat_templates().get(DEFAULT_TEMPLATE, ""))
    vocabulary.more_stops = []
    others = [number for number in stops if number not in vocabulary.stops]
    others.sort(key=lambda n: (tokens[n].text in _MAIN_TURN_ENDS, tokens[n].text not in known))
    for role in ("eot", "eom"):
        if others and role not in special:
            special[role] = others.pop()
    vocabulary.more_stops = others
    # llama.cpp does not know CodeLlama's by name.
    if "eot" not in special and vocabulary.algorithm is Algorithm.SENTENCEPIECE:
        found = [n for n, token in vocabulary.tokens.items() if token.text == CODE_LLAMA_END]
        special |= zip(["eot"], found, strict=False)


def base_vocabulary(
    files: TokenizerFiles, metadata: Mapping[str, Any], size: int | None
) -> Vocabulary:
    """Return the tokens and the pipeline, as yet without the added tokens."""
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
    if _FAIRSEQ_FILE in files.assets:
        name = _class_name(files) or str(files.config.get("model_type"))
        is_bert = files.config.get("model_type") == "bert" and name in GENERIC_CLASSES
        if name != "XLMRobertaTokenizer" and not is_bert:  # others number the pieces otherwise
            raise _unknown_class(name, _FAIRSEQ_FILE)
        with well_formed(_FAIRSEQ_FILE):
            return sentencepiece.from_fairseq_file(files.assets[_FAIRSEQ_FILE])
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
        f"merges.txt, nor vocab.txt, nor {_FAIRSEQ_FILE}; put the model's tokenizer in its folder"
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
    if original.algorithm is Algorithm.UNIGRAM:
        differing = "algorithm"
    elif ordinary(original.tokens) != ordinary(vocabulary.tokens):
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
    """Return the class that AutoTokenizer would use, where that decides the pipeline."""
    family = str(files.config.get("model_type"))
    stated = files.options.get("tokenizer_class") or files.config.get("tokenizer_class")
    if family.startswith(("qwen3_5", "qwen4")):  # their files name Qwen2's class
        return "Qwen3_5Tokenizer"
    if family == "qwen2":
        return "Qwen2Tokenizer"
    usual = (name for start, name in _USUAL_CLASSES.items() if family.startswith(start))
    return str(stated or next(usual, "")).removesuffix("Fast")


def _from_model_file(files: TokenizerFiles, size: int | None) -> Vocabulary:
    content, config, options = files.model_file or b"", files.config, files.options
    if tiktoken.is_ranks_file(content):
        scaled = config.get("rope_scaling") or config.get("rope_parameters") or {}
        since_3_1 = scaled.get("rope_type") == "llama3" or files.json("params.json").get(
            "use_scaled_rope"
        )
        return tiktoken.from_ranks_file(content, size, since_3_1=bool(since_3_1))
    vocabulary = sentencepiece.from_model_file(content)
    if vocabulary.algorithm is Algorithm.UNIGRAM:
        return vocabulary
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
    lines = (line.strip(" ") for line in files.lines("merges.txt"))
    merges = [line for line in lines if line and not line.startswith("#version")]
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
