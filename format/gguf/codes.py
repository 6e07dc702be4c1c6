"""The numbers by which GGUF and its forerunners name types. Reading needs no gguf package."""

from ..dtypes import DTYPES, DType
from ..errors import UPGRADE
from ..inputs import InputFile

MAGIC = b"GGUF"
ALIGNMENT_KEY = "general.alignment"
DEFAULT_ALIGNMENT = 32
# The asset that holds what JSON metadata cannot: each key's exact type, and each tensor's first.
TYPES_ASSET = "gguf_types.json"

STRING, ARRAY = 8, 9
# code: (name, struct's letter)
NUMBERS = {
    0: ("u8", "B"),
    1: ("i8", "b"),
    2: ("u16", "H"),
    3: ("i16", "h"),
    4: ("u32", "I"),
    5: ("i32", "i"),
    6: ("f32", "f"),
    7: ("bool", "?"),
    10: ("u64", "Q"),
    11: ("i64", "q"),
    12: ("f64", "d"),
}
# "u32", "string", "f32[]" and the like; an array of arrays lists the type of each.
ValueType = str | list["ValueType"]

_TENSOR_TYPE_NAMES = {
    0: "f32",
    1: "f16",
    2: "q4_0",
    3: "q4_1",
    6: "q5_0",
    7: "q5_1",
    8: "q8_0",
    10: "q2_K",
    11: "q3_K",
    12: "q4_K",
    13: "q5_K",
    14: "q6_K",
    15: "q8_K",
    16: "iq2_xxs",
    17: "iq2_xs",
    18: "iq3_xxs",
    19: "iq1_s",
    20: "iq4_nl",
    21: "iq3_s",
    22: "iq2_s",
    23: "iq4_xs",
    24: "i8",
    25: "i16",
    26: "i32",
    27: "i64",
    28: "f64",
    29: "iq1_m",
    30: "bf16",
    34: "tq1_0",
    35: "tq2_0",
    39: "mxfp4",
    40: "nvfp4",
    41: "q1_0",
    42: "q2_0",
    43: "f8_e4m3fn",
}
TENSOR_TYPES = {code: DTYPES[name] for code, name in _TENSOR_TYPE_NAMES.items()}
_NOT_FOR_FILES = {
    4: "q4_2",
    5: "q4_3",
    9: "q8_1",
    31: "q4_0_4_4",
    32: "q4_0_4_8",
    33: "q4_0_8_8",
    36: "iq4_nl_4_4",
    37: "iq4_nl_4_8",
    38: "iq4_nl_8_8",
}


def tensor_type(code: int, name: str, file: InputFile) -> DType:
    if code in _NOT_FOR_FILES:
        raise file.error(
            f"tensor '{name}' is {_NOT_FOR_FILES[code]}, which llama.cpp has withdrawn from "
            "model files; start from another release of the model"
        )
    if code not in TENSOR_TYPES:
        raise file.error(
            f"tensor '{name}' has the unknown type {code}; unless the file is damaged or from a "
            f"fork of llama.cpp, {UPGRADE}"
        )
    return TENSOR_TYPES[code]
