"""Exporting a model of any architecture that was imported from GGUF, keeping its metadata."""

import re

from ....format.dtypes import F32
from ....format.gguf.codes import ALIGNMENT_KEY, TYPES_ASSET
from ...quantizing.retyping import unrounded_f32
from ...tensors import Source, Tensor
from .content import (
    Content,
    Fields,
    json_asset,
    type_fields,
    well_formed,
    without_foreign_packing,
)

_ALIGNMENTS = [1 << power for power in range(17)]  # llama.cpp takes powers of two only
# Matrices that llama.cpp adds, convolves or routes with, and so takes only as they were.
_NOT_MULTIPLIED = re.compile(
    r"norm|gate_inp|conv|(pos|position|patch)_embd|token_types|rel_(b|pos)"
    r"|time_mix_(first|lerp|decay|[wvag][0-9])"
)


def reexport_content(source: Source) -> Content:
    types = json_asset(source, TYPES_ASSET)
    with well_formed(TYPES_ASSET):
        value_types, first_dtypes = dict(types["metadata"]), dict(types["tensors"])
    notices = []
    fields: Fields = {
        key: (value, value_types[key])
        for key, value in source.metadata.items()
        if key in value_types
    }
    if untyped := [key for key in source.metadata if key not in fields]:
        notices.append(f"metadata that did not come from GGUF is left out: {', '.join(untyped)}")
    if ALIGNMENT_KEY in fields and fields[ALIGNMENT_KEY][0] not in _ALIGNMENTS:
        del fields[ALIGNMENT_KEY]
    elif ALIGNMENT_KEY in fields:
        fields[ALIGNMENT_KEY] = fields[ALIGNMENT_KEY][0], "u32"

    in_first_order = (name for name in first_dtypes | source.tensors if name in source.tensors)
    tensors = {name: source.tensors[name] for name in in_first_order}
    restored = {
        name: unrounded_f32(tensor)
        for name, tensor in tensors.items()
        if first_dtypes.get(name) == F32.name and tensor.dtype != F32 and _needs_f32(name, tensor)
    }
    if restored:
        notices.append(f"{len(restored)} norms and the like stay f32, as llama.cpp needs them")
    tensors = without_foreign_packing(tensors | restored, notices)
    if any(first_dtypes.get(name) != tensor.dtype.name for name, tensor in tensors.items()):
        fields |= type_fields(tensors.values())
    return Content(fields, tensors, notices)


def _needs_f32(name: str, tensor: Tensor) -> bool:
    is_weight = name.endswith("weight") and len(tensor.shape) > 1
    return not is_weight or bool(_NOT_MULTIPLIED.search(name))
