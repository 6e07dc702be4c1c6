import pickle

import numpy as np
import pytest

from llama_convert.format.dtypes import DTYPES
from llama_convert.format.errors import FormatError
from llama_convert.format.specs import LAYOUTS, TensorSpec
from llama_convert.loader.packed import PackedTensor, dequantize_blocks, matmul
from support import reference
from support.gguf_blocks import Blocks
from support.reference import PACKED_DTYPES, assert_same_bits, random_weights


def stack_of(dtype, leading, stacked):
    """Return matrices of 19 by 96, and their stack, which starts 64 bytes into its buffer."""
    matrices = [random_weights(dtype, 19, 96, seed) for seed in range(np.prod(leading))]
    spec = TensorSpec(DTYPES[dtype], (*leading, 19, 96), stacked=stacked).in_layout("avx2")
    buffer = np.concatenate([np.zeros(64, np.uint8), *(m.slab(spec, 0xFF) for m in matrices)])
    first = matrices[0]
    return matrices, PackedTensor(
        spec, "avx2", buffer, 64, first.multiplier, first.activation_multiplier
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", PACKED_DTYPES)
def test_dequantize_and_rows(dtype, layout):
    weights = random_weights(dtype, 37, 96 if dtype.startswith("q") else 101)
    w, expected = weights.packed(layout, padding=0xFF), weights.dequantize()
    assert_same_bits(w.dequantize(), expected)
    for ids in (36, [], [[0, 36], [17, 17]], np.arange(30, dtype=np.uint8)[::-3]):
        assert_same_bits(w.rows(ids), expected[ids])


@pytest.mark.parametrize("stray", [37, -1, np.uint64(2**64 - 1)])
def test_rows_refuses_padding_and_negative_ids(stray):
    with pytest.raises(IndexError, match=f"row {stray} is out of range for 37"):
        random_weights("q8_0", 37, 32).packed("avx2").rows([stray])


@pytest.mark.parametrize(("leading", "stacked"), [((3,), True), ((3,), False), ((2, 3), False)])
@pytest.mark.parametrize("dtype", PACKED_DTYPES)
def test_stacks(dtype, leading, stacked):
    matrices, w = stack_of(dtype, leading, stacked)
    expected = np.stack([m.dequantize() for m in matrices]).reshape(w.shape)
    assert_same_bits(w.dequantize(), expected)
    assert len(w) == len(list(w)) == leading[0]
    assert w[np.int32(1)] is w[1 - len(w)]
    last = w[-1] if len(leading) == 1 else w[-1][-1]
    assert np.shares_memory(last.data, w.data)
    assert_same_bits(last.data, w.data[(-1,) * len(leading)])
    x = expected.reshape(-1, 96)[:2]
    assert_same_bits(matmul(x, last), reference.matmul(x, matrices[-1]))


def test_planes_are_views_of_the_stored_bytes():
    weights = random_weights("q8_0", 19, 96)
    w = weights.packed("portable")
    assert (w.shape, w.dtype, w.layout, w.nbytes) == ((19, 96), "q8_0", "portable", 32 * 3 * 34)
    assert repr(w) == "PackedTensor(shape=(19, 96), dtype='q8_0', layout='portable')"
    assert (w.data.shape, w.scales.shape) == ((32, 96), (32, 3))
    assert_same_bits(w.data[:19], weights.integers.astype(np.int8))
    assert_same_bits(w.scales[:19], weights.scales)
    assert (w.multiplier, w.activation_multiplier, w.row_sums) == (None, None, None)
    w.scales[:] = 0
    assert not w.dequantize().any()
    frozen = PackedTensor(w._spec, "portable", np.frombuffer(bytes(w.nbytes), np.uint8), 0)
    assert not frozen.data.flags.writeable
    assert not frozen.scales.flags.writeable


def test_intgemm_properties():
    matrices, w = stack_of("intgemm8shiftedAlpha", (2,), True)
    assert (w.multiplier, w.activation_multiplier, w.data.shape) == (93.7, 51.3, (2, 32, 128))
    assert_same_bits(w.scales, np.float32([93.7]))
    np.testing.assert_array_equal(w.row_sums[:, :19], [m.integers.sum(axis=1) for m in matrices])


def test_a_pickle_holds_only_its_own_bytes():
    _, w = stack_of("q4_0", (8,), True)
    w[5].rows(0)
    pickled = pickle.dumps(w[5])
    assert len(pickled) < w.nbytes / 4
    assert_same_bits(pickle.loads(pickled).dequantize(), w[5].dequantize())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w[3], IndexError, "stack of 3"),
        (lambda w: w[1.0], TypeError, "integer"),
        (lambda w: w[0][0], TypeError, "use rows"),
        (lambda w: w.rows(0), ValueError, "index a stack first"),
        (lambda w: w[0].rows([1.5]), TypeError, "must be integers"),
        (lambda w: matmul(np.ones(96), w), ValueError, "index a stack first"),
        (np.asarray, TypeError, "call dequantize"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(stack_of("q8_0", (3,), True)[1])


@pytest.mark.parametrize("stacked", [False, True])
def test_ggufs_other_types(stacked):
    gguf = pytest.importorskip("gguf")
    values = np.random.default_rng(0).standard_normal((3, 5, 64), np.float32)
    blocks = gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q5_1)
    expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q5_1)
    spec = TensorSpec(DTYPES["q5_1"], values.shape, stacked=stacked)
    buffer = np.zeros((spec.slabs, spec.stride), np.uint8)
    buffer[:, : spec.slab_bytes] = blocks.reshape(spec.slabs, -1)
    w = PackedTensor(spec, "portable", buffer.ravel(), 0)
    assert_same_bits(w.data, blocks)
    assert w.scales is None
    assert_same_bits(w.dequantize(), expected)
    assert_same_bits(w[2].rows([[4, 0]]), expected[2][[[4, 0]]])
    assert w[2].rows([]).shape == (0, 64)
    with pytest.raises(IndexError, match="row -1"):
        w[2].rows([-1])
    assert_same_bits(matmul(values[0], w[1]), Blocks("q5_1", blocks[1]).matmul(values[0]))


def test_a_type_without_kernels_is_only_dequantised():
    gguf = pytest.importorskip("gguf")
    values = np.random.default_rng(0).standard_normal((3, 256), np.float32)
    blocks = gguf.quants.quantize(values, gguf.GGMLQuantizationType.TQ2_0)
    expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.TQ2_0)
    w = PackedTensor(TensorSpec(DTYPES["tq2_0"], values.shape), "portable", blocks.ravel(), 0)
    assert_same_bits(w.rows([2, 0]), expected[[2, 0]])
    with pytest.raises(IndexError, match="row -1"):
        w.rows([-1])
    with pytest.raises(TypeError, match="--dtype q8_0"):
        matmul(values, w)


@pytest.mark.parametrize("dtype", ["q8_K", "q2_0"])
def test_a_type_that_gguf_cannot_dequantise_is_named(dtype):
    pytest.importorskip("gguf")
    with pytest.raises(FormatError, match=f"cannot dequantise {dtype}"):
        dequantize_blocks(DTYPES[dtype], np.zeros((1, DTYPES[dtype].block_bytes), np.uint8))
