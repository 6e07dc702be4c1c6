"""`--set` and `--chat-template`: changing a model's settings on the way."""

import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...format.errors import FormatError
from ...format.gguf import TYPES_ASSET
from ...models.config import CONFIG, CONFIG_KEYS, spec_from_config
from ...models.families import FAMILIES
from ...models.generation import (
    GENERATION_CONFIG,
    GENERATION_KEYS,
    generation_fields,
    generation_from_gguf,
    generation_settings,
)
from ...models.gguf_metadata import ARCHITECTURE_KEY
from ...models.meta import KNOWN_PARAMS, PARAMS
from ...models.sentence import CARRIED, MODULES
from ...models.spec import ModelSpec
from ...models.tokenizers.files import stated_ids
from ...models.tokenizers.vocabulary import Json
from ...models.values import UnsupportedModelError, parse_json_object
from ...runtime.sampling import Constraints, Sampler
from ..source import Source
from ..sources.folders.assets import TEMPLATES_FOLDER
from .gguf_values import check_gguf_edits, check_spelling, gguf_value
from .translating import text_model

_TOKENIZER_CONFIG = "tokenizer_config.json"
_EDITABLE = (CONFIG, PARAMS, GENERATION_CONFIG, _TOKENIZER_CONFIG, *CARRIED)
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TOKENIZER_KEYS = ("bos_token", "eos_token", "pad_token", "model_max_length", "truncation_side")
_COUNT = re.compile(
    r"(vocab|hidden|intermediate)_size$|num_(hidden_layers|attention_heads)$|^max_position_embeddings$"
)
_ARCHITECTURES = "|".join({family.gguf.name for family in FAMILIES.values()})
_GGUF_SETTING = re.compile(rf"({_ARCHITECTURES}|tokenizer|general\.sampling)\.")
_GGUF_KEY = re.compile(rf"{_GGUF_SETTING.pattern}|sentence_transformers\.")
_GGUF_TEMPLATE = "tokenizer.chat_template"
_MAX_TEMPLATE_BYTES = 1 << 20  # the longest in use have tens of kilobytes


class Untyped(str):
    """A value from the command line, whose type is that of the value it replaces."""


def json_value(key: str, value: Any, old: Any) -> Any:
    """Read a command line's value as JSON, unless it replaces a string or is no JSON."""
    if not isinstance(value, Untyped):
        return value
    if isinstance(old, str) and key != "stop_strings":
        return str(value)
    try:
        parsed = json.loads(value.lower() if re.fullmatch("True|False", value) else value)
    except (ValueError, RecursionError):
        parsed = str(value)
    if type(old) is float and type(parsed) is int:
        return float(parsed)
    is_free = key.endswith("_token_id") or key == "stop_strings"  # one, or a list
    if not is_free and old is not None and parsed is not None and _kind(parsed) != _kind(old):
        raise ValueError(f"--set {key}: it needs a value like {json.dumps(old):.60}, not '{value}'")
    return parsed


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)  # JSON has one kind of number


def with_edits(metadata: Mapping[str, Any], edits: Mapping[str, Any]) -> dict[str, Any]:
    return {**metadata, **{key: json_value(key, edits[key], metadata.get(key)) for key in edits}}


def edit(source: Source, edits: Mapping[str, Any], target: str) -> tuple[Source, dict[str, Any]]:
    """Make the edits that the model has a place for. Return the others, for the target to make."""
    if TYPES_ASSET not in source.assets:
        return edit_files(source, edits, target)
    edited, others, before = {}, {}, source.metadata
    for key, value in edits.items():
        if target == "hf" and key not in source.metadata and not _GGUF_KEY.match(key):
            others[key] = value
        elif key in GENERATION_KEYS:
            source = _set_gguf_generation(source, key, value)
        else:
            source = _set_gguf_key(source, key, value)
            edited[key] = source.metadata[key]
    check_gguf_edits(before, edited, source.tensors)
    return source, others


