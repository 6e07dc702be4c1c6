"""A model's tokenizer and chat templates as GGUF's keys, with notices where llama.cpp differs."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...format.errors import listed, printable
from . import gguf_keys as keys
from .building import named_tokens, unigram_words
from .files import DEFAULT_TEMPLATE, GUARDS_CHATS, TokenizerFiles
from .pre_tokenizers import APPROXIMATIONS, GEMMA4, MMBERT, PRE_TOKENIZERS
from .reading import read_vocabulary
from .vocabulary import (
    ADDED_KINDS,
    BYTE_TOKENS,
    CONTINUATION,
    GEMMA4_MARKERS,
    MATCHING_RULES,
    MAX_VOCABULARY,
    NORMAL,
    SPACE,
    TEXT_ENDS,
    TURN_ENDS,
    UNUSED,
    USER_DEFINED,
    Algorithm,
    Token,
    UnsupportedTokenizerError,
    Vocabulary,
    blamed_on,
    well_formed,
)

_SPELLED_AS_SENTENCEPIECE = (Algorithm.SENTENCEPIECE, Algorithm.CHARACTER_LEVEL)
_NEVER = -1e4  # as a score, so that Unigram does not find a placeholder in a text
# Texts on which the steps before Unigram may differ from llama.cpp's, by what they try.
_SPACING_TRIALS = {
    "a space at the start": " a",
    "no space at the start": "a",
    "a space at the end": "a ",
    "tabs and line ends": "a\tb\nc",
}

Fields = dict[str, tuple[Any, Any]]  # key: the value, and its type, such as "u32" or "string[]"


class TokenizerFields(NamedTuple):
    fields: Fields
    notices: list[str]  # what had to be assumed
    differences: list[str]  # where llama.cpp will do otherwise, and no file can mend that


def tokenizer_fields(
    assets: Mapping[str, bytes],
    metadata: Mapping[str, Any],
    config: Mapping[str, Any],
    size: int,
    label: object,
) -> TokenizerFields:
    """llama.cpp wants a token for each of `size` embeddings."""
    failure = f"{label}: cannot export to GGUF"
    with blamed_on(failure), well_formed("its tokenizer"):
        if size > MAX_VOCABULARY:
            raise UnsupportedTokenizerError(
                f"its {size} tokens are over the limit of {MAX_VOCABULARY}"
            )
        files = TokenizerFiles(assets, label, dict(config))
        vocabulary, templates = read_vocabulary(files, metadata, size), files.chat_templates()
        own = _special_fields(vocabulary) | _text_fields(vocabulary)
        own |= _token_fields(vocabulary, size)
        fields = {keys.PREFIX + key: field for key, field in own.items()}
        fields |= _matching_fields(vocabulary) | _template_fields(templates)
        fields |= _option_fields(vocabulary, files, "".join(templates.values()))
    for template in templates.values():
        from .chat_template import parse_template  # Jinja2 is slow to import

        parse_template(template, f"{failure}: give --chat-template, since its own is malformed")
    notices, differences = vocabulary.notices, vocabulary.differences
    return TokenizerFields(fields, [*map(printable, notices)], [*map(printable, differences)])


def _option_fields(vocabulary: Vocabulary, files: TokenizerFiles, templates: str) -> Fields:
    """Keep the options that an import would not work out from GGUF's own keys."""
    stated = files.kept_options()
    implied = named_tokens(vocabulary) | {"truncation_side": "right", GUARDS_CHATS: False}
    kept = {key: value for key, value in stated.items() if value != implied.get(key)}
    limit, context = kept.get("model_max_length"), files.config.get("max_position_embeddings")
    if not (type(limit) is int and type(context) is int and limit < context):
        kept.pop("model_max_length", None)
    for key in ("bos_token", "eos_token"):
        if kept.get(key) and key in templates:
            vocabulary.differences.append(
                f"llama.cpp will write {implied.get(key)} where the chat template has {key}, "
                f"and not {kept[key]:.80}"
            )
    return {keys.OPTIONS: (json.dumps(kept), "string")} if kept else {}


