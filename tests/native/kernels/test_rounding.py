"""The quantisers that search for their scales, with and without error feedback."""

import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from llama_convert import native
from llama_convert.format.dtypes import BF16, DTYPES
from llama_convert.loader.packed import dequantize_blocks
from llama_convert.native.rounding import group_size, round_blocks, round_with_feedback, run_length
from support.block_types import PRODUCED
from support.gguf_blocks import GRID_DTYPES, Blocks, grid_of

SCALAR_DTYPES = [name for name in PRODUCED if name not in GRID_DTYPES]
each_type = pytest.mark.parametrize("dtype", SCALAR_DTYPES + GRID_DTYPES)
each_grid = pytest.mark.parametrize("dtype", GRID_DTYPES)
ROWS, COLUMNS = 21, 512  # the rows fill no ISA's lanes evenly


def bell(*shape, seed=0):
    """Normal variates go through libm, so they could differ between platforms."""
    draws = np.random.default_rng(seed).integers(-1000, 1001, (4, *shape))
    return np.float32(draws.sum(0) / 32768)


def empty_blocks(dtype, rows, columns):
    geometry = DTYPES[dtype]
    return np.zeros((rows, columns // geometry.block_elements * geometry.block_bytes), np.uint8)


def rounded(dtype, weights, importance=None):
    blocks = empty_blocks(dtype, *weights.shape)
    assert round_blocks(dtype, weights, blocks, importance) == native.OK
    return blocks


def errors(dtype, weights, importance=None):
    return dequantize_blocks(DTYPES[dtype], rounded(dtype, weights, importance)) - weights


def uneven_importance():
    return np.float32(np.where(np.arange(COLUMNS) % 8, 0.1, 7))


def backwards(dtype):
    """Return an order that takes a block's last run first."""
    return np.arange(DTYPES[dtype].block_elements).reshape(-1, run_length(dtype))[::-1].ravel()


def with_feedback(dtype, columns, order=None):
    width = len(columns)
    blocks = empty_blocks(dtype, columns.shape[1], width)
    order = backwards(dtype) if order is None else order
    costs, feedback = 1 + np.abs(bell(width)), bell(width, width, seed=1)
    return round_with_feedback(dtype, columns, order, costs, feedback, blocks), blocks


def every_way(dtype):
    weights = bell(ROWS, COLUMNS)
    weights[0], weights[1], weights[2, ::40], weights[3] = 0, 0.25, 3, np.abs(weights[3])
    columns = np.ascontiguousarray(weights[:, : DTYPES[dtype].block_elements].T)
    parts = rounded(dtype, weights), rounded(dtype, weights, uneven_importance())
    return b"".join(part.tobytes() for part in (*parts, with_feedback(dtype, columns)[1]))


@each_type
def test_every_isa_gives_the_same_bytes(isa, dtype):
    found = every_way(dtype)
    with native.using_isa("portable"):
        assert found == every_way(dtype)


@pytest.mark.parametrize(
    ("dtypes", "expected"), [(SCALAR_DTYPES, "2745d0f03567b6f6"), (GRID_DTYPES, "43dfd7cf0a2e8711")]
)
def test_every_platform_gives_the_same_bytes(dtypes, expected):
    """Change the digest only along with the search."""
    digest = hashlib.sha256(b"".join(map(every_way, dtypes))).hexdigest()
    assert digest[:16] == expected


@each_type
def test_a_row_does_not_depend_on_its_neighbours(isa, dtype):
    weights = bell(ROWS, COLUMNS)
    alone = np.concatenate([rounded(dtype, row[None]) for row in weights])
    np.testing.assert_array_equal(rounded(dtype, weights), alone)


@each_type
@pytest.mark.parametrize("narrow", [np.float16, BF16.array_dtype])
def test_narrow_floats_round_as_their_values_do(dtype, narrow):
    weights = bell(ROWS, COLUMNS).astype(narrow)
    np.testing.assert_array_equal(rounded(dtype, weights), rounded(dtype, np.float32(weights)))


@each_type
def test_the_error_is_what_the_bits_allow(dtype):
    """No code of b bits gets under 2^-b on a bell curve, and a good scalar one is within twice."""
    weights, bits = bell(ROWS, COLUMNS), int(dtype.lstrip("iq")[0])
    assert np.linalg.norm(errors(dtype, weights)) < 1.5 * 2**-bits * np.linalg.norm(weights)


@each_type
def test_importance_moves_error_to_the_other_columns(dtype):
    weights, importance = bell(ROWS, COLUMNS), uneven_importance()
    plain, weighted = (errors(dtype, weights, i) ** 2 for i in (None, importance))
    assert np.sum(weighted * importance) < 0.7 * np.sum(plain * importance)


@pytest.mark.parametrize("dtype", SCALAR_DTYPES)
@given(data=st.data())
def test_any_finite_block_stays_near_its_values(dtype, data):
    values = st.floats(-1024, 1024, width=32)
    weights = data.draw(arrays(np.float32, (1, DTYPES[dtype].block_elements), elements=values))
    least_step = 2**-24 * 128 * 128  # of an f16 scale, times the largest multiple and level
    assert np.abs(errors(dtype, weights)).max() <= 0.55 * np.abs(weights).max() + least_step


@each_grid
@given(weights=arrays(np.float32, (1, 256), elements=st.floats(-1024, 1024, width=32)))
def test_a_grid_gives_any_finite_block_less_error_than_zeros_would(dtype, weights):
    least_step = 2**-24 * 31 * 15  # of an f16 scale, times the largest multiple and level
    assert np.linalg.norm(errors(dtype, weights)) <= 0.8 * np.linalg.norm(weights) + 16 * least_step


@each_grid
def test_no_point_of_the_grid_is_nearer_than_the_one_chosen(dtype):
    """The scales and the signs are taken as found."""
    weights, importance = bell(8, COLUMNS), 1 + 20 * np.abs(bell(COLUMNS, seed=2))
    levels, scales, _ = Blocks(dtype, rounded(dtype, weights, importance)).groups()
    grid = grid_of(dtype) // (2 if dtype == "iq3_xxs" else 1)
    by_point = -1, 1, grid.shape[1]
    sizes = (weights.reshape(levels.shape) / scales[..., None] * np.sign(levels)).reshape(by_point)
    costs = np.broadcast_to(importance, weights.shape).reshape(by_point)
    found = np.sum(costs * (sizes - np.abs(levels).reshape(by_point)) ** 2, (1, 2))
    least = np.sum(costs * (sizes - grid) ** 2, 2).min(1)
    step = np.diff(np.unique(grid))[0]
    assert (found - least < 0.04 * step**2 * importance.mean()).all()  # the search rounds its costs


@each_grid
def test_feedback_between_runs_lowers_the_error_of_a_product(dtype):
    shared, weights = np.float64(bell(32, 256, seed=3)), bell(ROWS, 256)
    hessian = np.einsum("ki,kj->ij", shared, shared) + 0.003 * np.eye(256)
    root = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1].T  # H = rootᵀ·root
    costs, feedback = root.diagonal() ** 2, np.linalg.inv(root / root.diagonal()[:, None])
    columns, blocks = weights.T.copy(), empty_blocks(dtype, ROWS, 256)
    status = round_with_feedback(dtype, columns, np.arange(256), costs, feedback, blocks)
    with_it, without = columns.T - weights, errors(dtype, weights, np.float32(hessian.diagonal()))
    assert status == native.OK
    assert np.vdot(with_it @ hessian, with_it) < 0.5 * np.vdot(without @ hessian, without)


@each_type
def test_zeros_stay_zeros(dtype):
    assert not errors(dtype, np.zeros((3, COLUMNS), np.float32)).any()


@each_type
def test_feedback_reports_the_values_that_the_blocks_hold(isa, dtype):
    columns = bell(DTYPES[dtype].block_elements, ROWS)
    status, blocks = with_feedback(dtype, columns)
    assert status == native.OK
    np.testing.assert_array_equal(
        dequantize_blocks(DTYPES[dtype], blocks), columns[backwards(dtype)].T
    )


@each_type
@pytest.mark.parametrize(
    ("value", "status"),
    [(v, native.NOT_FINITE) for v in (np.nan, np.inf, -np.inf)]
    + [(v, native.SCALE_OVERFLOW) for v in (9e8, -9e8, 3e38)],
)
def test_what_no_block_can_hold_is_reported(isa, dtype, value, status):
    weights = bell(ROWS, DTYPES[dtype].block_elements)
    weights[-1, -1] = value
    assert round_blocks(dtype, weights, empty_blocks(dtype, *weights.shape)) == status
    assert with_feedback(dtype, np.ascontiguousarray(weights.T))[0] == status


def test_buffers_that_do_not_match_are_refused():
    weights, blocks = bell(2, 256), empty_blocks("q4_K", 2, 256)
    with pytest.raises(ValueError, match="cannot be produced"):
        round_blocks("mxfp4", weights, blocks)
    with pytest.raises(ValueError, match="differ in number"):
        round_blocks("q4_K", weights, blocks[:1])
    with pytest.raises(ValueError, match="not one row of whole blocks"):
        round_blocks("q4_K", weights, blocks, np.ones(100, np.float32))
    with pytest.raises(ValueError, match="overlaps"):
        round_blocks("q4_K", weights, weights.view(np.uint8).ravel()[: blocks.size])
    for order in (np.zeros(256, int), np.roll(np.arange(256), group_size("q4_K") // 2)):
        with pytest.raises(ValueError, match="splits a group or repeats"):
            with_feedback("q4_K", bell(256, 2), order)
    with pytest.raises(ValueError, match="changes a run"):
        with_feedback("iq2_xs", bell(256, 2), np.arange(256)[::-1])