def edit_files(
    source: Source, edits: Mapping[str, Any], target: str
) -> tuple[Source, dict[str, Any]]:
    """Set each key in every file that has it, since one may overrule another."""
    if not edits:
        return source, {}
    files = {name: json_asset(source, name) for name in _EDITABLE if name in source.assets}
    stated, settings = copy.deepcopy(files), []
    others: dict[str, Any] = {}
    for key, value in edits.items():
        if key == "chat_template" and target != "safetensors":
            source = _with_template(source, _checked_template(str(value), f"--set {key}"))
            files[_TOKENIZER_CONFIG] = json_asset(source, _TOKENIZER_CONFIG)
            continue
        places = _places(files, key, source) or _new_place(files, key, source, target)
        if places and target == "safetensors":
            raise ValueError(f"--set {key}: safetensors has no settings; write a folder, --to hf")
        for holder, name in places:
            old, holder[name] = holder.get(name), json_value(key, value, holder.get(name))
            _check_count(key, old, holder[name])
            if holder[name] != old and (name in CONFIG_KEYS or "rope" in key):
                settings.append((key, holder, name))
        others |= {} if places else {key: value}
    edited = source
    for name in (name for name in files if files[name] != stated.get(name)):
        edited = with_json_asset(edited, name, files[name])
    _check_still_sound(source, edited)
    _check_read(files.get(CONFIG, {}), settings)
    return edited, others


def _places(files: dict[str, Json], key: str, source: Source) -> list[tuple[Json, str]]:
    """Return each object that has this key, or that this dotted key leads into."""
    *path, name = key.split(".")
    config = files.get(CONFIG, {})
    text = [config, *_sections(config, "text_config")]
    nested = [inner for outer in text for inner in _sections(outer, "rope_parameters")]
    holders = [*files.values(), *text[1:], *nested]
    if found := [(holder, key) for holder in holders if key in holder]:
        is_decoding = key in GENERATION_KEYS or key.endswith("_token_id")
        if is_decoding and GENERATION_CONFIG in files:
            found.append((files[GENERATION_CONFIG], key))
        return found
    for part in path:
        holders = [inner for outer in holders for inner in _sections(outer, part)]
    return [(holder, name) for holder in holders if path]


def _sections(outer: Json, key: str) -> list[Json]:
    return [outer[key]] if isinstance(outer.get(key), dict) else []


def _new_place(
    files: dict[str, Json], key: str, source: Source, target: str
) -> list[tuple[Json, str]]:
    """Return where a setting goes that the model leaves to its default, if it is a setting."""
    if CONFIG not in files and PARAMS not in files:
        return []
    config = files.get(CONFIG, {})
    if key in GENERATION_KEYS or key in _TOKEN_IDS:
        older = {k: config[k] for k in (*GENERATION_KEYS, *_TOKEN_IDS) if k in config}
        return [(files.setdefault(GENERATION_CONFIG, dict(sorted(older.items()))), key)]
    if PARAMS in files and key in KNOWN_PARAMS:
        return [(files[PARAMS], key)]
    if PARAMS in files and key in CONFIG_KEYS and target != "hf":
        raise ValueError(f"--set {key}: {PARAMS} has no such key; write a folder, with --to hf")
    for name, keys in {_TOKENIZER_CONFIG: _TOKENIZER_KEYS, **CARRIED}.items():
        if key in keys and (name in files or (name in CARRIED and MODULES in source.assets)):
            return [(files.setdefault(name, {}), key)]
    if key in CONFIG_KEYS and PARAMS not in files:
        return [([config, *_sections(config, "text_config")][-1], key)]
    if target != "gguf" and _GGUF_SETTING.match(key):
        raise ValueError(f"--set {key}: only a GGUF file has this key; give config.json's name")
    check_spelling(key, {*CONFIG_KEYS, *GENERATION_KEYS, *(k for f in files.values() for k in f)})
    return [(config, key)] if target == "hf" and PARAMS not in files else []


def _check_count(key: str, old: Any, new: Any) -> None:
    ids = new if isinstance(new, list) else [new]
    if key in _TOKEN_IDS and not all(n is None or (type(n) is int and n >= 0) for n in ids):
        raise ValueError(f"--set {key}: it needs token ids, not {new!r:.60}")
    if type(old) is int and _COUNT.search(key) and not (type(new) is int and new > 0):
        raise ValueError(f"--set {key}: it needs a whole number above 0, not {new!r:.60}")


def _check_still_sound(before: Source, after: Source) -> None:
    def problem(source: Source) -> FormatError | None:
        try:
            settings = text_model(source).binding.spec
            decoding = generation_settings(source.assets, source.metadata, source.path)
            Constraints(decoding, (), settings.vocabulary, source.path)
            Sampler(temperature=1, settings=decoding, label=source.path)
            for key in _TOKEN_IDS:
                ids = stated_ids(json_asset(source, GENERATION_CONFIG), key.partition("_")[0])
                if max(ids, default=0) >= settings.vocabulary:
                    raise FormatError(f"'{key}' is beyond the vocabulary")
        except FormatError as error:
            return error
        return None

    error = problem(after)
    if error and not isinstance(error, UnsupportedModelError) and not problem(before):
        raise FormatError(f"--set would spoil the model: {error}")


