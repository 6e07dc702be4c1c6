"""The element types that a file can hold."""

import enum
import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


class Family(enum.Enum):
    PLAIN = enum.auto()  # one fixed-size value an element, row-major
    BLOCK = enum.auto()  # q8_0 and q4_0: a plane of integers and a plane of f16 scales
    INTGEMM = enum.auto()  # a plane of integers and one multiplier a tensor
    OPAQUE = enum.auto()  # GGUF's other block types, byte for byte as GGUF has them


@dataclass(frozen=True)
class DType:
    name: str
    family: Family
    array_dtype: np.dtype[Any]  # how numpy views the data plane
    block_elements: int
    block_bytes: int  # scales included

    @property
    def packed(self) -> bool:
        """Whether layouts reorder it and the kernels multiply it."""
        return self.family in (Family.BLOCK, Family.INTGEMM)

    @property
    def shifted(self) -> bool:
        return self.name.startswith("intgemm8shifted")

    @property
    def has_alpha(self) -> bool:
        return self.name == "intgemm8shiftedAlpha"

    @property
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
# name: (elements, bytes) of a block
_OPAQUE = {
    "q1_0": (128, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q2_K": (256, 84),
    "q3_K": (256, 110),
    "q4_K": (256, 144),
    "q5_K": (256, 176),
    "q6_K": (256, 210),
    "q8_K": (256, 292),
    "iq1_s": (256, 50),
    "iq1_m": (256, 56),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq2_s": (256, 82),
    "iq3_xxs": (256, 98),
    "iq3_s": (256, 110),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}
# Byte strings, text, dates and durations: a family of types each, named as numpy names them.
_PARAMETRIC_KINDS = "SUMm"
_PARAMETRIC_NAME = re.compile(r"[SU][1-9][0-9]{0,6}|[Mm]8(\[([1-9][0-9]{0,8})?[A-Za-z]{1,2}\])?")
_MAX_ELEMENT_BYTES = 1 << 20


def _plain(name: str, scalar: Any) -> DType:
    array_dtype = np.dtype(scalar)
    return DType(name, Family.PLAIN, array_dtype, 1, array_dtype.itemsize)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        *(_plain(name, scalar) for name, scalar in (_FLOATS | _OTHER_PLAIN).items()),
        DType("q8_0", Family.BLOCK, np.dtype(np.int8), 32, 34),
        DType("q4_0", Family.BLOCK, np.dtype(np.uint8), 32, 18),
        DType("intgemm16", Family.INTGEMM, np.dtype(np.int16), 1, 2),
        DType("intgemm8", Family.INTGEMM, np.dtype(np.int8), 1, 1),
        DType("intgemm8shifted", Family.INTGEMM, np.dtype(np.int8), 1, 1),
        DType("intgemm8shiftedAlpha", Family.INTGEMM, np.dtype(np.int8), 1, 1),
        *(DType(name, Family.OPAQUE, np.dtype(np.uint8), *size) for name, size in _OPAQUE.items()),
    )
}
F32, F16, BF16, U8, Q8_0, Q4_0 = (
    DTYPES[name] for name in ("f32", "f16", "bf16", "u8", "q8_0", "q4_0")
)
_BY_ARRAY_DTYPE = {
    dtype.array_dtype: dtype for dtype in DTYPES.values() if dtype.family is Family.PLAIN
}


def dtype_of(array_dtype: np.dtype[Any]) -> DType | None:
    """Give the type that holds these numpy elements, in either byte order, if one does."""
    if not array_dtype.isnative:
        array_dtype = array_dtype.newbyteorder("=")
    if array_dtype.kind in _PARAMETRIC_KINDS:
        name = array_dtype.str[1:]
        fits = _PARAMETRIC_NAME.fullmatch(name) and array_dtype.itemsize <= _MAX_ELEMENT_BYTES
        return _plain(name, array_dtype) if fits else None
    return _BY_ARRAY_DTYPE.get(array_dtype)


def dtype_named(name: str) -> DType | None:
    """Give the type that a file calls `name`, if this release knows it."""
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
