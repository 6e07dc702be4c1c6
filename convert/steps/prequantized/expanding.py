"""Replacing another tool's quantised tensors with the weights that they stand for."""

import re
from contextlib import suppress
from dataclasses import replace

from ....format.dtypes import F32, DType
from ....format.errors import FormatError
from ....format.wording import A_FEW, counted, listed
from ....models.config import CONFIG, spec_from_config
from ....models.naming import Naming
from ...arrays.lazy import LazyArray, Transposed
from ...retyping import KERNEL_FLOATS, computed
from ...source import Source
from ...tensors import Tensor
from ..editing import json_asset
from ..peeking import pieces
from .declarations import Declaration, declaration_of, undeclared
from .guard import holds_codes, packed_names
from .layouts import LAYOUTS, Layout
from .parts import Parts

# How an engine is to quantise activations and its cache of keys and values.
_ACTIVATION_SCALE = re.compile(
    r".*(\.(input|output|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point)|[._]activation_scale)"
)


def expand_weights(source: Source) -> Source:
    """Give the model in floats, or refuse it if it says that it is quantised in an unknown way.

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
    """Give the type that the model's own library expands into: that of its other weights."""
    floats = [tensor for tensor in tensors.values() if tensor.dtype in KERNEL_FLOATS]
    return max(floats, key=lambda tensor: tensor.nbytes).dtype if floats else F32
