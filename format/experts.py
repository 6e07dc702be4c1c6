"""Recognising the experts of a mixture-of-experts model by their names."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .index import Entry, Expert

# Mixtral and Qwen-MoE: `….experts.3.w1.weight`
_NUMBERED = re.compile(
    r"(?P<block>(?:.*?\.)??experts)\.(?P<number>0|[1-9][0-9]{0,5})(?P<rest>\..+)"
)
# Each has one group, which is the block.
_STACKED = re.compile(
    r"((?:.*?\.)??experts)\..+"  # transformers 5: `….experts.gate_up_proj`
    r"|(.*)\.ffn_\w+_exps\.\w+"  # GGUF: `blk.0.ffn_up_exps.weight`
    r"|(.*block_sparse_moe)\.(?:in|out)put_linear\.weight"  # Granite
)
_LAYER_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,6}(?![0-9])")

Shapes = Mapping[str, tuple[int, ...]]


def role_name(name: str) -> str:
    """Return an expert tensor's name less the expert's number."""
    match = _NUMBERED.fullmatch(name)
    return match["block"] + match["rest"] if match else name


def number_in_name(name: str) -> int | None:
    match = _NUMBERED.fullmatch(name)
    return int(match["number"]) if match else None


def find_experts(shapes: Shapes) -> dict[str, Expert]:
    """Return each expert tensor's layer and number. Irregular layers count as ordinary tensors."""
    blocks: dict[str, dict[str, int | None]] = defaultdict(dict)
    for name, shape in shapes.items():
        if "exp" not in name and "moe" not in name:  # far cheaper than the patterns
            continue
        if match := _NUMBERED.fullmatch(name):
            blocks[match["block"]][name] = int(match["number"])
        elif (match := _STACKED.fullmatch(name)) and _can_be_stack(name, shape):
            blocks[match[match.lastindex or 0]][name] = None
    regular = [block for block in sorted(blocks) if _is_regular(blocks[block], shapes)]
    return {
        name: Expert(layer, number)
        for block, layer in _number_layers(regular).items()
        for name, number in blocks[block].items()
    }


def mark_experts(entries: Sequence[Entry]) -> list[Entry]:
    """Record the experts among `entries`. Each gets bytes of its own, even if it was tied."""
    experts = find_experts({entry.name: entry.spec.shape for entry in entries})
    marked = []
    for entry in entries:
        if expert := experts.get(entry.name):
            spec = replace(entry.spec, stacked=expert.number is None)
            entry = entry._replace(spec=spec, expert=expert, tied_to=None)
        elif entry.tied_to in experts:
            entry = entry._replace(tied_to=None)
        marked.append(entry)
    return marked


def _can_be_stack(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 or (len(shape) == 2 and name.endswith("bias"))


def _is_regular(numbers: Mapping[str, int | None], shapes: Shapes) -> bool:
    """Whether every role has the same experts, counted from 0, each of one shape."""
    counts = set()
    roles: dict[str, dict[int, tuple[int, ...]]] = defaultdict(dict)
    for name, number in numbers.items():
        if 0 in shapes[name]:
            return False
        if number is None:
            counts.add(shapes[name][0])
        else:
            roles[role_name(name)][number] = shapes[name]
    for role, members in roles.items():
        if role in numbers:  # a stack has the same name
            return False
        if max(members) != len(members) - 1 or len(set(members.values())) > 1:
            return False
        counts.add(len(members))
    return len(counts) == 1


def _number_layers(blocks: Sequence[str]) -> dict[str, int]:
    """Use the first number in each name; where two share it, the later follows the last layer."""
    wanted = {}
    for block in blocks:
        match = _LAYER_NUMBER.search(block)
        wanted[block] = int(match[0]) if match else 0
    spare = max(wanted.values(), default=0) + 1
    layers: dict[int, str] = {}
    for block, layer in wanted.items():
        if layer in layers:
            layer, spare = spare, spare + 1
        layers[layer] = block
    return {block: layer for layer, block in layers.items()}
