"""A model's tokenizer and chat template, gathered from its assets into GGUF's keys."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ....models.tokenizers.llama3 import is_ranks_file
from ...tensors import Source
from . import sentencepiece, tiktoken, tokenizer_json
from .content import RefusalError, json_asset, well_formed
from .tokenizer_json import Json
from .vocabulary import (
    BYTE_TOKENS,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Token,
    Vocabulary,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter

MAX_VOCABULARY = 1 << 22
_ROLES = ("bos", "eos", "unk", "pad")
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/(.+)\.jinja")


def add_tokenizer(
    writer: "GGUFWriter", source: Source, config: Mapping[str, Any], size: int, notices: list[str]
) -> None:
    """`size` is the embedding's number of rows, which llama.cpp wants a token for each of."""
    if size > MAX_VOCABULARY:
        raise RefusalError(f"its {size} tokens are over the limit of {MAX_VOCABULARY}")
    pipeline = json_asset(source, "tokenizer.json")
    options = json_asset(source, "special_tokens_map.json")
    options |= json_asset(source, "tokenizer_config.json")
    vocabulary = _base_vocabulary(source, pipeline, config, size)
    with well_formed("its tokenizer"):
        if max(vocabulary.tokens) >= size or min(vocabulary.tokens) < 0:
            raise RefusalError(
                f"its tokenizer has {len(vocabulary.tokens)} tokens but its embedding has {size} "
                "rows; use the model's own tokenizer"
            )
        _add_added_tokens(vocabulary, _added_tokens(source, pipeline, options), size)
        _find_special_ids(
            vocabulary, options, [config, json_asset(source, "generation_config.json")]
        )
        _add_framing(writer, vocabulary, pipeline, options)
        _add_vocabulary(writer, vocabulary, size)
    with well_formed("its chat template"):
        if template := _chat_template(source, options):
            writer.add_chat_template(template)
    notices += vocabulary.notices


def _base_vocabulary(
    source: Source, pipeline: Json, config: Mapping[str, Any], size: int
) -> Vocabulary:
    model = source.assets.get("tokenizer.model")
    is_ranks = model is not None and is_ranks_file(model)
    with well_formed("tokenizer.json"):
        if tokenizer_json.is_byte_level(pipeline):
            return tokenizer_json.byte_level_vocabulary(pipeline)
        if pipeline and (model is None or is_ranks):
            return tokenizer_json.sentencepiece_vocabulary(pipeline)
    with well_formed("tokenizer.model"):
        if model is not None and is_ranks:
            scaled = config.get("rope_scaling") or config.get("rope_parameters") or {}
            since_3_1 = scaled.get("rope_type") == "llama3"
            return tiktoken.from_ranks_file(model, size, since_3_1=since_3_1)
        pieces = None if model is None else sentencepiece.from_model_file(model)
    if pieces:
        with well_formed("tokenizer.json"):
            is_stale = pipeline and not tokenizer_json.merged_ids(pipeline) <= pieces.tokens.keys()
            return tokenizer_json.sentencepiece_vocabulary(pipeline) if is_stale else pieces
    if "ggml.tokens" in source.metadata:
        with well_formed("the ggml vocabulary"):
            return sentencepiece.from_legacy_metadata(source.metadata)
    raise RefusalError(
        "it has neither tokenizer.json nor tokenizer.model; put one in the model's folder"
    )


def _added_tokens(source: Source, pipeline: Json, options: Json) -> dict[int, Json]:
    """Gather the three lists that transformers has used over time; the newest wins."""
    oldest = json_asset(source, "added_tokens.json")
    return {
        **{int(number): {"content": text} for text, number in oldest.items()},
        **{int(token["id"]): token for token in pipeline.get("added_tokens", ())},
        **{int(n): token for n, token in (options.get("added_tokens_decoder") or {}).items()},
    }


def _add_added_tokens(vocabulary: Vocabulary, added: dict[int, Json], size: int) -> None:
    beyond, fussy = [], []
    for number, token in added.items():
        text, old = token["content"], vocabulary.tokens.get(number, Token(""))
        if not 0 <= number < size:
            beyond.append(text)
            continue
        kind = CONTROL if token.get("special", old.kind == CONTROL) else USER_DEFINED
        vocabulary.tokens[number] = Token(text, UNKNOWN if old.kind == UNKNOWN else kind, old.score)
        if any(map(token.get, ("lstrip", "rstrip", "single_word"))):
            fussy.append(text)
    if beyond:
        vocabulary.notices.append(
            f"{len(beyond)} added tokens have no embedding and are left out, such as {beyond[0]}"
        )
    if fussy:
        vocabulary.notices.append(
            f"llama.cpp ignores the rules for spaces around {len(fussy)} added tokens, "
            f"such as {fussy[0]}"
        )


