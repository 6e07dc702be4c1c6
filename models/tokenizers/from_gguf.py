"""The tokenizer in a GGUF file's metadata, as llama.cpp would run it."""

import re
from collections.abc import Mapping
from typing import Any

from ...format.atomic import stays_inside
from ..values import parse_json_object
from . import gguf_keys as keys
from .building import named_tokens, tokenizer_files
from .files import DEFAULT_TEMPLATE, TEMPLATE_FILE, TEMPLATES_FOLDER
from .pre_tokenizers import CHARACTER_LEVEL_NAMES, GEMMA4, MMBERT, PRE_TOKENIZERS, usual_name
from .vocabulary import (
    ADDED_KINDS,
    BYTE,
    BYTE_TOKENS,
    CONTINUATION,
    CONTROL,
    GEMMA4_MARKERS,
    MATCHING_RULES,
    NORMAL,
    SPACE,
    UNUSED,
    USER_DEFINED,
    Algorithm,
    Json,
    Token,
    UnsupportedTokenizerError,
    Vocabulary,
    blamed_on,
    spell_bytes,
    stop_tokens,
    well_formed,
)

_WHAT = "the tokenizer in its GGUF metadata"
_REMEDY = "start from the model's own folder"
# What llama.cpp assumes where the file does not say.
_DEFAULT_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
}
_PADDING = re.compile(r"\[PAD[0-9]+\]$")  # in files of XLM-R, the number is one less than the id
_NOT_UTF8 = re.compile("[\ud800-\udfff]")  # how metadata holds such bytes


def has_gguf_tokenizer(metadata: Mapping[str, Any]) -> bool:
    return f"{keys.PREFIX}tokens" in metadata


def tokenizer_assets(
    metadata: Mapping[str, Any], label: object
) -> tuple[dict[str, bytes], list[str]]:
    """Return the files that transformers reads, and notices of what had to be assumed."""
    with blamed_on(label), well_formed(_WHAT):
        vocabulary = gguf_vocabulary(metadata)
        length = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        assets = tokenizer_files(vocabulary, max_length=length if type(length) is int else None)
        for name, template in gguf_chat_templates(metadata).items():
            assets[_template_file(name)] = template.encode()
    return assets, vocabulary.notices


def _template_file(name: str) -> str:
    if name == DEFAULT_TEMPLATE:
        return TEMPLATE_FILE
    file = f"{TEMPLATES_FOLDER}/{name}.jinja"
    if "/" in name or not stays_inside(file):
        raise UnsupportedTokenizerError(
            f"the name of its chat template '{name:.80}' cannot be a file's; {_REMEDY}"
        )
    return file


def gguf_chat_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    return {
        key.removeprefix(keys.TEMPLATE).removeprefix(".") or DEFAULT_TEMPLATE: value
        for key, value in metadata.items()
        if f"{key}.".startswith(f"{keys.TEMPLATE}.") and value and isinstance(value, str)
    }


