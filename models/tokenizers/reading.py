"""A model's whole tokenizer, gathered from its files into one record.

The reference is tokenizer.json as the tokenizers library runs it or, where there is no such
file, what AutoTokenizer makes of the others.
"""

from collections.abc import Mapping
from typing import Any

from . import tokenizer_json
from .base_vocabulary import base_vocabulary
from .files import TokenizerFiles, stated_ids
from .vocabulary import (
    CODE_LLAMA_END,
    CONTROL,
    MATCHING_RULES,
    MAX_VOCABULARY,
    UNKNOWN,
    USER_DEFINED,
    Algorithm,
    Json,
    Token,
    UnsupportedTokenizerError,
    Vocabulary,
    well_formed,
)

_ROLES = ("bos", "eos", "unk", "pad", "eot")
_WORDPIECE_ROLES = ("cls", "sep", "mask")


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
    texts += [*files.named_tokens().values(), *files.listed_tokens()]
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
    named = files.named_tokens()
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
    elif is_wordpiece:
        before, after = [special["cls"]], [special["sep"]]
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
    if "eos" in special:
        special.setdefault("bos", special["eos"])  # or llama.cpp would take some fixed id for it


def _find_stops(vocabulary: Vocabulary, files: TokenizerFiles) -> None:
    """Generation also stops at the end of a turn and of a message. Configs list the turn's last."""
    special = vocabulary.special
    stated = [*vocabulary.more_stops, *_configured_ids(files, "eos", vocabulary.tokens)]
    vocabulary.more_stops = []
    others = [number for number in dict.fromkeys(stated) if number not in vocabulary.stops]
    for role in ("eot", "eom"):
        if others and role not in special:
            special[role] = others.pop()
    vocabulary.more_stops = others
    # llama.cpp does not know CodeLlama's by name.
    if "eot" not in special and vocabulary.algorithm is Algorithm.SENTENCEPIECE:
        found = [n for n, token in vocabulary.tokens.items() if token.text == CODE_LLAMA_END]
        special |= zip(["eot"], found, strict=False)
