"""Products with the k-quants and GGUF's other blocks, and their tiles."""

import pickle

import numpy as np
import pytest

from llama_convert import native
from llama_convert.format.dtypes import DTYPES
from llama_convert.format.specs import LAYOUTS, round_up
from llama_convert.loader import PackedTensor, matmul
from support.gguf_blocks import (
    ACTIVATION_LIMITS,
    GGUF_DTYPES,
    GRID_DTYPES,
    HALVES_AT,
    Blocks,
    grid_of,
    random_blocks,
)
from support.reference import assert_same_bits, unaligned

each_type = pytest.mark.parametrize("dtype", GGUF_DTYPES)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(x, blocks):
    """Hold the kernels for a batch and for one row against the reference."""
    w, expected = blocks.packed(native.native_layout()), blocks.matmul(x)
    assert_same_bits(matmul(x, w), expected)
    assert_same_bits(np.stack([matmul(row, w) for row in x]), expected)
    return expected


def any_bytes(dtype, rows):
    shape = rows, DTYPES[dtype].block_bytes
    return Blocks(dtype, np.random.default_rng(2).integers(256, size=shape, dtype=np.uint8))


def test_the_formats_types_and_the_kernels_table_agree():
    listed = {
        name: (dtype.block_elements, dtype.block_bytes, dtype.has_scale_plane)
        for name, dtype in DTYPES.items()
        if dtype.has_blocks and dtype.multipliable
    }
    known = {name: (t.weights, t.size, t.scale_plane) for name, t in native.BLOCK_TYPES.items()}
    assert known == listed
    assert set(GGUF_DTYPES) == set(known) - {"q8_0", "q4_0"}


@each_type
def test_the_table_has_the_f16_fields_where_the_reference_reads_them(dtype):
    assert list(native.BLOCK_TYPES[dtype].f16_offsets) == HALVES_AT.get(dtype, [0])


@each_type
def test_the_reference_reads_blocks_as_the_gguf_package_does(dtype):
    gguf = pytest.importorskip("gguf")
    blocks = random_blocks(dtype, 9, 512)
    expected = gguf.quants.dequantize(blocks.data, gguf.GGMLQuantizationType[dtype.upper()])
    assert_same_bits(blocks.dequantize(), expected)


@each_type
def test_the_reference_is_close_to_float_arithmetic(dtype):
    blocks, x = random_blocks(dtype, 40, 1024), normal(8, 1024)
    exact = x.astype(np.float64) @ blocks.dequantize().T
    allowed = 0.007 * 127 / ACTIVATION_LIMITS.get(dtype, 127)
    assert np.linalg.norm(blocks.matmul(x) - exact) < allowed * np.linalg.norm(exact)


@each_type
def test_every_layout_and_batch_gives_the_reference_bits(isa, dtype):
    """The kernels unpack 256 inputs at a time, for up to 128 rows."""
    for outputs, least_inputs, most in [(1, 1, 5), (85, 544, 7), (16, 1, 131)]:
        inputs = round_up(least_inputs, DTYPES[dtype].block_elements)
        blocks, x, bias = (
            random_blocks(dtype, outputs, inputs),
            normal(most, inputs),
            normal(outputs),
        )
        expected = blocks.matmul(x, bias)
        for layout in LAYOUTS:
            w = blocks.packed(layout)
            for batch in (1, 2, most) if layout == native.native_layout() else (1,):
                assert_same_bits(matmul(x[-batch:], w, bias), expected[-batch:])


@pytest.mark.parametrize("dtype", ["q5_1", "q6_K"])
def test_every_thread_count_gives_the_reference_bits(isa, dtype):
    blocks, x = random_blocks(dtype, 541, 1024), normal(3, 1024)
    expected = blocks.matmul(x)
    for layout in (native.native_layout(), "portable" if isa != "portable" else "avx2"):
        w = blocks.packed(layout)
        for threads in (1, 3):
            assert_same_bits(matmul(x, w, threads=threads), expected)
            assert_same_bits(matmul(x[0], w, threads=threads), expected[0])


