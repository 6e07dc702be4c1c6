"""Recognising a model, and finding the tensor for each of its slots."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..format.errors import FormatError, listed
from . import meta
from .config import CONFIG, family_of, spec_from_config, supported_family
from .family import MTP_LAYERS, Family, Json, Shapes
from .gguf_metadata import ARCHITECTURE_KEY, ReadVector, gguf_family, spec_from_gguf
from .moves import AgainstZero, Reshape, SkipRows, Transpose
from .naming import (
    META_NAMING,
    Naming,
    base_name,
    gguf_naming,
    hugging_face_naming,
    is_computed,
    plain_name,
)
from .ops.mixture import Mixture
from .roles import EXPERTS, FUSED, Role, Slot
from .sentence import sentence_modules
from .spec import ModelSpec
from .values import IncompleteModelError, UnsupportedModelError, parse_json_object

_MAX_SLOTS = 1 << 20
_MAYBE_ONE_ROW = (Role.SHARED_ROUTER, Role.TOKEN_TYPES, Role.CLASSIFIER)  # a vector in GGUF
_LISTED = 64  # names of each kind in a message; beyond that, those alike are shown as one
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,6}(?=\.)")


@dataclass(frozen=True)
class Binding:
    spec: ModelSpec
    naming: Naming
    names: Mapping[Slot, str]  # as the file has them, in the order of a forward pass
    left_out: tuple[str, ...] = ()  # tensors of other parts, such as an image encoder
    notices: tuple[str, ...] = ()  # what had to be assumed
    config: Json = field(default_factory=dict)  # config.json, or its equivalent for Meta's names

    def name(
        self, role: Role, layer: int | None = None, expert: int | None = None, *, bias: bool = False
    ) -> str | None:
        """Return the tensor in a slot, if there is one. A tied head gives the embedding."""
        if role is Role.HEAD and not bias and self.spec.tied_head:
            return self.names.get(Slot(role)) or self.names[Slot(Role.EMBEDDING)]
        return self.names.get(Slot(role, layer, expert, bias))


def has_gguf_names(names: Collection[str], metadata: Mapping[str, Any]) -> bool:
    return ARCHITECTURE_KEY in metadata and "token_embd.weight" in names


def naming_of(
    names: Collection[str], assets: Mapping[str, bytes], metadata: Mapping[str, Any]
) -> Naming | None:
    """Return the naming of a known family, whatever its settings and tensors. It never raises."""
    if has_gguf_names(names, metadata):
        family = gguf_family(metadata, names)
        return gguf_naming(family) if family else None
    if meta.has_meta_names(set(map(plain_name, names))):
        return META_NAMING
    family = stated_family(assets)
    return hugging_face_naming(family) if family else None


def stated_family(assets: Mapping[str, bytes]) -> Family | None:
    try:
        return family_of(parse_json_object(assets.get(CONFIG, b"{}"), CONFIG, CONFIG))
    except FormatError:
        return None


def recognise(
    shapes: Shapes,
    assets: Mapping[str, bytes],
    metadata: Mapping[str, Any],
    where: object,
    read: ReadVector,
) -> Binding:
    """Find a model's settings and check all of its tensors against them.

    `shapes` are as the model's own code has them: (inputs, outputs) for GPT-2's Conv1D, even if
    it is packed the other way. `where` opens each message. Raises UnsupportedModelError for an
    unknown family or setting, and FormatError for tensors that do not fit.
    """
    try:
        if has_gguf_names(shapes, metadata):
            spec = spec_from_gguf(metadata, shapes, read)
            return bind(spec, gguf_naming(spec.family), shapes)
        return _bind_by_config(shapes, assets, metadata, where)
    except FormatError as error:
        raise type(error)(f"{where}: {str(error).removeprefix(f'{where}: ')}") from None


def _bind_by_config(
    shapes: Shapes, assets: Mapping[str, bytes], metadata: Mapping[str, Any], where: object
) -> Binding:
    plain = {plain_name(name): shape for name, shape in shapes.items()}
    is_meta = meta.has_meta_names(plain)
    if is_meta and (translation := meta.config_of(plain, assets, metadata, where)):
        config, notices = translation
    elif CONFIG in assets:
        config, notices = parse_json_object(assets[CONFIG], where, CONFIG), []
    else:
        raise UnsupportedModelError(
            f"its architecture is unknown without {CONFIG} or params.json; "
            "convert the model's whole folder, or name one with --config"
        )
    family = supported_family(config)
    naming = META_NAMING if is_meta else hugging_face_naming(family)
    for key in _unstated_biases(config, family, naming, shapes):
        config[key] = True
        notices.append(f"{CONFIG} has no '{key}', but the model has those biases, so they are used")
    modules = sentence_modules(assets, where)
    spec = spec_from_config(config, modules.pooling if modules else None)
    return replace(bind(spec, naming, shapes), notices=tuple(notices), config=config)


def _unstated_biases(config: Json, family: Family, naming: Naming, shapes: Shapes) -> list[str]:
    """Llamas with biases are older than the keys that announce them."""
    biases = (naming.locate(name) for name in shapes if name.endswith(".bias"))
    biased = {slot.role for slot in biases if slot}
    return [
        key
        for key, roles in family.bias_keys.items()
        if family.defaults.get(key) is False and key not in config and roles <= biased
    ]


def slots(
    spec: ModelSpec, naming: Naming, *, numbered: bool, present: Collection[Slot] = ()
) -> Iterator[Slot]:
    """List a model's slots in the order of a forward pass. `numbered` gives each expert its own.

    Matrices are fused or apart as they are in `present` or, failing that, as the naming has them.
    """
    found = {(slot.role, slot.layer) for slot in present}
    # A checkpoint may stack the experts of some layers only, such as not those of its MTP layer.
    stacked = {slot.layer for slot in present if slot.role in EXPERTS and slot.expert is None}
    for layer, weights in spec.stages():
        roles = {role: role for role in weights}
        for fused, parts in FUSED.items():
            if all(part in weights for part in parts):
                is_apart = any((part, layer) in found for part in parts)
                is_usual = fused in naming.names and parts[0] not in naming.names
                if (fused, layer) in found or (is_usual and not is_apart):
                    roles |= dict.fromkeys(parts, fused)
        for role in dict.fromkeys(roles.values()):
            experts = spec.weight(Slot(role, layer)).experts
            for expert in (
                range(experts) if numbered and experts and layer not in stacked else [None]
            ):
                yield Slot(role, layer, expert)
                if spec.has_bias(role):
                    yield Slot(role, layer, expert, bias=True)


def stored_shape(spec: ModelSpec, naming: Naming, slot: Slot) -> tuple[int, ...]:
    weight = spec.weight(slot)
    shape = weight.shape[:1] if slot.bias else weight.shape
    for move in naming.moves(spec, slot):
        if isinstance(move, Transpose):
            shape = (*shape[:-2], shape[-1], shape[-2])
        elif isinstance(move, Reshape):
            shape = move.new
        elif isinstance(move, SkipRows):
            shape = (shape[0] - move.count, *shape[1:])
        elif isinstance(move, AgainstZero):
            shape = (shape[0] + 1, *shape[1:])
    return (weight.experts, *shape) if weight.experts and slot.expert is None else shape


class Match(NamedTuple):
    """A file's tensors beside those that its settings call for."""

    names: dict[Slot, str]
    missing: dict[Slot, str]  # the name that each would have
    misshapen: dict[str, tuple[int, ...]]  # the shape that each should have
    extra: list[str]
    left_out: list[str]
    transposed: frozenset[Role]  # those of the family's `maybe_transposed` that are


