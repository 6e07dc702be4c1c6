"""Between Qwen 4's checkpoints and the form that its family describes.

A checkpoint cuts the table of n-grams into hundreds of shards, has the constants of the hash as
tensors, and has the two halves of the MTP layer's projection apart. Nothing large is read here.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ...format.dtypes import DTYPES
from ...format.errors import FormatError
from ...models.binding import stated_family
from ...models.config import CONFIG
from ...models.families.qwen4 import (
    FAMILIES,
    NGRAM_CONSTANTS,
    NGRAM_IMAGE,
    NGRAM_LAYERS,
    NGRAM_RESET,
    NGRAM_ROWS,
    NGRAM_SIZES,
    NGRAM_TABLE,
)
from ..arrays.lazy import Concatenated, Constant
from ..arrays.reader import Reader
from ..arrays.views import Rows
from ..source import Source
from ..tensors import Tensor, as_floats
from .editing import json_asset, with_json_asset

_IN_TABLE_MODULE = re.compile(r"(.*)layers\.[0-9]+\.ple\.ple_embedding\.(.+)")
_SHARD = re.compile(r"ngram_embedding\.shard_([0-9]{1,6})\.weight")
_PROJECTION, _HALVES = "mtp.fc.weight", ("mtp.fc_embedding.weight", "mtp.fc_hidden.weight")
_SHARDS, _USUAL_PADDING = 512, 128  # as published
_MAX_CONSTANTS, _I64 = 1 << 10, DTYPES["i64"]


def gathered(source: Source) -> Source:
    """Return a checkpoint of Qwen 4 as its family describes it, and any other as it is."""
    if stated_family(source.assets) not in FAMILIES:
        return source
    config = json_asset(source, CONFIG)
    text, tensors = config.get("text_config") or config, dict(source.tensors)
    shards, table = {}, ""
    for found in filter(None, map(_IN_TABLE_MODULE.fullmatch, source.tensors)):
        tensor, table = tensors.pop(found[0]), found[1] + NGRAM_TABLE
        if shard := _SHARD.fullmatch(found[2]):
            shards[int(shard[1])] = tensor
        elif found[2] in NGRAM_CONSTANTS:
            text[found[2]] = _constants(source, found[0])
        else:  # the table in one piece, or its scale in FP8
            tensors[found[1] + found[2]] = tensor
    if shards:
        tensors[table] = _joined(source, table, list(map(shards.get, range(len(shards)))), 0)
    if table in tensors:
        ends = text.get("eos_token_id")
        text[NGRAM_RESET] = ends[0] if ends and isinstance(ends, list) else ends
        text[NGRAM_ROWS], text[NGRAM_IMAGE] = tensors[table].shape[0], config.get("image_token_id")
    if _HALVES[0] in tensors:
        halves = [tensors.pop(name, None) for name in _HALVES]
        tensors[_PROJECTION] = _joined(source, _PROJECTION, halves, 1)
    return with_json_asset(replace(source, tensors=tensors), CONFIG, config)


def _constants(source: Source, name: str) -> list[int]:
    tensor = source.tensors[name]
    if tensor.dtype != _I64 or len(tensor.shape) != 1 or tensor.shape[0] > _MAX_CONSTANTS:
        raise FormatError(
            f"{source.path}: '{name}' is {tensor.dtype} of shape {tensor.shape}, and the hash "
            "needs a few exact values in i64; start from the model's own release"
        )
    with Reader() as reader:
        return list(map(int, tensor.array.read_flat(0, tensor.shape[0], reader)))


def _joined(source: Source, name: str, found: list[Tensor | None], axis: int) -> Tensor:
    parts = [as_floats(part) if part.dtype.is_quantized else part for part in found if part]
    kinds = {(part.dtype, len(part.shape), part.shape[1 - axis :][:1]) for part in parts}
    if len(parts) < len(found) or len(kinds) > 1 or len(parts[0].shape) != 2:
        raise FormatError(
            f"{source.path}: the parts of '{name}' are not all there or alike; convert the whole "
            "checkpoint"
        )
    return Tensor(parts[0].dtype, Concatenated(tuple(part.array for part in parts), axis))


def scattered(source: Source) -> Source:
    """Undo `gathered`, for a model that came from GGUF."""
    if stated_family(source.assets) not in FAMILIES:
        return source
    config = json_asset(source, CONFIG)
    text = config.get("text_config") or config
    own = {
        key: text.pop(key, None) for key in (*NGRAM_CONSTANTS, NGRAM_RESET, NGRAM_IMAGE, NGRAM_ROWS)
    }
    tensors, origins = dict[str, Tensor](), dict(source.origins)
    for name, tensor in source.tensors.items():
        parts = {name: tensor}
        if name == _PROJECTION:
            parts = dict(zip(_HALVES, _cut(as_floats(tensor), 2, 1), strict=True))
        elif name.endswith(NGRAM_TABLE):
            if not own[NGRAM_SIZES]:
                raise FormatError(
                    f"{source.path}: its n-grams need the file's own config; omit --config"
                )
            prefix, layer = name.removesuffix(NGRAM_TABLE), text[NGRAM_LAYERS][0] - 1
            module = f"{prefix}layers.{layer}.ple.ple_embedding"
            shards = _cut(tensor, _SHARDS, 0)
            parts = {f"{module}.ngram_embedding.shard_{n}.weight": t for n, t in enumerate(shards)}
            for key in NGRAM_CONSTANTS:
                parts[f"{module}.{key}"] = Tensor(_I64, Constant.of(np.array(own[key], np.int64)))
            text |= _table_settings(own, len(shards))
        tensors |= parts
        origins |= dict.fromkeys(parts, source.origins[name])
    return with_json_asset(
        replace(source, tensors=tensors, origins=origins, bound=None), CONFIG, config
    )


def _cut(tensor: Tensor, parts: int, axis: int) -> list[Tensor]:
    """Cut as torch.chunk does: evenly but for the last, into at most that many."""
    places = range(tensor.shape[axis])
    step = -(-len(places) // parts)
    return [
        replace(tensor, array=Rows(tensor.array, places[start : start + step], axis))
        for start in places[::step]
    ]


def _table_settings(own: dict[str, Any], shards: int) -> dict[str, Any]:
    """transformers sizes the table by successive primes from a base, and pads their sum."""
    rows, sizes = own[NGRAM_ROWS], own[NGRAM_SIZES]
    is_usual = rows == sum(sizes) + -sum(sizes) % _USUAL_PADDING
    return {
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": _USUAL_PADDING if is_usual else rows,
        "split_ngram_parts": shards,
        "eos_token_id": own[NGRAM_RESET],  # generation_config.json has the stop tokens
    }
