"""How to make one naming's tensors from another's. One plan serves both directions."""

from typing import NamedTuple

from .binding import Binding, slots, stored_shape
from .naming import Naming
from .roles import EXPERTS, FUSED, NORMS, Role, Slot


class Part(NamedTuple):
    """A tensor, or some of it, once a Conv1D matrix is turned to (outputs, inputs)."""

    name: str
    expert: int | None = None  # one member of a stack
    rows: range | None = None  # some of the outputs, of a fused matrix
    # For a query or key whose RoPE pairs must be laid out the other way: the number of heads.
    # Only the first `Rope.width` rows of a head are pairs, but no family that permutes has others.
    reorder_heads: int = 0


class Recipe(NamedTuple):
    slot: Slot
    shape: tuple[int, ...]  # of the result
    # Each inner tuple's parts are joined along the outputs. Several tuples are stacked as experts.
    parts: tuple[tuple[Part, ...], ...]
    add: float = 0.0  # to every value of a norm, in f32
    transpose: bool = False  # last of all, to (inputs, outputs)


def translate(binding: Binding, target: Naming) -> dict[str, Recipe]:
    """Give every tensor under `target`'s names. A tied head that is not stored stays absent."""
    settings, recipes = binding.settings, {}
    for slot in slots(settings, target.names, numbered=target.numbers_experts()):
        if slot.role is Role.HEAD and slot not in binding.names:
            continue
        members = [slot]
        if slot.role in EXPERTS and slot.expert is None and _numbers_experts(binding):
            members = [slot._replace(expert=expert) for expert in range(settings.experts)]
        is_norm = slot.role in NORMS and not slot.bias
        recipes[target.name(slot)] = Recipe(
            slot,
            stored_shape(settings, target, slot),
            tuple(_parts(binding, target, member) for member in members),
            binding.naming.norm_offset - target.norm_offset if is_norm else 0.0,
            target.is_transposed(slot),
        )
    return recipes


def _numbers_experts(binding: Binding) -> bool:
    return Slot(Role.EXPERT_DOWN, 0, 0) in binding.names


def _parts(binding: Binding, target: Naming, slot: Slot) -> tuple[Part, ...]:
    settings, heads = binding.settings, 0
    if binding.naming.adjacent_pairs != target.adjacent_pairs:
        heads = {Role.QUERY: settings.heads, Role.KEY: settings.kv_heads}.get(slot.role, 0)
    stored = slot if _numbers_experts(binding) else slot._replace(expert=None)
    expert = None if stored == slot else slot.expert
    if stored in binding.names:
        return (Part(binding.names[stored], expert, None, heads),)
    if slot.role in FUSED:
        halves = (_parts(binding, target, slot._replace(role=role)) for role in FUSED[slot.role])
        return sum(halves, ())
    fused, roles = next((fused, roles) for fused, roles in FUSED.items() if slot.role in roles)
    start = sum(settings.shape(role)[0] for role in roles[: roles.index(slot.role)])
    rows = range(start, start + settings.shape(slot.role)[0])
    return (Part(binding.names[stored._replace(role=fused)], expert, rows, heads),)
