"""Recognising any tool's packed weights by their names, so that no cast damages them."""

import re
from collections import defaultdict
from collections.abc import Mapping

from ...tensors import Tensor

# A module's name ends before its `weight`, under which some tools put more tensors.
_NAME = re.compile(r"(?:(?P<module>.*?)\.)??(?P<leaf>weight(\..*)?|[^.]*)", re.DOTALL)
_SIDE_TENSOR = re.compile(
    r"scale|zero|biases|offset|absmax|quant_map|quant_state|codebook|lookup|table|SCB|g_idx"
    r"|(^|_)(lut|mins?|shift|su|sv|suh|svh|[sd])$"
)
# Names that only packed weights have, whatever type their tensors are labelled with.
_TELLTALE = re.compile(
    r"qweight|qzeros|W_q|q_weight|weight_packed|codebooks|trellis|SCB"
    r"|weight\.(_data|(nested_)?absmax|quant_map|quant_state\..*)"
)
_MLX_LEAVES = {"weight", "scales", "biases"}


def holds_codes(tensor: Tensor) -> bool:
    """Whether this is a matrix of integers or of floats too narrow to be used without scales."""
    dtype = tensor.dtype
    is_narrow = dtype.block_bytes == 1 and dtype.name != "bool"
    return (
        dtype.is_plain and len(tensor.shape) > 1 and (is_narrow or dtype.array_dtype.kind in "iu")
    )


def packed_names(tensors: Mapping[str, Tensor]) -> list[str]:
    """Name the codes, tables, scales and offsets of every module that looks quantised."""
    modules: dict[str | None, dict[str, str]] = defaultdict(dict)
    for name in tensors:
        if match := _NAME.fullmatch(name):
            modules[match["module"]][match["leaf"]] = name
    names = []
    for module, leaves in modules.items():
        sides = [leaf for leaf in leaves if _SIDE_TENSOR.search(leaf)]
        codes = [leaf for leaf in leaves if holds_codes(tensors[leaves[leaf]])]
        if any(map(_TELLTALE.fullmatch, leaves)) or leaves.keys() >= _MLX_LEAVES:
            names += [name for leaf, name in leaves.items() if leaf != "bias"]
        elif sides and any(module or _goes_with(code, sides) for code in codes):
            names += [leaves[leaf] for leaf in dict.fromkeys(codes + sides)]
    return names


def _goes_with(code: str, sides: list[str]) -> bool:
    """Tensors outside any module may have nothing to do with one another."""
    return code == "weight" or any(side != code and side.startswith(code) for side in sides)
