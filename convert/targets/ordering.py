"""Putting tensors in the order that a forward pass reads them, so that it is one linear read."""

import re
from collections.abc import Iterable

from ...models.naming import plain_name
from ..quantizing.conventions import OUTPUT_HEAD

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
    """Sort by what the names reveal; where they reveal nothing, keep the order given."""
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
