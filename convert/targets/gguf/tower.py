"""The second file of a multimodal model, which holds its tower and which llama.cpp calls mmproj."""

import json
import re
from dataclasses import replace
from typing import Any

from ....format.dtypes import BF16, DTYPES, F16, F32, DType
from ....models.config import CONFIG, CONFIG_KEYS
from ....models.gguf_metadata import ARCHITECTURE_KEY
from ....models.tokenizers import gguf_keys
from ....models.towers import FILES_KEY, Tower
from ...arrays.views import Member
from ...source import Source
from ...steps.towers import stored_tensors
from ...tensors import Tensor, cast
from .file import Fields, RefusalError

ARCHITECTURE = "clip"
_NOT_MULTIPLIED = re.compile(r"_embd|conv_dw|patch_merger")
_VALUE_TYPES = {bool: "bool", int: "u32", float: "f32", str: "string"}


def export_tower(
    tower: Tower, source: Source, text: Source, text_fields: Fields
) -> tuple[Source, Fields]:
    """`source` is the whole checkpoint, and `text` its language model as GGUF has it."""
    source.notices.tell(*tower.notices)
    source.notices.caution(*(caveat for each in tower.model.encoders for caveat in each.caveats))
    tensors = stored_tensors(tower, source)
    tokens, _ = text_fields[f"{gguf_keys.PREFIX}tokens"]
    for name, token in tower.embeddings.items():
        if token not in tokens:
            raise RefusalError(f"its tower needs the token {token}, which its tokenizer lacks")
        table = cast(text.tensors["token_embd.weight"], F32).array
        tensors[name] = Tensor(F32, Member(table, tokens.index(token)))
    matrices = {name for link in tower.links if link.is_matrix for name in link.stored}
    for name in matrices:
        if tensors[name].dtype.is_plain and tensors[name].dtype not in (F16, BF16):
            tensors[name] = cast(tensors[name], F32)

    config = {key: value for key, value in tower.files[CONFIG].items() if key not in CONFIG_KEYS}
    files = json.dumps(_without_private_keys(tower.files | {CONFIG: config}), separators=(",", ":"))
    keys = {
        ARCHITECTURE_KEY: ARCHITECTURE,
        "general.type": "mmproj",
        **tower.keys,
        FILES_KEY: files,
    }
    fields: Fields = {key: (value, _type_of(value)) for key, value in keys.items()}
    return replace(source, tensors=tensors, fixed=frozenset(tensors.keys() - matrices)), fields


def _type_of(value: Any) -> str:
    return f"{_type_of(value[0])}[]" if isinstance(value, list) else _VALUE_TYPES[type(value)]


def _without_private_keys(value: Any) -> Any:
    """transformers notes its own state under such keys, and the path that a model came from."""
    if not isinstance(value, dict):
        return value
    return {key: _without_private_keys(v) for key, v in value.items() if not key.startswith("_")}


def with_fixed_types(projector: Source) -> Source:
    """Mark the tensors of anyone's mmproj file that llama.cpp cannot take in every type."""
    fixed = {
        n for n, shape in projector.shapes.items() if len(shape) != 2 or _NOT_MULTIPLIED.search(n)
    }
    if projector.metadata.get("clip.projector_type") == "gemma3":
        fixed.add("mm.input_projection.weight")
    return replace(projector, fixed=projector.fixed | fixed)


def tower_tensors(tower: Source, dtype: str | None) -> dict[str, Tensor]:
    """A tower is small and suffers from rounding, so under a block type it keeps 16 bits."""

    def type_for(name: str, tensor: Tensor) -> DType:
        if name in tower.fixed or not dtype:
            return tensor.dtype
        if DTYPES[dtype].is_plain:
            return DTYPES[dtype]
        return F16 if tensor.dtype is F32 else tensor.dtype

    types = {name: type_for(name, tensor) for name, tensor in tower.tensors.items()}
    return {
        name: tensor if types[name] is tensor.dtype else cast(tensor, types[name])
        for name, tensor in tower.tensors.items()
    }