def bind(spec: ModelSpec, naming: Naming, shapes: Shapes) -> Binding:
    naming = naming.for_model(spec)
    found = match(spec, naming, shapes)
    if spec.family.mtp_layer and naming.kind == "hf" and not spec.mtp_layers:
        extra = filter(None, map(naming.locate, found.extra))
        if any(slot == Slot(Role.MTP_PROJECTION, len(spec.layers)) for slot in extra):
            return bind(ModelSpec.of(spec.config.changed(**{MTP_LAYERS: 1})), naming, shapes)
    if found.missing or found.misshapen:
        raise IncompleteModelError(
            f"{misfit(found, spec, shapes)}; convert the whole language model, with its own config"
        )
    if naming.kind == "gguf" and any(name.endswith(".scale") for name in found.extra):
        raise UnsupportedModelError(
            "its matrices come with scales, as in FP8 and NVFP4; convert it with a --dtype, such "
            "as q8_0, which applies them"
        )
    if found.extra:
        raise UnsupportedModelError(misfit(found, spec, shapes))
    naming = (
        replace(naming, transposed=naming.transposed | found.transposed)
        if found.transposed
        else naming
    )
    return Binding(spec, naming, found.names, tuple(found.left_out))


def misfit(found: Match, spec: ModelSpec, shapes: Shapes) -> str:
    problems = {
        "missing": [f"'{name}'" for name in found.missing.values()],
        "extra": [f"'{name:.200}'" for name in found.extra],
        "misshapen": [
            f"'{name}' has shape {shapes[name]}, not {wanted}"
            for name, wanted in found.misshapen.items()
        ],
    }
    lists = "; ".join(_listed(kind, items) for kind, items in problems.items() if items)
    return f"its tensors do not fit a {spec.family} of {len(spec.layers)} layers: {lists}"


