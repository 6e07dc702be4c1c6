"""The places where a model says how it was quantised."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ....models.config import CONFIG
from ...source import Source
from ..editing import json_asset, with_json_asset
from .layouts import Layout

# The second is early compressed-tensors', and the third MLX's.
_KEYS = ("quantization_config", "compression_config", "quantization")
# Each file, and the method of the tool that writes it.
_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": "",
}


class Declaration(NamedTuple):
    where: str
    method: str  # empty if it names none
    settings: dict[str, Any]

    def uncovered(self, layout: Layout) -> Iterator[str]:
        """Yield each setting that asks for a variant of the layout that it does not read."""
        for key, covered in layout.variants.items():
            values: list[Any] = [self.settings]
            for part in key.split("."):
                objects = [value for value in values if isinstance(value, dict)]
                values = [v for o in objects for k, v in o.items() if part in (k, "*")]
            yield from (f"{key} = {v}" for v in values if v and str(v).lower() not in covered)


def declaration_of(source: Source) -> Declaration | None:
    config = json_asset(source, CONFIG)
    places = [(f"{key} in {CONFIG}", "", part.get(key)) for part in _parts(config) for key in _KEYS]
    places += [(name, method, json_asset(source, name)) for name, method in _FILES.items()]
    for where, usual_method, stated in places:
        if stated and isinstance(stated, dict):
            nested = stated.get("quantization")  # ModelOpt's file has one more level
            settings = stated | nested if isinstance(nested, dict) else stated
            if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
                usual_method = "bitsandbytes"
            method = str(settings.get("quant_method") or usual_method).lower()
            return Declaration(where, method, settings)
    return None


def undeclared(source: Source) -> Source:
    """Give the source without anything that says that it is quantised."""
    config = json_asset(source, CONFIG)
    if [part.pop(key) for part in _parts(config) for key in _KEYS if key in part]:
        source = with_json_asset(source, CONFIG, config)
    return replace(source, assets={n: data for n, data in source.assets.items() if n not in _FILES})


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
