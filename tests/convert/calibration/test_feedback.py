"""The algebra of error feedback, against plain numpy."""

import gc

import numpy as np
import pytest

from llama_convert.convert.calibration.gptq import factorize, method_for, nesting_of, round_rows
from llama_convert.convert.calibration.hessians import Algebra, Hessian
from llama_convert.format.dtypes import DTYPES, Q4_0
from llama_convert.loader.packed import dequantize_blocks
from support.block_types import PRODUCED

WIDTH = 768  # more than one strip and one panel


def inputs(tokens, seed=0):
    """Correlated, as activations are."""
    mixing = np.random.default_rng(9).standard_normal((WIDTH, WIDTH)) / np.arange(8, WIDTH + 8)
    return np.float32(np.random.default_rng(seed).standard_normal((tokens, WIDTH)) @ mixing.T)


def moments_of(rows, threads=1, sinks=(), is_inner=False):
    moments = Hessian(WIDTH, Algebra(), threads, is_inner=is_inner)
    for part in np.array_split(np.arange(len(rows)), 5):
        moments.add(rows[part], np.isin(part, sinks))
    return moments


def feedback(found, *dtypes):
    return method_for(found, nesting_of(dtypes), Algebra(), 1)


@pytest.fixture(scope="module")
def guide():
    return moments_of(inputs(3000)).statistics()


@pytest.mark.parametrize(("is_inner", "cuts"), [(False, []), (True, [512])])
def test_moments_sum_the_tokens_at_bounded_lengths(is_inner, cuts):
    rows, lengths = inputs(2500), np.resize([1, 1, 1, 2, 1000], (2500, 1))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    given = np.concatenate([rows * lengths, 0 * rows[:1]], dtype=np.float32)
    found = moments_of(given, 2, is_inner=is_inner).matrices()
    units = rows * np.minimum(lengths, 3) ** 0.75
    scale = np.square(units).sum() / sum(matrix.trace() for matrix in found)
    for matrix, section in zip(found, np.hsplit(units, cuts), strict=True):
        np.testing.assert_allclose(matrix * scale, section.T @ section, atol=0.02)


def test_each_section_is_rounded_and_judged_by_its_own_moments_and_sinks():
    guide = moments_of(inputs(3000), sinks=[0], is_inner=True).statistics()
    weights = np.random.default_rng(1).standard_normal((8, WIDTH), "f")
    blocks, loss = [], 0
    for moments, columns in zip(guide.moments, np.s_[:512, 512:], strict=True):
        factor = factorize(moments, guide.sinks[:, columns], (32, 1), Algebra(), 1)
        blocks.append(round_rows(weights[:, columns], [factor], Q4_0))
        loss += np.trace(weights[:, columns] @ moments @ weights[:, columns].T)
    assert np.array_equal(round_rows(weights, feedback(guide, Q4_0), Q4_0), np.hstack(blocks))
    assert guide.loss(weights) == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("width", [WIDTH, 576], ids=["whole panels", "a panel across two strips"])
@pytest.mark.parametrize("sink_count", [0, 3])
def test_the_factor_multiplies_back_to_the_moments(guide, sink_count, width):
    moments = guide.moments[0][:width, :width]
    sinks = np.random.default_rng(2).standard_normal((sink_count, width), "f") / 4
    order, costs, lower, inverses = factorize(moments, sinks, (64, 1), Algebra(), 2)
    lower = np.tril(lower).astype(np.float64)
    np.testing.assert_allclose(inverses[1] @ lower[64:128, 64:128], np.eye(64), atol=1e-4)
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

    assert error(feedback(guide, dtype)) < 0.6 * error(guide.importance)


