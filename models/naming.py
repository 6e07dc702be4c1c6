"""The names that Hugging Face, GGUF and Meta give a family's tensors, and what each implies."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from .families.meta import META_NAMES
from .family import Family
from .moves import Add, Moves, Transpose
from .ops import Weight
from .ops.attention import Attention
from .roles import AFTER_LAYERS, BEFORE_LAYERS, EXPERTS, FUSED, Role, Slot, unfused

# What DataParallel, torch.compile, PEFT, FSDP, activation checkpointing and Fabric insert.
_WRAPPERS = re.compile(
    r"^module\.|(?<![^.])(?:_orig_mod|base_model\.model|_fsdp_wrapped_module|_fpw_module"
    r"|_checkpoint_wrapped_module|_forward_module|_original_module)\."
)
_WRAPPERS_AND_INNER_MODULES = re.compile(rf"{_WRAPPERS.pattern}|(?<=\.)module\.")
# What a class with a head, or with an image encoder, puts before its base model's names.
_BASE_MODEL = re.compile(r"(?:(?:model|language_model|transformer|bert)\.)*")
_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,5})(?=\.)")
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
    norms_add_one: bool = False  # each norm's weight is stored less one
    transposed: frozenset[Role] = frozenset()  # matrices that are stored as (inputs, outputs)

    def name(self, slot: Slot) -> str:
        name = self.names[slot.role].format(layer=slot.layer, expert=slot.expert)
        if slot.bias:
            name = name.removesuffix("weight") + "bias"
        return name if slot.role is Role.HEAD else self.prefix + name

    def locate(self, name: str) -> Slot | None:
        """Return a tensor's place, if it has one in this family. Wrappers are seen through."""
        stem, dot, suffix = base_name(name).rpartition(".")
        suffix = _OLD_SUFFIXES.get(suffix, suffix)
        name = stem + dot + ("weight" if suffix == "bias" else suffix)
        numbers = [int(number) for number in _NUMBER.findall(name)]
        template = _NUMBER.sub("{expert}", _NUMBER.sub("{layer}", name, count=1))
        role = None if "{" in name else _roles_by_template(self).get(template)
        if role is None:
            return None
        layer, expert = (*numbers, None, None)[:2]
        return Slot(role, layer, expert, suffix == "bias")

    def is_transposed(self, slot: Slot) -> bool:
        return slot.role in self.transposed and not slot.bias

    def moves(self, slot: Slot, weight: Weight) -> Moves:
        """Return what turns a weight into the tensor that is stored, apart from its order."""
        if slot.bias:
            return ()
        moves = weight.hugging_face if self.kind == "hf" else ()
        if self.norms_add_one and weight.kind == "norm":
            moves += (Add(-1.0),)
        return (*moves, Transpose()) if self.is_transposed(slot) else moves

    def numbers_experts(self) -> bool:
        return "{expert}" in self.names.get(Role.EXPERT_DOWN, "")


@cache
def _roles_by_template(naming: Naming) -> dict[str, Role]:
    return {**naming.other_names, **{name: role for role, name in naming.names.items()}}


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
    return Naming("hf", names, others, family.prefix, (), family.norms_add_one, family.transposed)


@cache
def gguf_naming(family: Family) -> Naming:
    def template(role: Role) -> str:
        block = "" if role in (*BEFORE_LAYERS, *AFTER_LAYERS) else "blk.{layer}."
        return f"{block}{family.gguf.modules.get(role, role.value)}.weight"

    roles: list[Role] = [role for role in family.names if role is not Role.EXPERT_GATE_UP]
    if Role.EXPERT_GATE_UP in family.names:
        roles += FUSED[Role.EXPERT_GATE_UP]
    others = {template(role): role for role in (Role.QKV, *FUSED[Role.QKV])}
    if Role.ROUTER in family.names:
        others[template(Role.EXPERT_GATE_UP)] = Role.EXPERT_GATE_UP
        for role in unfused(EXPERTS):  # until April 2024, each expert was a tensor of its own
            others[template(role).replace("_exps", ".{expert}")] = role
    names = {role: template(role) for role in roles}
    return Naming("gguf", names, others, reorders=family.gguf.reorders)