def special_token_ids(metadata: Mapping[str, Any]) -> Json:
    """Return the ids for config.json and generation_config.json, with every stop token."""
    if not isinstance(metadata.get(f"{keys.PREFIX}tokens"), list):
        return {}
    own = _own_keys(metadata)
    ids = Vocabulary(Algorithm.BYTE_LEVEL, {}, _special(own), _more_stops(own, metadata))
    found: Json = {f"{r}_token_id": ids.special[r] for r in ("bos", "pad") if r in ids.special}
    if stops := ids.stops:
        found["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    return found


def _own_keys(metadata: Mapping[str, Any]) -> Json:
    found = (key for key in metadata if key.startswith(keys.PREFIX))
    return {key.removeprefix(keys.PREFIX): metadata[key] for key in found}


def _is_id(number: object, own: Json) -> bool:
    return type(number) is int and 0 <= number < len(own["tokens"])


def _special(own: Json) -> dict[str, int]:
    stated = {role: own.get(key) for role, key in keys.ID_KEYS.items()}
    stated["bos"] = own.get("cls_token_id", stated["bos"])  # older files of BERT
    candidates = [*_DEFAULT_IDS.get(str(own.get("model")), {}).items(), *stated.items()]
    return {role: n for role, n in candidates if n is not None and _is_id(n, own)}


def _more_stops(own: Json, metadata: Mapping[str, Any]) -> list[int]:
    stated = own.get(keys.ALL_STOPS)
    stops = [n for n in stated if _is_id(n, own)] if isinstance(stated, list) else []
    template, texts = gguf_chat_templates(metadata).get(DEFAULT_TEMPLATE, ""), own["tokens"]
    return stop_tokens(stops, lambda text: texts.index(text) if text in texts else None, template)


def gguf_options(metadata: Mapping[str, Any]) -> Json:
    content = str(metadata.get(keys.OPTIONS, "{}")).encode(errors="replace")
    return parse_json_object(content, "the GGUF metadata", keys.OPTIONS)


def gguf_named_tokens(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return the texts of `bos_token` and the like, without reading the whole vocabulary."""
    own = _own_keys(metadata)
    ids = _special(own)
    tokens = {number: Token(own["tokens"][number]) for number in ids.values()}
    vocabulary = Vocabulary(Algorithm.BYTE_LEVEL, tokens, ids)
    stated = named_tokens(vocabulary) | gguf_options(metadata)
    return {k: text for k, text in stated.items() if k.endswith("_token") and isinstance(text, str)}


def gguf_vocabulary(metadata: Mapping[str, Any], text: str | None = None) -> Vocabulary:
    """With a normalised `text`, leave out the tokens and merges that BPE cannot use on it."""
    own = _own_keys(metadata)
    if own.get("model") not in [algorithm.value for algorithm in Algorithm]:
        raise UnsupportedTokenizerError(
            f"its tokenizer is of the kind '{own.get('model')!s:.40}', not BPE, "
            f"SentencePiece, Unigram or WordPiece; {_REMEDY}"
        )
    vocabulary = Vocabulary(Algorithm(own["model"]), {}, _special(own), _more_stops(own, metadata))
    if vocabulary.algorithm in (Algorithm.BYTE_LEVEL, Algorithm.CHARACTER_LEVEL):
        _read_splitting(vocabulary, own)
    elif vocabulary.algorithm is Algorithm.UNIGRAM:
        _read_unigram(vocabulary, own)
    elif vocabulary.algorithm is Algorithm.SENTENCEPIECE:
        vocabulary.adds_space = bool(own.get("add_space_prefix", True))
        vocabulary.prepend_scheme = own.get(keys.PREPEND_SCHEME) if vocabulary.adds_space else None
    else:
        vocabulary.lowercases = bool(own.get(keys.LOWERCASE, True))
        vocabulary.strips_accents = bool(own.get(keys.STRIP_ACCENTS, vocabulary.lowercases))
        vocabulary.cleans_spaces = bool(own.get(keys.CLEAN_SPACES, True))
    vocabulary.options = gguf_options(metadata)
    _read_tokens(vocabulary, own, None if text is None else _all_spellings(text, vocabulary, own))
    if text is not None:  # looking the merges up is faster than taking each of them apart
        splits = {f"{t[:at]} {t[at:]}" for t in vocabulary.ids() for at in range(1, len(t))}
        vocabulary.merges = list(filter(splits.__contains__, vocabulary.merges))
    _read_framing(vocabulary, own)
    for rule in MATCHING_RULES:
        for number in own.get(keys.MATCHING + rule, ()):
            vocabulary.matching.setdefault(number, set()).add(rule)
    if keys.is_phi3(metadata.get(keys.MODEL_NAME)) and not vocabulary.matching:
        vocabulary.matching = {
            number: {"rstrip"}
            for number, token in vocabulary.tokens.items()
            if token.kind in ADDED_KINDS and token.text not in keys.PHI3_UNSTRIPPED
        }
    if vocabulary.pre_tokenizer == MMBERT and not vocabulary.matching:
        masks = (number for number, token in vocabulary.tokens.items() if token.text == "<mask>")
        vocabulary.matching = {number: {"lstrip"} for number in masks}
    return vocabulary


def _all_spellings(text: str, vocabulary: Vocabulary, own: Json) -> str:
    """Return a string that has in it every ordinary token that BPE may make of a text."""
    if vocabulary.algorithm is Algorithm.BYTE_LEVEL:
        return spell_bytes(text.encode())
    has_ordinary_bytes = BYTE not in own.get("token_type", ())
    return text.replace(" ", SPACE) + "".join(BYTE_TOKENS) * has_ordinary_bytes


def _read_framing(vocabulary: Vocabulary, own: Json) -> None:
    special, is_wordpiece = vocabulary.special, vocabulary.algorithm is Algorithm.WORDPIECE
    end = "sep" if is_wordpiece else "eos"
    adds_end = own.get(f"add_{end}_token", is_wordpiece or vocabulary.adds_eos)
    adds_end = adds_end or own.get("add_eos_token")  # as llama.cpp's converter states [SEP]
    vocabulary.adds_bos = bool(own.get("add_bos_token", vocabulary.adds_bos)) and "bos" in special
    vocabulary.adds_eos = bool(adds_end) and end in special
    if vocabulary.adds_eos and not is_wordpiece:
        vocabulary.types_pairs = bool(own.get(keys.TYPES_PAIRS))
        if "sep" in special:  # older files of RoBERTa do not say that it is added
            is_roberta = vocabulary.tokens[special["sep"]].text == "</s>"
            vocabulary.adds_sep = bool(own.get("add_sep_token", is_roberta))


def _read_unigram(vocabulary: Vocabulary, own: Json) -> None:
    vocabulary.adds_bos, vocabulary.adds_eos = False, True
    vocabulary.charsmap = bytes(byte & 0xFF for byte in own.get(keys.CHARSMAP, ()))  # i8 or u8
    vocabulary.collapses_spaces = bool(own.get(keys.COLLAPSES_SPACES))
    vocabulary.adds_space = bool(own.get("add_space_prefix"))
    if keys.SPACING in own:
        content = own[keys.SPACING].encode(errors="replace")
        vocabulary.spacing = parse_json_object(content, "the GGUF metadata", keys.SPACING)


def _read_splitting(vocabulary: Vocabulary, own: Json) -> None:
    pre = GEMMA4 if vocabulary.algorithm is Algorithm.CHARACTER_LEVEL else own.get("pre")
    if name := CHARACTER_LEVEL_NAMES.get(str(pre)):
        vocabulary.algorithm, vocabulary.pre_tokenizer = Algorithm.CHARACTER_LEVEL, name
        vocabulary.merges, vocabulary.adds_space = own["merges"], name == MMBERT
        return
    name = usual_name(own.get("pre") or "default")
    if name is None:
        raise UnsupportedTokenizerError(
            f"the pattern of its pre-tokenizer '{own['pre']!s:.40}' is unknown; {_REMEDY}"
        )
    if name == "default":
        vocabulary.notices.append(
            "the file does not name its pre-tokenizer, so text is split by llama.cpp's default "
            "rules, which may not be the model's"
        )
    vocabulary.pre_tokenizer, vocabulary.merges = name, own["merges"]
    vocabulary.adds_bos = PRE_TOKENIZERS[name].adds_bos
    vocabulary.whole_words = bool(own.get(keys.WHOLE_WORDS, PRE_TOKENIZERS[name].whole_words))
    vocabulary.folds_variants = bool(own.get(keys.NFKC))
    vocabulary.composes_accents = vocabulary.folds_variants or bool(own.get(keys.NFC))


def _read_tokens(vocabulary: Vocabulary, own: Json, within: str | None) -> None:
    texts, tokens = own["tokens"], vocabulary.tokens
    kinds = own.get("token_type") or [NORMAL] * len(texts)
    scores = own.get("scores") or [0.0] * len(texts)
    named = {*vocabulary.special.values(), *vocabulary.more_stops}
    tokens |= {
        number: Token(text, kind, float(score))
        for number, (text, kind, score) in enumerate(zip(texts, kinds, scores, strict=True))
        if within is None or text.removeprefix(SPACE) in within or kind != NORMAL or number in named
    }
    for number in reversed(range(len(texts))):  # rows that only pad the embedding
        is_numbered = texts[number].removeprefix(SPACE) == keys.padding_text(number)
        if number in named or not (
            is_numbered or (kinds[number] == UNUSED and _PADDING.match(texts[number]))
        ):
            break
        tokens.pop(number, None)
    if "token_type" not in own:
        tokens |= {number: tokens[number]._replace(kind=CONTROL) for number in named}
    if vocabulary.algorithm is Algorithm.WORDPIECE:
        tokens |= {number: _as_wordpiece(token) for number, token in tokens.items()}
    ids = vocabulary.ids()
    if vocabulary.pre_tokenizer == GEMMA4:
        markers = (ids[text] for text in GEMMA4_MARKERS if text in ids)
        tokens |= {n: tokens[n]._replace(kind=CONTROL) for n in markers}
    if len(ids) == len(tokens) and "" not in ids and not _NOT_UTF8.search("".join(ids)):
        return
    unusable = [
        number
        for number, (text, _, _) in tokens.items()
        if not text or ids[text] != number or _NOT_UTF8.search(text)
    ]
    tokens |= {number: Token(keys.padding_text(number), UNUSED) for number in unusable}
    vocabulary.notices.append(
        f"{len(unusable)} tokens that are empty, repeated or not UTF-8 become placeholders, "
        f"such as {keys.padding_text(unusable[0])}"
    )


def _as_wordpiece(token: Token) -> Token:
    """llama.cpp marks the start of a word, where WordPiece marks its continuation."""
    if (
        token.kind in (NORMAL, USER_DEFINED)
        and token.text.startswith(SPACE)
        and token.text != SPACE
    ):
        return token._replace(text=token.text[1:])
    return token._replace(text=CONTINUATION + token.text) if token.kind == NORMAL else token
