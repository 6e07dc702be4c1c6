"""Seeing a model of a known family in an adapter's terms, whichever format the model is in.

An adapter has Hugging Face's order of rows, and fuses the matrices that transformers fuses in
memory. Its stacks of experts are cut up on reading, so here each expert stands alone.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ....format.errors import FormatError
from ....models.binding import Binding
from ....models.naming import Naming, hugging_face_naming
from ....models.roles import FUSED, Role, Slot
from ....models.spec import ModelSpec
from ....models.translation import Recipe, translate
from ...arrays.views import Member
from .reading import Adapter, Change, Replacement


def slot_of(change: Change, spec: ModelSpec) -> Slot | None:
    """Return the place of the tensor that is changed, if this model has such a place."""
    slot = hugging_face_naming(spec.family).locate(change.name)
    if slot is None or (slot.layer or 0) >= len(spec.layers):
        return None
    weights = spec.weights(slot.layer)
    if not (slot.role in weights or all(r in weights for r in FUSED.get(slot.role, [slot.role]))):
        return None
    return slot if change.expert is None else slot._replace(expert=change.expert)


def by_expert(change: Change, slot: Slot, spec: ModelSpec) -> Iterator[tuple[Slot, Change]]:
    """Cut up a whole stack that an adapter saved. Any other change stays as it is."""
    experts = spec.weight(slot).experts if slot.expert is None else 0
    if experts and isinstance(change, Replacement) and change.tensor.shape[:1] == (experts,):
        for expert in range(experts):
            member = replace(change.tensor, array=Member(change.tensor.array, expert))
            yield slot._replace(expert=expert), replace(change, expert=expert, tensor=member)
    else:
        yield slot, change


def check_experts(adapter: Adapter, spec: ModelSpec, changes: list[tuple[Slot, Change]]) -> None:
    """An adapter of whole stacks has as many experts as its base."""
    last = {change.name: slot for slot, change in changes if change.expert is not None}
    for name, slot in last.items():
        if (ours := (slot.expert or 0) + 1) != (theirs := spec.weight(slot).experts):
            raise FormatError(
                f"{adapter.source.path}: '{name}' has {ours} experts in the adapter but {theirs} "
                "in the base; give the model that it was trained on"
            )


def adapters_naming(spec: ModelSpec) -> Naming:
    return _with_every_role(hugging_face_naming(spec.family), numbered=True)


def binding_in(naming: Naming, spec: ModelSpec, slots: Iterable[Slot]) -> Binding:
    return Binding(spec, naming, {slot: naming.name(slot) for slot in slots})


def recipes_like(binding: Binding, model: Binding) -> dict[str, Recipe]:
    """Return how to make each of `model`'s own tensors from `binding`'s."""
    numbered = any(slot.expert is not None for slot in model.names)
    recipes = translate(binding, _with_every_role(model.naming, numbered=numbered), model.names)
    return {model.names[r.slot]: r for r in recipes.values() if r.slot in model.names}


def _with_every_role(naming: Naming, *, numbered: bool) -> Naming:
    """Return a naming with the same moves, in which any matrices can be fused or apart."""
    expert = ".{expert}" if numbered else ""
    names = {role: f"{role.name}.{{layer}}{expert}.weight" for role in Role}
    return replace(naming, names=names, other_names={})
