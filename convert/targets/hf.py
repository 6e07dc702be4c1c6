"""Writing a folder that transformers' `from_pretrained` opens."""

import json
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from ...format.atomic import stays_inside
from ...format.errors import FormatError, printable
from ...models.binding import has_gguf_names
from ...models.config import CONFIG
from ...models.meta import PARAMS, has_meta_names
from ...models.naming import hugging_face_naming, plain_name
from ...models.tokenizers.files import has_vocabulary
from ...models.tokenizers.from_meta import with_hugging_face_tokenizer
from ...models.values import parse_json_object
from ..marian_format import is_marian
from ..source import Source
from ..sources.folders.assets import (
    MODULES,
    TEMPLATES_FOLDER,
    is_asset_name,
    module_folders,
    parsed_json,
)
from ..steps.editing import edit_files
from ..steps.ngram_tables import scattered
from ..steps.provenance import METADATA_KEY, encode_provenance
from ..steps.translating import from_gguf, translated
from ..tensors import Tensor
from . import safetensors
from .output_plan import OutputPlan, Planner, Request, shard_name, shard_pattern

_STEM, _SUFFIX, _CONFIG = "model", ".safetensors", "config.json"
_INDEX = f"{_STEM}{_SUFFIX}.index.json"
_GGUF_EMBEDDING = "token_embd.weight"
# Files that a loader would take for the weights, or for their index.
_RIVALS = re.compile(r".*\.(safetensors|index\.json)|pytorch_model.*\.bin", re.IGNORECASE)
_DTYPE_KEYS = ("dtype", "torch_dtype")  # since and before transformers 4.56
_WEIGHTS_KEY = "transformers_weights"  # names a file to open in place of model.safetensors
_TORCH_FLOATS = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def arrange(source: Source, request: Request) -> tuple[Source, Planner]:
    if has_gguf_names(source.tensors, source.metadata):
        arranged = scattered(from_gguf(source))
    else:
        is_metas = has_meta_names(set(map(plain_name, source.tensors)))
        arranged = from_meta(source) if is_metas else unwrap(source)
    _check_openable(arranged)
    source, _ = edit_files(arranged, request.metadata, "hf")  # the files may be new
    return source, _plan


def _plan(source: Source, request: Request) -> OutputPlan:
    tensors = safetensors.storable(source)
    companions = _companions(source)
    companions[_CONFIG] = _truthful_config(source, tensors, request)
    if omitted := [printable(name) for name in source.assets if name not in companions]:
        source.notices.tell(
            f"not written, since the name is unsafe in a folder: {', '.join(omitted)}"
        )

    metadata = source.metadata | {"format": "pt"}
    if request.provenance:
        metadata[METADATA_KEY] = encode_provenance(request.provenance)
    source = replace(source, metadata=metadata)
    shards = [list(tensors)]
    if request.max_shard_size is not None:
        shards = safetensors.split(source, tensors, request.max_shard_size)
    if len(shards) == 1:
        files = {_STEM + _SUFFIX: shards[0]}
    else:
        files = {shard_name(_STEM, n, len(shards), _SUFFIX): s for n, s in enumerate(shards)}
        companions[_INDEX] = _index(tensors, files)
    planned = [
        safetensors.plan_file(source, {name: tensors[name] for name in names}, file)
        for file, names in files.items()
    ]
    return OutputPlan(tensors, planned, True, companions, _belongs_to_a_model)


def _index(tensors: dict[str, Tensor], files: dict[str, list[str]]) -> bytes:
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, names in files.items() for name in names},
    }
    return json.dumps(index, indent=2).encode()


def _belongs_to_a_model(name: str) -> bool:
    """Whether a loader would read this file of a folder, in preference to ours or beside them."""
    is_weights = name == _INDEX or shard_pattern(_STEM, _SUFFIX).fullmatch(name)
    return bool(is_weights or is_asset_name(name))


def _check_openable(source: Source) -> None:
    if source.metadata.get("general.architecture") == "clip":
        raise FormatError(
            f"{source.path}: it holds only a tower; name it mmproj-NAME.gguf, and give the "
            "language model's NAME.gguf beside it"
        )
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


def _companions(source: Source) -> dict[str, bytes]:
    """Keep the assets that can lie beside the weights, also where case does not count."""
    modules = module_folders(parsed_json(source.assets.get(MODULES, b"[]")))
    packages = [name for name in source.assets if name.endswith(".py") and "/" in name]
    folders = {path.partition("/")[0] for path in (TEMPLATES_FOLDER, *modules, *packages)}
    files, taken = {}, {_CONFIG, *(folder.casefold() for folder in folders)}
    for name, content in source.assets.items():
        folder, separator, _ = name.partition("/")
        is_in_place = folder in folders if separator else not _RIVALS.fullmatch(name)
        if is_in_place and stays_inside(name) and name.casefold() not in taken:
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


def unwrap(source: Source) -> Source:
    """Return the model under its plain names."""
    is_known = source.naming is not None
    originals: dict[str, str] = {}
    for name in source.tensors:
        first = originals.setdefault(plain_name(name, inner_modules=is_known), name)
        if source.tensors[first] != source.tensors[name]:
            raise FormatError(
                f"{source.path}: '{first}' and '{name}' are one tensor under different wrappers; "
                "choose one model with --key"
            )
    changed = [(old, new) for new, old in originals.items() if old != new]
    if not changed:
        return source
    old, new = changed[0]
    tensors = {new: source.tensors[old] for new, old in originals.items()}
    source.notices.tell(f"took the wrappers out of {len(changed)} names: '{old}' is now '{new}'")
    origins = {new: [old] for new, old in originals.items()}
    return replace(source, tensors=tensors, origins=origins)


def from_meta(source: Source) -> Source:
    if source.assets.keys().isdisjoint((PARAMS, CONFIG)):
        raise FormatError(
            f"{source.path}: it has Meta's names but no {PARAMS} to make a {CONFIG} from; "
            f"convert a folder that holds consolidated.00.pth and its {PARAMS}"
        )
    binding = source.binding
    source.notices.tell(*binding.notices)
    arranged = translated(source, hugging_face_naming(binding.spec.family))
    assets = source.assets | {CONFIG: json.dumps(binding.config, indent=1).encode()}
    if not has_vocabulary(assets):
        source.notices.tell("the model has no tokenizer.model, so the folder has no tokenizer")
    elif "tokenizer.json" not in assets:
        assets = with_hugging_face_tokenizer(assets, binding.spec.vocabulary, source.path)
    assets.pop(PARAMS, None)  # with it beside them, some engines would expect Meta's names
    return replace(arranged, assets=assets)
