"""Reading tokenizer.json: each of its steps is understood, named in a notice, or refused."""

import json
from collections.abc import Iterable, Iterator

from . import pre_tokenizers
from .vocabulary import (
    BYTE,
    BYTE_TOKENS,
    CONTINUATION,
    NORMAL,
    OTHER_CONVERTER,
    SPACE,
    UNKNOWN,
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
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_UNMARK_SPACES = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
_STRIP_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_PLAIN_DECODERS = {
    Algorithm.BYTE_LEVEL: ("ByteLevel", "Fuse"),
    Algorithm.SENTENCEPIECE: ("ByteFallback", "Fuse", "Metaspace"),
    Algorithm.WORDPIECE: ("WordPiece",),
}
_LONGEST_WORDPIECE_WORD = 100  # characters, by default; a longer word is the unknown token


def from_tokenizer_json(pipeline: Json, bert_settings: Json) -> Vocabulary:
    model = pipeline["model"]
    # The oldest files do not state the type.
    kind = model.get("type", "BPE" if "merges" in model else "WordPiece")
    if any(step["type"] == "ByteLevel" for step in _steps(pipeline, "pre_tokenizer")):
        vocabulary = _byte_level(pipeline)
    elif kind == "WordPiece":
        vocabulary = _wordpiece(pipeline, bert_settings)
    else:
        vocabulary = _sentencepiece(pipeline)
    if rewriting := [
        step
        for step in _steps(pipeline, "decoder")
        if step["type"] not in _PLAIN_DECODERS[vocabulary.algorithm]
        and (vocabulary.algorithm, step)
        not in [(Algorithm.SENTENCEPIECE, usual) for usual in (_UNMARK_SPACES, _STRIP_SPACE)]
    ]:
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
    merges = pipeline["model"]["merges"]
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
    return [(left, right) for left, right in pairs]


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
    if not merges:
        raise UnsupportedTokenizerError(
            f"tokenizer.json has no merges, which llama.cpp needs; {OTHER_CONVERTER}"
        )
    normalizers = _steps(pipeline, "normalizer")
    if normalizers not in ([], [{"type": "NFC"}]):
        raise _unknown("normalizer", normalizers)
    whole_words = bool(pipeline["model"].get("ignore_merges"))
    vocabulary = Vocabulary(
        Algorithm.BYTE_LEVEL,
        numbered(ids),
        pre_tokenizer=_pre_tokenizer_name(_steps(pipeline, "pre_tokenizer"), whole_words),
        merges=[f"{left} {right}" for left, right in merges],
        composes_accents=bool(normalizers),
    )
    if whole_words != pre_tokenizers.PRE_TOKENIZERS[vocabulary.pre_tokenizer].whole_words:
        counts = _piece_counts(_ordinary_tokens(pipeline), ids, merges)
        if unreached := [text for text, count in counts if count > 1]:
            vocabulary.differences.append(
                f"llama.cpp's {vocabulary.pre_tokenizer} has the opposite of tokenizer.json's "
                f"ignore_merges, so {len(unreached)} words get other ids, such as "
                f"'{unreached[0]:.40}'"
            )
    return vocabulary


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
    """Recover SentencePiece's scores from the order of the merges."""
    vocabulary = Vocabulary(Algorithm.SENTENCEPIECE, {})
    ids, merges = _bpe(pipeline)
    _read_spacing(pipeline, vocabulary)
    model = pipeline["model"]
    if not model.get("byte_fallback"):
        raise UnsupportedTokenizerError(
            "tokenizer.json has no byte fallback, which llama.cpp always uses; "
            "export to another format"
        )
    _check_merges(pipeline, ids, merges)
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    kinds = dict.fromkeys(BYTE_TOKENS, BYTE) | {model.get("unk_token"): UNKNOWN}
    for number, (text, _, _) in numbered(ids).items():
        score = -float(ranks.get(text, len(ranks)))
        vocabulary.tokens[number] = Token(text, kinds.get(text, NORMAL), score)
    return vocabulary


def _check_merges(pipeline: Json, ids: dict[str, int], merges: Merges) -> None:
    """llama.cpp joins any two neighbours that make a token, whether or not a merge says so.

    That changes the result only if the merges leave some token's own text in two pieces.
    """
    listed = set(merges)
    unlisted = [t for t in _ordinary_tokens(pipeline) if not listed.issuperset(splits(t, ids))]
    counts = _piece_counts(unlisted, ids, merges) if unlisted else ()
    if stuck := next((text for text, count in counts if count == 2), None):
        raise UnsupportedTokenizerError(
            f"the merges in tokenizer.json are not SentencePiece's: llama.cpp would make the "
            f"token '{stuck:.40}', and they do not; export to another format"
        )


def _read_spacing(pipeline: Json, vocabulary: Vocabulary) -> None:
    """Older files mark and add spaces in the normalizer, newer ones in a Metaspace step."""
    normalizers, steps = _steps(pipeline, "normalizer"), _steps(pipeline, "pre_tokenizer")
    if normalizers in ([_MARK_SPACES], [_PREPEND_SPACE, _MARK_SPACES]):
        # Gemma's then splits at spaces, of which none are left.
        if any(step.get("pattern") != {"String": " "} or step.get("invert") for step in steps):
            raise _unknown("pre-tokenizer", steps)
        vocabulary.adds_space = _PREPEND_SPACE in normalizers
        return
    if normalizers:
        raise _unknown("normalizer", normalizers)
    if [(step["type"], step.get("replacement")) for step in steps] != [("Metaspace", SPACE)]:
        raise _unknown("pre-tokenizer", steps)
    # Splitting before each space changes nothing unless a token reaches across one.
    if steps[0].get("split", True) and any(SPACE in t[1:] for t in _ordinary_tokens(pipeline)):
        raise _unknown("pre-tokenizer", steps)
    scheme = steps[0].get("prepend_scheme", "always")
    if scheme not in ("always", "first", "never"):
        raise _unknown("pre-tokenizer", steps)
    vocabulary.adds_space = scheme != "never" and steps[0].get("add_prefix_space", True)
    vocabulary.prepend_scheme = scheme if vocabulary.adds_space else None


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
