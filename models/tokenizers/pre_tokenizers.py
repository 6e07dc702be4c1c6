"""The ways in which byte-level BPE splits text into words, and llama.cpp's names for them."""

from typing import NamedTuple

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_CHINESE_AND_KANA = "[一-龥\u3040-ゟ\u30a0-ヿ]+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_BLOOM = r" ?[^(\s|.,!?" + "…。\uff0c、।\u06d4،)]+"
_CJK = "[一-龥ࠀ-一가-\ud7ff]+"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


_LLAMA3 = _either(_CONTRACTION, _LEAD + r"\p{L}+", _DIGITS, _SYMBOLS + r"[\r\n]*", SPACES)
_QWEN2 = _LLAMA3.replace(_DIGITS, DIGIT)
_QWEN35 = _either(
    _CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES
)
_SEED = _either(_CONTRACTION, _LEAD + r"\p{L}+", DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+", SPACES)
_TEKKEN = _either(*_CASED_WORDS, DIGIT, _SYMBOLS + r"[\r\n/]*", SPACES)
_GPT4O = _either(
    *(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _DIGITS, _SYMBOLS + r"[\r\n/]*", SPACES
)
_DEEPSEEK3 = _either(
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    SPACES,
)
_SPARK = _DEEPSEEK3.replace(r"+[\r\n]*|\s*[\r\n]+", r"+|[\r\n]")
_EXAONE_MOE = _either(
    _CONTRACTION,
    _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
    DIGIT,
    _SYMBOLS + r"[\r\n/]?",
    SPACES,
)
_SPACES_IN_POWERS_OF_TWO = _either(
    r"\s*[\r\n]+",
    *(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1)),
    r"\s{1,2}(?!\S)|\s{1}",
)
# Other spellings of the same patterns.
_RESPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"\p{N}{1}": DIGIT,
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    "'(?i:[sdmt]|ll|ve|re)": _CONTRACTION,
    "'(?:[sdmt]|ll|ve|re)": "'s|'t|'re|'ve|'m|'ll|'d",
    r"\s*[\r\n]|": r"\s*[\r\n]+|",
    # In these places, nothing that follows could match what a greedy repeat gives back.
    r"]?+\p{L}": r"]?\p{L}",
    r"\p{L}++|": r"\p{L}+|",
    r"]++[\r\n]*": r"]+[\r\n]*",
    r"[\r\n]*+|": r"[\r\n]*|",
}
# llama.cpp's names for character-level BPE. The first splits nowhere, the last before each space.
GEMMA4, MMBERT = "gemma4", "mmbert"
CHARACTER_LEVEL_NAMES = {
    **dict.fromkeys((GEMMA4, "granite-embed-multi-311m", "sarvam-moe"), GEMMA4),
    MMBERT: MMBERT,
}


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each in turn cuts its matches out of the pieces so far
    whole_words: bool = False  # a word that is a token skips merging (`ignore_merges`)
    adds_bos: bool = False  # what llama.cpp assumes where the file does not say
    aliases: str = ""  # llama.cpp's other names for it, with spaces between them
    # Made from tiktoken's ranks, and published both with and without `ignore_merges`.
    from_ranks: bool = False


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(
        (GPT2,),
        aliases="phi-2 mpt olmo jais roberta-bpe exaone4 granite-docling trillion mellum a.x-4.0 "
        "gigachat modern-bert jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
    ),
    "smollm": PreTokenizer(
        (DIGIT, GPT2),
        aliases="starcoder refact command-r codeshell exaone minerva-7b mellum2",
    ),
    "llama-bpe": PreTokenizer(
        (_LLAMA3,),
        True,
        True,
        aliases="llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano",
    ),
    "glm4": PreTokenizer((_LLAMA3,), True, aliases="glm5"),
    # Under smaug-bpe, older builds drop the space before punctuation when they detokenise.
    "dbrx": PreTokenizer((_LLAMA3,), aliases="smaug-bpe chatglm-bpe"),
    "minicpm5": PreTokenizer((_DIGITS, _LLAMA3.replace(_DIGITS, r"\p{N}+")), True),
    "jais-2": PreTokenizer((_LLAMA3.replace(SPACES, _SPACES_IN_POWERS_OF_TWO),)),
    "k2-horizon": PreTokenizer((_LLAMA3.replace(r"\p{L}+", r"(?:\p{L}|\p{M}|\u200C|\u200D)+"),)),
    "qwen2": PreTokenizer(
        (_QWEN2,),
        aliases="deepseek-r1-qwen stablelm2 hunyuan megrez kormo f2llmv2 domyn-edge solar-open "
        "grok-2 bailingmoe bailingmoe2 llada-moe",
        from_ranks=True,
    ),
    "qwen35": PreTokenizer((_QWEN35,)),
    "laguna": PreTokenizer((r"[^\n]+|[\n]+", _QWEN2)),
    "ufakzeka": PreTokenizer((_QWEN2.removeprefix(f"{_CONTRACTION}|"),)),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,)),
    "seed-coder": PreTokenizer((_SEED,)),
    "tekken": PreTokenizer(
        (_TEKKEN,), True, True, aliases="pixtral nemotron-3.5-embed", from_ranks=True
    ),
    "tekken-num3": PreTokenizer((_TEKKEN.replace(f"|{DIGIT}|", f"|{_THOUSANDS}|"),), True, True),
    "gpt-4o": PreTokenizer((_GPT4O,), aliases="llama4 minimax-m2 kanana2 talkie", from_ranks=True),
    "inkling2": PreTokenizer((_GPT4O,), True, aliases="granite-embed-multi-97m"),
    "tiny_aya": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O), aliases="cohere2moe"),
    "deepseek-v3": PreTokenizer(
        (_DIGITS, _CHINESE_AND_KANA, _DEEPSEEK3), aliases="hunyuan-dense joyai-llm hy_v4"
    ),
    "spark2_5": PreTokenizer((_DIGITS, _CHINESE_AND_KANA, _SPARK, DIGIT)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT)),
    "bloom": PreTokenizer((_BLOOM,), aliases="poro-chat gpt3-finnish"),
    "viking": PreTokenizer((_BLOOM, DIGIT)),
    "falcon": PreTokenizer((r"[\p{P}\$\+<=>\^~\|`]+", GPT2, "[0-9][0-9][0-9]")),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
}
_ASCII_CASE = "starts a word at each capital, and llama.cpp only at A to Z, so some words differ"
# Where llama.cpp only comes near to a pattern.
APPROXIMATIONS = {
    **dict.fromkeys(("tekken", "tekken-num3", "gpt-4o"), _ASCII_CASE),
    "tiny_aya": "groups digits in threes only at a word's end, and llama.cpp everywhere",
}


def usual_name(name: str) -> str | None:
    """Return the table's name for any of llama.cpp's names."""
    found = (key for key, entry in PRE_TOKENIZERS.items() if name in (key, *entry.aliases.split()))
    return next(found, None)


def name_for(patterns: list[str], *, whole_words: bool) -> str | None:
    """Prefer a name that agrees on `whole_words`. The caller must check one that does not."""
    wanted = tuple(map(_respelled, patterns))
    alike = {name: entry for name, entry in PRE_TOKENIZERS.items() if entry.patterns == wanted}
    fitting = (n for n, e in alike.items() if e.from_ranks or e.whole_words == whole_words)
    return next(fitting, next(iter(alike), None))


def _respelled(pattern: str) -> str:
    for other, usual in _RESPELLINGS.items():
        pattern = pattern.replace(other, usual)
    # Only a single space can be left for this last branch.
    return pattern + "+" * pattern.endswith(r"|\s+(?!\S)|\s")
