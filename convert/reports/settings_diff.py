"""Comparing what two models have besides tensors: settings, tokenizer and chat templates."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...format.errors import FormatError
from ...format.gguf import TYPES_ASSET
from ...models.binding import has_gguf_names
from ...models.config import CONFIG
from ...models.differences import differences
from ...models.generation import generation_settings, in_effect
from ...models.sentence import (
    MODULES,
    RERANK_TEMPLATE,
    dense_layers,
    sentence_files,
    sentence_modules,
    sentence_settings,
)
from ...models.spec import ModelSpec
from ...models.tokenizers.files import VOCABULARY_FILE
from ...models.tokenizers.from_gguf import gguf_vocabulary, has_gguf_tokenizer
from ...models.tokenizers.loading import ModelTokenizer
from ...models.tokenizers.reading import read_vocabulary
from ...models.tokenizers.vocabulary import ADDED_KINDS, UNUSED, Algorithm, Vocabulary
from ..source import Source
from ..sources import container
from ..sources.folders.assets import parsed_json
from ..steps.translating import text_model

# Keys of config.json and of GGUF that say how a file was made, not what its model does.
_LABELS = re.compile(
    r"_.*|(.*\.)?((torch_)?dtype|transformers_version|transformers_weights|use_cache)"
    r"|(general\.(?!architecture)|quantize\.|llama_convert\.|split\.|tokenizer\.).*"
)
Facts = dict[str, Any]


def compare_settings(a: Source, b: Source) -> list[str] | None:
    """Describe each difference. Return None if a side is bare tensors, with no room for any."""
    is_bare = [not source.assets and source.format != container.FORMAT for source in (a, b)]
    if any(is_bare):
        return None
    left, right = _recognised(a), _recognised(b)
    found: list[str] = []
    if left and right:
        found += (f"setting {text}" for text in differences(left, _alike(right, left)))
    else:
        found += _changes("setting", _stated(a), _stated(b))
    found += _changes("generation setting", _decoding(a), _decoding(b))
    found += _changes("embedding setting", _embedding(a, left), _embedding(b, right))
    found += _changes("file", _other_files(a), _other_files(b), show=False)
    return found + _tokenizer_changes(a, b, left, right)


def _recognised(source: Source) -> ModelSpec | None:
    with suppress(FormatError):
        return text_model(source).binding.spec
    return None


def _alike(right: ModelSpec, left: ModelSpec) -> ModelSpec:
    """Return `right` with `left`'s tying of the head, which the tensors' comparison covers."""
    config = right.config.changed(tie_word_embeddings=left.tied_head)
    return replace(right, config=config, tied_head=left.tied_head)


def _changes(what: str, a: Facts, b: Facts, *, show: bool = True) -> list[str]:
    return [
        f"{what} '{key:.200}'" + f": {a.get(key)!r:.80} as {b.get(key)!r:.80}" * show
        for key in a | b
        if a.get(key) != b.get(key)
    ]


def _stated(source: Source) -> Facts:
    """Return the keys of a model whose family is unknown, with dots for nesting."""

    def flattened(table: Any, prefix: str) -> Facts:
        if not isinstance(table, Mapping):
            return {prefix.rstrip("."): table}
        parts = (flattened(value, f"{prefix}{key}.") for key, value in table.items())
        return {key: value for part in parts for key, value in part.items()}

    files = (parsed_json(source.assets.get(name, b"{}")) for name in (CONFIG, "params.json"))
    tables = [*files, source.metadata if TYPES_ASSET in source.assets else {}]
    stated = {key: value for table in tables for key, value in flattened(table, "").items()}
    return {key: value for key, value in stated.items() if not _LABELS.fullmatch(key)}


def _decoding(source: Source) -> Facts:
    settings = in_effect(generation_settings(source.assets, source.metadata, source.path))
    return settings | {"do_sample": bool(settings.get("do_sample"))}


def _with_sentence_files(source: Source, settings: ModelSpec | None) -> Mapping[str, bytes]:
    if settings and has_gguf_names(source.tensors, source.metadata):
        made = sentence_files(settings, source.metadata, source.tensors, source.floats)
        return made | source.assets
    return source.assets


def _embedding(source: Source, settings: ModelSpec | None) -> Facts:
    assets = _with_sentence_files(source, settings)
    if not settings or not (settings.pooling or MODULES in assets):
        return {}
    modules = sentence_modules(assets, source.path)
    try:
        stated = vars(sentence_settings(assets, source.metadata, settings, source.path))
    except FormatError:
        stated = {name: parsed_json(assets[name]) for name in assets if "sentence" in name}
    after = [kind for kind, _ in modules.after] if modules else []
    with suppress(FormatError):
        for number, layer in enumerate(dense_layers(assets, settings.width, source.path)):
            stated[f"dense layer {number}"] = layer.activation, layer.checksum
    return {**stated, "include_prompt": not modules or modules.include_prompt, "modules": after}


def _other_files(source: Source) -> Facts:
    """Return the files that nothing above reads: a model's own code and the like."""
    is_read = re.compile(
        r"[^/]*\.(json|jinja|txt|model.*)|.*(Pooling|Normalize|Dense|LogitScore|_templates)/.*"
    )
    is_setting = re.compile(r".*(adapter|processor|quant\w*)_config\.json")
    return {
        name: parsed_json(content) or content if name.endswith(".json") else content
        for name, content in source.assets.items()
        if is_setting.fullmatch(name) or not is_read.fullmatch(name)
    }


