"""Recognising a model, and finding the tensor for each of its slots."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..format.errors import FormatError
from ..format.wording import listed
from . import meta
from .config import CONFIG, family_of, settings_from_config, supported_family
from .errors import IncompleteModelError, UnsupportedModelError
from .families import BIAS_SWITCHES
from .family import Config, Family
from .gguf_metadata import (
    ARCHITECTURE_KEY,
    ROPE_TENSORS,
    ReadVector,
    gguf_family,
    settings_from_gguf,
)
from .jsonfiles import parse_json_object
from .naming import (
    META_NAMING,
    Naming,
    base_name,
    gguf_naming,
    hugging_face_naming,
    is_computed,
    plain_name,
)
from .roles import AFTER_LAYERS, BEFORE_LAYERS, EXPERTS, FUSED, Role, Slot, unfused
from .sentence import sentence_modules
from .settings import Settings

Shapes = Mapping[str, tuple[int, ...]]
_MAX_SLOTS = 1 << 20
_LISTED = 64  # names of each kind in a message; beyond that, those alike are shown as one
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,6}(?=\.)")


@dataclass(frozen=True)
class Binding:
    settings: Settings
    naming: Naming
    names: Mapping[Slot, str]  # as the file has them, in the order of a forward pass
    left_out: tuple[str, ...] = ()  # tensors of other parts, such as an image encoder
    notices: tuple[str, ...] = ()  # what had to be assumed
    config: Config = field(default_factory=dict)  # config.json, or its equivalent for Meta's names

    def name(
        self, role: Role, layer: int | None = None, expert: int | None = None, *, bias: bool = False
    ) -> str | None:
        """Give the tensor in a slot, if there is one. A tied head gives the embedding."""
        if role is Role.HEAD and not bias and self.settings.tied_head:
            return self.names.get(Slot(role)) or self.names[Slot(Role.EMBEDDING)]
        return self.names.get(Slot(role, layer, expert, bias))


def has_gguf_names(names: Collection[str], metadata: Mapping[str, Any]) -> bool:
    return ARCHITECTURE_KEY in metadata and "token_embd.weight" in names


def naming_of(
    names: Collection[str], assets: Mapping[str, bytes], metadata: Mapping[str, Any]
) -> Naming | None:
    """Give the naming of a known family, whatever its settings and tensors. It never raises."""
    if has_gguf_names(names, metadata):
        family = gguf_family(metadata)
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
            settings = settings_from_gguf(metadata, shapes, read)
            return bind(settings, gguf_naming(settings.family), shapes)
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
    settings = settings_from_config(config, modules.pooling if modules else None)
    return replace(bind(settings, naming, shapes), notices=tuple(notices), config=config)


def _unstated_biases(config: Config, family: Family, naming: Naming, shapes: Shapes) -> list[str]:
    """Llamas with biases are older than the keys that announce them."""
    biases = (naming.locate(name) for name in shapes if name.endswith(".bias"))
    biased = {slot.role for slot in biases if slot}
    return [
        key
        for key, roles in BIAS_SWITCHES.items()
        if family.defaults.get(key) is False and key not in config and roles <= biased
    ]


def slots(settings: Settings, roles: Collection[Role], *, numbered: bool) -> Iterator[Slot]:
    """List a model's slots in the order of a forward pass. `numbered` gives each expert its own."""
    in_layer = [role for role in Role if role not in (*BEFORE_LAYERS, *AFTER_LAYERS)]
    stages: list[tuple[int | None, Collection[Role]]] = [(None, BEFORE_LAYERS)]
    stages += [(layer, in_layer) for layer in range(settings.layers)]
    for layer, stage in [*stages, (None, AFTER_LAYERS)]:
        for role in filter(roles.__contains__, stage):
            if numbered and role in EXPERTS:
                yield from (Slot(role, layer, expert) for expert in range(settings.experts))
                continue
            yield Slot(role, layer)
            if settings.has_bias(role):
                yield Slot(role, layer, bias=True)