@pytest.mark.parametrize("is_inner", [False, True])
def test_attention_sinks_get_far_closer_products_at_little_cost_to_the_rest(is_inner):
    rng, rows, firsts = np.random.default_rng(3), inputs(3000), range(0, 3000, 500)
    weights = rng.standard_normal((40, WIDTH), "f")
    rows[firsts] = sink = rng.standard_normal(WIDTH)

    def errors(sinks):
        method = feedback(moments_of(rows, sinks=sinks, is_inner=is_inner).statistics(), Q4_0)
        missed = dequantize_blocks(Q4_0, round_rows(weights, method, Q4_0)) - weights
        return np.array([np.sum((missed @ x.T) ** 2) for x in (sink, inputs(500, 1))])

    of_the_sink, of_the_rest = errors(firsts) / errors(())
    assert of_the_sink < 0.1
    assert of_the_rest < 1.1


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_regression_predicts_new_tokens_and_leaves_the_sinks_alone(is_inner):
    rng, rows, unseen = np.random.default_rng(4), inputs(3000), inputs(500, 1)
    truth, hessian = (
        rng.standard_normal((8, WIDTH), "f"),
        Hessian(WIDTH, Algebra(), 1, is_inner=is_inner),
    )
    sink = rows[0].copy()
    hessian.add(rows, np.arange(len(rows)) == 0)
    found = hessian.regress(truth @ rows[1:].T @ rows[1:])
    assert np.square(unseen @ (found - truth).T).sum() < 0.4 * np.square(unseen @ truth.T).sum()
    assert np.linalg.norm(found @ sink) < 0.01 * np.linalg.norm(truth @ sink)


def test_only_a_few_of_many_sinks_are_kept():
    assert len(moments_of(inputs(3000), sinks=range(0, 3000, 3)).statistics().sinks) == WIDTH // 16


def test_rounding_leaves_no_arrays_for_the_garbage_collector(guide):
    """It runs too seldom for arrays of this size, which would pile up."""
    weights, method = np.ones((8, WIDTH), np.float32), feedback(guide, Q4_0)
    while gc.collect():  # what earlier tests left may take several rounds
        pass
    round_rows(weights, method, Q4_0)
    assert gc.collect() == 0


@pytest.mark.parametrize(
    ("tokens", "diagonal", "whole"), [(5, False, False), (40, True, False), (200, True, True)]
)
def test_few_tokens_give_the_diagonal_and_fewer_give_nothing(tokens, diagonal, whole):
    found = moments_of(inputs(tokens)).statistics()
    assert (found.importance is not None, found.moments is not None) == (diagonal, whole)


def test_inputs_that_never_vary_still_round():
    rows = np.zeros((500, WIDTH), np.float32)
    rows[:, 3] = 1
    weights = np.random.default_rng(1).standard_normal((8, WIDTH), "f")
    blocks = round_rows(weights, feedback(moments_of(rows).statistics(), Q4_0), Q4_0)
    errors = dequantize_blocks(Q4_0, blocks) - weights
    assert np.linalg.norm(errors) < 0.15 * np.linalg.norm(weights)


def test_one_factor_serves_every_type_nearly_as_well_as_its_own(guide):
    weights = np.random.default_rng(1).standard_normal((40, WIDTH), "f")
    shared = feedback(guide, *(DTYPES[name] for name in PRODUCED))
    for dtype in (Q4_0, DTYPES["q6_K"]):
        own, found = (
            guide.loss(dequantize_blocks(dtype, round_rows(weights, method, dtype)) - weights)
            for method in (feedback(guide, dtype), shared)
        )
        assert found == pytest.approx(own, rel=0.1)


def test_an_expert_with_few_tokens_gains_from_its_layers_statistics():
    weights, unseen = np.random.default_rng(1).standard_normal((40, WIDTH), "f"), inputs(500, 1)

    def error(shared):
        method = feedback(moments_of(inputs(40, 2)).statistics(shared), Q4_0)
        stored = dequantize_blocks(Q4_0, round_rows(weights, method, Q4_0))
        return np.sum(((stored - weights) @ unseen.T) ** 2)

    assert error(moments_of(inputs(3000))) < 0.7 * error(None)
