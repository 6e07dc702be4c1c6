"""The algebra of error feedback, against plain numpy."""

import gc

import numpy as np
import pytest

from llama_convert.convert.calibration.gptq import factorize, round_rows, statistics_from
from llama_convert.convert.calibration.hessians import Hessian
from llama_convert.format.dtypes import DTYPES, Q4_0
from llama_convert.loader.packed import dequantize_blocks
from support.block_types import PRODUCED

WIDTH = 768  # more than one strip and one panel


def inputs(tokens, seed=0):
    """Correlated, as activations are."""
    mixing = np.random.default_rng(9).standard_normal((WIDTH, WIDTH)) / np.arange(8, WIDTH + 8)
    return np.float32(np.random.default_rng(seed).standard_normal((tokens, WIDTH)) @ mixing.T)


def moments_of(rows, threads=1, sinks=(), is_inner=False):
    moments = Hessian(WIDTH, threads, is_inner=is_inner)
    for part in np.array_split(np.arange(len(rows)), 5):
        moments.add(rows[part], np.isin(part, sinks))
    return moments


@pytest.fixture(scope="module")
def guide():
    return statistics_from(moments_of(inputs(3000)))


@pytest.mark.parametrize(("is_inner", "cuts"), [(False, []), (True, [512])])
def test_moments_sum_the_tokens_at_one_length(is_inner, cuts):
    rows = inputs(2500)
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    found = moments_of(np.concatenate([rows, 0 * rows[:1]]), 2, is_inner=is_inner).take_matrices()
    scale = len(rows) / sum(matrix.trace() for matrix in found)
    for matrix, section in zip(found, np.hsplit(units, cuts), strict=True):
        np.testing.assert_allclose(matrix * scale, section.T @ section, atol=0.02)


def test_each_section_is_rounded_and_judged_by_its_own_moments_and_sinks():
    guide = statistics_from(moments_of(inputs(3000), sinks=[0], is_inner=True))
    weights = np.random.default_rng(1).standard_normal((8, WIDTH), "f")
    blocks, loss = [], 0
    for moments, columns in zip(guide.moments, np.s_[:512, 512:], strict=True):
        factor = factorize(moments, Q4_0, 1, guide.sinks[:, columns])
        blocks.append(round_rows(weights[:, columns], [factor], Q4_0))
        loss += np.trace(weights[:, columns] @ moments @ weights[:, columns].T)
    assert np.array_equal(round_rows(weights, guide.method(Q4_0, 1), Q4_0), np.hstack(blocks))
    assert guide.loss(weights) == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("width", [WIDTH, 576], ids=["whole panels", "a panel across two strips"])
@pytest.mark.parametrize("sink_count", [0, 3])
def test_the_factor_multiplies_back_to_the_moments(guide, sink_count, width):
    moments = guide.moments[0][:width, :width]
    sinks = np.random.default_rng(2).standard_normal((sink_count, width), "f") / 4
    order, costs, lower = factorize(moments, Q4_0, 2, sinks)
    lower = np.tril(lower).astype(np.float64)
    for block in (slice(start, start + 32) for start in range(0, width, 32)):
        lower[block, block] = np.linalg.inv(lower[block, block])
    product = lower.T * costs @ lower
    product /= product.diagonal().mean()
    expected = (moments + sinks.T @ sinks)[np.ix_(order, order)]
    np.testing.assert_allclose(product, expected / expected.diagonal().mean(), atol=1e-3)


@pytest.mark.parametrize("dtype", [DTYPES[name] for name in PRODUCED], ids=str)
def test_feedback_brings_products_on_new_inputs_closer(guide, dtype):
    weights, unseen = np.random.default_rng(1).standard_normal((40, WIDTH), "f"), inputs(500, 1)

    def error(method):
        stored = dequantize_blocks(dtype, round_rows(weights, method, dtype))
        return np.sum(((stored - weights) @ unseen.T) ** 2)

    assert error(guide.method(dtype, 1)) < 0.6 * error(guide.importance)


@pytest.mark.parametrize("is_inner", [False, True])
def test_attention_sinks_get_far_closer_products_at_little_cost_to_the_rest(is_inner):
    rng, rows, firsts = np.random.default_rng(3), inputs(3000), range(0, 3000, 500)
    weights = rng.standard_normal((40, WIDTH), "f")
    rows[firsts] = sink = rng.standard_normal(WIDTH)

    def errors(sinks):
        method = statistics_from(moments_of(rows, sinks=sinks, is_inner=is_inner)).method(Q4_0, 1)
        missed = dequantize_blocks(Q4_0, round_rows(weights, method, Q4_0)) - weights
        return np.array([np.sum((missed @ x.T) ** 2) for x in (sink, inputs(500, 1))])

    of_the_sink, of_the_rest = errors(firsts) / errors(())
    assert of_the_sink < 0.1
    assert of_the_rest < 1.1


def test_only_a_few_of_many_sinks_are_kept():
    assert len(moments_of(inputs(3000), sinks=range(0, 3000, 3)).weighted_sinks()) == WIDTH // 16


def test_rounding_leaves_no_arrays_for_the_garbage_collector(guide):
    """It runs too seldom for arrays of this size, which would pile up."""
    weights, method = np.ones((8, WIDTH), np.float32), guide.method(Q4_0, 1)
    gc.collect()
    round_rows(weights, method, Q4_0)
    assert gc.collect() == 0


@pytest.mark.parametrize(
    ("tokens", "diagonal", "whole"), [(5, False, False), (40, True, False), (200, True, True)]
)
def test_few_tokens_give_the_diagonal_and_fewer_give_nothing(tokens, diagonal, whole):
    found = statistics_from(moments_of(inputs(tokens)))
    assert (found.importance is not None, found.moments is not None) == (diagonal, whole)


def test_inputs_that_never_vary_still_round():
    rows = np.zeros((500, WIDTH), np.float32)
    rows[:, 3] = 1
    weights = np.random.default_rng(1).standard_normal((8, WIDTH), "f")
    blocks = round_rows(weights, statistics_from(moments_of(rows)).method(Q4_0, 1), Q4_0)
    errors = dequantize_blocks(Q4_0, blocks) - weights
    assert np.linalg.norm(errors) < 0.15 * np.linalg.norm(weights)