def stored_shape(settings: Settings, naming: Naming, slot: Slot) -> tuple[int, ...]:
    shape = settings.shape(slot.role)
    if slot.bias:
        return shape[:1]
    if slot.role in EXPERTS and slot.expert is None:
        return settings.experts, *shape
    return shape[::-1] if naming.is_transposed(slot) else shape


class Match(NamedTuple):
    """A file's tensors beside those that its settings call for."""

    names: dict[Slot, str]
    missing: dict[Slot, str]  # the name that each would have
    misshapen: dict[str, tuple[int, ...]]  # the shape that each should have
    extra: list[str]
    left_out: list[str]


def bind(settings: Settings, naming: Naming, shapes: Shapes) -> Binding:
    found = match(settings, naming, shapes)
    if found.missing or found.misshapen:
        raise IncompleteModelError(
            f"{misfit(found, settings, shapes)}; convert the whole language model, with its own "
            "config"
        )
    if naming.kind == "gguf" and any(name.endswith(".scale") for name in found.extra):
        raise UnsupportedModelError(
            "its matrices come with scales, as in FP8 and NVFP4; convert it with a --dtype, such "
            "as q8_0, which applies them"
        )
    if found.extra:
        raise UnsupportedModelError(misfit(found, settings, shapes))
    return Binding(settings, naming, found.names, tuple(found.left_out))


def misfit(found: Match, settings: Settings, shapes: Shapes) -> str:
    problems = {
        "missing": [f"'{name}'" for name in found.missing.values()],
        "extra": [f"'{name:.200}'" for name in found.extra],
        "misshapen": [
            f"'{name}' has shape {shapes[name]}, not {wanted}"
            for name, wanted in found.misshapen.items()
        ],
    }
    lists = "; ".join(_listed(kind, items) for kind, items in problems.items() if items)
    return f"its tensors do not fit a {settings.family} of {settings.layers} layers: {lists}"


def match(settings: Settings, naming: Naming, shapes: Shapes) -> Match:
    found: dict[Slot, str] = {}
    extra, left_out = [], []
    for name in shapes:
        slot = naming.locate(name)
        if slot and slot not in found:
            found[slot] = name
        elif other_part(name, settings.family):
            left_out.append(name)
        elif not is_computed(name) and not (naming.kind == "gguf" and name in ROPE_TENSORS):
            extra.append(name)
    embedding, head = Slot(Role.EMBEDDING), Slot(Role.HEAD)
    if settings.tied_head and embedding not in found and head in found:
        found[embedding] = found.pop(head)  # a tie can be saved under either name

    numbered = any(slot.expert is not None for slot in found)
    if numbered and settings.layers * settings.experts > _MAX_SLOTS:
        raise FormatError(f"{len(shapes)} tensors cannot make {settings.experts} experts a layer")
    roles = _stored_roles(naming, {slot.role for slot in found})
    names, missing, misshapen = {}, {}, {}
    for slot in slots(settings, roles, numbered=numbered):
        if slot in found:
            name = names[slot] = found.pop(slot)
            expected = stored_shape(settings, naming, slot)
            is_flat_row = slot.role is Role.SHARED_ROUTER and shapes[name] == expected[1:]
            if shapes[name] != expected and not is_flat_row:
                misshapen[name] = expected
        elif slot != head or not settings.tied_head:
            missing[slot] = _expected_name(settings, naming, slot)
    return Match(names, missing, misshapen, [*extra, *found.values()], left_out)


def other_part(name: str, family: Family) -> str | None:
    """Name the part, such as an image encoder, if a tensor is not of the language model."""
    part = base_name(name).partition(".")[0]
    return part if part in family.other_parts else None


def _stored_roles(naming: Naming, present: set[Role]) -> set[Role]:
    """Expect each group of matrices fused or apart, as the file has it."""
    roles = set(naming.names)
    for fused, parts in FUSED.items():
        if fused in present:
            roles = roles - set(parts) | {fused}
        elif fused in roles and present.intersection(parts):
            roles = roles - {fused} | unfused([fused])
    return roles


def _expected_name(settings: Settings, naming: Naming, slot: Slot) -> str:
    if naming.kind == "hf" and slot.role in EXPERTS and slot.expert is None:
        naming = hugging_face_naming(settings.family, stacked=naming.numbers_experts())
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
