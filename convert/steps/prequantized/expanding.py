"""Replacing another tool's quantised tensors with the weights that they stand for."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ....format.dtypes import F32, DType
from ....format.errors import A_FEW, FormatError, counted, listed
from ....models.config import CONFIG, spec_from_config
from ....models.naming import Naming
from ...arrays.lazy import LazyArray, Transposed
from ...running.zip_members import pieces
from ...source import Source
from ...tensors import KERNEL_FLOATS, Tensor, computed
from ..editing import json_asset, with_json_asset
from .guard import holds_codes, packed_names
from .layouts import LAYOUTS, Layout, Parts

# How an engine is to quantise activations and its cache of keys and values.
_ACTIVATION_SCALE = re.compile(
    r".*(\.(input|output|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point)|[._]activation_scale)"
)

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


def expand_weights(source: Source) -> Source:
    """Return the model in floats, or refuse it if it says that it is quantised in an unknown way.

    Tensors that look quantised in a model that says nothing are left for the guard.
    """
    declared = declaration_of(source)
    layouts = _layouts(source, declared)
    naming = source.naming
    weights: dict[str, LazyArray] = {}
    owners: dict[str, str] = {}  # the name of each part: that of its weight
    found: list[Layout] = []
    for layout in layouts:
        matches = filter(None, map(layout.marker.fullmatch, source.tensors))
        for stem in dict.fromkeys(match[1] for match in matches):
            parts, name = Parts(source, stem), stem + layout.weight
            if array := layout.expand(parts, declared.settings if declared else {}):
                if name in source.tensors and name not in parts.used:
                    raise parts.error(f"the model also has '{name:.200}'")
                slot = naming and layout.replaces_conv1d and naming.locate(name)
                is_conv1d = naming and slot and naming.is_transposed(slot) and len(array.shape) > 1
                weights[name] = Transposed(array) if is_conv1d else array
                owners |= dict.fromkeys(parts.used, name)
                found.append(layout)

    rest = {name: tensor for name, tensor in source.tensors.items() if name not in owners}
    left_out = []
    if any(layout.scales_activations for layout in found):
        left_out = list(filter(_ACTIVATION_SCALE.fullmatch, rest))
    left_out += _idle_biases(source, naming, weights)
    for name in left_out:
        del rest[name]
    _check_nothing_remains(source, rest, weights, declared)
    if not weights:
        return source

    dtype = _float_type(rest)
    tensors = {}
    for name in source.tensors:  # each weight takes the place of its first part
        if name in rest:
            tensors[name] = rest[name]
        elif name in owners:
            tensors[owners[name]] = computed(weights[owners[name]], dtype)
    kinds = " and ".join(sorted({layout.name for layout in found}))
    unused = [f"{listed(left_out, A_FEW)}, which only the quantised model needs"] * bool(left_out)
    source.notices.tell(f"expanded {counted(len(weights), f'{kinds} weight')}")
    return replace(undeclared(source), tensors=tensors, left_out=source.left_out + unused)


def _layouts(source: Source, declared: Declaration | None) -> list[Layout]:
    layouts = [layout for layout in LAYOUTS if (declared and declared.method) in layout.methods]
    if declared and not layouts:
        method = f"'{declared.method:.100}'" if declared.method else "a tool such as MLX"
        raise _unknown(source, f"its {declared.where} says that it was quantised by {method}")
    for layout in layouts:
        if declared and (setting := next(declared.uncovered(layout), None)):
            raise _unknown(source, f"it is quantised with {setting:.100} ({declared.where})")
    return layouts


def _unknown(source: Source, reason: str) -> FormatError:
    return FormatError(
        f"{source.path}: {reason}, which cannot be expanded; start from the model's floating-point "
        "release, or keep it as it is: no --dtype, no --adapter and no GGUF output"
    )


def _idle_biases(source: Source, naming: Naming | None, weights: dict[str, LazyArray]) -> list[str]:
    """Name the biases of zeros that AutoGPTQ gives to modules that have none."""
    names = [name.removesuffix("weight") + "bias" for name in weights]
    slots = {name: naming.locate(name) for name in names if naming and name in source.tensors}
    with suppress(FormatError):  # without its settings, what the model has is unknown
        settings = spec_from_config(json_asset(undeclared(source), CONFIG))
        return [
            name
            for name, slot in slots.items()
            if slot and not settings.has_bias(slot.role) and source.tensors[name].dtype.is_float
            if not any(piece.any() for piece in pieces(source.tensors[name].array))
        ]
    return []


def _check_nothing_remains(
    source: Source,
    rest: dict[str, Tensor],
    weights: dict[str, LazyArray],
    declared: Declaration | None,
) -> None:
    """A tensor that no layout took, such as a scale for the inputs, may change the weights."""
    modules = {name.removesuffix(".weight") for name in weights if name.endswith(".weight")}
    strays = [
        name
        for name in rest
        if not name.endswith(".bias")
        and (name.rpartition(".")[0] in modules or name.partition(".weight.")[0] in modules)
    ]
    if declared:
        strays += packed_names(rest)
        strays += (name for name in rest if name.endswith(".weight") and holds_codes(rest[name]))
    if strays:
        names = listed(dict.fromkeys(strays), A_FEW)
        raise _unknown(source, f"its quantised weights come with {names}")


def _float_type(tensors: dict[str, Tensor]) -> DType:
    """Return the type that the model's own library expands into: that of its other weights."""
    floats = [tensor for tensor in tensors.values() if tensor.dtype in KERNEL_FLOATS]
    return max(floats, key=lambda tensor: tensor.nbytes).dtype if floats else F32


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
    """Return the source without anything that says that it is quantised."""
    config = json_asset(source, CONFIG)
    if [part.pop(key) for part in _parts(config) for key in _KEYS if key in part]:
        source = with_json_asset(source, CONFIG, config)
    return replace(source, assets={n: data for n, data in source.assets.items() if n not in _FILES})


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
