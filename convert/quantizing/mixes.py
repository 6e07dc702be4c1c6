"""llama-quantize's mixes: which type each matrix gets under a name such as q4_k_m.

The choices equal llama-quantize's, so that files of one name are alike whichever tool made them.
It goes by GGUF's names and keys, and so do we, whatever the input and the output call a tensor.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ...format.dtypes import DTYPES, F16, DType
from ...format.errors import FormatError
from ...models.binding import stated_family
from ...models.gguf_metadata import ARCHITECTURE_KEY, gguf_metadata
from ...models.roles import Role
from ..source import Source

Part = Literal[
    "head", "embedding", "query", "key", "value", "attention_output", "up", "gate", "down", "other"
]

# By GGUF's name for a matrix, without its layer and ".weight". The first that matches counts.
_PARTS: dict[Part, re.Pattern[str]] = {
    "embedding": re.compile(r"^(per_layer_)?token_embd$"),
    "value": re.compile(r"attn_(v|qkv|qkv_gate|kv_b)$"),
    "key": re.compile(r"attn_k$"),
    "query": re.compile(r"attn_q$"),
    "attention_output": re.compile(r"attn_output$"),
    "up": re.compile(r"ffn_up"),
    "gate": re.compile(r"ffn_gate(?!_inp)"),
    "down": re.compile(r"ffn_down"),
}
_KEPT = {
    "table of positions or token types": re.compile(r"^(position_embd|token_types)$"),
    "llama-quantize keeps it": re.compile(r"per_layer_model_proj|altup|laurel|indexer\.[qk]_proj"),
}
_GGUF_NAME = re.compile(r"(?:blk\.([0-9]{1,9})\.|(?=\w+\.weight$))(.+)\.weight")


class ModelShape(NamedTuple):
    layers: int
    queries_per_key: int  # query heads that share a key head, in the first layer
    experts: int
    has_importance: bool  # the rounding is calibrated, or weighted by an importance matrix
    architecture: str = "llama"  # GGUF's name for it


class Place(NamedTuple):
    """Where a matrix comes among those of its part, which in a plain model is its layer."""

    number: int
    out_of: int


_LAYERS_OF_70B = {"qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


class Rule(NamedTuple):
    part: Part
    dtype: str
    applies: Callable[[Place, ModelShape], bool] = lambda place, model: True


def _favoured(place: Place, model: ModelShape) -> bool:
    """The first and last eighths, and every third between: about half of them."""
    return not _middle(place, model) or (place.number - place.out_of // 8) % 3 == 2


def _first_eighth(place: Place, model: ModelShape) -> bool:
    return place.number < place.out_of // 8


def _middle(place: Place, model: ModelShape) -> bool:
    return place.out_of // 8 <= place.number < 7 * place.out_of // 8


def _small_values(place: Place, model: ModelShape) -> bool:
    """Values that many query heads share are small, so more bits for them cost little."""
    return model.queries_per_key >= 4


def _eight_experts(place: Place, model: ModelShape) -> bool:
    """In Mixtral and its like, attention is a small share of the weights."""
    return model.experts == 8


def _like_70b(model: ModelShape) -> bool:
    """llama.cpp goes by the architecture's own idea of its size."""
    if model.architecture == "llama":
        return model.layers == 80 and model.queries_per_key > 1
    return _LAYERS_OF_70B.get(model.architecture) == model.layers


@dataclass(frozen=True)
class Mix:
    name: str
    base: str  # the type of a matrix to which no rule applies
    rules: tuple[Rule, ...] = ()  # the last that applies wins
    # Whether it has what all of llama-quantize's have: a rule for the head, other types for rows
    # that fit no block, and tables of positions in floats.
    is_llamas: bool = True

    @property
    def needs_importance(self) -> bool:
        """Whether llama-quantize refuses to make it without an importance matrix."""
        names = (self.base, *(rule.dtype for rule in self.rules))
        return self.name == "q2_k_s" or any(DTYPES[name].needs_importance for name in names)

    @property
    def is_iq2(self) -> bool:
        """These share no rule with the others, and count down projections in their own way."""
        return self.base.startswith("iq2")

    def wanted_type(self, part: Part, place: Place, model: ModelShape) -> DType:
        """Return the type of a matrix whose rows divide into any blocks."""
        shared = _ALL_BUT_IQ2 if self.is_llamas and not self.is_iq2 else ()
        name = "q6_K" if self.is_llamas and part == "head" else self.base
        for rule in (*self.rules, *shared):
            if rule.part == part and rule.applies(place, model):
                name = rule.dtype
        gets_more = shared and part == "value" and name in ("q3_K", "q4_K") and _like_70b(model)
        return DTYPES["q5_K" if gets_more else name]


def _fitting(dtype: DType, part: Part, inputs: int) -> DType:
    """Return what stands in for a type where a row of `inputs` does not divide into its blocks."""
    if inputs % dtype.block_elements:
        dtype = DTYPES["q8_0" if part == "head" else _WITH_SMALL_BLOCKS.get(dtype.name, "iq4_nl")]
    return F16 if inputs % dtype.block_elements else dtype


