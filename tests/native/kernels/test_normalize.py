import numpy as np
import pytest

from llama_convert import native
from support.reference import assert_same_bits, unaligned

EPSILON = 1e-5


def normalized(x, weight, threads=1):
    out = unaligned(np.empty_like(x))
    native.rms_norm(unaligned(x), unaligned(weight), EPSILON, out, threads)
    return out


@pytest.mark.parametrize("width", [1, 15, 16, 577, 8192])
def test_a_row_is_right_and_has_the_same_bits_in_any_batch(width):
    random = np.random.default_rng(0)
    magnitudes = np.geomspace(1e-6, 1e6, 21, dtype=np.float32)[:, None]
    x = random.standard_normal((21, width), np.float32) * magnitudes
    weight = random.standard_normal(width, np.float32)
    result = normalized(x, weight)
    mean_square = np.square(x, dtype=np.float64).mean(axis=1, keepdims=True)
    np.testing.assert_allclose(result, weight * x / np.sqrt(mean_square + EPSILON), rtol=2e-6)
    assert_same_bits(normalized(x, weight, threads=3), result)
    assert_same_bits(normalized(x[7], weight), result[7])


def test_zeros_nan_and_no_rows():
    x, weight = np.float32([[0, 0], [1, np.nan]]), np.ones(2, np.float32)
    np.testing.assert_array_equal(normalized(x, weight), [[0, 0], [np.nan, np.nan]])
    assert normalized(x[:0], weight).shape == (0, 2)
