"""Writing GGUF: a model that came from it as it was, or one of a known family, for llama.cpp."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from ....format.dtypes import BF16, F16, F32
from ....format.errors import FormatError
from ....format.gguf import ALIGNMENT_KEY, TYPES_ASSET
from ....format.lazy import needs_extra
from ....models.gguf_metadata import ARCHITECTURE_KEY
from ....models.tokenizers.gguf_keys import is_phi3
from ...quantizing.mixes import FILE_TYPE_KEY, FILE_TYPES
from ...source import Source
from ...sources import open_source
from ...sources.folders.names import tower_file_name
from ...steps.adapters.reading import is_adapter
from ...steps.gguf_values import check_gguf_edits, gguf_value
from ...steps.provenance import CHANGES, METADATA_KEY, encode_provenance
from ...steps.towers import tower_file, tower_of, with_files_of, without_tower
from ...steps.translating import text_model
from ...tensors import as_floats, cast
from ..output_plan import OutputPlan, Planner, Request
from .adapter import export_adapter
from .export import export
from .file import Fields, RefusalError, json_asset, plan_file, type_fields, well_formed
from .tower import ARCHITECTURE, export_tower, tower_tensors, with_fixed_types

_ALIGNMENTS = [1 << power for power in range(17)]  # llama.cpp takes powers of two only

_File = tuple[Source, Fields]

_NAME = "general.name"
_LICENCE_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}


def arrange(source: Source, request: Request) -> tuple[Source, Planner]:
    with needs_extra("gguf"):
        import gguf  # noqa: F401 (the modules below import it where they use it)
    is_copy = TYPES_ASSET in source.assets
    with _refusing(source):
        arranged, fields, tower = _exported(source)
        fields = labelled(fields, arranged, request, is_copy=is_copy)
        first = first_types(source) if is_copy else {}
        if tower and not is_copy:
            unedited = replace(request, metadata={})
            tower = tower[0], labelled(tower[1], tower[0], unedited, is_copy=False)
    if not tower and os.path.lexists(stale := _tower_path(request)):
        source.notices.caution(f"{stale} is not this model's, but will be taken for its tower")
    if request.dtype and source.metadata.get(ARCHITECTURE_KEY) == ARCHITECTURE:
        arranged = with_fixed_types(arranged)
    tensors = dict(arranged.tensors)
    for name, tensor in tensors.items():
        is_odd_float = not is_copy and tensor.dtype.is_plain and tensor.dtype not in (F16, BF16)
        if name in arranged.fixed or is_odd_float:
            tensors[name] = cast(tensor, F32)
    return replace(arranged, tensors=tensors), partial(_plan_both, fields, first, tower)


def _exported(source: Source) -> tuple[Source, Fields, _File | None]:
    """Return the main file's tensors and keys, and those of the tower's file if there is one."""
    if TYPES_ASSET in source.assets:
        if not (path := tower_file(source)):
            return *reexport(source), None
        projector = open_source(path)
        if projector.metadata.get(ARCHITECTURE_KEY) != ARCHITECTURE:
            raise RefusalError(f"{path} is named as its tower but is none; rename that file")
        copy, fields = reexport(projector)
        return *reexport(with_files_of(source, projector)), (with_fixed_types(copy), fields)
    if is_adapter(source):
        return *export_adapter(source), None
    tower = tower_of(source)
    text, fields = export(text_model(without_tower(source)))
    return text, fields, tower and export_tower(tower, source, text, fields)


def _tower_path(request: Request) -> Path:
    path = Path(request.label)
    return path.with_name(tower_file_name(path.name))


def _plan_both(
    fields: Fields, first: dict[str, str], tower: _File | None, source: Source, request: Request
) -> OutputPlan:
    """The tower's file is published with the main one, and before it."""
    plan = _plan(fields, first, source, request)
    if not tower:
        return plan
    tensors, whole = tower_tensors(tower[0], request.dtype), replace(request, max_shard_size=None)
    is_as_it_was = tensors == tower[0].tensors and FILE_TYPE_KEY in tower[1]
    announced = {} if is_as_it_was else type_fields(tensors.values())
    with _refusing(source):
        (second,) = plan_file(tower[1] | announced, tensors, whole, source.notices).files
    second.name = _tower_path(request).name
    plan.files[0].name = plan.files[0].name or Path(request.label).name
    source.notices.tell(f"the tower goes to {second.name}; give llama.cpp that with --mmproj")
    return replace(plan, tensors=plan.tensors | tensors, files=[*plan.files, second])


def _plan(fields: Fields, first: dict[str, str], source: Source, request: Request) -> OutputPlan:
    """`first` has the types that a model which came from GGUF had there."""
    foreign = {
        name: as_floats(tensor)
        for name, tensor in source.tensors.items()
        if tensor.dtype.has_multiplier or tensor.transposed
    }
    if foreign:
        source.notices.tell(
            f"GGUF has no intgemm or transposed types, so {len(foreign)} tensors are dequantised "
            "to f32; --dtype q8_0 gives a smaller file"
        )
    tensors, announced = source.tensors | foreign, {}
    if any(first.get(name) != tensor.dtype.name for name, tensor in tensors.items()):
        announced = type_fields(tensors.values())
    if request.file_type:
        announced[FILE_TYPE_KEY] = FILE_TYPES[request.file_type], "u32"
    announced = {key: field for key, field in announced.items() if key not in request.metadata}
    with _refusing(source):
        return plan_file(fields | announced, tensors, request, source.notices)


@contextmanager
def _refusing(source: Source) -> Iterator[None]:
    try:
        yield
    except RefusalError as error:
        raise FormatError(f"{source.path}: cannot export to GGUF: {error}") from None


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


def labelled(fields: Fields, source: Source, request: Request, *, is_copy: bool) -> Fields:
    """Add the name, the licence, the provenance and `--set`'s keys."""
    record, fields = request.provenance, dict(fields)
    # Another tool's file, copied with its weights unchanged, keeps exactly the keys that it had.
    if record and (not is_copy or any(map(record.get, CHANGES))):
        name = str(record.get("name") or record.get("source", "")).rpartition("/")[2]
        # llama.cpp would tokenize differently, or fail to load, under Phi-3's name.
        fields.setdefault("general.basename" if is_phi3(name) else _NAME, (name, "string"))
        for field, key in _LICENCE_KEYS.items():
            if field in record:
                fields.setdefault(key, (str(record[field]), "string"))
        fields[METADATA_KEY] = encode_provenance(record), "string"
    before = {key: value for key, (value, _) in fields.items()}
    for key, value in request.metadata.items():
        old, kind = fields.get(key, ("", None))
        fields[key] = gguf_value(key, value, kind)
        if key == _NAME:
            source.notices.caution(*renaming_notices(old, str(value)))
    edited = {key: fields[key][0] for key in request.metadata}
    check_gguf_edits(before, edited, source.tensors)
    return fields


def renaming_notices(old: str, new: str) -> list[str]:
    if is_phi3(old) == is_phi3(new):
        return []
    return [
        f"llama.cpp will tokenize differently under the name '{new}': it strips the space around "
        "special tokens when a model's name contains phi3 or phi-3"
    ]