def _find_special_ids(
    vocabulary: Vocabulary, options: Json, configs: list[Mapping[str, Any]]
) -> None:
    """Trust the tokenizer's options, then its own file, then the model's configs."""
    special, tokens = vocabulary.special, vocabulary.tokens
    ids = {token.text: number for number, token in tokens.items()}
    for role in _ROLES:
        named = options.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        if text in ids:
            special[role] = ids[text]
            if tokens[ids[text]].kind == USER_DEFINED:
                tokens[ids[text]] = tokens[ids[text]]._replace(kind=CONTROL)
        elif stated := _stated_ids(configs, role, tokens):
            special.setdefault(role, stated[0])
    if "eos" not in special:
        raise RefusalError("nothing names its end-of-text token; set eos_token_id in config.json")
    # Left unset, llama.cpp would take some fixed id for it.
    vocabulary.adds_bos = "bos" in special
    special.setdefault("bos", special["eos"])
    # Generation also stops at the end of a turn and of a message; the turn's is listed last.
    ends = {special.get(role) for role in ("eos", "eot")}
    others = [number for number in _stated_ids(configs, "eos", tokens) if number not in ends]
    free = [role for role in ("eot", "eom") if role not in special]
    special |= zip(free, reversed(others), strict=False)


def _stated_ids(
    configs: list[Mapping[str, Any]], role: str, tokens: Mapping[int, Token]
) -> list[int]:
    numbers: list[Any] = []
    for config in configs:
        stated = config.get(f"{role}_token_id")
        numbers += stated if isinstance(stated, list) else [stated]
    return [number for number in dict.fromkeys(numbers) if number in tokens]


def _add_framing(
    writer: "GGUFWriter", vocabulary: Vocabulary, pipeline: Json, options: Json
) -> None:
    """Say what is put around a text. As in transformers, tokenizer.json overrules the options."""
    special = vocabulary.special
    adds_bos = bool(options.get("add_bos_token", True)) and vocabulary.adds_bos
    adds_eos = bool(options.get("add_eos_token"))
    if pipeline:
        before, after = tokenizer_json.surrounding_ids(pipeline)
        adds_bos, adds_eos = bool(before), bool(after)
        special |= zip(["bos"], before, strict=False)
        if after not in ([], [special["eos"]]):
            raise RefusalError(
                f"tokenizer.json ends each text with token {after[0]}, and llama.cpp can only "
                "add the end-of-text token; export to another format"
            )
    writer.add_add_bos_token(adds_bos)
    writer.add_add_eos_token(adds_eos)
    for role, number in special.items():
        getattr(writer, f"add_{role}_token_id")(number)
    if vocabulary.pre_tokenizer is None:
        stated = options.get("add_prefix_space")
        writer.add_add_space_prefix(vocabulary.adds_space if stated is None else bool(stated))


def _add_vocabulary(writer: "GGUFWriter", vocabulary: Vocabulary, size: int) -> None:
    tokens = [vocabulary.tokens.get(n) or Token(f"[PAD{n}]", UNUSED) for n in range(size)]
    texts = Counter(token.text for token in tokens)
    if len(texts) < size:
        raise RefusalError(
            f"the token '{texts.most_common(1)[0][0]:.40}' has two ids, which llama.cpp aborts on; "
            "mend the tokenizer's added tokens"
        )
    if vocabulary.pre_tokenizer:
        writer.add_tokenizer_model("gpt2")
        writer.add_token_merges(vocabulary.merges)
    else:
        if not all(map(texts.__contains__, BYTE_TOKENS)):
            raise RefusalError(
                "its SentencePiece vocabulary has no byte fallback, so llama.cpp would abort on "
                "an unknown character; export to another format"
            )
        # llama.cpp matches user-defined tokens against the raw text, where no space is marked.
        tokens = [
            token._replace(kind=NORMAL)
            if token.kind == USER_DEFINED and SPACE in token.text
            else token
            for token in tokens
        ]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([token.score for token in tokens])
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer or "default")
    writer.add_token_list([token.text for token in tokens])
    writer.add_token_types([token.kind for token in tokens])


def _chat_template(source: Source, options: Json) -> str | list[dict[str, str]] | None:
    """Give the template, or several with their names. Files overrule the options."""
    files = {"default": source.assets.get("chat_template.jinja")}
    for name, content in source.assets.items():
        if match := _NAMED_TEMPLATE.fullmatch(name):
            files[match[1]] = content
    templates = [
        # Read as transformers reads text, with any line ending as a newline.
        {"name": name, "template": re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))}
        for name, content in files.items()
        if content
    ]
    stated = options.get("chat_template")
    return templates or stated or json_asset(source, "chat_template.json").get("chat_template")
