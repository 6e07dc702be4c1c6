"""Casts against numpy and ml_dtypes, and quantisers against gguf and intgemm."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from llama_convert import native
from support import reference
from support.marian_files import sample_integers, sample_weights
from support.reference import assert_same_bits, unaligned

BF16 = ml_dtypes.bfloat16
FLOATS = [np.float32, np.float16, BF16]
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


def telling_values(dtype):
    """Return every 16-bit float, or the float32s on and beside each tie between two of those."""
    patterns = np.arange(1 << 16, dtype=np.uint32)
    if dtype != np.float32:
        return patterns.astype(np.uint16).view(dtype)
    halves = patterns.astype(np.uint16).view(np.float16)
    subnormal_ties = ((np.arange(1024) + 0.5) * 2.0**-24).astype(np.float32).view(np.uint32)
    with np.errstate(invalid="ignore"):
        f16_ties = halves.astype(np.float32).view(np.uint32) | 0x1000
    ties = np.concatenate(
        [patterns << 16 | 0x8000, f16_ties, subnormal_ties, np.uint32([1, 0x7F800000])]
    )
    return np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)


def cast(values, dtype):
    out = unaligned(np.empty(values.shape, dtype))
    return native.cast(unaligned(values), out), out


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, repeat=2)))
def test_casts_round_to_nearest_even_and_keep_nan(isa, source, target):
    values = telling_values(source)[1:]
    with np.errstate(all="ignore"):
        expected = values.astype(np.float32).astype(target)
        fits, result = cast(values, target)
        nan = np.isnan(values)
        assert_same_bits(result[~nan], expected[~nan])
        assert np.isnan(result[nan]).all()
        overflows = np.isfinite(values) & np.isinf(expected)
    assert fits == (not overflows.any())
    assert cast(values[~overflows], target)[0]
    with native.using_isa("portable"):
        assert_same_bits(result[nan], cast(values[nan], target)[1])


@pytest.mark.parametrize(("target", "least"), [(np.float16, 65520), (BF16, 2.0**128 - 2.0**119)])
def test_one_overflow_is_noticed_anywhere(isa, target, least):
    for position in (0, 1500, 2050):
        values = np.zeros(2051, np.float32)
        values[position] = -least
        assert not cast(values, target)[0]
        assert cast(np.nextafter(values, np.float32(0)), target)[0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_max_abs(isa, dtype):
    values = np.ones(2051, dtype)
    assert native.max_abs(values[:0]) == 0
    for position, value in [(2050, -3), (1030, 5), (7, -math.inf)]:
        values[position] = value
        assert native.max_abs(values) == abs(value)
    values[0] = math.nan
    assert math.isnan(native.max_abs(values))


def telling_blocks():
    rng = np.random.default_rng(0)
    ordinary = rng.standard_normal((301, 32)) * 10.0 ** rng.uniform(-9, 4, (301, 1))
    tiny = rng.standard_normal((200, 32)) * 10.0 ** rng.uniform(-46, -34, (200, 1))
    tiny[:, 3] = 0
    equal_peaks = rng.integers(-3, 4, (50, 32))
    q8_ties = np.c_[rng.integers(-127, 127, (50, 31)) + 0.5, np.full(50, 127)]
    q4_ties = np.c_[rng.integers(-8, 8, (50, 31)) + 0.5, np.full(50, -8)]
    ties = np.concatenate([q8_ties, q4_ties]).astype(np.float32)
    below_ties = np.c_[np.nextafter(ties[:, :31], np.float32(0)), ties[:, 31]]
    zeros = [[0.0] * 32, [-0.0] * 32, [0.0, -0.0] * 16, [-0.0, 0.0] * 16]
    one_sign = np.abs(ordinary[:20]), -np.abs(ordinary[:20])
    parts = [ordinary, tiny, equal_peaks, ties, below_ties, zeros, *one_sign]
    return np.concatenate(parts).astype(np.float32)


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("dtype", BLOCK_BYTES)
def test_blocks_are_ggufs(isa, dtype, source):
    gguf = pytest.importorskip("gguf")
    gguf_type = gguf.GGMLQuantizationType[dtype.upper()]
    values = telling_blocks().astype(source)
    with np.errstate(all="ignore"):
        expected = gguf.quants.quantize(values.astype(np.float32), gguf_type)
        # Where the scale has no inverse gguf casts infinity to bytes, and x86 makes zeros of it.
        scales = np.abs(values.astype(np.float32)).max(axis=1) / (127 if dtype == "q8_0" else 8)
        expected[(scales != 0) & np.isinf(1 / scales), 2:] = 0
    blocks = np.empty_like(expected)
    assert native.quantize_blocks(dtype, unaligned(values), blocks) == native.OK
    assert_same_bits(blocks, expected)
    restored = np.empty(values.shape, np.float32)
    native.dequantize_blocks(dtype, blocks, restored)
    assert_same_bits(restored, gguf.quants.dequantize(blocks, gguf_type))


@pytest.mark.parametrize(("dtype", "steps"), [("q8_0", 127), ("q4_0", 8)])
def test_what_blocks_cannot_hold_is_reported(isa, dtype, steps):
    blocks = np.empty((41, BLOCK_BYTES[dtype]), np.uint8)
    cases = [
        *((value, native.NOT_FINITE) for value in (math.nan, math.inf)),
        (65520 * steps, native.SCALE_OVERFLOW),
        (65519 * steps, native.OK),
    ]
    for (value, status), sign, position in itertools.product(cases, (1, -1), (0, 600, -1)):
        values = np.ones(41 * 32, np.float32)
        values[position] = math.copysign(value, sign)
        assert native.quantize_blocks(dtype, values, blocks) == status


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", [np.int8, np.int16])
def test_integers_round_half_to_even_and_clamp(isa, source, target):
    values = telling_values(np.float16 if source == np.float16 else BF16)[1:].astype(source)
    out = np.empty(values.shape, target)
    for multiplier in (1.0, 93.7):
        native.quantize_integers(unaligned(values), multiplier, out)
        assert_same_bits(out, reference.quantize_integers(values, multiplier, target))


def test_integers_are_intgemms(isa):
    names = ["encoder_l1_ffn_W1", "encoder_l1_ffn_W2"]
    for model, name, bits in itertools.product(["model", "edges"], names, [8, 16]):
        expected, multiplier = sample_integers(name, bits, model=model)
        out = np.empty_like(expected)
        values = np.ascontiguousarray(sample_weights(name, model).T)
        native.quantize_integers(values, multiplier, out)
        assert_same_bits(out, expected)
