"""Lazy arrays against numpy, for any view and any range."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_convert.convert.arrays.lazy import Concatenated, Transposed
from llama_convert.convert.arrays.reader import Reader
from llama_convert.convert.arrays.strided import strided
from llama_convert.format.inputs import InputFile

STORAGE = np.arange(1 << 20, dtype="<u4")
# Zero repeats an element; the largest make reads skip gaps and split into blocks.
AXES = st.lists(
    st.tuples(st.integers(0, 9), st.sampled_from([0, 1, 2, 7, 9, 81, 600, 30_000])), max_size=4
)


@settings(max_examples=300)
@given(AXES, st.booleans(), st.data())
def test_any_range_of_any_view(tmp_path, axes, swap, data):
    path = tmp_path / "storage"
    if not path.exists():
        STORAGE.tofile(path)
    shape, strides = [length for length, _ in axes], [4 * stride for _, stride in axes]
    region = InputFile.at(path).region(0, STORAGE.nbytes)
    lazy = strided(
        "t", region, STORAGE.dtype, shape, offset=12, strides=strides, swap_width=4 * swap
    )
    expected = np.lib.stride_tricks.as_strided(STORAGE[3:], shape, strides)
    expected = expected.byteswap() if swap else expected
    if shape and data.draw(st.booleans()):
        axis = data.draw(st.integers(0, len(shape) - 1))
        lazy, expected = Concatenated((lazy, lazy), axis), np.concatenate([expected] * 2, axis)
    if len(shape) > 1 and data.draw(st.booleans()):
        lazy, expected = Transposed(lazy), expected.swapaxes(-1, -2)
    start = data.draw(st.integers(0, expected.size))
    stop = data.draw(st.integers(start, expected.size))
    with Reader() as reader:
        assert np.array_equal(lazy.read_flat(start, stop, reader), expected.ravel()[start:stop])
    assert lazy.shape == expected.shape
