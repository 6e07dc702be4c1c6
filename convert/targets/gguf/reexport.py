"""Exporting a model of any architecture that was imported from GGUF, keeping its metadata."""

from dataclasses import replace

from ....format.dtypes import F32
from ....format.gguf.codes import ALIGNMENT_KEY, TYPES_ASSET
from ...source import Source
from .content import Fields, json_asset, well_formed

_ALIGNMENTS = [1 << power for power in range(17)]  # llama.cpp takes powers of two only


def first_types(source: Source) -> dict[str, str]:
    """Return the type that each tensor had in the GGUF file, in that file's order."""
    with well_formed(TYPES_ASSET):
        return dict(json_asset(source, TYPES_ASSET)["tensors"])


def reexport(source: Source) -> tuple[Source, Fields]:
    with well_formed(TYPES_ASSET):
        value_types, first = dict(json_asset(source, TYPES_ASSET)["metadata"]), first_types(source)
    fields: Fields = {
        key: (value, value_types[key])
        for key, value in source.metadata.items()
        if key in value_types
    }
    if untyped := [key for key in source.metadata if key not in fields]:
        source.notices.tell(
            f"metadata that did not come from GGUF is left out: {', '.join(untyped)}"
        )
    if ALIGNMENT_KEY in fields and fields[ALIGNMENT_KEY][0] not in _ALIGNMENTS:
        del fields[ALIGNMENT_KEY]
    elif ALIGNMENT_KEY in fields:
        fields[ALIGNMENT_KEY] = fields[ALIGNMENT_KEY][0], "u32"

    tensors = {
        name: source.tensors[name] for name in first | source.tensors if name in source.tensors
    }
    were_f32 = (name for name in tensors if first.get(name) == F32.name)
    fixed = frozenset(filter(source.roles.needs_f32_in_gguf, were_f32))
    if restored := sum(tensors[name].dtype is not F32 for name in fixed):
        source.notices.tell(f"{restored} norms and the like stay f32, as llama.cpp needs them")
    return replace(source, tensors=tensors, fixed=fixed), fields