def _check_read(config: Json, edited: list[tuple[str, Json, str]]) -> None:
    """A number is read if the settings follow it when it changes."""

    def settings() -> ModelSpec | None:
        with suppress(FormatError):
            return spec_from_config(config)
        return None

    wanted = settings()
    moved: dict[str, bool] = {}
    for key, holder, name in edited if wanted else ():
        if type(value := holder[name]) in (int, float):
            holder[name] = value * 2 + 1
            moved[key] = moved.get(key) or settings() != wanted
            holder[name] = value
    for key in (key for key, is_read in moved.items() if not is_read):
        raise ValueError(
            f"--set {key}: it changes nothing in this model, which has no such setting or "
            f"overrules it with another key of {CONFIG}"
        )


def _set_gguf_generation(source: Source, key: str, value: Any) -> Source:
    settings = generation_from_gguf(source.metadata, source.path)
    context = source.metadata.get(f"{source.metadata.get(ARCHITECTURE_KEY)}.context_length", 0)
    stale = generation_fields(settings, context)[0]
    settings[key] = json_value(key, value, settings.get(key))
    source = replace(source, metadata={k: v for k, v in source.metadata.items() if k not in stale})
    stated = {key: value for key, value in settings.items() if value is not None}
    for name, (content, kind) in generation_fields(stated, context)[0].items():
        source = _set_gguf_key(source, name, content, kind)
    return source


def _set_gguf_key(source: Source, key: str, value: Any, kind: str | None = None) -> Source:
    types = json_asset(source, TYPES_ASSET)
    kinds = types.get("metadata")
    if not isinstance(kinds, dict):
        raise FormatError(f"{source.path}: {TYPES_ASSET} is malformed; convert the GGUF file again")
    value, kinds[key] = gguf_value(key, value, kind or kinds.get(key))
    source = with_json_asset(source, TYPES_ASSET, types)
    return replace(source, metadata=source.metadata | {key: value})


def set_chat_template(source: Source, path: Path) -> Source:
    return _with_template(source, _checked_template(_read_template(path), path))


def _checked_template(template: str, where: object) -> str:
    from ...models.tokenizers.chat_template import parse_template  # Jinja2 is slow to import

    if "{{" not in template or re.match(r'\s*\{\s*"', template):
        raise FormatError(f"{where}: not a Jinja template; give a file like chat_template.jinja")
    parse_template(template, f"{where}: the template is malformed; mend it")
    return template


def _with_template(source: Source, template: str) -> Source:
    """Replace the default template. Those with other names stay."""
    if TYPES_ASSET in source.assets:
        return _set_gguf_key(source, _GGUF_TEMPLATE, template)
    settings = json_asset(source, _TOKENIZER_CONFIG)
    files = {}
    if (old := settings.pop("chat_template", None)) is not None:
        source = with_json_asset(source, _TOKENIZER_CONFIG, settings)
    # A chat_template.jinja hides every template in tokenizer_config.json, so they become files.
    if isinstance(old, list):
        old = {entry.get("name"): entry.get("template") for entry in old if isinstance(entry, dict)}
    if isinstance(old, dict) and "chat_template.jinja" not in source.assets:
        named = {name: text for name, text in old.items() if name != "default"}
        files = {f"{TEMPLATES_FOLDER}/{name}.jinja": str(named[name]).encode() for name in named}
    assets = {name: data for name, data in source.assets.items() if name != "chat_template.json"}
    return replace(source, assets=files | assets | {"chat_template.jinja": template.encode()})


def _read_template(path: Path) -> str:
    if path.stat().st_size > _MAX_TEMPLATE_BYTES:
        raise FormatError(f"{path}: over the limit of {_MAX_TEMPLATE_BYTES} bytes for a template")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(f"{path}: not UTF-8 at byte {error.start}; save it as UTF-8") from None


def json_asset(source: Source, name: str) -> dict[str, Any]:
    return parse_json_object(source.assets.get(name, b"{}"), source.path, name)


def with_json_asset(source: Source, name: str, content: dict[str, Any]) -> Source:
    return replace(source, assets=source.assets | {name: json.dumps(content, indent=2).encode()})
