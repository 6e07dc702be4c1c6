"""Vocabularies from tokenizer.json, accepted only where llama.cpp has the same pipeline."""

import json
from typing import Any

from .content import OTHER_CONVERTER, RefusalError
from .vocabulary import BYTE, BYTE_TOKENS, NORMAL, SPACE, UNKNOWN, Token, Vocabulary, splits

Json = dict[str, Any]

_CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
LLAMA3_WORDS = rf"{_CONTRACTIONS_AND_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTIONS_AND_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
)
_GPT2, _DIGITS = "ByteLevel's own pattern", "single digits"
# (the splits made, in order; whether a word that is a token skips merging): llama.cpp's name
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGITS, _GPT2), False): "smollm",
    ((LLAMA3_WORDS,), True): "llama-bpe",
    ((LLAMA3_WORDS,), False): "smaug-bpe",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


def _steps(tokenizer: Json, stage: str, members: str) -> list[Json]:
    def flattened(step: Json | None) -> list[Json]:
        if step and step["type"] == "Sequence":
            return [inner for member in step[members] for inner in flattened(member)]
        return [step] if step else []

    return flattened(tokenizer.get(stage))


def _unknown(part: str, found: object) -> RefusalError:
    return RefusalError(
        f"the {part} in tokenizer.json is unknown: {json.dumps(found, ensure_ascii=False):.400}; "
        f"{OTHER_CONVERTER}"
    )


def is_byte_level(tokenizer: Json) -> bool:
    steps = _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    return any(step["type"] == "ByteLevel" for step in steps)


def _bpe(tokenizer: Json) -> tuple[dict[str, int], list[tuple[str, str]]]:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise _unknown("model", model["type"])
    for affix in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(affix):
            raise _unknown(affix, model[affix])
    if len(set(model["vocab"].values())) < len(model["vocab"]):
        raise ValueError("two tokens have one id")
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    return model["vocab"], [(left, right) for left, right in pairs]


def byte_level_vocabulary(tokenizer: Json) -> Vocabulary:
    ids, merges = _bpe(tokenizer)
    vocabulary = Vocabulary(
        {number: Token(text) for text, number in ids.items()},
        _pre_tokenizer_name(tokenizer),
        [f"{left} {right}" for left, right in merges],
    )
    if not merges:
        raise RefusalError(
            f"tokenizer.json has no merges, which llama.cpp needs; {OTHER_CONVERTER}"
        )
    normalizers = _steps(tokenizer, "normalizer", "normalizers")
    if normalizers == [{"type": "NFC"}]:
        vocabulary.notices.append(
            "tokenizer.json composes accents (NFC) and llama.cpp does not; give it NFC text"
        )
    elif normalizers:
        raise _unknown("normalizer", normalizers)
    return vocabulary


def _pre_tokenizer_name(tokenizer: Json) -> str:
    steps = _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    *leading, last = steps
    made = [_split_made(step) for step in leading] + [_GPT2] * last.get("use_regex", True)
    skips_merging = bool(tokenizer["model"].get("ignore_merges"))
    name = _PRE_TOKENIZERS.get((tuple(made), skips_merging))
    if name is None or last["type"] != "ByteLevel" or last["add_prefix_space"]:
        raise _unknown("pre-tokenizer", [*steps, {"ignore_merges": skips_merging}])
    return name


def _split_made(step: Json) -> str:
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGITS
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step.get("invert"):
        return str(step["pattern"].get("Regex"))
    return str(step)  # in no table


def merged_ids(tokenizer: Json) -> set[int]:
    """Give the ids that are not added tokens. A fine-tune may extend them in this file alone."""
    added = {token["id"] for token in tokenizer.get("added_tokens", ())}
    return set(_bpe(tokenizer)[0].values()) - added


def _adds_space(tokenizer: Json) -> bool:
    """Say whether a SentencePiece pipeline, in its older or newer form, starts with a space."""
    normalizers = _steps(tokenizer, "normalizer", "normalizers")
    steps = _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    if not steps and normalizers in ([_REPLACE_SPACES], [_PREPEND_SPACE, _REPLACE_SPACES]):
        return _PREPEND_SPACE in normalizers
    if normalizers:
        raise _unknown("normalizer", normalizers)
    match steps:
        case [{"type": "Metaspace", "split": False} as step] if step["replacement"] == SPACE:
            return step.get("prepend_scheme") != "never"
    raise _unknown("pre-tokenizer", steps)


def sentencepiece_vocabulary(tokenizer: Json) -> Vocabulary:
    """Recover scores from the order of the merges, for a folder without tokenizer.model."""
    ids, merges = _bpe(tokenizer)
    vocabulary = Vocabulary({}, adds_space=_adds_space(tokenizer))
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    kinds = dict.fromkeys(BYTE_TOKENS, BYTE) | {tokenizer["model"].get("unk_token"): UNKNOWN}
    added = {token["content"] for token in tokenizer.get("added_tokens", ())}
    listed = set(merges)
    for text, number in ids.items():
        kind = kinds.get(text, NORMAL)
        # llama.cpp joins any two neighbours that make a token, whether or not a merge says so.
        if kind == NORMAL and text not in added and not listed.issuperset(splits(text, ids)):
            raise RefusalError(
                f"the merges in tokenizer.json are not SentencePiece's (see '{text:.40}'); "
                "put a tokenizer.model with the same tokens beside it"
            )
        vocabulary.tokens[number] = Token(text, kind, -float(ranks.get(text, len(ranks))))
    return vocabulary


def surrounding_ids(tokenizer: Json) -> tuple[list[int], list[int]]:
    """Give the token, if any, that is put before a text, and that which is put after it."""
    sides: tuple[list[int], list[int]] = [], []
    for step in _steps(tokenizer, "post_processor", "processors"):
        if step["type"] == "TemplateProcessing":
            side = sides[0]
            for item in step["single"]:
                if "Sequence" in item:
                    side = sides[1]
                else:
                    side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
        if step["type"] not in ("TemplateProcessing", "ByteLevel") or max(map(len, sides)) > 1:
            raise _unknown("post-processor", step)
    return sides
