"""Reading tokenizer.json: each of its steps is understood, named in a notice, or refused."""

import base64
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import pre_tokenizers
from .building import unigram_words
from .vocabulary import (
    BYTE,
    BYTE_TOKENS,
    CONTINUATION,
    MARK_SPACES,
    NORMAL,
    OTHER_CONVERTER,
    PREPEND_SPACE,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    Algorithm,
    Json,
    Token,
    UnsupportedTokenizerError,
    Vocabulary,
    numbered,
    splits,
)

Merges = list[tuple[str, str]]

_MEMBERS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
# Metaspace adds no space before a text that starts with one, so transformers doubles that first.
_DOUBLE_FIRST_SPACE = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": SPACE * 2}
_UNMARK_SPACES = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
_STRIP_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_PLAIN_DECODERS = {Algorithm.BYTE_LEVEL: ("ByteLevel", "Fuse"), Algorithm.WORDPIECE: ("WordPiece",)}
_SENTENCEPIECE_DECODERS = ("ByteFallback", "Fuse", "Metaspace")
# What a step before Unigram may replace. Each of these matches only spaces.
_SPACE_PATTERNS = (" ", " {2,}", r"\A +| +\z", rf"\A{SPACE}")
_GEMMA4_TURN_END = "<turn|>"
_LONGEST_WORDPIECE_WORD = 100  # characters, by default; a longer word is the unknown token


def from_tokenizer_json(pipeline: Json, bert_settings: Json) -> Vocabulary:
    model = pipeline["model"]
    # The oldest files do not state the type.
    guess = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    kind = model.get("type", guess)
    if any(step["type"] == "ByteLevel" for step in _steps(pipeline, "pre_tokenizer")):
        vocabulary = _byte_level(pipeline)
    elif kind == "WordPiece":
        vocabulary = _wordpiece(pipeline, bert_settings)
    elif kind == "Unigram":
        vocabulary = _unigram(pipeline)
    else:
        vocabulary = _sentencepiece(pipeline)
    plain = _PLAIN_DECODERS.get(vocabulary.algorithm, _SENTENCEPIECE_DECODERS)
    usual = (_UNMARK_SPACES, _STRIP_SPACE) if plain is _SENTENCEPIECE_DECODERS else ()
    decoders = _steps(pipeline, "decoder")
    if rewriting := [step for step in decoders if step["type"] not in plain and step not in usual]:
        vocabulary.differences.append(
            f"GGUF cannot hold the decoder steps {_shown(rewriting)} of tokenizer.json, so "
            "llama.cpp will print other text"
        )
    return vocabulary


def _steps(pipeline: Json, stage: str) -> list[Json]:
    def flattened(step: Json | None) -> list[Json]:
        if step and step["type"] == "Sequence":
            return [inner for member in step[_MEMBERS[stage]] for inner in flattened(member)]
        return [step] if step else []

    return flattened(pipeline.get(stage))


def _shown(value: object) -> str:
    return f"{json.dumps(value, ensure_ascii=False):.800}"


def _unknown(part: str, found: object) -> UnsupportedTokenizerError:
    return UnsupportedTokenizerError(
        f"the {part} in tokenizer.json is unknown: {_shown(found)}; {OTHER_CONVERTER}"
    )


def merges_of(pipeline: Json) -> Merges:
    """Turn them into pairs in place, with one copy of each text. Gemma's take 100 MB as parsed."""
    merges: list[Any] = pipeline["model"]["merges"]
    for rank, merge in enumerate(merges):
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        merges[rank] = sys.intern(left), sys.intern(right)
    return merges


def _bpe(pipeline: Json) -> tuple[dict[str, int], Merges]:
    model = pipeline["model"]
    if model.get("type", "BPE") != "BPE":
        raise _unknown("model", model["type"])
    for setting in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
        if model.get(setting):
            raise _unknown(setting, model[setting])
    return model["vocab"], merges_of(pipeline)


def _ordinary_tokens(pipeline: Json) -> Iterator[str]:
    added = {token["content"] for token in pipeline.get("added_tokens", ())}
    return (text for text in pipeline["model"]["vocab"] if text not in added)


def _piece_counts(
    texts: Iterable[str], ids: dict[str, int], merges: Merges
) -> Iterator[tuple[str, int]]:
    """Return each text with the number of tokens that the merges leave of it."""
    from tokenizers.models import BPE

    model = BPE(ids, merges)
    return ((text, len(model.tokenize(text))) for text in texts)


