"""A vocabulary as the tokenizers library's Tokenizer, and as the files that transformers reads."""

import json
from base64 import b64encode
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .files import is_kept_option
from .gguf_keys import padding_text
from .pre_tokenizers import DIGIT, GPT2, MMBERT, PRE_TOKENIZERS
from .vocabulary import (
    ADDED_KINDS,
    NORMAL,
    SPACE,
    UNUSED,
    USER_DEFINED,
    Algorithm,
    Json,
    Vocabulary,
    splits,
)

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def tokenizer_files(vocabulary: Vocabulary, *, max_length: int | None = None) -> dict[str, bytes]:
    # transformers rebuilds the pipeline of any more specific class, and may get it wrong.
    options: Json = {"tokenizer_class": "PreTrainedTokenizerFast", **named_tokens(vocabulary)}
    if max_length:
        options["model_max_length"] = max_length
    if vocabulary.algorithm is Algorithm.WORDPIECE:
        options["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    options |= {key: value for key, value in vocabulary.options.items() if is_kept_option(key)}
    return {
        "tokenizer.json": build_tokenizer(vocabulary).to_str().encode(),
        "tokenizer_config.json": json.dumps(options, indent=1).encode(),
    }


def named_tokens(vocabulary: Vocabulary) -> dict[str, str]:
    """Return the texts of `bos_token` and the like, by transformers' names for them."""
    ids = {role: n for role, n in vocabulary.special.items() if role not in ("eot", "eom")}
    if {"bos", "sep"} <= ids.keys() and vocabulary.adds_eos:
        ids["cls"] = ids["bos"]
    return {f"{role}_token": vocabulary.tokens[number].text for role, number in ids.items()}


def build_tokenizer(vocabulary: Vocabulary, *, is_excerpt: bool = False) -> "Tokenizer":
    """An excerpt has only some of the tokens, under the ids that they have in the whole."""
    from tokenizers import AddedToken

    tokens = vocabulary.tokens
    added = sorted(number for number, token in tokens.items() if token.kind in ADDED_KINDS)
    ids = vocabulary.ids() if is_excerpt else _model_ids(vocabulary, set(added))
    tokenizer = _BUILDERS[vocabulary.algorithm](vocabulary, ids)
    tokenizer.add_tokens(
        [
            AddedToken(
                tokens[number].text,
                special=tokens[number].kind != USER_DEFINED,
                **{"normalized": False} | dict.fromkeys(vocabulary.matching.get(number, ()), True),
            )
            for number in added
        ]
    )
    if moved := [n for n in added if tokenizer.token_to_id(tokens[n].text) != n]:
        raise ValueError(f"the token '{tokens[moved[0]].text:.40}' has two ids")
    _add_framing(tokenizer, vocabulary)
    return tokenizer


def _model_ids(vocabulary: Vocabulary, added: set[int]) -> dict[str, int]:
    """Leave out the added tokens at the end, which the library numbers from the model's size on."""
    tokens, end = vocabulary.tokens, max(vocabulary.tokens) + 1
    while end - 1 in added and end - 1 != _unknown(vocabulary):
        end -= 1
    return {tokens[n].text if n in tokens else padding_text(n): n for n in range(end)}


def _unknown(vocabulary: Vocabulary) -> int | None:
    """Return the id that the model falls back on. Byte-level BPE never needs one."""
    is_needed = vocabulary.algorithm is not Algorithm.BYTE_LEVEL
    return vocabulary.special.get("unk") if is_needed else None


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> "Tokenizer":
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    splitting = PRE_TOKENIZERS[vocabulary.pre_tokenizer]
    merges = _usable_merges(vocabulary, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=vocabulary.whole_words))
    has_own_pattern = splitting.patterns[-1] == GPT2
    steps: list[Any] = [
        pre_tokenizers.Digits(individual_digits=True)
        if pattern == DIGIT
        else pre_tokenizers.Split(Regex(pattern), "isolated")
        for pattern in splitting.patterns[: -1 if has_own_pattern else None]
    ]
    spelling = pre_tokenizers.ByteLevel(
        add_prefix_space=False, trim_offsets=False, use_regex=has_own_pattern
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, spelling]) if steps else spelling
    if vocabulary.composes_accents:
        tokenizer.normalizer = (
            normalizers.NFKC() if vocabulary.folds_variants else normalizers.NFC()
        )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _usable_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """Some files keep merges of tokens that have since been replaced by added ones."""
    pairs = (merge.partition(" ") for merge in vocabulary.merges)
    return [(a, b) for a, _, b in pairs if a in ids and b in ids and a + b in ids]


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    # SentencePiece joins any two neighbours that make a token. Among equal scores, as runs of
    # spaces have, it takes the leftmost pair, so the longest left part goes first.
    ranked = sorted(
        (-token.score, -len(left), number, left, right)
        for number, token in vocabulary.tokens.items()
        if token.kind in (NORMAL, USER_DEFINED) and token.text in ids
        for left, right in splits(token.text, ids)
    )
    return [merge[-2:] for merge in ranked]


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> "Tokenizer":
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    has_scores = vocabulary.algorithm is Algorithm.SENTENCEPIECE
    unknown = _unknown(vocabulary)
    model = models.BPE(
        ids,
        (_merges_by_score if has_scores else _usable_merges)(vocabulary, ids),
        fuse_unk=True,
        byte_fallback=True,
        unk_token=None if unknown is None else vocabulary.tokens[unknown].text,
    )
    tokenizer = Tokenizer(model)
    if vocabulary.pre_tokenizer == MMBERT:
        tokenizer.normalizer = normalizers.Replace(" ", SPACE)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always", split=True)
    elif scheme := vocabulary.prepend_scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    else:
        first: list[Any] = [normalizers.Prepend(SPACE)] * vocabulary.adds_space
        tokenizer.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    steps += [decoders.Strip(" ", left=1)] * vocabulary.adds_space
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _unigram(vocabulary: Vocabulary, ids: dict[str, int]) -> "Tokenizer":
    from tokenizers import decoders, models

    scores = {n: token.score for n, token in vocabulary.tokens.items() if token.kind != UNUSED}
    lowest = min(scores.values())  # the unknown token's cost is reckoned from this
    if len(ids) <= max(ids.values()):
        raise ValueError("a token has two ids")
    tokenizer = _unigram_steps(vocabulary)
    pieces = [(text, scores.get(number, lowest)) for text, number in ids.items()]
    tokenizer.model = models.Unigram(pieces, vocabulary.special["unk"], byte_fallback=False)
    tokenizer.decoder = decoders.Metaspace(SPACE, "always" if vocabulary.adds_space else "never")
    return tokenizer


