"""The names that Hugging Face, GGUF and Meta give a family's tensors, and what each implies."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from .families.meta import META_NAMES
from .family import Family, OwnMoves
from .moves import Add, Interleave, Moves, Transpose
from .ops.attention import Attention
from .roles import EXPERTS, FUSED, OUTSIDE_LAYERS, Role, Slot
from .spec import ModelSpec

# What DataParallel, torch.compile, PEFT, FSDP, activation checkpointing and Fabric insert.
_WRAPPERS = re.compile(
    r"^module\.|(?<![^.])(?:_orig_mod|base_model\.model|_fsdp_wrapped_module|_fpw_module"
    r"|_checkpoint_wrapped_module|_forward_module|_original_module)\."
)
_WRAPPERS_AND_INNER_MODULES = re.compile(rf"{_WRAPPERS.pattern}|(?<=\.)module\.")
# What a class with a head, or with an image encoder, puts before its base model's names.
_BASE_MODEL = re.compile(
    r"(?:(?:model|language_model|text_model|transformer|bert|roberta|nomic_bert|backbone)\.)*"
)
_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,5})(?=\.)")
_MTP = "mtp."
_CLASSIFIERS = ("classifier.", "head.", "score.")  # modules beside the base model
_OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}  # in BERT's first checkpoints
# Tables that older code saved with the weights, and that every runtime computes for itself.
_COMPUTED = re.compile(
    r"(.*\.)?(rope\.freqs|rotary_emb\w*\.(original_)?inv_freq|position_ids|attn\.(masked_)?bias)"
)


def plain_name(name: str, *, inner_modules: bool = True) -> str:
    """Return a tensor's name as it was before the model was wrapped for training.

    Without `inner_modules`, `module` stays inside a name, where a model's own code may have it.
    """
    wrappers, count = _WRAPPERS_AND_INNER_MODULES if inner_modules else _WRAPPERS, 1
    while count:  # one wrapper can stand inside another's two words
        name, count = wrappers.subn("", name)
    return name


def base_name(name: str) -> str:
    """Return a tensor's name within the base model."""
    name = plain_name(name)
    prefix = _BASE_MODEL.match(name)
    return name[prefix.end() :] if prefix else name


def is_computed(name: str) -> bool:
    return bool(_COMPUTED.fullmatch(name))