def _byte_level(pipeline: Json) -> Vocabulary:
    ids, merges = _bpe(pipeline)
    normalizers = _steps(pipeline, "normalizer")
    if normalizers not in ([], [{"type": "NFC"}], [{"type": "NFKC"}]):
        raise _unknown("normalizer", normalizers)
    steps, whole_words = _steps(pipeline, "pre_tokenizer"), pipeline["model"].get("ignore_merges")
    vocabulary = Vocabulary(
        Algorithm.BYTE_LEVEL,
        numbered(ids),
        pre_tokenizer=_pre_tokenizer_name(steps, bool(whole_words)),
        merges=_listed_merges(merges),
        whole_words=bool(whole_words),
        composes_accents=bool(normalizers),
        folds_variants={"type": "NFKC"} in normalizers,
    )
    theirs = pre_tokenizers.PRE_TOKENIZERS[vocabulary.pre_tokenizer]
    if vocabulary.whole_words != theirs.whole_words:
        counts = _piece_counts(_ordinary_tokens(pipeline), ids, merges)
        if unreached := [text for text, count in counts if count > 1]:
            difference = (
                f"llama.cpp's {vocabulary.pre_tokenizer} has the opposite of tokenizer.json's "
                f"ignore_merges, so {len(unreached)} words get other ids, such as "
                f"'{unreached[0]:.40}'"
            )
            if not theirs.from_ranks:
                raise UnsupportedTokenizerError(f"{difference}; export to another format")
            vocabulary.differences.append(difference)
    return vocabulary


def _listed_merges(merges: Merges) -> list[str]:
    if not merges:
        raise UnsupportedTokenizerError(
            f"tokenizer.json has no merges, which llama.cpp needs; {OTHER_CONVERTER}"
        )
    return [f"{left} {right}" for left, right in merges]


def _pre_tokenizer_name(steps: list[Json], whole_words: bool) -> str:
    *leading, last = steps
    patterns = [*map(_pattern, leading), *[pre_tokenizers.GPT2] * last.get("use_regex", True)]
    name = pre_tokenizers.name_for(patterns, whole_words=whole_words)
    if name is None or last["type"] != "ByteLevel" or last["add_prefix_space"]:
        raise _unknown("pre-tokenizer", [*steps, {"ignore_merges": whole_words}])
    return name


def _pattern(step: Json) -> str:
    """Return the pattern whose matches this step cuts out, or else text that is in no table."""
    if step["type"] == "Digits":
        return pre_tokenizers.DIGIT + "+" * (not step["individual_digits"])
    if step["type"] == "Split":
        pattern = str(step["pattern"].get("Regex"))
        # Dropping what does not match drops nothing, if the pattern has a branch for all symbols.
        keeps_matches = step["behavior"] == "Removed" and step.get("invert")
        if step["behavior"] == "Isolated" or (keeps_matches and r"?[^\s\p{L}" in pattern):
            return pattern
    return str(step)


def _sentencepiece(pipeline: Json) -> Vocabulary:
    """Recover SentencePiece's scores from the order of the merges, where scores can stand for them.

    Every build of llama.cpp reads scores, and only newer ones take merges of characters.
    """
    vocabulary = Vocabulary(Algorithm.SENTENCEPIECE, {})
    ids, merges = _bpe(pipeline)
    normalizers, steps = _steps(pipeline, "normalizer"), _steps(pipeline, "pre_tokenizer")
    # With no space to add after them, such tokens are the same as added ones.
    symbols = (
        _user_defined(steps[0], ids) if normalizers == [MARK_SPACES] and len(steps) == 1 else []
    )
    splits_words = _read_spacing(normalizers, [] if symbols else steps, vocabulary)
    model = pipeline["model"]
    if not model.get("byte_fallback"):
        raise UnsupportedTokenizerError(
            "tokenizer.json has no byte fallback, which llama.cpp always uses; "
            "export to another format"
        )
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    kinds = (
        dict.fromkeys(symbols, USER_DEFINED)
        | dict.fromkeys(BYTE_TOKENS, BYTE)
        | {model.get("unk_token"): UNKNOWN}
    )
    vocabulary.tokens = numbered(ids)
    for number, (text, _, _) in vocabulary.tokens.items():
        score = -float(ranks.get(text, len(ranks)))
        vocabulary.tokens[number] = Token(text, kinds.get(text, NORMAL), score)
    del ranks  # its memory serves the list of merges
    added = {token["content"] for token in pipeline.get("added_tokens", ())}
    # Splitting before each space changes nothing unless a token reaches across one.
    if splits_words and any(SPACE in text[1:] for text in ids):
        # llama.cpp's mmbert starts each line with a space, as Metaspace does after an added token.
        if vocabulary.prepend_scheme != "always" or "\n" not in added:
            raise _unknown("pre-tokenizer", steps)
        return _by_merges(vocabulary, pre_tokenizers.MMBERT, merges)
    is_gemma4 = _GEMMA4_TURN_END in added and not vocabulary.adds_space
    stuck = None if is_gemma4 else _unmerged_token(pipeline, ids, merges)
    if not (is_gemma4 or stuck):
        return vocabulary
    if vocabulary.adds_space:
        raise UnsupportedTokenizerError(
            f"the merges in tokenizer.json are not SentencePiece's: llama.cpp would make the "
            f"token '{stuck:.40}', and they do not; export to another format"
        )
    return _by_merges(vocabulary, pre_tokenizers.GEMMA4, merges)


