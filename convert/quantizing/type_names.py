"""The names of types and mixes, as users type them."""

from ...format.dtypes import BF16, DTYPES, F16, F32
from .mixes import MIXES

KEEP = "keep"  # in --tensor-type: as the tensor came
TYPE_NAMES = (F32.name, F16.name, BF16.name, *(t.name for t in DTYPES.values() if t.producible))
DTYPE_NAMES = tuple(dict.fromkeys((*TYPE_NAMES, *MIXES)))  # what --dtype takes
# How torch, numpy and transformers spell the float types.
_ALIASES = {
    **dict.fromkeys(["fp32", "float32", "float"], F32.name),
    **dict.fromkeys(["fp16", "float16", "half"], F16.name),
    **dict.fromkeys(["bfloat16", "bfp16"], BF16.name),
}
_SPELLINGS = {name.lower(): name for name in (*DTYPE_NAMES, KEEP)} | _ALIASES


def canonical(name: str) -> str:
    """Give our spelling of a type or mix in any letter case; any other text stays as it is."""
    return _SPELLINGS.get(str(name).lower().removeprefix("torch.").replace("-", "_"), name)


def checked_name(name: str, known: tuple[str, ...]) -> str:
    if canonical(name) not in known:
        raise ValueError(f"unknown dtype {name!r}; use one of {', '.join(known)}")
    return canonical(name)
