"""llama-quantize's mixes: which type each matrix gets under a name such as q4_k_m.

The choices equal llama-quantize's, so that files of one name are alike whichever tool made them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...format.dtypes import DTYPES, F16, DType
from ...models.binding import stated_family
from ...models.gguf_metadata import ARCHITECTURE_KEY
from ...models.roles import Role, Slot
from ..source import Source

Part = Literal["head", "key", "value", "attention_output", "down", "other"]

_PARTS: dict[Role, Part] = {
    Role.KEY: "key",
    Role.VALUE: "value",
    Role.QKV: "value",
    Role.ATTENTION_OUTPUT: "attention_output",
    Role.DOWN: "down",
    Role.EXPERT_DOWN: "down",
    Role.SHARED_DOWN: "down",
}


class ModelShape(NamedTuple):
    layers: int
    queries_per_key: int  # query heads that share a key head
    experts: int
    has_importance: bool  # the rounding is calibrated, or weighted by an importance matrix
    architecture: str = "llama"  # GGUF's name for it


_LAYERS_OF_70B = {"qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


class Rule(NamedTuple):
    part: Part
    dtype: str
    applies: Callable[[int, ModelShape], bool] = lambda layer, model: True


def _favoured(layer: int, model: ModelShape) -> bool:
    """The first and last eighths of the layers, and every third between: about half of them."""
    eighth = model.layers // 8
    return layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2


def _first_eighth(layer: int, model: ModelShape) -> bool:
    return layer < model.layers // 8


def _small_values(layer: int, model: ModelShape) -> bool:
    """Values that many query heads share are small, so more bits for them cost little."""
    return model.queries_per_key >= 4


def _eight_experts(layer: int, model: ModelShape) -> bool:
    """In Mixtral and its like, attention is a small share of the weights."""
    return model.experts == 8


def _like_70b(layer: int, model: ModelShape) -> bool:
    """llama.cpp goes by the architecture's own idea of its size."""
    if model.architecture == "llama":
        return model.layers == 80 and model.queries_per_key > 1
    return _LAYERS_OF_70B.get(model.architecture) == model.layers


@dataclass(frozen=True)
class Mix:
    name: str
    base: str  # the type of a matrix to which no rule applies
    rules: tuple[Rule, ...] = ()  # the last that applies wins
    # Whether it has what all of llama-quantize's have: rules for the head and for eight experts,
    # other types for rows that fit no block, and tables of positions in floats.
    is_llamas: bool = True

    def type_for(self, part: Part, layer: int, inputs: int, model: ModelShape) -> DType:
        """Return the type of a matrix whose rows have `inputs` weights."""
        name = self.base
        for rule in (*self.rules, *_EVERY_MIX * self.is_llamas):
            if rule.part == part and rule.applies(layer, model):
                name = rule.dtype
        if not self.is_llamas:
            return DTYPES[name]
        if part == "value" and name in ("q3_K", "q4_K") and _like_70b(layer, model):
            name = "q5_K"
        if inputs % DTYPES[name].block_elements:
            name = _WITH_SMALL_BLOCKS.get(name, name)
        return F16 if inputs % DTYPES[name].block_elements else DTYPES[name]


# What stands in for a type of 256 weights a block when a row does not divide into such blocks.
_WITH_SMALL_BLOCKS = {
    "q2_K": "q4_0",
    "q3_K": "q4_0",
    "q4_K": "q5_0",
    "q5_K": "q5_1",
    "q6_K": "q8_0",
    "iq4_xs": "iq4_nl",
}
_EVERY_MIX = (
    Rule("head", "q6_K"),
    Rule("key", "q8_0", _eight_experts),
    Rule("value", "q8_0", _eight_experts),
)
_MIXTRAL_OUTPUT = Rule("attention_output", "q5_K", _eight_experts)
_FAVOURED_IN_Q6 = (Rule("value", "q6_K", _favoured), Rule("down", "q6_K", _favoured))
_Q2_K = (
    Rule("value", "q3_K"),
    Rule("value", "q4_K", _small_values),
    Rule("down", "q3_K"),
    Rule("attention_output", "q3_K"),
    _MIXTRAL_OUTPUT,
)
_Q3_K_M = (
    Rule("value", "q4_K"),
    Rule("value", "q5_K", lambda layer, model: layer < 2),
    Rule("down", "q4_K"),
    Rule("down", "q5_K", lambda layer, model: layer < model.layers // 16),
    Rule("attention_output", "q4_K"),
    _MIXTRAL_OUTPUT,
)
_Q4_K_S = (
    Rule("value", "q5_K", lambda layer, model: layer < 4),
    Rule("down", "q5_K", _first_eighth),
    _MIXTRAL_OUTPUT,
)
_IQ4 = (
    Rule("value", "q5_K", _small_values),
    Rule("down", "q5_K", lambda n, model: _first_eighth(n, model) and not model.has_importance),
    _MIXTRAL_OUTPUT,
)
_Q5_0 = (Rule("down", "q5_1", lambda n, model: _first_eighth(n, model) and model.has_importance),)

MIXES = {
    mix.name: mix
    for mix in (
        Mix("q8_0", "q8_0", is_llamas=False),
        Mix("q4_0", "q4_0", (Rule("head", "q8_0"),), is_llamas=False),
        Mix("q4_1", "q4_1"),
        Mix("q5_0", "q5_0", _Q5_0),
        Mix("q5_1", "q5_1"),
        Mix("q2_K", "q2_K", _Q2_K),
        Mix("q3_k_s", "q3_K", (_MIXTRAL_OUTPUT,)),
        Mix("q3_k_m", "q3_K", _Q3_K_M),
        Mix("q4_k_s", "q4_K", _Q4_K_S),
        Mix("q4_k_m", "q4_K", (*_FAVOURED_IN_Q6, _MIXTRAL_OUTPUT)),
        Mix("q5_k_s", "q5_K"),
        Mix("q5_k_m", "q5_K", _FAVOURED_IN_Q6),
        Mix("q6_K", "q6_K"),
        Mix("iq4_nl", "iq4_nl", _IQ4),
        Mix("iq4_xs", "iq4_xs", _IQ4),
    )
}
MIXES |= {f"q{bits}_K": MIXES[f"q{bits}_k_m"] for bits in (3, 4, 5)}

# How GGUF labels a file of each mix, with some that only llama-quantize makes.
FILE_TYPE_KEY = "general.file_type"
FILE_TYPES = {
    "q4_1": 3,
    "q5_0": 8,
    "q5_1": 9,
    "q2_K": 10,
    "q3_k_s": 11,
    "q3_k_m": 12,
    "q3_k_l": 13,
    "q4_k_s": 14,
    "q4_k_m": 15,
    "q5_k_s": 16,
    "q5_k_m": 17,
    "q6_K": 18,
    "q2_k_s": 21,
    "iq3_xs": 22,
    "iq4_nl": 25,
    "iq3_m": 27,
    "iq2_m": 29,
    "iq4_xs": 30,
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