def _tokenizer_changes(
    a: Source, b: Source, left: ModelSpec | None, right: ModelSpec | None
) -> list[str]:
    pair = [ModelTokenizer(source.assets, source.metadata, source.path) for source in (a, b)]
    templates = [{**own.chat_templates, RERANK_TEMPLATE: ""} for own in pair]  # an export makes it
    found = _changes("chat template", *templates, show=False)
    if pair[0].exists != pair[1].exists:
        return [*found, f"tokenizer: only {(a if pair[0].exists else b).path} has one"]
    try:
        facts = [_special(own) for own in pair]
        if pair[0].exists and _tokenizer_files(a) != _tokenizer_files(b):
            facts[0] |= _splitting(_vocabulary(a, pair[0], left))
            facts[1] |= _splitting(_vocabulary(b, pair[1], right))
    except FormatError:  # a tokenizer that only transformers runs is compared as files
        return found + _changes("tokenizer", _tokenizer_files(a), _tokenizer_files(b), show=False)
    large = [{key: each.pop(key, None) for key in ("tokens", "merges")} for each in facts]
    return found + _changes("tokenizer's", *facts) + _changes("tokenizer's", *large, show=False)


def _tokenizer_files(source: Source) -> Facts:
    is_part = re.compile(rf"{VOCABULARY_FILE.pattern}|.*(token|merges|spm|spiece|vocab).*")
    files = {name: content for name, content in source.assets.items() if is_part.fullmatch(name)}
    keys = {
        key: value for key, value in source.metadata.items() if key.startswith("tokenizer.ggml")
    }
    return {name: parsed_json(content) or content for name, content in files.items()} | keys


def _special(own: ModelTokenizer) -> Facts:
    """Return the stop tokens, and the named tokens that a chat template writes."""
    templates = "".join(own.chat_templates.values())
    named = own.named_tokens if own.exists and templates else {}
    used = {key: text for key, text in named.items() if key in templates}
    return {"stop tokens": sorted(own.stop_tokens), **used}


def _vocabulary(source: Source, own: ModelTokenizer, settings: ModelSpec | None) -> Vocabulary:
    if has_gguf_tokenizer(source.metadata) and not any(
        map(VOCABULARY_FILE.fullmatch, source.assets)
    ):
        return gguf_vocabulary(source.metadata)
    return read_vocabulary(own.files, source.metadata, settings.vocabulary if settings else None)


def _splitting(vocabulary: Vocabulary) -> Facts:
    """Return what decides a text's ids, in terms that every format shares."""
    tokens, special = vocabulary.tokens, vocabulary.special
    is_added = {number: token.kind in ADDED_KINDS for number, token in tokens.items()}
    merges: Any = vocabulary.merges
    if vocabulary.algorithm is Algorithm.SENTENCEPIECE:  # scores only order the merges
        merges = sorted((n for n in tokens if not is_added[n]), key=lambda n: -tokens[n].score)
    last = "sep" if vocabulary.algorithm is Algorithm.WORDPIECE else "eos"
    switches = ("pre_tokenizer", "composes_accents", "adds_space", "prepend_scheme", "lowercases")
    return {name: getattr(vocabulary, name) for name in (*switches, "strips_accents")} | {
        "algorithm": vocabulary.algorithm.name,
        "tokens": {n: (t.text, is_added[n]) for n, t in tokens.items() if t.kind != UNUSED},
        "merges": merges,
        "first token": special.get("bos") if vocabulary.adds_bos else None,
        "last token": special.get(last) if vocabulary.adds_eos else None,
        "stripped tokens": {
            n: sorted(rules)
            for n, found in vocabulary.matching.items()
            if (rules := found - {"normalized"})
        },
    }
