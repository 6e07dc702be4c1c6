import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llama_convert import native
from llama_convert.format.dtypes import DTYPES
from llama_convert.format.specs import LAYOUTS, ROW_MAJOR, tiling_for
from support.marian_files import sample_integers
from support.reference import assert_same_bits, tile

BLOCKS = [tiling_for(DTYPES["q8_0"], layout) for layout in LAYOUTS]
INTGEMM = [tiling_for(DTYPES["intgemm8"], layout) for layout in LAYOUTS]
SCALES = [(rows, 2 if run else 0) for rows, run in BLOCKS]


@pytest.mark.parametrize("tilings", [BLOCKS, SCALES, INTGEMM], ids=["blocks", "scales", "intgemm"])
@settings(max_examples=20)
@example(groups=2, runs=267, seed=0)  # more than one span, and a part of a cache line
@given(groups=st.integers(1, 3), runs=st.integers(1, 300), seed=st.integers(0, 1000))
def test_every_tiling_turns_into_every_other_and_back(tilings, groups, runs, seed):
    shape = groups * 16, runs * max(run for _, run in tilings)
    noise = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    for old, new in itertools.product(tilings, repeat=2):
        row_bytes = runs * max(old[1], new[1], 1)
        plane = noise[: groups * max(old[0], new[0]), :row_bytes]
        source = tile(plane, old)
        target = np.empty_like(source)
        native.reorder(source, target, row_bytes, old, new)
        assert_same_bits(target, tile(plane, new))
        native.reorder(target, target, row_bytes, new, old)
        assert_same_bits(target, source)


def test_any_contiguous_buffer_will_do():
    target = bytearray(33)
    native.reorder(bytes(range(32)), memoryview(target)[1:], 8, ROW_MAJOR, (4, 4))
    assert list(target[1::4]) == [0, 8, 16, 24, 4, 12, 20, 28]
    native.reorder(b"", bytearray(), 8, ROW_MAJOR, (4, 4))


def assert_prepares(rows, layout, expected):
    prepared = np.empty_like(expected)
    tiling = tiling_for(DTYPES["intgemm8"], layout)
    native.reorder(np.ascontiguousarray(rows), prepared, rows[0].nbytes, ROW_MAJOR, tiling)
    assert_same_bits(prepared, expected)


@pytest.mark.parametrize("layout", ["ssse3", "avx2"])
@pytest.mark.parametrize("bits", [8, 16])
def test_layouts_are_intgemms_prepared_bytes(bits, layout):
    for name in ("encoder_l1_ffn_W1", "encoder_l1_ffn_W2"):
        rows, expected = (sample_integers(name, bits, order)[0] for order in ("portable", layout))
        assert_prepares(rows, layout, expected)


def test_the_avx512_layout_is_intgemms_prepared_bytes(shared):
    """The committed samples lack this layout, which intgemm prepares only on a CPU that has it."""
    kernels = [("i8", "avx512bw"), ("i8", "avx512vnni"), ("i16", "avx512bw")]
    with np.load(shared / "reference" / "intgemm_golden.npz") as golden:
        for case, (width, kernel) in itertools.product(["a", "b", "edge"], kernels):
            rows, expected = (golden[f"{case}_{width}_{key}"] for key in ("canonical", kernel))
            assert_prepares(rows, "avx512", expected)
