"""SIMD layouts, as data.

A layout is a lossless permutation. A plane of N rows of K bytes, tiled by (rows R, run E), is
`plane.reshape(N // R, R, K // E, E).transpose(0, 2, 1, 3)`. With R = 2:

    row 0: a b c        a A b B c C      (each letter is a run of E bytes)
    row 1: A B C   ->

Scales lie in a plane of their own, tiled by the same R with one scale a run.
"""

from typing import NamedTuple

from .. import native
from .dtypes import DType, Family

ROW_GROUP = 16  # every tile height divides this, so a tensor has one size in all layouts
LAYOUT_VERSION = 1  # part of a cached variant's key: raise it when a layout's tiling changes


class Tiling(NamedTuple):
    rows: int
    run: int  # bytes


ROW_MAJOR = Tiling(1, 0)

_TILINGS = {
    "portable": {},
    "ssse3": {Family.BLOCK: Tiling(4, 4), Family.INTGEMM: Tiling(8, 16)},
    "avx2": {Family.BLOCK: Tiling(8, 4), Family.INTGEMM: Tiling(8, 32)},
    "avx512": {Family.BLOCK: Tiling(16, 4), Family.INTGEMM: Tiling(8, 64)},
}
LAYOUTS = tuple(_TILINGS)


def tiling_for(dtype: DType, layout: str) -> Tiling:
    return _TILINGS[layout].get(dtype.family, ROW_MAJOR)


def resolve_layout(name: str) -> str:
    """Give the layout that `name` means on this CPU."""
    if name in ("native", "auto"):
        return native.native_layout()
    if name not in _TILINGS:
        raise ValueError(f"unknown layout {name!r}; use native, {', '.join(LAYOUTS)}")
    return name
