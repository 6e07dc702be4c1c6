"""What each tensor is for. Where a model has no binding, this module guesses from the names."""

import re
from collections.abc import Iterable, Mapping

from ..format.lazy import cached_property
from .binding import Binding
from .config import CONFIG
from .families import FAMILIES
from .family import Shapes
from .naming import Naming, gguf_naming, hugging_face_naming, plain_name
from .roles import Role, Slot
from .values import parse_json_object

OUTPUT_HEAD = re.compile(
    r"((.*\.)?(lm_head|embed_out|predictions\.decoder)|(model\.)?(output|head|proj_out))\.weight"
)
TOKEN_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|tok_embeddings|token_embd|wte|shared|word_embeddings)\.weight"
)
# Small, and the model is far more sensitive to them than to its matrices.
_SENSITIVE = {
    "router": re.compile(r"(^|\.)(gate|router|shared_expert_gate|ffn_gate_inp\w*)(\.|$)"),
    "norm": re.compile(r"(norm\w*|(^|\.)ln(_\w+|[0-9]*))(\.\w+)?$", re.IGNORECASE),
    "bias": re.compile(r"bias(\.weight)?$"),
    "scale": re.compile(r"(scales?(_inv)?|_QuantMultA)$"),
}
# transformers holds these in f32 in any model. A routing bias is far larger than the differences
# between the scores that it is added to, so rounding it changes which experts are chosen.
_STAYS_F32 = re.compile(
    r".*\.(e_score_correction_bias|expert_bias|exp_probs_b\.bias|sinks|dt_bias|A_log)"
)
_EXPERT_STACK = re.compile(r"expert|_exps|moe|attn_[kv]_b")  # the last has a matrix for each head
_CONV1D_MODELS = ("openai-gpt", "imagegpt", "decision_transformer")  # besides the known families
_CONV1D_WEIGHT = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
_FINAL_NORM = re.compile(r"(\D*\.)?(ln_f|final_layer_?norm|output_norm|layer_norm|norm)\.weight")
# Under GGUF's names: what llama.cpp adds, convolves or routes with, and so takes only as f32.
_NOT_MULTIPLIED = re.compile(
    r"norm|gate_inp|conv(?!\.(in|out)_proj)|(pos|position|patch)_embd|token_types|rel_(b|pos)"
    r"|time_mix_(first|lerp|decay|[wvag][0-9])"
)
# A model of no known family most likely names its tensors as one of these does.
_USUAL_FAMILIES = ("llama", "qwen2_moe", "phi3", "gpt2")