@each_type
def test_the_largest_sums_neither_saturate_nor_wrap(isa, dtype):
    inputs = DTYPES[dtype].block_elements
    blocks = random_blocks(dtype, 16, inputs)
    scales = [at + i for at in HALVES_AT.get(dtype, [0]) for i in (0, 1)] or [0]
    others = np.setdiff1d(np.arange(blocks.data.shape[1]), scales)
    blocks.data[:, others] = np.arange(16, dtype=np.uint8)[:, None] * 0x11
    x = np.float32([[127] * 4, [-127] * 4, [127, 127, -127, -127]])
    check(np.tile(x, inputs // 4), blocks)


@pytest.mark.parametrize("dtype", GRID_DTYPES)
def test_every_point_of_a_grid_is_the_gguf_packages(isa, dtype):
    blocks, grid = random_blocks(dtype, 512, 256), grid_of(dtype)
    values = blocks.groups()[0].reshape(-1, grid.shape[1])
    assert len(np.unique(np.abs(values), axis=0)) == len(grid)
    assert_same_bits(blocks.packed("portable").dequantize(), blocks.dequantize())
    check(normal(2, 256), blocks)


@pytest.mark.parametrize("dtype", GRID_DTYPES)
def test_the_largest_points_neither_saturate_nor_wrap(isa, dtype):
    """A row repeats one index, and each row of x has the signs of a row of weights."""
    blocks = random_blocks(dtype, 4096, 256)
    period = 2 if dtype == "iq2_xs" else 1  # bytes of an index
    blocks.data[:, 2:66] = np.tile(blocks.data[:, 2 : 2 + period], 64 // period)
    values = blocks.groups()[0]
    largest = np.abs(values).reshape(4096, -1, values.shape[2] // 4, 2, 2).sum((2, 4)).max((1, 2))
    blocks.data = blocks.data[np.argsort(largest)[-16:]]
    x = np.sign(blocks.groups()[0].reshape(16, -1)).astype(np.float32)
    check(np.vstack([x, -x]), blocks)


@each_type
def test_any_bytes_and_extreme_activations_give_the_reference_bits(isa, dtype):
    """Among the scales are subnormals, infinities and NaNs."""
    x = normal(11, DTYPES[dtype].block_elements)
    x[0, 5], x[1, 31], x[2, 0], x[3, 20], x[4] = np.nan, np.inf, -np.inf, 3e38, 0
    x[5:10] *= np.float32([[1e-44], [1e-37], [1e-30], [1e29], [1e32]])
    blocks = any_bytes(dtype, 512)
    if dtype == "mxfp4":
        blocks.data[:, 0] = np.arange(512) % 256
    result = check(x, blocks)
    assert (result[:3].view(np.uint32) == 0x7FC00000).all()
    assert np.isfinite(result[10]).mean() > 0.9


@each_type
def test_nothing_needs_alignment(isa, dtype):
    blocks, x = random_blocks(dtype, 21, 256), normal(2, 256)
    w = blocks.packed(native.native_layout())
    w = PackedTensor(w._spec, w.layout, unaligned(w._buffer), 0)
    assert_same_bits(matmul(unaligned(x), w), blocks.matmul(x))


@pytest.mark.parametrize("layout", LAYOUTS)
@each_type
def test_tiling_loses_nothing_and_keeps_the_size_of_the_blocks(dtype, layout):
    blocks = any_bytes(dtype, 74 * 2)
    blocks.data = blocks.data.reshape(74, -1)
    w, expected = blocks.packed(layout), blocks.dequantize()
    assert w.nbytes == w._buffer.size == blocks.data.size
    assert (w._buffer.tobytes() == blocks.data.tobytes()) == (layout == "portable")
    for tensor in (w, pickle.loads(pickle.dumps(w))):
        assert_same_bits(tensor.data, blocks.data)
        np.testing.assert_array_equal(tensor.dequantize(), expected, strict=True)
        np.testing.assert_array_equal(
            tensor.rows([[73, 0], [17, 64]]), expected[[[73, 0], [17, 64]]]
        )
    with pytest.raises(IndexError, match="row 74"):
        w.rows([74])


@each_type
def test_dequantising_keeps_the_signs_of_zeros(dtype):
    blocks = random_blocks(dtype, 16, 512)
    assert_same_bits(blocks.packed("avx2").dequantize(), blocks.dequantize())
