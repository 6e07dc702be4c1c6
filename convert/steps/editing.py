"""`--set` and `--chat-template`: changing a model's settings on the way."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...format.errors import FormatError
from ...models.jsonfiles import parse_json_object
from ..sources.folders.assets import TEMPLATES_FOLDER
from ..sources.gguf.codes import TYPES_ASSET
from ..tensors import Source
from .gguf_values import gguf_value

_CONFIG, _TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
_GGUF_TEMPLATE = "tokenizer.chat_template"
_MAX_TEMPLATE_BYTES = 1 << 20  # the longest in use have tens of kilobytes


class Untyped(str):
    """A value from the command line, whose type is that of the value it replaces."""


def json_value(key: str, value: Any, old: Any) -> Any:
    """Read a command line's value as JSON, unless it replaces a string or is no JSON."""
    if not isinstance(value, Untyped):
        return value
    if isinstance(old, str):
        return str(value)
    try:
        parsed = json.loads(value.lower() if re.fullmatch("True|False", value) else value)
    except (ValueError, RecursionError):
        parsed = str(value)
    if type(old) is float and type(parsed) is int:
        return float(parsed)
    if old is not None and parsed is not None and _kind(parsed) != _kind(old):
        raise ValueError(f"--set {key}: it needs a value like {json.dumps(old):.60}, not '{value}'")
    return parsed


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)  # JSON has one kind of number


def with_edits(metadata: Mapping[str, Any], edits: Mapping[str, Any]) -> dict[str, Any]:
    return {**metadata, **{key: json_value(key, edits[key], metadata.get(key)) for key in edits}}


def set_known_keys(
    source: Source, edits: Mapping[str, Any], *, keeps_gguf_keys: bool
) -> tuple[Source, dict[str, Any]]:
    """Change the GGUF keys and config.json entries that `edits` name; give the other edits too."""
    others = {}
    for key, value in edits.items():
        if TYPES_ASSET in source.assets and (keeps_gguf_keys or key in source.metadata):
            source = _set_gguf_key(source, key, value)
        elif _holder(config := json_asset(source, _CONFIG), key) is not None:
            set_config_key(config, key, value)
            source = with_json_asset(source, _CONFIG, config)
        else:
            others[key] = value
    return source, others


def set_config_key(config: dict[str, Any], key: str, value: Any) -> None:
    """Set an entry; in `rope_parameters.rope_theta` the dots lead into nested objects."""
    holder, name = _holder(config, key), key.rpartition(".")[2]
    if holder is None or key in config:
        holder, name = config, key
    holder[name] = json_value(key, value, holder.get(name))


def _holder(config: dict[str, Any], key: str) -> dict[str, Any] | None:
    """Give the object that has this top-level key, or that this dotted key leads into."""
    if key in config:
        return config
    holder: Any = config
    for part in key.split(".")[:-1]:
        holder = holder.get(part) if isinstance(holder, dict) else None
    return holder if isinstance(holder, dict) and holder is not config else None


def _set_gguf_key(source: Source, key: str, value: Any) -> Source:
    types = json_asset(source, TYPES_ASSET)
    kinds = types.get("metadata")
    if not isinstance(kinds, dict):
        raise FormatError(f"{source.path}: {TYPES_ASSET} is malformed; convert the GGUF file again")
    value, kinds[key] = gguf_value(key, value, kinds.get(key))
    source = with_json_asset(source, TYPES_ASSET, types)
    return replace(source, metadata=source.metadata | {key: value})


def set_chat_template(source: Source, path: Path) -> Source:
    """Replace the default template. Those with other names stay."""
    template = _read_template(path)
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
        template = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(f"{path}: not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "{{" not in template or re.match(r'\s*\{\s*"', template):
        raise FormatError(f"{path}: not a Jinja template; give a file like chat_template.jinja")
    return template


def json_asset(source: Source, name: str) -> dict[str, Any]:
    return parse_json_object(source.assets.get(name, b"{}"), source.path, name)


def with_json_asset(source: Source, name: str, content: dict[str, Any]) -> Source:
    return replace(source, assets=source.assets | {name: json.dumps(content, indent=2).encode()})
