import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from llama_convert import native
from llama_convert.format.specs import LAYOUTS
from llama_convert.loader.packed import PackedTensor, matmul
from support import reference
from support.marian_files import saturating_operands
from support.reference import PACKED_DTYPES, Weights, assert_same_bits, random_weights, unaligned

KERNEL_DTYPES = ["q8_0", "q4_0", "intgemm8", "intgemm16"]  # the rest share intgemm8's kernel


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(x, weights, bias=None, **options):
    result = matmul(x, weights.packed(native.native_layout()), bias, **options)
    assert_same_bits(result, reference.matmul(x, weights, bias))
    return result


@pytest.mark.parametrize("dtype", PACKED_DTYPES)
def test_every_layout_and_batch_gives_the_reference_bits_whatever_the_padding(isa, dtype):
    for outputs, inputs in [(1, 32), (37, 96), (64, 544)]:
        inputs -= 0 if dtype.startswith("q") else 3
        weights, x, bias = (
            random_weights(dtype, outputs, inputs),
            normal(13, inputs),
            normal(outputs),
        )
        expected = reference.matmul(x, weights, bias)
        for layout in LAYOUTS:
            w = weights.packed(layout, padding=0xFF)
            for batch in (1, 2, 3, 4, 7, 8, 11, 13) if layout == native.native_layout() else (1, 5):
                assert_same_bits(matmul(x[-batch:], w, bias), expected[-batch:])


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_every_thread_count_gives_the_reference_bits(isa, dtype):
    weights, x = random_weights(dtype, 541, 1024), normal(4, 1024)
    expected = reference.matmul(x, weights)
    for layout in (native.native_layout(), "portable" if isa != "portable" else "avx2"):
        w = weights.packed(layout)
        for threads in (1, 2, 3, None):
            assert_same_bits(matmul(x, w, threads=threads), expected)
            assert_same_bits(matmul(x[0], w, threads=threads), expected[0])


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_a_batch_too_large_to_quantise_at_once(dtype):
    check(normal(430, 2048), random_weights(dtype, 5, 2048), threads=2)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_reference_is_close_to_float_arithmetic(dtype):
    weights, x = random_weights(dtype, 40, 256), normal(5, 256)
    exact = x.astype(np.float64) @ weights.dequantize().T
    assert np.linalg.norm(check(x, weights) - exact) < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_the_largest_sums_neither_saturate_nor_wrap(isa, dtype):
    inputs = 1 << 17 if dtype.startswith("intgemm") else 64
    weights = random_weights(dtype, 3, inputs)
    limit = {"q4_0": 8, "intgemm16": 32768}.get(dtype, 128)
    weights.integers[:] = [[-limit], [limit - 1], [-1]]
    x = np.repeat(np.float32([[127], [-127]]), inputs, axis=1)
    exact = x.astype(np.float64) @ weights.dequantize().T
    np.testing.assert_allclose(check(x, weights), exact, rtol=1e-5)


@pytest.mark.parametrize("dtype", PACKED_DTYPES)
def test_extreme_activations_stay_in_their_own_rows(isa, dtype):
    x = normal(10, 64)
    x[0, 5], x[1, 63], x[2, 0], x[3, 40] = np.nan, np.inf, -np.inf, 3e38
    x[4] = 0
    x[5:8] *= np.float32([[1e-44], [1e-37], [1e-30]])
    x[8] = np.arange(64) % 32 * 4 + np.tile([0.5] * 31 + [3], 2)  # ties, under a peak of 127
    result = check(x, random_weights(dtype, 19, 64))
    assert (result[:3].view(np.uint32) == 0x7FC00000).all()
    assert not result[4].any()
    assert np.isfinite(result[4:]).all()


def test_every_f16_scale(isa):
    scales = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[:, None]
    check(
        np.ones((1, 32), np.float32), Weights("q4_0", np.ones((len(scales), 32), np.int8), scales)
    )


