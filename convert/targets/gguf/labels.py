"""The GGUF keys that describe a file rather than its architecture, and the user's own keys."""

from ....models.tokenizers.gguf_keys import is_phi3
from ...provenance import CHANGES, METADATA_KEY, encode_provenance
from ...source import Source
from ...steps.gguf_values import check_gguf_edits, gguf_value
from ..output_plan import Request
from .content import Fields

_NAME = "general.name"
_LICENCE_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}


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
