"""The element types that a file can hold."""

import re
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from .lazy import cached_property

Array = npt.NDArray[Any]


@dataclass(frozen=True)
class Scheme:
    """How a quantised type is stored and scaled, and what this package can do with it."""

    # Rows are split into planes that layouts tile. Otherwise they are GGUF's blocks, unchanged.
    in_planes: bool = False
    # The whole tensor has one multiplier. Otherwise every block carries its own scales.
    one_multiplier: bool = False
    row_sums: bool = False  # each row's sum is stored, for engines that shift their activations
    alpha: bool = False  # a fixed multiplier for the activations is stored
    multipliable: bool = False  # `matmul` takes it
    producible: bool = False  # the converter can round floats to it
    needs_importance: bool = False  # it is only made with calibration or an importance matrix


@dataclass(frozen=True)
class DType:
    name: str
    scheme: Scheme | None  # None for a plain type: one fixed-size value an element, row-major
    array_dtype: np.dtype[Any]  # how numpy views the data plane
    block_elements: int
    block_bytes: int  # scales included

    @cached_property
    def is_plain(self) -> bool:
        return self.scheme is None

    @cached_property
    def is_quantized(self) -> bool:
        return self.scheme is not None

    @cached_property
    def in_planes(self) -> bool:
        return bool(self.scheme and self.scheme.in_planes)

    @cached_property
    def has_multiplier(self) -> bool:
        return bool(self.scheme and self.scheme.one_multiplier)

    @cached_property
    def has_blocks(self) -> bool:
        return bool(self.scheme and not self.scheme.one_multiplier)

    @cached_property
    def has_scale_plane(self) -> bool:
        return self.has_blocks and self.in_planes

    @cached_property
    def stored_as_gguf(self) -> bool:
        return self.has_blocks and not self.in_planes

    @cached_property
    def shifted(self) -> bool:
        return bool(self.scheme and self.scheme.row_sums)

    @cached_property
    def has_alpha(self) -> bool:
        return bool(self.scheme and self.scheme.alpha)

    @cached_property
    def multipliable(self) -> bool:
        return bool(self.scheme and self.scheme.multipliable)

    @cached_property
    def producible(self) -> bool:
        return bool(self.scheme and self.scheme.producible)

    @cached_property
    def needs_importance(self) -> bool:
        return bool(self.scheme and self.scheme.needs_importance)

    @cached_property
    def is_float(self) -> bool:
        return self.name in _FLOATS

    def __str__(self) -> str:
        return self.name