@pytest.mark.parametrize("dtype", ["intgemm8", "intgemm8shifted"])
def test_products_that_saturate_in_intgemm_are_exact(isa, dtype):
    a, b = saturating_operands()
    weights = Weights(dtype, b.T, multiplier=1.0)
    for layout in LAYOUTS:
        result = matmul(a, weights.packed(layout))
        np.testing.assert_array_equal(result, a.astype(int) @ b.astype(int))
    if dtype == "intgemm8shifted":
        np.testing.assert_array_equal(weights.packed("avx2").row_sums[:8], b.sum(0))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_nothing_needs_alignment(isa, dtype):
    weights, x, bias = random_weights(dtype, 21, 64), normal(3, 64), normal(21)
    w = weights.packed(native.native_layout())
    w = PackedTensor(w._spec, w.layout, unaligned(w._buffer), 0, weights.multiplier)
    result = matmul(unaligned(x), w, unaligned(bias), out=unaligned(normal(3, 21)))
    assert_same_bits(result, reference.matmul(x, weights, bias))


@pytest.fixture
def w():
    return random_weights("q8_0", 32, 32).packed("avx2")


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3), (1, 2, 3)])
def test_x_of_any_rank(w, leading):
    x = normal(*leading, 32)
    assert_same_bits(matmul(x, w), matmul(x.reshape(-1, 32), w).reshape(*leading, 32))


def test_x_and_bias_of_any_real_type_and_order(w):
    x = np.round(normal(3, 32) * 9)
    expected = matmul(x, w, x[0])
    types = np.float64, np.float16, ml_dtypes.bfloat16, np.int32, ">f4"
    for other in (*map(x.astype, types), np.asfortranarray(x), x.repeat(2, 1)[:, ::2], x.tolist()):
        assert_same_bits(matmul(other, w, other[0]), expected)
    assert_same_bits(matmul(x, w, x[:1]), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_plain_weights_that_numpy_multiplies(dtype):
    x, w, bias = normal(2, 3, 10), normal(7, 10).astype(dtype), normal(7)
    product = x @ w.astype(np.float32).T
    out = np.empty_like(product)
    assert matmul(x, w, bias, out=out) is out
    assert_same_bits(out, product + bias)
    assert_same_bits(matmul(x, w), product)


def test_out_is_filled_without_allocating_an_array(w):
    x, out = normal(2000, 32), np.empty((2000, 32), np.float32)
    tracemalloc.start()
    try:
        assert matmul(x, w, out=out) is out
        assert tracemalloc.get_traced_memory()[1] < out.nbytes / 10
    finally:
        tracemalloc.stop()
    assert_same_bits(out, matmul(x, w))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: matmul(x[:, :31], w), r"x has shape \(2, 31\)"),
        (lambda x, w: matmul(x[0, 0], w), r"x has shape \(\)"),
        (lambda x, w: matmul(x * 1j, w), "x must hold real numbers"),
        (lambda x, w: matmul(x, x[0]), "w must be a matrix"),
        (lambda x, w: matmul(w, x), "call dequantize"),
        (lambda x, w: matmul(x, w, x), r"bias has shape \(2, 32\)"),
        (lambda x, w: matmul(x, w, threads=0), "at least 1"),
        (lambda x, w: matmul(x, w, out=x), "overlaps"),
        (lambda x, w: matmul(x[0], w, x[1], out=x[1]), "overlaps"),
        (lambda x, w: matmul(x, w, out=np.empty((2, 32))), "float32 array"),
        (lambda x, w: matmul(x, w, out=normal(64)), r"shape \(2, 32\)"),
        (lambda x, w: matmul(x, w, out=normal(32, 2).T), "C-contiguous"),
        (lambda x, w: matmul(x[0], w, out=np.frombuffer(bytes(128), np.float32)), "writable"),
    ],
)
def test_bad_arguments_are_named(w, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(normal(2, 32), w)
