"""Which instruction set the kernels use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from . import _core

# One setting can serve a mixed fleet: a name from another processor family caps by rank.
_RANKS = {
    "portable": 0,
    "ssse3": 1,
    "neon": 1,
    "avx2": 2,
    "avxvnni": 3,
    "avx512bw": 4,
    "avx512vnni": 5,
}
ISAS = tuple(_RANKS)
_LAYOUTS = _core.supported_isas()
_SUPPORTED = tuple(_LAYOUTS)
_LIMIT = os.environ.get("LLAMA_CONVERT_ISA", "").strip().lower()

if _LIMIT in _RANKS:
    _core.select_isa(sum(_RANKS[name] <= _RANKS[_LIMIT] for name in _SUPPORTED) - 1)


def isa() -> str:
    """Name the instruction set in use."""
    # Raised here and not on import, so that the command can report it as it does any error.
    if _LIMIT and _LIMIT not in _RANKS:
        raise ValueError(f"LLAMA_CONVERT_ISA is {_LIMIT!r}; unset it or use {', '.join(ISAS)}")
    return _core.isa()


def native_layout() -> str:
    """Name the layout that this instruction set multiplies without reordering."""
    return _LAYOUTS[isa()]


def supported_isas() -> tuple[str, ...]:
    """Name what this processor can run, slowest first, whatever LLAMA_CONVERT_ISA says."""
    return _SUPPORTED


@contextmanager
def using_isa(name: str) -> Iterator[None]:
    """Switch the whole process to one of `supported_isas()`, for a test or a benchmark."""
    previous = isa()
    _core.select_isa(_SUPPORTED.index(name))
    try:
        yield
    finally:
        _core.select_isa(_SUPPORTED.index(previous))
