"""The golden files of format version 1, and the formulas that their values come from.

Neither the files nor the formulas may ever change. Every value is one that its type holds
exactly, so the right answer does not depend on how a quantiser rounds.
"""

import lzma
import math
from pathlib import Path

import ml_dtypes
import numpy as np

from support.spec_reader import INTGEMM, OPAQUE_BLOCKS, TILINGS

FOLDER = Path(__file__).resolve().parents[1] / "compatibility" / "v1"
LAYOUTS = tuple(TILINGS)
SMALL_FILES = ("plain", *(f"packed-{name}" for name in LAYOUTS), "experts", "opaque")
SMALL_FILES += ("variant", "state")
FILES = (*SMALL_FILES, "pieces")

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
NUMPY_TYPES = {
    "bool": np.bool_,
    **{f"{kind}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": f"f{size}" for size in (2, 4, 8)},
    "bf16": ml_dtypes.bfloat16,
    **{f"f8_{name}": getattr(ml_dtypes, f"float8_{name}") for name in _FLOAT8},
    "f4_e2m1fn_x2": [("pair", "u1")],
    "c32": [("real", "f2"), ("imag", "f2")],
    "c64": "c8",
    "c128": "c16",
    **{name: name for name in ("S3", "U2", "M8[ns]", "m8[10s]")},
}
METADATA = {"title": "größe ✓", "steps": [1, 2.5, None, True], "best": math.inf}
ASSETS = {"config.json": b'{"model_type": "gpt2"}', "extra/bytes": bytes(range(256)), "blank": b""}
ALPHA = 12.5
MULTIPLIERS = {name: 1024.0 if name == "intgemm16" else 64.0 for name in INTGEMM}


def read(name):
    if name == "pieces":  # a piece is 1 MiB, but these repeat themselves
        return lzma.decompress((FOLDER / "pieces.bin.xz").read_bytes())
    return (FOLDER / f"{name}.bin").read_bytes()


def ramp(shape, modulus, salt=0):
    """Integers from 0 to modulus - 1, in an order that shows a misplaced row or run."""
    position = np.arange(math.prod(shape), dtype=np.int64).reshape(shape)
    return (position * 37 + position // 29 + salt * 11) % modulus


def weights(dtype, shape, salt=0):
    if dtype in INTGEMM:
        largest = 2000 if dtype == "intgemm16" else 127
        integers = ramp(shape, 2 * largest + 1, salt) - largest
        integers.flat[0] = largest  # which fixes the multiplier
        return (integers / MULTIPLIERS[dtype]).astype(np.float32)
    blocks = math.prod(shape) // 32
    count, lowest = {"q8_0": (255, -127), "q4_0": (16, -8)}[dtype]
    integers = ramp((blocks, 32), count, salt) + lowest
    integers[np.arange(blocks), np.arange(blocks) % 32] = lowest  # which fixes the block's scale
    scales = 2.0 ** -(np.arange(blocks)[:, None] % 7)
    return (integers * scales).astype(np.float32).reshape(shape)


def plain_tensors():
    tensors = {}
    for name, dtype in NUMPY_TYPES.items():
        values = np.array([[1, 2, 4], [8, 2, 1]])  # f8_e8m0fnu holds only powers of two
        if name == "bool":
            values = values - 1
        tensors[name] = values.astype(dtype)
    tensors["c32"]["imag"] = -0.5
    tensors["c64"].imag = tensors["c128"].imag = -0.5
    return tensors | {
        "scalar": np.array(-2.5),
        "empty": np.zeros((3, 0, 2), np.int16),
        "rank 16 ✓": np.arange(4, dtype=np.uint8).reshape(2, *[1] * 14, 2),
        "alias": tensors["f32"],
    }


TRANSPOSED = "h.0.mlp.c_fc.weight"
PACKED_TYPES = {
    **{name: name for name in ("q8_0", "q4_0", *INTGEMM)},
    "alias": "q8_0",
    TRANSPOSED: "q8_0",
    "slabs": "q4_0",
}


def packed_tensors():
    """Return them as (…, outputs, inputs). No tensor fills its last group of rows."""
    tensors = {name: weights(name, (20, 96)) for name in ("q8_0", "q4_0")}
    tensors |= {name: weights(name, (20, 70), salt) for salt, name in enumerate(INTGEMM)}
    return tensors | {
        "alias": tensors["q8_0"],
        TRANSPOSED: weights("q8_0", (5, 64), salt=1),
        "slabs": weights("q4_0", (2, 3, 32), salt=2),
        "norm": ramp((7,), 100).astype(np.float32),
    }


def expert_tensors():
    """Layer 0 has a tensor for each expert, and layer 1 has stacks. Matrices are q8_0."""
    tensors = {}
    for expert in range(2):
        prefix = f"layers.0.experts.{expert}"
        tensors[f"{prefix}.up.weight"] = weights("q8_0", (20, 32), expert)
        tensors[f"{prefix}.up.bias"] = ramp((20,), 100, expert).astype(np.float32)
    return tensors | {
        "layers.1.experts.up_proj": weights("q8_0", (3, 20, 32), salt=5),
        "layers.1.experts.up_proj_bias": ramp((3, 20), 100, salt=6).astype(np.float32),
        "layers.1.gate.weight": ramp((3, 32), 100, salt=7).astype(np.float32),
    }


def opaque_blocks():
    """Two rows of one block each, as bytes."""
    return {
        name: ramp((2, size), 251, salt).astype(np.uint8)
        for salt, (name, (_, size)) in enumerate(sorted(OPAQUE_BLOCKS.items()))
    }


def piece_tensors():
    """Each has more than one piece in a slab. The matrices are q4_0 and intgemm8shifted."""
    return {
        "plain": np.resize(ramp((1001,), 1000).astype(np.float32), 300_000),
        "q4_0": np.resize(weights("q4_0", (7, 1056)), (2, 2000, 1056)),
        "intgemm8shifted": np.resize(weights("intgemm8shifted", (7, 1000)), (1030, 1000)),
    }


def state_arrays():
    return {"keys": ramp((2, 3, 4), 100).astype(np.float16), "position": np.array(3, np.int64)}