@dataclass(frozen=True, eq=False)
class Naming:
    kind: str  # "hf", "gguf" or "meta"
    names: Mapping[Role, str]  # each weight's, with "{layer}" and perhaps "{expert}"
    other_names: Mapping[str, Role] = field(default_factory=dict)  # read, but never written
    prefix: str = ""
    reorders: tuple[type, ...] = ()  # the ops whose weights are in their `Weight.other_order`
    transposed: frozenset[Role] = frozenset()  # matrices that are stored as (inputs, outputs)
    own_moves: OwnMoves = field(default_factory=dict)
    norms_add_one: bool = False  # each norm's weight is stored less one, but for the plain ones
    plain_norms: frozenset[Role] = frozenset()
    mtp_layer: int | None = None  # the number of the layer whose names start with "mtp."

    def for_model(self, spec: ModelSpec) -> "Naming":
        has_own_names = self.names.get(Role.MTP_PROJECTION, "").startswith(_MTP)
        return replace(self, mtp_layer=len(spec.layers)) if has_own_names else self

    def name(self, slot: Slot) -> str:
        is_mtp = slot.layer is not None and slot.layer == self.mtp_layer
        name = self.names[slot.role].format(layer=0 if is_mtp else slot.layer, expert=slot.expert)
        if slot.bias:
            name = (
                name.removesuffix("weight") + "bias" if name.endswith("weight") else f"{name}_bias"
            )
        if is_mtp:
            return _MTP + name.removeprefix(_MTP)
        is_head = slot.role is Role.HEAD or name.startswith(_CLASSIFIERS)
        return name if is_head else self.prefix + name

    def locate(self, name: str) -> Slot | None:
        """Return a tensor's place, if it has one in this family. Wrappers are seen through."""
        stem, dot, suffix = base_name(name).rpartition(".")
        name = stem + dot + _OLD_SUFFIXES.get(suffix, suffix)
        is_mtp = name.startswith(_MTP)
        name = name.replace(f"{_MTP}layers.0.", "layers.0.")
        template = _NUMBER.sub("{expert}", _NUMBER.sub("{layer}", name, count=1))
        found = None if "{" in name else self._templates.get(template)
        if found is None or (is_mtp and self.mtp_layer is None):
            return None
        layer, expert = (*map(int, _NUMBER.findall(name)), None, None)[:2]
        return Slot(found[0], self.mtp_layer if is_mtp else layer, expert, found[1])

    @cached_property
    def _templates(self) -> dict[str, tuple[Role, bool]]:
        """Each name's role, and whether it is that role's bias."""
        weights = {**self.other_names, **{name: role for role, name in self.names.items()}}
        biases = {
            re.sub(r"(\.)weight$|$", lambda end: f"{end[1] or '_'}bias", name, count=1): role
            for name, role in weights.items()
        }
        return {name: (role, True) for name, role in biases.items()} | {
            name: (role, False) for name, role in weights.items()
        }

    def is_transposed(self, slot: Slot) -> bool:
        return slot.role in self.transposed and not slot.bias

    def moves(self, spec: ModelSpec, slot: Slot) -> Moves:
        """Return what turns a weight into the tensor that is stored, apart from its order."""
        own = self.own_moves[slot.role](spec.op_of(slot)) if slot.role in self.own_moves else ()
        if slot.bias:  # it follows the matrix's rows
            return tuple(replace(move, axis=-1) for move in own if isinstance(move, Interleave))
        weight = spec.weight(slot)
        moves = {"hf": weight.hugging_face, "gguf": weight.gguf}.get(self.kind, ()) + own
        if self.norms_add_one and weight.kind == "norm" and slot.role not in self.plain_norms:
            moves += (Add(-1.0),)
        return (*moves, Transpose()) if self.is_transposed(slot) else moves

    def numbers_experts(self) -> bool:
        return "{expert}" in self.names.get(Role.EXPERT_DOWN, "")


META_NAMING = Naming("meta", META_NAMES, reorders=(Attention,))


@cache
def hugging_face_naming(family: Family, *, stacked: bool = False) -> Naming:
    """Return the names that checkpoints have or, if `stacked`, transformers 5's own for experts."""
    names = dict(family.names)
    if stacked:
        names = {role: name for role, name in names.items() if role not in EXPERTS}
        names |= family.stacked_names
    others = {
        name: role for table in (family.names, family.stacked_names) for role, name in table.items()
    }
    return Naming(
        "hf",
        names,
        others,
        family.prefix,
        transposed=family.transposed,
        own_moves=family.moves,
        norms_add_one=family.norms_add_one,
        plain_norms=family.plain_norms,
    )


@cache
def gguf_naming(family: Family) -> Naming:
    architecture = family.gguf

    def template(role: Role) -> str:
        block, suffix = (
            "" if role in OUTSIDE_LAYERS else "blk.{layer}.",
            "" if role.has_suffix else ".weight",
        )
        return f"{block}{architecture.modules.get(role, role.value)}{suffix}"

    roles = [
        part
        for role in family.names
        for part in ([role] if role in architecture.fused else FUSED.get(role, [role]))
    ]
    # Other tools fuse other matrices, and until April 2024 each expert was a tensor of its own.
    known = family.roles.union(roles)
    groups = [(fused, *parts) for fused, parts in FUSED.items() if known.issuperset(parts)]
    others = {template(role): role for group in groups for role in group}
    others |= {
        template(role).replace("_exps", ".{expert}"): role for role in EXPERTS & family.roles
    }
    names = {role: template(role) for role in roles}
    return Naming(
        "gguf", names, others, reorders=architecture.reorders, own_moves=architecture.moves
    )
