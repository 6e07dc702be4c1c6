"""Products of f32, f16 and bf16 matrices."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from llama_convert import native
from llama_convert.loader.packed import kernel_matrix, matmul
from support.reference import assert_same_bits, float_matmul, unaligned

HALVES = [np.float16, ml_dtypes.bfloat16]


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def unfused(x, w, bias=None, threads=1):
    out = np.empty((len(x), len(w)), np.float32)
    native.matmul(x, kernel_matrix(w), bias, out, threads)
    return out


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
def test_without_fma_every_batch_gives_the_reference_bits(isa, dtype, order):
    for outputs, inputs in [(1, 1), (7, 10), (37, 96), (270, 33)]:
        w = np.asarray(unaligned(normal(outputs, inputs, seed=2).astype(dtype)), order=order)
        x, bias = normal(13, inputs), normal(outputs)
        expected = float_matmul(x, w, bias)
        for batch in (1, 3, 4, 13):
            assert_same_bits(unfused(x[-batch:], w, bias), expected[-batch:])


@pytest.mark.parametrize("order", "CF")
def test_without_fma_every_thread_count_gives_the_reference_bits(order):
    x, w = normal(5, 1024), normal(541, 1024).astype(np.float16, order)
    expected = float_matmul(x, w)
    for threads in (2, 3):
        assert_same_bits(unfused(x, w, threads=threads), expected)
        assert_same_bits(unfused(x[:1], w, threads=threads), expected[:1])


@pytest.mark.parametrize("dtype", HALVES)
def test_matmul_takes_halves_in_any_order(isa, dtype):
    x, w, bias = normal(2, 5, 48), normal(19, 48).astype(dtype), normal(19)
    exact = x.astype(np.float64) @ w.astype(np.float64).T + bias
    for other in (w, np.asfortranarray(w), w.repeat(2, 1)[:, ::2]):
        np.testing.assert_allclose(matmul(x, other, bias), exact, atol=1e-5)
        np.testing.assert_allclose(matmul(x[0, 0], other, bias), exact[0, 0], atol=1e-5)
    assert matmul(x, w[:0]).shape == (2, 5, 0)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_not_copied(dtype, order):
    x, w = normal(512), normal(512, 512).astype(dtype, order)
    tracemalloc.start()
    try:
        matmul(x, w)
        assert tracemalloc.get_traced_memory()[1] < w.nbytes / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, *HALVES])
def test_rows_of_a_float_matrix(dtype, order):
    w, ids = normal(5, 7).astype(dtype, order), np.int64([4, 0, 2])
    out = np.empty((3, 7), np.float32)
    assert native.dequantize_rows(kernel_matrix(w), ids, out)
    assert_same_bits(out, np.ascontiguousarray(w[ids], np.float32))
