"""SIMD layouts, as data.

A layout is a lossless permutation. A plane of N rows of K bytes, tiled by (rows R, run E), is
`plane.reshape(N // R, R, K // E, E).transpose(0, 2, 1, 3)`. With R = 2:

    row 0: a b c        a A b B c C      (each letter is a run of E bytes)
    row 1: A B C   ->

Scales lie in a plane of their own, tiled by the same R with one scale a run.
"""

from typing import NamedTuple

from .. import native
from .dtypes import DType

ROW_GROUP = 16  # every tile height divides this, so a tensor has one size in all layouts
LAYOUT_VERSION = 1  # part of a cached variant's key: raise it when a layout's tiling changes
KERNEL_FORM_VERSION = 1  # the same for the kernel form of GGUF's blocks


class Tiling(NamedTuple):
    rows: int
    run: int  # bytes


ROW_MAJOR = Tiling(1, 0)


class _Layout(NamedTuple):
    blocks: Tiling  # of the types with a plane of scales
    integers: Tiling  # of the types with one multiplier


_TILINGS = {
    "portable": _Layout(blocks=ROW_MAJOR, integers=ROW_MAJOR),
    "ssse3": _Layout(blocks=Tiling(4, 4), integers=Tiling(8, 16)),
    "avx2": _Layout(blocks=Tiling(8, 4), integers=Tiling(8, 32)),
    "avx512": _Layout(blocks=Tiling(16, 4), integers=Tiling(8, 64)),
}
LAYOUTS = tuple(_TILINGS)


def tiling_for(dtype: DType, layout: str) -> Tiling:
    if not dtype.in_planes:
        return ROW_MAJOR
    return _TILINGS[layout].integers if dtype.has_multiplier else _TILINGS[layout].blocks


def kernel_form_tiling(layout: str) -> Tiling:
    """Give the tiling in which the kernels read GGUF's blocks. No file's index names it."""
    return _TILINGS[layout].blocks


def resolve_layout(name: str) -> str:
    """Give the layout that `name` means on this CPU."""
    if name in ("native", "auto"):
        return native.native_layout()
    if name not in _TILINGS:
        raise ValueError(f"unknown layout {name!r}; use native, {', '.join(LAYOUTS)}")
    return name