_FLOATS: dict[str, Any] = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8_e3m4": ml_dtypes.float8_e3m4,
    "f8_e4m3": ml_dtypes.float8_e4m3,
    "f8_e4m3b11fnuz": ml_dtypes.float8_e4m3b11fnuz,
    "f8_e4m3fn": ml_dtypes.float8_e4m3fn,
    "f8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "f8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "f8_e8m0fnu": ml_dtypes.float8_e8m0fnu,
}
_OTHER_PLAIN: dict[str, Any] = {
    "bool": np.bool_,
    **{f"{kind}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "c128": np.complex128,
    "c64": np.complex64,
    # numpy lacks these two of torch's, so they are viewed as records.
    "c32": [("real", np.float16), ("imag", np.float16)],
    "f4_e2m1fn_x2": [("pair", np.uint8)],
}
_SCALE_PLANES = Scheme(in_planes=True, multipliable=True, producible=True)
_INTGEMM = replace(_SCALE_PLANES, one_multiplier=True)
_SHIFTED = replace(_INTGEMM, row_sums=True)
_CARRIED = Scheme()
_MULTIPLIED = Scheme(multipliable=True)
_PRODUCED = replace(_MULTIPLIED, producible=True)
_COARSE_GRID = replace(_PRODUCED, needs_importance=True)
# name: (scheme, elements of a block, bytes of a block)
_GGUF_BLOCKS = {
    "q1_0": (_CARRIED, 128, 18),
    "q2_0": (_CARRIED, 64, 18),
    "q4_1": (_PRODUCED, 32, 20),
    "q5_0": (_PRODUCED, 32, 22),
    "q5_1": (_PRODUCED, 32, 24),
    "q2_K": (_PRODUCED, 256, 84),
    "q3_K": (_PRODUCED, 256, 110),
    "q4_K": (_PRODUCED, 256, 144),
    "q5_K": (_PRODUCED, 256, 176),
    "q6_K": (_PRODUCED, 256, 210),
    "q8_K": (_CARRIED, 256, 292),
    "iq1_s": (_CARRIED, 256, 50),
    "iq1_m": (_CARRIED, 256, 56),
    "iq2_xxs": (_COARSE_GRID, 256, 66),
    "iq2_xs": (_COARSE_GRID, 256, 74),
    "iq2_s": (_COARSE_GRID, 256, 82),
    "iq3_xxs": (_COARSE_GRID, 256, 98),
    "iq3_s": (_PRODUCED, 256, 110),
    "iq4_nl": (_PRODUCED, 32, 18),
    "iq4_xs": (_PRODUCED, 256, 136),
    "tq1_0": (_CARRIED, 256, 54),
    "tq2_0": (_CARRIED, 256, 66),
    "mxfp4": (_MULTIPLIED, 32, 17),
    "nvfp4": (_CARRIED, 64, 36),
}
# Byte strings, text, dates and durations: a family of types each, named as numpy names them.
_PARAMETRIC_KINDS = "SUMm"
_PARAMETRIC_NAME = re.compile(r"[SU][1-9][0-9]{0,6}|[Mm]8(\[([1-9][0-9]{0,8})?[A-Za-z]{1,2}\])?")
_MAX_ELEMENT_BYTES = 1 << 20


def _plain(name: str, scalar: Any) -> DType:
    array_dtype = np.dtype(scalar)
    return DType(name, None, array_dtype, 1, array_dtype.itemsize)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(_plain(name, scalar) for name, scalar in (_FLOATS | _OTHER_PLAIN).items()),
        DType("q8_0", _SCALE_PLANES, np.dtype(np.int8), 32, 34),
        DType("q4_0", _SCALE_PLANES, np.dtype(np.uint8), 32, 18),
        DType("intgemm16", _INTGEMM, np.dtype(np.int16), 1, 2),
        DType("intgemm8", _INTGEMM, np.dtype(np.int8), 1, 1),
        DType("intgemm8shifted", _SHIFTED, np.dtype(np.int8), 1, 1),
        DType("intgemm8shiftedAlpha", replace(_SHIFTED, alpha=True), np.dtype(np.int8), 1, 1),
        *(
            DType(name, scheme, np.dtype(np.uint8), elements, size)
            for name, (scheme, elements, size) in _GGUF_BLOCKS.items()
        ),
    )
}
F32, F16, BF16, U8, Q8_0, Q4_0 = (
    DTYPES[name] for name in ("f32", "f16", "bf16", "u8", "q8_0", "q4_0")
)
_BY_ARRAY_DTYPE = {dtype.array_dtype: dtype for dtype in DTYPES.values() if dtype.is_plain}


def dtype_of(array_dtype: np.dtype[Any]) -> DType | None:
    """Return the type that holds these numpy elements, in either byte order, if one does."""
    if not array_dtype.isnative:
        array_dtype = array_dtype.newbyteorder("=")
    if array_dtype.kind in _PARAMETRIC_KINDS:
        name = array_dtype.str[1:]
        fits = _PARAMETRIC_NAME.fullmatch(name) and array_dtype.itemsize <= _MAX_ELEMENT_BYTES
        return _plain(name, array_dtype) if fits else None
    return _BY_ARRAY_DTYPE.get(array_dtype)


def dtype_named(name: str) -> DType | None:
    """Return the type that a file calls `name`, if this release knows it."""
    if name in DTYPES:
        return DTYPES[name]
    # The pattern keeps a file's text away from numpy's much larger dtype grammar.
    if not _PARAMETRIC_NAME.fullmatch(name):
        return None
    try:
        dtype = dtype_of(np.dtype(name))
    except (TypeError, ValueError):
        return None
    return dtype if dtype and dtype.name == name else None
