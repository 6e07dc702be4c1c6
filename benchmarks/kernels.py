"""Each ISA that this CPU has, beside the one below it, on one thread. None is for the manual."""

import functools
import itertools

import ml_dtypes
import numpy as np

from llama_convert import native
from llama_convert.format.dtypes import DTYPES
from llama_convert.loader.packed import matmul

from .harness import Result, interleave, timed
from .packed import activations, matrices

SIDE = 2048
DTYPE_NAMES = ("q8_0", "q4_0", "q4_K", "q6_K", "iq4_xs", "intgemm8", "intgemm16")


def product(dtype, rows):
    return functools.partial(matmul, activations(rows, SIDE), *matrices(dtype, SIDE), threads=1)


def quantizer(dtype):
    values = activations(SIDE, SIDE).astype(ml_dtypes.bfloat16)
    blocks = np.empty((values.size // 32, DTYPES[dtype].block_bytes), np.uint8)
    return functools.partial(native.quantize_blocks, dtype, values, blocks)


def on_isa(isa, prepare):
    with native.using_isa(isa):
        contender = timed(prepare(), calls=2)

    def switched():
        with native.using_isa(isa):
            return contender()

    return switched


def compare(work, prepare, billions, unit):
    isas = native.supported_isas()
    times = interleave({isa: on_isa(isa, prepare) for isa in isas}, 9)
    for below, isa in itertools.pairwise(isas):
        yield Result(f"{work}, {isa}", below, billions / times[isa], billions / times[below], unit)


def run():
    weights = SIDE * SIDE / 1e9
    for dtype, rows in itertools.product(DTYPE_NAMES, (1, 48)):
        work = f"matmul {dtype}, batch {rows}"
        yield from compare(
            work, functools.partial(product, dtype, rows), 2 * rows * weights, "GOP/s"
        )
    for dtype in ("q8_0", "q4_0"):
        yield from compare(
            f"bf16 to {dtype}", functools.partial(quantizer, dtype), weights, "G weights/s"
        )