def _unigram_steps(vocabulary: Vocabulary) -> "Tokenizer":
    """Return a tokenizer with all that comes before Unigram, and an empty model."""
    from tokenizers import Tokenizer

    spacing = vocabulary.spacing or vocabulary.usual_spacing
    table = {"type": "Precompiled", "precompiled_charsmap": b64encode(vocabulary.charsmap).decode()}
    normalizers = [table] * bool(vocabulary.charsmap) + spacing["normalizer"]
    pipeline = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": spacing["pre_tokenizer"]},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    return Tokenizer.from_str(json.dumps(pipeline))


def unigram_words(vocabulary: Vocabulary) -> Callable[[str], list[str]]:
    """Return a function from a text to the words that Unigram gets."""
    steps = _unigram_steps(vocabulary)
    normalized, split = steps.normalizer.normalize_str, steps.pre_tokenizer.pre_tokenize_str
    return lambda text: [word for word, _ in split(normalized(text))]


def _wordpiece(vocabulary: Vocabulary, ids: dict[str, int]) -> "Tokenizer":
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    unknown = vocabulary.tokens[vocabulary.special["unk"]].text
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=vocabulary.lowercases, strip_accents=vocabulary.strips_accents
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(cleanup=vocabulary.cleans_spaces)
    return tokenizer


_BUILDERS = {
    Algorithm.BYTE_LEVEL: _byte_level,
    Algorithm.SENTENCEPIECE: _sentencepiece,
    Algorithm.CHARACTER_LEVEL: _sentencepiece,
    Algorithm.UNIGRAM: _unigram,
    Algorithm.WORDPIECE: _wordpiece,
}


def _add_framing(tokenizer: "Tokenizer", vocabulary: Vocabulary) -> None:
    from tokenizers import processors

    is_wordpiece = vocabulary.algorithm is Algorithm.WORDPIECE
    before = ["bos"] * vocabulary.adds_bos
    after = ["sep" if is_wordpiece else "eos"] * vocabulary.adds_eos
    between = ["sep"] * vocabulary.adds_sep if after else before
    ids = {role: vocabulary.special[role] for role in before + between + after}
    texts = {role: vocabulary.tokens[number].text for role, number in ids.items()}
    # A template names a token by its text, unless the template's own syntax is in that.
    names = {role: role if set(text) & set(" :$") else text for role, text in texts.items()}

    def framed(text: str, lead: list[str], segment: int) -> list[str]:
        parts = [*map(names.__getitem__, lead), text, *map(names.__getitem__, after)]
        return [f"{part}:{segment}" for part in parts]

    single = framed("$A", before, 0)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single,
        pair=single
        + framed("$B", between, int(is_wordpiece or vocabulary.types_pairs or not after)),
        special_tokens=[{"id": names[r], "ids": [ids[r]], "tokens": [texts[r]]} for r in ids],
    )