def match(spec: ModelSpec, naming: Naming, shapes: Shapes) -> Match:
    found: dict[Slot, str] = {}
    extra, left_out, transposed, naming = [], [], set(), naming.for_model(spec)
    for name in shapes:
        slot = naming.locate(name)
        if slot and spec.is_unused(slot):
            continue
        if slot and slot not in found:
            found[slot] = name
        elif other_part(name, spec.family):
            left_out.append(name)
        elif not is_computed(name) and not (
            naming.kind == "gguf" and spec.family.gguf.holds_settings(name)
        ):
            extra.append(name)
    embedding, head = Slot(Role.EMBEDDING), Slot(Role.HEAD)
    if spec.tied_head and embedding not in found and head in found:
        found[embedding] = found.pop(head)  # a tie can be saved under either name

    numbered = any(slot.expert is not None for slot in found)
    experts = sum(op.experts for op in spec.ops(Mixture).values())
    if numbered and experts > _MAX_SLOTS:
        raise FormatError(f"{len(shapes)} tensors cannot make {experts} experts")
    names, missing, misshapen = {}, {}, {}
    for slot in slots(spec, naming, numbered=numbered, present=list(found)):
        if slot in found:
            name = names[slot] = found.pop(slot)
            expected = stored_shape(spec, naming, slot)
            is_flat_row = slot.role in _MAYBE_ONE_ROW and (1, *shapes[name]) == expected
            if shapes[name] == expected or is_flat_row:
                continue
            if slot.role in spec.family.maybe_transposed and shapes[name] == (
                expected[0],
                *expected[:0:-1],
            ):
                transposed.add(slot.role)
            else:
                misshapen[name] = expected
        elif not (spec.tied_head if slot == head else spec.weight(slot).is_optional):
            missing[slot] = _expected_name(spec, naming, slot)
    return Match(
        names, missing, misshapen, [*extra, *found.values()], left_out, frozenset(transposed)
    )


def other_part(name: str, family: Family) -> str | None:
    """Name the part, such as an image encoder, if a tensor is not of the language model."""
    part = base_name(name).partition(".")[0]
    return part if part in family.other_parts else None


def _expected_name(spec: ModelSpec, naming: Naming, slot: Slot) -> str:
    if naming.kind == "hf" and spec.weight(slot).experts and slot.expert is None:
        naming = hugging_face_naming(spec.family, stacked=naming.numbers_experts()).for_model(spec)
    if slot.role in naming.names:
        return naming.name(slot)
    return f"blk.{slot.layer}.{slot.role.value}.{'bias' if slot.bias else 'weight'}"


def _listed(kind: str, items: list[str]) -> str:
    shown = items if len(items) <= _LISTED else _with_ranges(items)
    return f"{len(items)} {kind} ({listed(shown, _LISTED)})"


def _with_ranges(items: list[str]) -> list[str]:
    """Show names that differ only in their layers and experts as one: `layers.{2..31}.…`."""
    groups: dict[tuple[str, ...], list[list[int]]] = defaultdict(list)
    for item in items:
        groups[tuple(_NUMBER.split(item))].append(list(map(int, _NUMBER.findall(item))))
    shown = []
    for texts, numbers in groups.items():
        ranges = [_ranges(set(place)) for place in zip(*numbers, strict=True)]
        shown.append("".join(map("".join, zip(texts, [*ranges, ""], strict=True))))
    return shown


def _ranges(numbers: set[int]) -> str:
    starts = sorted(n for n in numbers if n - 1 not in numbers)
    ends = sorted(n for n in numbers if n + 1 not in numbers)
    runs = ",".join(f"{a}..{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
    return runs if len(numbers) == 1 else f"{{{runs}}}"