def _iq2(more: str, *others: Rule) -> tuple[Rule, ...]:
    """`more` is the type of the matrices that matter most."""
    return (
        Rule("head", "q5_K"),
        Rule("embedding", more),
        Rule("value", more),
        Rule("value", "q4_K", lambda at, model: _small_values(at, model) or model.experts >= 4),
        Rule("key", "q4_K", _eight_experts),
        Rule("down", more, _first_eighth),
        *others,
        _MIXTRAL_OUTPUT,
    )


_WITH_SMALL_BLOCKS = {
    "q2_K": "q4_0",
    "q3_K": "q4_0",
    "q4_K": "q5_0",
    "q5_K": "q5_1",
    "q6_K": "q8_0",
}
_ALL_BUT_IQ2 = (Rule("key", "q8_0", _eight_experts), Rule("value", "q8_0", _eight_experts))
_MIXTRAL_OUTPUT = Rule("attention_output", "q5_K", _eight_experts)
_SMALL_VALUES_IN_Q4 = Rule("value", "q4_K", _small_values)
_FAVOURED_IN_Q6 = (Rule("value", "q6_K", _favoured), Rule("down", "q6_K", _favoured))
_IQ2_S = _iq2("iq3_s", Rule("attention_output", "iq3_s"))
# llama-quantize has other rules for this one without an importance matrix, but then refuses it.
_IQ3_XXS = (
    Rule("head", "q5_K"),
    Rule("embedding", "iq3_s"),
    Rule("query", "iq2_s"),
    Rule("key", "iq2_s"),
    _SMALL_VALUES_IN_Q4,
    Rule("attention_output", "iq3_s"),
    _MIXTRAL_OUTPUT,
)
_IQ3_XS = (
    Rule("query", "iq3_xxs"),
    Rule("key", "iq3_xxs"),
    _SMALL_VALUES_IN_Q4,
    Rule("gate", "iq3_xxs", _middle),
    Rule("up", "iq3_xxs", _middle),
    _MIXTRAL_OUTPUT,
)
_IQ3_M = (
    Rule("value", "q4_K"),
    Rule("down", "q4_K", _first_eighth),
    Rule("down", "q4_K", lambda at, model: _eight_experts(at, model) and _favoured(at, model)),
    Rule("attention_output", "q4_K"),
    _MIXTRAL_OUTPUT,
)
_Q2_K = (
    Rule("value", "q3_K"),
    _SMALL_VALUES_IN_Q4,
    Rule("down", "q3_K"),
    Rule("attention_output", "q3_K"),
    _MIXTRAL_OUTPUT,
)
_Q3_K_M = (
    Rule("value", "q4_K"),
    Rule("value", "q5_K", lambda place, model: place.number < 2),
    Rule("down", "q4_K"),
    Rule("down", "q5_K", lambda place, model: place.number < place.out_of // 16),
    Rule("attention_output", "q4_K"),
    _MIXTRAL_OUTPUT,
)
_Q3_K_L = (
    Rule("value", "q5_K"),
    Rule("down", "q5_K"),
    Rule("attention_output", "q5_K", lambda place, model: not _eight_experts(place, model)),
)
_Q4_K_S = (
    Rule("value", "q5_K", lambda place, model: place.number < 4),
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
        Mix("iq2_xxs", "iq2_xxs", _iq2("q2_K")),
        Mix("iq2_xs", "iq2_xs", _iq2("q2_K")),
        Mix("iq2_s", "iq2_xs", _IQ2_S),
        Mix("iq2_m", "iq2_s", _IQ2_S),
        Mix("iq3_xxs", "iq3_xxs", _IQ3_XXS),
        Mix("iq3_xs", "iq3_s", _IQ3_XS),
        Mix("iq3_s", "iq3_s", (_SMALL_VALUES_IN_Q4, _MIXTRAL_OUTPUT)),
        Mix("iq3_m", "iq3_s", _IQ3_M),
        Mix("q2_k_s", "q2_K", (_SMALL_VALUES_IN_Q4, Rule("down", "q4_K", _first_eighth))),
        Mix("q2_K", "q2_K", _Q2_K),
        Mix("q3_k_s", "q3_K", (_MIXTRAL_OUTPUT,)),
        Mix("q3_k_m", "q3_K", _Q3_K_M),
        Mix("q3_k_l", "q3_K", _Q3_K_L),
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

# How GGUF labels a file of each mix.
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
    "iq2_xxs": 19,
    "iq2_xs": 20,
    "q2_k_s": 21,
    "iq3_xs": 22,
    "iq3_xxs": 23,
    "iq4_nl": 25,
    "iq3_s": 26,
    "iq3_m": 27,
    "iq2_s": 28,
    "iq2_m": 29,
    "iq4_xs": 30,
}


class _Module(NamedTuple):
    """A matrix as GGUF knows it. These sort as llama-quantize takes them."""

    layer: int  # or -1
    name: str  # without the layer and ".weight"


_NO_MODULE = _Module(-1, "")


class MixedTypes:
    """The types that a mix gives to one model's matrices."""

    def __init__(self, mix: Mix, source: Source, *, has_importance: bool) -> None:
        self.mix = mix
        self._modules = _gguf_modules(source) if mix.is_llamas else {}
        self._model = _model_shape(source, self._modules, has_importance)
        self._places = _places(mix, set(self._modules.values()), self._model)
        # Without a head of its own, llama-quantize takes every table of tokens for the head.
        self._is_tied = any(self._part(name) == "embedding" for name in source.roles.heads)

    def reason_to_keep(self, name: str) -> str | None:
        module = self._modules.get(name, _NO_MODULE).name
        return next((reason for reason, pattern in _KEPT.items() if pattern.search(module)), None)

    def type_for(self, name: str, inputs: int, *, is_head: bool) -> tuple[DType, bool]:
        """Return the type for rows of `inputs` weights, and whether it stands in for another."""
        part = self._part(name)
        if is_head or (part == "embedding" and self._is_tied):
            part = "head"
        place = self._places.get(self._modules.get(name, _NO_MODULE), Place(0, 0))
        wanted = self.mix.wanted_type(part, place, self._model)
        dtype = _fitting(wanted, part, inputs) if self.mix.is_llamas else wanted
        return dtype, dtype is not wanted

    def _part(self, name: str) -> Part:
        return _part_of(self._modules.get(name, _NO_MODULE))


def _part_of(module: _Module) -> Part:
    return next((part for part, pattern in _PARTS.items() if pattern.search(module.name)), "other")


def _gguf_modules(source: Source) -> dict[str, _Module]:
    """Experts that are tensors of their own get one module, as GGUF stacks them."""
    family = stated_family(source.assets)
    renamed = family.gguf.modules if family else {}
    modules = {}
    for name, tensor in source.tensors.items():
        slot, own = source.roles.slots.get(name), _GGUF_NAME.fullmatch(name)
        if len(tensor.shape) < 2 or (slot and slot.bias):
            continue
        if own and not (slot and (slot.expert is not None or slot.layer is None)):
            modules[name] = _Module(int(own[1] or -1), own[2])
        elif slot:
            layer = -1 if slot.layer is None else slot.layer
            modules[name] = _Module(layer, renamed.get(slot.role, slot.role.value))
    return modules


def _places(mix: Mix, modules: set[_Module], model: ModelShape) -> dict[_Module, Place]:
    """Number the matrices of each part.

    Values count among themselves, as a hybrid has them in only some layers. The others count
    against the number of layers, but in a mixture they go by their layer, except under IQ2.
    """
    parts = {module: _part_of(module) for module in sorted(modules)}
    totals, seen, places = Counter(parts.values()), Counter[Part](), {}
    for module, part in parts.items():
        by_layer = model.experts > 1 and part != "value" and not mix.is_iq2
        out_of = totals[part] if part == "value" else model.layers
        places[module] = Place(module.layer if by_layer else seen[part], out_of)
        seen[part] += 1
    return places


def _model_shape(
    source: Source, modules: Mapping[str, _Module], has_importance: bool
) -> ModelShape:
    """Go by GGUF's keys for the model or, if it has none, by its tensors."""
    family, keys = stated_family(source.assets), source.metadata
    architecture = str((family.gguf.name if family else keys.get(ARCHITECTURE_KEY)) or "llama")
    if modules and ARCHITECTURE_KEY not in keys:
        with suppress(FormatError):
            keys = gguf_metadata(source.binding.spec)[0]

    def stated(key: str, otherwise: int) -> int:
        value: Any = keys.get(f"{architecture}.{key}")
        first = value[0] if isinstance(value, list) and value else value  # of the layers
        return first if isinstance(first, int) else otherwise

    slots = source.roles.slots
    shapes = {slots[name].role: source.tensors[name].shape for name in modules if name in slots}
    heads = stated("attention.head_count", -1)
    key_heads = stated("attention.head_count_kv", heads)
    return ModelShape(
        stated("block_count", max((module.layer + 1 for module in modules.values()), default=0)),
        _queries_per_key(shapes) if heads < 0 else key_heads and heads // key_heads,
        stated("expert_count", shapes[Role.ROUTER][0] if Role.ROUTER in shapes else 0),
        has_importance,
        architecture,
    )


def _queries_per_key(shapes: Mapping[Role, tuple[int, ...]]) -> int:
    queries = keys = 1  # rows of each
    if Role.QUERY in shapes and Role.KEY in shapes:
        queries, keys = shapes[Role.QUERY][0], shapes[Role.KEY][0]
    elif Role.QKV in shapes and Role.ATTENTION_OUTPUT in shapes:
        queries = shapes[Role.ATTENTION_OUTPUT][1]
        keys = (max(shapes[Role.QKV]) - queries) // 2  # GPT-2 has this matrix transposed
    return queries // max(keys, 1)
