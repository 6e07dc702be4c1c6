"""Writing a folder that transformers' `from_pretrained` opens."""

import json
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from ...format.errors import FormatError, printable
from ...format.filenames import stays_inside
from ...models import meta as meta_llama
from ...models.jsonfiles import parse_json_object
from ..quantizing.conventions import is_marian
from ..sources.folders.assets import TEMPLATES_FOLDER
from ..tensors import Source, Tensor
from . import safetensors
from .hf_meta import from_meta
from .output_plan import OutputPlan, Request

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_GGUF_EMBEDDING = "token_embd.weight"
# Files that a loader would take for the weights, or for their index.
_RIVALS = re.compile(r".*\.(safetensors|index\.json)|pytorch_model.*\.bin", re.IGNORECASE)
_DTYPE_KEYS = ("dtype", "torch_dtype")  # since and before transformers 4.56
_WEIGHTS_KEY = "transformers_weights"  # names a file to open in place of _WEIGHTS
_TORCH_FLOATS = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def plan(source: Source, request: Request) -> OutputPlan:
    notices: list[str] = []
    if meta_llama.has_meta_names(source.tensors):
        source, notices = from_meta(source)
    _check_openable(source)
    bare = replace(source, assets={}, metadata=source.metadata | {"format": "pt"})
    planned = safetensors.plan(bare, request)
    files = _files(source.assets)
    files[_CONFIG] = _truthful_config(source, planned.tensors, request)
    if omitted := [printable(name) for name in source.assets if name not in files]:
        notices.append(f"not written, since the name is unsafe in a folder: {', '.join(omitted)}")
    return replace(planned, notices=notices + planned.notices, member=_WEIGHTS, companions=files)


def _check_openable(source: Source) -> None:
    if _GGUF_EMBEDDING in source.tensors or is_marian(source):
        raise FormatError(
            f"{source.path}: transformers does not know its tensors' names, which are "
            f"{'Marian' if is_marian(source) else 'GGUF'}'s, and there is no {_CONFIG} for them; "
            "start from the model's Hugging Face release, or write a .safetensors file"
        )
    if _CONFIG not in source.assets:
        raise FormatError(
            f"{source.path}: it has no {_CONFIG}, without which from_pretrained cannot open it; "
            f"convert a folder that holds the weights and their {_CONFIG}, "
            "or write a .safetensors file"
        )


def _files(assets: dict[str, bytes]) -> dict[str, bytes]:
    """Keep the assets that can lie beside the weights, also where case does not count."""
    files, taken = {}, {TEMPLATES_FOLDER, _CONFIG}
    for name, content in assets.items():
        is_in_place = "/" not in name.removeprefix(f"{TEMPLATES_FOLDER}/") and stays_inside(name)
        if is_in_place and not _RIVALS.fullmatch(name) and name.casefold() not in taken:
            files[name] = content
            taken.add(name.casefold())
    return files


def _truthful_config(source: Source, tensors: dict[str, Tensor], request: Request) -> bytes:
    """from_pretrained casts every weight to the dtype stated here. Change nothing needlessly."""
    stated = parse_json_object(source.assets[_CONFIG], source.path, _CONFIG)
    config = {key: value for key, value in stated.items() if key != _WEIGHTS_KEY}
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.name in _TORCH_FLOATS:
            sizes[_TORCH_FLOATS[tensor.dtype.name]] += tensor.nbytes
    # Under another library's quantisation, most floats are scales and say nothing of the model.
    if sizes and (request.dtype or not config.get("quantization_config")):
        dtype = max(sizes, key=sizes.__getitem__)
        config = {key: _with_dtype(value, dtype) for key, value in config.items()}  # text_config, …
        config |= dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS, dtype)
    return source.assets[_CONFIG] if config == stated else json.dumps(config, indent=2).encode()


def _with_dtype(part: Any, dtype: str) -> Any:
    if not isinstance(part, dict):
        return part
    return part | {key: dtype for key in _DTYPE_KEYS if part.get(key) in _TORCH_FLOATS.values()}
