"""Placing a model's matrices in the terms of a mix's rules: a part and a layer for each."""

from collections.abc import Mapping

from ...format.dtypes import DType
from ...models.binding import stated_family
from ...models.gguf_metadata import ARCHITECTURE_KEY
from ...models.roles import Role, Slot
from ..source import Source
from .mixes import Mix, ModelShape, Part

_PARTS: dict[Role, Part] = {
    Role.KEY: "key",
    Role.VALUE: "value",
    Role.QKV: "value",
    Role.ATTENTION_OUTPUT: "attention_output",
    Role.DOWN: "down",
    Role.EXPERT_DOWN: "down",
    Role.SHARED_DOWN: "down",
}


class MixedTypes:
    """The types that a mix gives to one model's matrices."""

    def __init__(self, mix: Mix, source: Source, *, has_importance: bool) -> None:
        self.mix, self._slots = mix, source.roles.slots if mix.is_llamas else {}
        shapes = {
            slot.role: source.tensors[name].shape
            for name, slot in self._slots.items()
            if len(source.tensors[name].shape) == 2
        }
        layers = (slot.layer + 1 for slot in self._slots.values() if slot.layer is not None)
        experts = shapes[Role.ROUTER][0] if Role.ROUTER in shapes else 0
        family = stated_family(source.assets)
        stated = family.gguf.name if family else source.metadata.get(ARCHITECTURE_KEY)
        self._shape = ModelShape(
            max(layers, default=0),
            _queries_per_key(shapes),
            experts,
            has_importance,
            str(stated or "llama"),
        )

    def keeps(self, name: str) -> bool:
        return name in self._slots and self._slots[name].role in (Role.POSITIONS, Role.TOKEN_TYPES)

    def type_for(self, name: str, inputs: int, *, is_head: bool) -> DType:
        slot = self._slots.get(name, Slot(Role.UP))  # to which no rule applies
        part = "head" if is_head else _PARTS.get(slot.role, "other")
        return self.mix.type_for(part, slot.layer or 0, inputs, self._shape)


def _queries_per_key(shapes: Mapping[Role, tuple[int, ...]]) -> int:
    queries = keys = 1  # rows of each
    if Role.QUERY in shapes and Role.KEY in shapes:
        queries, keys = shapes[Role.QUERY][0], shapes[Role.KEY][0]
    elif Role.QKV in shapes and Role.ATTENTION_OUTPUT in shapes:
        queries = shapes[Role.ATTENTION_OUTPUT][1]
        keys = (max(shapes[Role.QKV]) - queries) // 2  # GPT-2 has this matrix transposed
    return queries // max(keys, 1)
