"""The record of where a model came from and what was done to its weights.

It holds no paths or times, so the same input and options give the same bytes anywhere.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...format.container import map_container
from ...format.gguf import TYPES_ASSET
from ...models.values import parse_json_object
from ..source import Source
from ..sources import container
from ..version import VERSION

METADATA_KEY = "llama_convert.provenance"  # in GGUF and safetensors; our format has an asset
CHANGES = ("adapters", "type", "calibration")  # the fields that say how the weights were changed
_FRONT_MATTER = re.compile(r"\s*---\s*?\n(.*?)\n---\s*?(\n|$)", re.DOTALL)
_MAX_FRONT_MATTER = 1 << 16  # characters parsed in full; long ones list hundreds of benchmarks
_CARD_FIELDS = {
    "model_name": "name",
    "license": "license",
    "license_name": "license_name",
    "license_link": "license_link",
}


def take_provenance(source: Source) -> tuple[Source, dict[str, Any]]:
    """Return the source without the record that an earlier conversion left in it, and that."""
    if source.format == container.FORMAT:
        text = map_container(source.files[0].path).provenance()
    else:
        text = str(source.metadata.get(METADATA_KEY, "")).encode(errors="replace")
    if METADATA_KEY in source.metadata and TYPES_ASSET not in source.assets:  # GGUF's keys stay
        metadata = {key: value for key, value in source.metadata.items() if key != METADATA_KEY}
        source = replace(source, metadata=metadata)
    return source, parse_json_object(text, source.path, "its provenance") if text else {}


def extend_provenance(
    source: Source,
    earlier: Mapping[str, Any],
    *,
    adapters: list[Any],
    dtype: str | None,
    calibration: str | None,
) -> dict[str, Any]:
    """Add this conversion to the record. The first source stays the source."""
    record = dict(earlier) or {"tool": None, **origin(source), **_from_card(source)}
    if not earlier or adapters or dtype or calibration:
        record["tool"] = f"llama-convert {VERSION}"
    if adapters:
        before = record.get("adapters")
        record["adapters"] = [*(before if isinstance(before, list) else []), *adapters]
    if dtype or calibration:
        record |= {"type": dtype, "calibration": calibration}
    return {key: value for key, value in record.items() if value}


def origin(source: Source) -> dict[str, Any]:
    return {"source": source.hub_name or source.path.name, "revision": source.hub_revision}


def encode_provenance(record: Mapping[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"))


def _from_card(source: Source) -> dict[str, str]:
    """Return the name and licence that the model card's YAML header states."""
    match = _FRONT_MATTER.match(source.model_card.decode("utf-8-sig", "replace"))
    if not match:
        return {}
    import yaml

    header = match[1]
    if len(header) > _MAX_FRONT_MATTER:
        header = "\n".join(re.findall(r"(?m)^(?:license|model_name).*", header))
    try:
        card = yaml.load(header[:_MAX_FRONT_MATTER], yaml.BaseLoader)  # it builds only strings
    except (yaml.YAMLError, RecursionError):
        source.notices.warn("README.md's header is not valid YAML, so its licence is left out")
        return {}
    found = {}
    for key, field in _CARD_FIELDS.items() if isinstance(card, dict) else ():
        values = card[key] if isinstance(card.get(key), list) else [card.get(key)]
        found[field] = ", ".join(value for value in values if isinstance(value, str))
    return found