def _by_merges(vocabulary: Vocabulary, pre_tokenizer: str, merges: Merges) -> Vocabulary:
    vocabulary.algorithm, vocabulary.pre_tokenizer = Algorithm.CHARACTER_LEVEL, pre_tokenizer
    vocabulary.merges, vocabulary.prepend_scheme = _listed_merges(merges), None
    made = (left + right for left, right in merges)
    if across := next((text for text in made if "\n" in text and text.strip("\n")), None):
        vocabulary.differences.append(
            f"llama.cpp splits text at line ends, so it never makes tokens such as {across!r:.40}"
        )
    return vocabulary


def _unmerged_token(pipeline: Json, ids: dict[str, int], merges: Merges) -> str | None:
    """Return a token that SentencePiece would make, and that the merges do not.

    It joins any two neighbours that make a token. That changes the result only if the merges leave
    some token's own text in two pieces.
    """
    listed = set(merges)
    unlisted = [t for t in _ordinary_tokens(pipeline) if not listed.issuperset(splits(t, ids))]
    counts = _piece_counts(unlisted, ids, merges) if unlisted else ()
    return next((text for text, count in counts if count == 2), None)


def _read_spacing(normalizers: list[Json], steps: list[Json], vocabulary: Vocabulary) -> bool:
    """Find where a space is added, and return whether the text is split before each one.

    Older files mark and add spaces in the normalizer, and newer ones in a Metaspace step.
    """
    if MARK_SPACES in normalizers:  # Gemma's then splits at spaces, of which none are left
        steps = [s for s in steps if s.get("pattern") != {"String": " "} or s.get("invert")]
    if not steps and normalizers in ([MARK_SPACES], [PREPEND_SPACE, MARK_SPACES]):
        vocabulary.adds_space = PREPEND_SPACE in normalizers
        return False
    if [(step["type"], step.get("replacement")) for step in steps] != [("Metaspace", SPACE)]:
        raise _unknown("pre-tokenizer", steps)
    scheme = steps[0].get("prepend_scheme", "always")
    if scheme not in ("always", "first", "never"):
        raise _unknown("pre-tokenizer", steps)
    adds_always = scheme == "always" and normalizers == [MARK_SPACES, _DOUBLE_FIRST_SPACE]
    if not adds_always and normalizers not in ([], [MARK_SPACES]):
        raise _unknown("normalizer", normalizers)
    vocabulary.adds_space = scheme != "never" and steps[0].get("add_prefix_space", True)
    vocabulary.prepend_scheme = scheme if vocabulary.adds_space and not adds_always else None
    return bool(steps[0].get("split", True))


def _user_defined(step: Json, ids: Mapping[str, int]) -> list[str]:
    """Return the tokens that a step cuts out, if that is all it does, as SentencePiece would."""
    if step["type"] != "Split" or step["behavior"] != "Isolated":
        return []
    branches = re.findall(r"(?:\\.|[^|])+", step["pattern"].get("Regex", ""), re.DOTALL)
    texts = [re.sub(r"\\(.)", r"\1", branch, flags=re.DOTALL) for branch in branches]
    is_literal = list(map(re.escape, texts)) == branches
    return texts if is_literal and all(map(ids.__contains__, texts)) else []