class TensorRoles:
    def __init__(
        self,
        shapes: Shapes,
        assets: Mapping[str, bytes],
        where: object,
        naming: Naming | None,
        binding: Binding | None,
    ) -> None:
        self._shapes, self._assets, self._where = shapes, assets, where
        self._naming, self._binding = binding.naming if binding else naming, binding
        self._bound = {name: slot for slot, name in binding.names.items()} if binding else {}

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """The place of each tensor that has one."""
        if self._bound:
            return self._bound
        families = (FAMILIES[model_type] for model_type in _USUAL_FAMILIES)
        usual = (naming(f) for f in families for naming in (hugging_face_naming, gguf_naming))
        namings = [self._naming] if self._naming else list(usual)
        found = {name: filter(None, [n.locate(name) for n in namings]) for name in self._shapes}
        return {name: slot for name in found if (slot := next(found[name], None))}

    @cached_property
    def heads(self) -> set[str]:
        """A model that has no head of its own multiplies by its embedding instead."""
        if self._binding and (head := self._binding.name(Role.HEAD)):
            return {head}
        return self._named(OUTPUT_HEAD) or self._named(TOKEN_EMBEDDING)

    @cached_property
    def final_layer_norms(self) -> list[str]:
        """The weights of the norms before the head, if those have a bias."""
        norms = filter(_FINAL_NORM.fullmatch, self._shapes)
        return [name for name in norms if name.removesuffix("weight") + "bias" in self._shapes]

    @cached_property
    def routers(self) -> set[str]:
        return set(filter(_SENSITIVE["router"].search, self._shapes))

    @cached_property
    def staying_f32(self) -> set[str]:
        return self._named(_STAYS_F32)

    def reason_to_keep(self, name: str) -> str | None:
        """Say why a tensor is not quantised by default, unless it is."""
        if self._binding and (slot := self._bound.get(name)):
            weight = self._binding.spec.weight(slot)
            if slot.bias or weight.kind == "norm":
                return "bias" if slot.bias else "norm"
            if weight.kind == "matrix":
                return "router" if weight.is_delicate else None
            return None if weight.kind == "table" else "not a matrix"
        shape, name = self._shapes[name], plain_name(name)
        for reason, pattern in _SENSITIVE.items():
            if pattern.search(name):
                return reason
        is_matrix = len(shape) == 2 or (len(shape) == 3 and _EXPERT_STACK.search(name))
        return None if is_matrix else "not a matrix"

    def needs_f32_in_gguf(self, name: str) -> bool:
        if self._binding and (slot := self._bound.get(name)):
            return slot.bias or not self._binding.spec.weight(slot).is_quantizable
        is_weight = name.endswith("weight") and len(self._shapes[name]) > 1
        return not is_weight or bool(_NOT_MULTIPLIED.search(name))

    def is_transposed(self, name: str) -> bool:
        """Whether the model has this matrix as (inputs, outputs)."""
        if self._naming:
            if slot := self.slots.get(name) if self._naming.transposed else None:
                return self._naming.is_transposed(slot)
            return bool(self._naming.transposed and _CONV1D_WEIGHT.search(name))
        return self._has_conv1d and bool(_CONV1D_WEIGHT.search(plain_name(name)))

    @cached_property
    def _has_conv1d(self) -> bool:
        config = parse_json_object(self._assets.get(CONFIG, b"{}"), self._where, CONFIG)
        return config.get("model_type") in _CONV1D_MODELS

    def _named(self, pattern: re.Pattern[str]) -> set[str]:
        return {name for name in self._shapes if pattern.fullmatch(plain_name(name))}


# `layers.3.`, `blk.3.`, and Marian's `encoder_l3_`
_LAYER = re.compile(r"(?:^|\.|_l)([0-9]{1,9})(?=[._]|$)")
_EMBEDDING = re.compile(r"emb|wte|wpe|shared")
_LAST = re.compile(r"norm|ln_f|pooler|classifier|^fc\.")
# Within a transformer layer. The first pattern to match gives the place; no match is a tie.
_PARTS = [
    (re.compile(pattern), place)
    for pattern, place in [
        (r"post_attention|ffn_norm|ln_2", 6),
        (r"input_layernorm|attention_norm|attn_norm|ln_1", 0),
        (r"q_proj|wq|attn_q|query|c_attn", 1),
        (r"k_proj|wk|attn_k|key", 2),
        (r"v_proj|wv|attn_v|value", 3),
        (r"[aA]ttention|attn", 4),
        (r"\.gate\.|gate_inp|router", 7),
        (r"gate|w1", 9),
        (r"up_proj|ffn_up|w3|c_fc", 10),
        (r"down|w2|c_proj", 11),
    ]
]
_EXPERTS_PART, _UNKNOWN_PART = 8, 9
_BEFORE_LAYERS, _LAYERS, _AFTER_LAYERS, _HEAD = range(4)


def forward_order(names: Iterable[str]) -> list[str]:
    """Sort as a forward pass reads them, by what the names reveal; ties keep their order."""
    stacks: dict[str, int] = {}  # each run of layers, in the order first seen

    def place(name: str) -> tuple[int, ...]:
        in_decoder = "decoder" in name
        if OUTPUT_HEAD.fullmatch(plain_name(name)):
            return (True, _HEAD)
        layer = _LAYER.search(name)
        if layer:
            stack = stacks.setdefault(name[: layer.start()], len(stacks))
            rest = name[layer.end() :]
            part = next((at for pattern, at in _PARTS if pattern.search(rest)), _UNKNOWN_PART)
            numbers = map(int, _LAYER.findall(rest))  # of an expert or a sublayer
            is_expert = "experts." in rest or "_exps" in rest
            within = (_EXPERTS_PART, *numbers, part) if is_expert else (part, *numbers)
            return (in_decoder, _LAYERS, stack, int(layer[1]), *within)
        is_first = _EMBEDDING.search(name) or not (stacks or _LAST.search(name))
        return (in_decoder, _BEFORE_LAYERS if is_first else _AFTER_LAYERS)

    return sorted(names, key=place)
