"""What kind of model a source holds, from whatever its files state. Nothing here is checked."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...models.config import family_of
from ...models.gguf_metadata import ARCHITECTURE_KEY
from ...models.tokenizers import gguf_keys
from ..quantizing.mixes import FILE_TYPE_KEY, FILE_TYPES
from ..source import Source
from ..sources.folders.asset_names import parsed_json

_CONTEXT = "max_position_embeddings"
_GGUF_TOKENIZERS = {"gpt2": "BPE", "llama": "SentencePiece", "bert": "WordPiece", "t5": "Unigram"}
_TOKENIZER_FILES = {
    "tokenizer.model": "SentencePiece or tiktoken",
    "merges.txt": "BPE",
    "vocab.txt": "WordPiece",
}


def overview(source: Source, provenance: Mapping[str, Any]) -> dict[str, Any]:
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
        "bits_per_weight": round(8 * sizes.total() / parameters, 2) if parameters else None,
        "context_length": context if type(context) is int else None,
        "tokenizer": _tokenizer(source),
    }


def _mix(source: Source, provenance: Mapping[str, Any]) -> str | None:
    """A file that came from GGUF keeps that file's label, so our own record comes first."""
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