def _special_fields(vocabulary: Vocabulary) -> Fields:
    special = vocabulary.special
    fields: Fields = {
        "add_bos_token": (vocabulary.adds_bos, "bool"),
        "add_eos_token": (vocabulary.adds_eos, "bool"),
    }
    if vocabulary.algorithm is Algorithm.WORDPIECE:
        fields |= {"add_eos_token": (False, "bool"), "add_sep_token": (vocabulary.adds_eos, "bool")}
        if not (vocabulary.adds_bos and vocabulary.adds_eos):
            vocabulary.differences.append(
                "llama.cpp puts a token at both ends of a WordPiece text, or at neither; this "
                "tokenizer's post-processor does not add both"
            )
    elif "eos" not in special:
        raise UnsupportedTokenizerError(
            "nothing names its end-of-text token; set eos_token_id in config.json"
        )
    elif vocabulary.adds_eos:
        fields["add_sep_token"] = vocabulary.adds_sep, "bool"
        if vocabulary.types_pairs:
            fields[keys.TYPES_PAIRS] = True, "bool"
    if vocabulary.pre_tokenizer == GEMMA4 and not vocabulary.adds_bos:
        vocabulary.differences.append(
            "llama.cpp starts each text with the BOS token, and this tokenizer's post-processor "
            "does not; chats are alike, but plain prompts get one token more"
        )
    fields |= {keys.ID_KEYS[role]: (n, "u32") for role, n in special.items() if role != "cls"}
    if vocabulary.more_stops:
        fields[keys.ALL_STOPS] = vocabulary.stops, "i32[]"
        texts = {number: vocabulary.tokens[number].text for number in vocabulary.more_stops}
        known = TURN_ENDS + TEXT_ENDS
        if missed := [f"{text} ({n})" for n, text in texts.items() if text not in known]:
            vocabulary.differences.append(
                f"llama.cpp reads three stop tokens from a file, so it will not stop at "
                f"{listed(missed)}"
            )
    return fields


def _text_fields(vocabulary: Vocabulary) -> Fields:
    """Say what is done to a text before it is split. Older llama.cpp ignores most of these keys."""
    fields: Fields = {}
    notices = vocabulary.differences
    is_wordpiece = vocabulary.algorithm is Algorithm.WORDPIECE
    fields[keys.CLEAN_SPACES] = is_wordpiece and vocabulary.cleans_spaces, "bool"
    if approximation := APPROXIMATIONS.get(vocabulary.pre_tokenizer):
        notices.append(f"the tokenizer {approximation}")
    if vocabulary.algorithm in (Algorithm.SENTENCEPIECE, Algorithm.UNIGRAM):
        fields["add_space_prefix"] = vocabulary.adds_space, "bool"
    if vocabulary.algorithm is Algorithm.UNIGRAM:
        fields |= _unigram_fields(vocabulary)
    theirs = PRE_TOKENIZERS.get(vocabulary.pre_tokenizer)
    if theirs and theirs.whole_words != vocabulary.whole_words:
        fields[keys.WHOLE_WORDS] = vocabulary.whole_words, "bool"
    if scheme := vocabulary.prepend_scheme:
        fields[keys.PREPEND_SCHEME] = scheme, "string"
        places = "after each special token, and " * (scheme == "first")
        notices.append(
            f"llama.cpp adds a space {places}before a text that already starts with one; the "
            "model's tokenizer does not, so such prompts get other ids"
        )
    if vocabulary.composes_accents:
        key, form = (keys.NFKC, "NFKC") if vocabulary.folds_variants else (keys.NFC, "NFC")
        fields[key] = True, "bool"
        notices.append(
            f"the tokenizer composes accents ({form}) and llama.cpp does not; give it {form} text"
        )
    if not (vocabulary.lowercases and vocabulary.strips_accents):
        fields[keys.LOWERCASE] = vocabulary.lowercases, "bool"
        fields[keys.STRIP_ACCENTS] = vocabulary.strips_accents, "bool"
        notices.append(
            "the tokenizer keeps upper case or accents; a llama.cpp that does not read "
            f"{keys.PREFIX}{keys.LOWERCASE} lowercases all text and strips its accents"
        )
    return fields


def _unigram_fields(vocabulary: Vocabulary) -> Fields:
    fields: Fields = {keys.COLLAPSES_SPACES: (vocabulary.collapses_spaces, "bool")}
    if vocabulary.charsmap:
        fields[keys.CHARSMAP] = list(vocabulary.charsmap), "u8[]"
    if vocabulary.spacing not in (None, vocabulary.usual_spacing):
        fields[keys.SPACING] = json.dumps(vocabulary.spacing), "string"
    own, theirs = unigram_words(vocabulary), unigram_words(replace(vocabulary, spacing=None))
    trials = _SPACING_TRIALS.items()
    differing = [name for name, text in trials if "".join(own(text)) != "".join(theirs(text))]
    steps = (vocabulary.spacing or vocabulary.usual_spacing)["pre_tokenizer"]
    if any(step.get("prepend_scheme") == "first" for step in steps):
        differing.append("a special token in it")
    if differing:
        vocabulary.differences.append(
            f"llama.cpp puts spaces otherwise than the tokenizer in a text with {listed(differing)}"
        )
    return fields


