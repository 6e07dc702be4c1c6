"""What `inspect` reports about any source."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ... import native
from ...format.container import map_container
from ...format.header import HEADER_BYTES, VERSION
from ...models.config import family_of
from ...models.gguf_metadata import ARCHITECTURE_KEY
from ...models.guessing import forward_order
from ...models.tokenizers import gguf_keys
from ...native import system
from ..quantizing.mixes import FILE_TYPE_KEY, FILE_TYPES
from ..source import Source
from ..sources import container, open_source
from ..sources.folders.assets import parsed_json
from ..steps.completeness import what_is_lacking
from ..steps.provenance import take_provenance
from ..targets.destination import recover
from ..tensors import Tensor

_CONTEXT = "max_position_embeddings"
_GGUF_TOKENIZERS = {"gpt2": "BPE", "llama": "SentencePiece", "bert": "WordPiece", "t5": "Unigram"}
_TOKENIZER_FILES = {
    "tokenizer.model": "SentencePiece or tiktoken",
    "merges.txt": "BPE",
    "vocab.txt": "WordPiece",
}

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])|(?<=_l)[0-9]{1,9}(?=_)")  # and Marian's _l3_


def describe(path: str, key: str | None = None) -> dict[str, Any]:
    """Return a report that JSON can hold. No tensor is read."""
    recover(path)
    source = open_source(path, key, announce_download=True)
    owners: dict[Tensor, str] = {}
    tensors = []
    for name, tensor in source.tensors.items():
        owner = owners.setdefault(tensor, name)
        tensors.append(
            {
                "name": name,
                "dtype": tensor.dtype.name,
                "shape": list(tensor.shape),
                "size": tensor.nbytes,
                "transposed": tensor.transposed,
                "tied_to": None if owner == name else owner,
            }
        )
    _, provenance = take_provenance(source)
    report = {
        "path": str(source.path),
        "format": source.format,
        "size": sum(file.size for file in source.files),
        **_overview(source, provenance),
        "provenance": provenance,
        "isa": native.isa(),
        "native_layout": native.native_layout(),
        "metadata": source.metadata,
        "assets": {name: len(content) for name, content in source.assets.items()},
        "left_out": source.left_out,
        "warnings": source.notices.warnings + what_is_lacking(source),
        "tensors": tensors,
    }
    if source.format == container.FORMAT:
        _add_placement(report, source)
    return report


def _add_placement(report: dict[str, Any], source: Source) -> None:
    path = source.files[0].path
    opened = map_container(path)
    header, index = opened.header, opened.index
    for tensor in report["tensors"]:
        number = index.tensors[tensor["name"]]
        expert = index.entry(number).expert
        tensor["size"], tensor["offset"] = index.spec(number).size, index.offset(number)
        tensor["expert"] = expert and expert._asdict()
    specs = map(index.spec, index.owners.tolist())
    used = HEADER_BYTES + header.index_size + sum(spec.slabs * spec.slab_bytes for spec in specs)
    report.update(
        version=VERSION,
        kind=header.kind,
        layout=header.layout,
        content_id=header.content_id.hex(),
        padding=header.file_size - used,
        extents=system.count_extents(os.fspath(path)),
    )


def _overview(source: Source, provenance: Mapping[str, Any]) -> dict[str, Any]:
    tensors = dict.fromkeys(source.tensors.values())  # a tied tensor counts once
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.dtype.name] += tensor.nbytes
    family, context = _family_and_context(source)
    return {
        "dtype": source.dtype or max(sizes, key=sizes.__getitem__, default=None),
        "mix": _mix(source, provenance),
        "family": family,
        "parameters": parameters,
        "bits_per_weight": bits_per_weight(source),
        "context_length": context if type(context) is int else None,
        "tokenizer": _tokenizer(source),
    }


def bits_per_weight(source: Source) -> float | None:
    tensors = dict.fromkeys(source.tensors.values())
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    return round(8 * sum(t.nbytes for t in tensors) / parameters, 2) if parameters else None


def _mix(source: Source, provenance: Mapping[str, Any]) -> str | None:
    """Return the mix's name. Our record wins over a label kept from an earlier GGUF file."""
    stated = source.metadata.get(FILE_TYPE_KEY)
    labels = (name for name, number in FILE_TYPES.items() if number == stated)
    name = str(provenance.get("type") or next(labels, ""))
    return name.upper() if name in FILE_TYPES else None


def _family_and_context(source: Source) -> tuple[Any, Any]:
    if architecture := source.metadata.get(ARCHITECTURE_KEY):
        return architecture, source.metadata.get(f"{architecture}.context_length")
    config = _json_object(source, "config.json")
    family = family_of(config)
    text = config.get("text_config")
    settings = text if isinstance(text, dict) else config
    key = family.config_keys.get(_CONTEXT, [_CONTEXT])[-1] if family else _CONTEXT
    return config.get("model_type") or (family and family.model_type), settings.get(key)


def _tokenizer(source: Source) -> str | None:
    model = _json_object(source, "tokenizer.json").get("model")
    if kind := source.metadata.get(f"{gguf_keys.PREFIX}model"):
        kind = _GGUF_TOKENIZERS.get(str(kind), kind)
        tokens = source.metadata.get(f"{gguf_keys.PREFIX}tokens")
    elif isinstance(model, dict):
        kind = model.get("type") or ("BPE" if "merges" in model else "WordPiece")
        tokens = model.get("vocab")
    else:
        kinds = (kind for name, kind in _TOKENIZER_FILES.items() if name in source.assets)
        kind, tokens = next(kinds, None), None
    if not kind:
        return None
    has_template = (
        gguf_keys.TEMPLATE in source.metadata
        or "chat_template.jinja" in source.assets
        or _json_object(source, "tokenizer_config.json").get("chat_template")
    )
    count = f", {len(tokens):,} tokens" if isinstance(tokens, list | dict) else ""
    return f"{kind!s:.40}{count}{', with a chat template' if has_template else ''}"


def _json_object(source: Source, name: str) -> dict[str, Any]:
    content = parsed_json(source.assets.get(name, b"{}"))
    return content if isinstance(content, dict) else {}


def folded(tensors: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge the entries of `describe` that differ only in their names' numbers and their types."""
    groups = defaultdict(list)
    by_name = {tensor["name"]: tensor for tensor in tensors}
    for tensor in map(by_name.__getitem__, forward_order(by_name)):
        tie = tensor["tied_to"] is not None and tuple(_NUMBER.split(tensor["tied_to"]))
        groups[tuple(_NUMBER.split(tensor["name"])), tuple(tensor["shape"]), tie].append(tensor)
    return [
        group[0]
        | {
            "name": _with_ranges([tensor["name"] for tensor in group]),
            "dtype": ", ".join(dict.fromkeys(tensor["dtype"] for tensor in group)),
            "size": sum(tensor["size"] for tensor in group),
            "count": len(group),
        }
        for group in groups.values()
    ]


def _with_ranges(names: list[str]) -> str:
    """Return a name such as `layers.{0..29}.weight`."""
    columns = zip(*map(_NUMBER.findall, names), strict=True)
    spans = ((min(column, key=int), max(column, key=int)) for column in columns)
    ranges = (first if first == last else f"{{{first}..{last}}}" for first, last in spans)
    return _NUMBER.sub(lambda _: next(ranges), names[0])
