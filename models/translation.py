"""How to make one naming's tensors from another's. One plan serves both directions."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from .binding import Binding, slots, stored_shape
from .moves import Moves, simplified, undoing
from .naming import Naming
from .roles import FUSED, Role, Slot


class Part(NamedTuple):
    """A tensor, or some of it. The fields apply in their order."""

    name: str
    expert: int | None = None  # one member of a stack
    before: Moves = ()
    rows: range | None = None  # some of the outputs, of a fused matrix
    axis: int = -2  # that of the outputs, which is the last in a bias
    after: Moves = ()


class Recipe(NamedTuple):
    slot: Slot
    shape: tuple[int, ...]  # of the result
    # Each inner tuple's parts are joined along the outputs. Several tuples are stacked as experts.
    parts: tuple[tuple[Part, ...], ...]
    moves: Moves = ()  # last of all
    is_matrix: bool = False  # or a stack of them

    @property
    def origins(self) -> list[str]:
        return list(dict.fromkeys(part.name for parts in self.parts for part in parts))


def translate(binding: Binding, target: Naming, like: Collection[Slot] = ()) -> dict[str, Recipe]:
    """Return every tensor under `target`'s names. A tied head that is not stored stays absent.

    Matrices are fused or apart as they are in `like` or, failing that, as `target` has them.
    """
    spec, recipes, target = binding.spec, {}, target.for_model(binding.spec)
    numbered_layers = {slot.layer for slot in binding.names if slot.expert is not None}
    for slot in slots(spec, target, numbered=target.numbers_experts(), present=like):
        weight, members, is_numbered = spec.weight(slot), [slot], slot.layer in numbered_layers
        if (slot.role is Role.HEAD or weight.is_optional) and slot not in binding.names:
            continue
        if weight.experts and slot.expert is None and is_numbered:
            members = [slot._replace(expert=expert) for expert in range(weight.experts)]
        parts = tuple(_parts(binding, target, member, is_numbered) for member in members)
        moves, only = target.moves(spec, slot), parts[0][0]
        if parts == ((only,),) and only.rows is None:
            moves = simplified((*only.before, *only.after, *moves))
            parts = ((Part(only.name, only.expert, axis=only.axis),),)
        shape, is_matrix = (
            stored_shape(spec, target, slot),
            weight.kind == "matrix" and not slot.bias,
        )
        recipes[target.name(slot)] = Recipe(slot, shape, parts, moves, is_matrix)
    return recipes


def _parts(binding: Binding, target: Naming, slot: Slot, is_numbered: bool) -> tuple[Part, ...]:
    spec, weights = binding.spec, binding.spec.weights(slot.layer)
    stored = slot if is_numbered else slot._replace(expert=None)
    expert, rows = None if stored == slot else slot.expert, None
    if slot.role not in weights:
        pieces = [slot._replace(role=role) for role in FUSED[slot.role]]
        if stored not in binding.names or any(_reordering(binding, target, p) for p in pieces):
            return sum((_parts(binding, target, piece, is_numbered) for piece in pieces), ())
    elif stored not in binding.names:
        fused = next(
            role
            for role, parts in FUSED.items()
            if slot.role in parts and stored._replace(role=role) in binding.names
        )
        earlier = FUSED[fused][: FUSED[fused].index(slot.role)]
        start = sum(weights[role].shape[0] for role in earlier)
        stored, rows = (
            stored._replace(role=fused),
            range(start, start + weights[slot.role].shape[0]),
        )
    before = undoing(binding.naming.moves(spec, stored))
    axis, after = -1 if slot.bias else -2, _reordering(binding, target, slot)
    return (Part(binding.names[stored], expert, before, rows, axis, after),)


def _reordering(binding: Binding, target: Naming, slot: Slot) -> Moves:
    """Return the move from the order that the file has an op's weight in to the target's."""
    weight, op = binding.spec.weight(slot), binding.spec.op_of(slot)
    order, was_other = weight.other_order, isinstance(op, binding.naming.reorders)
    if order is None or was_other == isinstance(op, target.reorders):
        return ()
    if slot.bias:  # it follows the matrix's rows
        if order.axis == -1:
            return ()
        order = replace(order, axis=-1)
    return (order.inverse() if was_other else order,)