def _token_fields(vocabulary: Vocabulary, size: int) -> Fields:
    algorithm = vocabulary.algorithm
    spelled = {n: _spelled(token, algorithm) for n, token in vocabulary.tokens.items()}
    unused = _NEVER if algorithm is Algorithm.UNIGRAM else 0.0
    tokens = [spelled.get(n) or Token(keys.padding_text(n), UNUSED, unused) for n in range(size)]
    texts = Counter(token.text for token in tokens)
    "".join(texts).encode()  # JSON can spell half of a surrogate pair, which UTF-8 cannot
    if len(texts) < size:
        raise UnsupportedTokenizerError(
            f"the token '{texts.most_common(1)[0][0]:.40}' has two ids, which llama.cpp aborts on; "
            "mend the tokenizer's added tokens"
        )
    model = Algorithm.BYTE_LEVEL if vocabulary.pre_tokenizer == MMBERT else algorithm
    fields: Fields = {"model": (model.value, "string")}
    if algorithm in (Algorithm.BYTE_LEVEL, Algorithm.CHARACTER_LEVEL):
        fields["merges"] = vocabulary.merges, "string[]"
    if algorithm in _SPELLED_AS_SENTENCEPIECE and not all(map(texts.__contains__, BYTE_TOKENS)):
        raise UnsupportedTokenizerError(
            "its SentencePiece vocabulary has no byte fallback, so llama.cpp would abort on "
            "an unknown character; export to another format"
        )
    if algorithm in (Algorithm.SENTENCEPIECE, Algorithm.UNIGRAM):
        fields["scores"] = [token.score for token in tokens], "f32[]"
    return fields | {
        "pre": (vocabulary.pre_tokenizer, "string"),
        "tokens": ([token.text for token in tokens], "string[]"),
        "token_type": ([token.kind for token in tokens], "i32[]"),
    }


def _spelled(token: Token, algorithm: Algorithm) -> Token:
    if algorithm is Algorithm.WORDPIECE and token.kind == NORMAL:
        # llama.cpp marks the start of a word, where WordPiece marks its continuation.
        rest = token.text.removeprefix(CONTINUATION)
        return token._replace(text=rest if rest and rest != token.text else SPACE + token.text)
    if algorithm is Algorithm.CHARACTER_LEVEL and token.text in GEMMA4_MARKERS:
        return token._replace(kind=USER_DEFINED)
    if (
        algorithm in _SPELLED_AS_SENTENCEPIECE
        and token.kind == USER_DEFINED
        and SPACE in token.text
    ):
        # llama.cpp matches user-defined tokens against the raw text, where no space is marked.
        return token._replace(kind=NORMAL)
    return token


def _matching_fields(vocabulary: Vocabulary) -> Fields:
    """llama.cpp reads no rules for matching added tokens. Phi-3's go by the model's name."""
    rules = {vocabulary.tokens[n].text: set(found) for n, found in vocabulary.matching.items()}
    added = {token.text for token in vocabulary.tokens.values() if token.kind in ADDED_KINDS}
    stripping = {text for text, found in rules.items() if "rstrip" in found}
    fields: Fields = {}
    if added >= keys.PHI3_UNSTRIPPED and "</s>" in added:
        by_name = added - keys.PHI3_UNSTRIPPED
        if stripping and stripping | {"</s>"} == by_name:
            fields[keys.MODEL_NAME] = "Phi-3", "string"
            for text in by_name:
                rules[text] = rules.get(text, set()) ^ {"rstrip"}  # leaves what still differs
    harmless = {"normalized", *("lstrip", "rstrip") * vocabulary.collapses_spaces}
    if vocabulary.pre_tokenizer == MMBERT:  # llama.cpp has this one rule built in
        rules["<mask>"] = rules.get("<mask>", set()) ^ {"lstrip"}
    if fussy := [text for text, found in rules.items() if found - harmless]:
        vocabulary.differences.append(
            f"llama.cpp ignores the rules for spaces around {len(fussy)} added tokens, "
            f"such as {fussy[0]}"
        )
    has_normalizer = vocabulary.algorithm in (Algorithm.WORDPIECE, Algorithm.UNIGRAM) or (
        vocabulary.algorithm is Algorithm.SENTENCEPIECE
        and vocabulary.adds_space
        and not vocabulary.prepend_scheme
    )
    if has_normalizer and (late := [t for t, found in rules.items() if "normalized" in found]):
        vocabulary.differences.append(
            f"the tokenizer looks for {len(late)} added tokens, such as {late[0]}, after it has "
            "changed the text's spaces or case, and llama.cpp before"
        )
    for rule in MATCHING_RULES:
        ids = sorted(number for number, found in vocabulary.matching.items() if rule in found)
        if ids and (has_normalizer or rule != "normalized"):
            fields[keys.PREFIX + keys.MATCHING + rule] = ids, "i32[]"
    return fields


def _template_fields(templates: dict[str, str]) -> Fields:
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in sorted(templates.items())}
    if len(named) < len(templates):
        raise UnsupportedTokenizerError(
            f"the names of its chat templates ({listed(templates)}) must differ in their ASCII "
            "letters and digits; rename them"
        )
    "".join(named.values()).encode()
    default = named.pop(DEFAULT_TEMPLATE, None)
    fields: Fields = {f"{keys.TEMPLATE}.{name}": (text, "string") for name, text in named.items()}
    if named:
        fields[keys.TEMPLATE_NAMES] = sorted(named), "string[]"
    if default:
        fields[keys.TEMPLATE] = default, "string"
    return fields