def _unigram(pipeline: Json) -> Vocabulary:
    """The steps for spaces have many forms, so the switches come from trying them on text."""
    model, normalizers = pipeline["model"], _steps(pipeline, "normalizer")
    tokens = {
        n: Token(text, NORMAL, float(score)) for n, (text, score) in enumerate(model["vocab"])
    }
    if model.get("byte_fallback") or model["unk_id"] is None:
        raise UnsupportedTokenizerError(
            "llama.cpp's Unigram falls back on the unknown token, and tokenizer.json's does not; "
            "export to another format"
        )
    tokens[model["unk_id"]] = tokens[model["unk_id"]]._replace(kind=UNKNOWN)
    vocabulary = Vocabulary(Algorithm.UNIGRAM, tokens, {"unk": model["unk_id"]})
    if normalizers and normalizers[0]["type"] == "Precompiled":
        vocabulary.charsmap = base64.b64decode(normalizers.pop(0)["precompiled_charsmap"] or "")
    steps = _steps(pipeline, "pre_tokenizer")
    if not all(map(_only_moves_spaces, normalizers)):
        raise _unknown("normalizer", normalizers)
    if not all(map(_only_moves_spaces, steps)):
        raise _unknown("pre-tokenizer", steps)
    vocabulary.spacing = {"normalizer": normalizers, "pre_tokenizer": steps}
    words = unigram_words(vocabulary)
    vocabulary.adds_space = words("a") == [f"{SPACE}a"]
    vocabulary.collapses_spaces = words("a  b") == words("a b")
    reaches_across = len(words("a b")) > 1 and any(SPACE in t.text[1:] for t in tokens.values())
    if reaches_across or "".join(words("a b")).removeprefix(SPACE) != f"a{SPACE}b":
        raise _unknown("pre-tokenizer", steps)
    return vocabulary


def _only_moves_spaces(step: Json) -> bool:
    if step["type"] in ("Replace", "Split"):
        (pattern,) = step["pattern"].values()
        return pattern in _SPACE_PATTERNS and not step.get("content", "").strip(f" {SPACE}")
    return step["type"] in ("Strip", "WhitespaceSplit", "Metaspace") or step == PREPEND_SPACE


def _wordpiece(pipeline: Json, overruling: Json) -> Vocabulary:
    model, normalizers = pipeline["model"], _steps(pipeline, "normalizer")
    if (prefix := model.get("continuing_subword_prefix", CONTINUATION)) != CONTINUATION:
        raise _unknown("continuing_subword_prefix", prefix)
    if (steps := _steps(pipeline, "pre_tokenizer")) != [{"type": "BertPreTokenizer"}]:
        raise _unknown("pre-tokenizer", steps)
    if [step["type"] for step in normalizers] != ["BertNormalizer"]:
        raise _unknown("normalizer", normalizers)
    settings = normalizers[0] | overruling
    vocabulary = wordpiece_vocabulary(model["vocab"], settings)
    vocabulary.special["unk"] = model["vocab"][model["unk_token"]]
    vocabulary.cleans_spaces = all(s.get("cleanup", True) for s in _steps(pipeline, "decoder"))
    longest = model.get("max_input_chars_per_word", _LONGEST_WORDPIECE_WORD)
    if longest != _LONGEST_WORDPIECE_WORD:
        vocabulary.differences.append(
            f"tokenizer.json takes words of over {longest} characters as unknown, and llama.cpp "
            "does not"
        )
    return vocabulary


def wordpiece_vocabulary(ids: dict[str, int], settings: Json) -> Vocabulary:
    """`settings` are those of a BertNormalizer."""
    lowercases, strips = bool(settings["lowercase"]), settings.get("strip_accents")
    return Vocabulary(
        Algorithm.WORDPIECE,
        numbered(ids),
        lowercases=lowercases,
        strips_accents=lowercases if strips is None else bool(strips),
        differences=[
            f"the tokenizer's normalizer has {setting} off, and llama.cpp always has it on"
            for setting in ("clean_text", "handle_chinese_chars")
            if not settings.get(setting, True)
        ],
    )


def surrounding_ids(pipeline: Json) -> tuple[list[int], list[int]]:
    """Return the token, if any, that is put before a text, and that which is put after it."""
    before: list[int] = []
    after: list[int] = []
    for step in _steps(pipeline, "post_processor"):
        if step["type"] == "TemplateProcessing":
            side = before
            for item in step["single"]:
                if "Sequence" in item:
                    side = after
                else:
                    side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
        elif step["type"] in ("BertProcessing", "RobertaProcessing") and "cls" in step:
            before.append(step["cls"][1])
            after.append(step["sep"][1])
        elif step["type"] != "ByteLevel":
            raise _unknown("post-processor", step)
        if len(before) > 1 or len(after) > 1:
            raise _unknown("post-processor", step)
    return before, after


def pair_framing(pipeline: Json) -> tuple[list[int], bool]:
    """Return the tokens between a pair of texts, and whether the second has the token type 1."""
    for step in _steps(pipeline, "post_processor"):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            is_bert = step["type"] == "BertProcessing"
            return [step["sep"][1]] * (1 if is_bert else 2), is_bert
        if step["type"] == "TemplateProcessing":
            items = step["pair"]
            first, second = (at for at, item in enumerate(items) if "Sequence" in item)
            names = (item["SpecialToken"]["id"] for item in items[first + 1 : second])
            between = [n for name in names for n in step["special_tokens"][name]["ids"]]
            return between, items[second]["Sequence"]["type_id"] == 1
    return [], False
