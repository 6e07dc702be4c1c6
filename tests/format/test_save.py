"""`save` keeps arrays exactly, or refuses and leaves everything as it was."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from llama_convert.format import FormatError, save, validate
from llama_convert.loader import load
from support import golden
from support.spec_reader import SpecFile

SHAPES = array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4)
NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
ONE = np.ones(1, np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bin"


def noise(dtype, shape, seed=0):
    """Any bits at all, so NaNs with payloads and subnormals too."""
    dtype = np.dtype(dtype)
    top = 2 if dtype.kind == "b" else 256
    count = math.prod(shape) * dtype.itemsize
    return (
        np.random.default_rng(seed).integers(top, size=count, dtype="u1").view(dtype).reshape(shape)
    )


@st.composite
def arrays(draw):
    """Views of every kind: sliced, reversed, permuted and broadcast."""
    dtype = draw(st.sampled_from(list(golden.NUMPY_TYPES.values())))
    array = noise(dtype, draw(SHAPES), draw(st.integers(0, 99)))
    index = draw(basic_indices(array.shape, allow_newaxis=True, allow_ellipsis=False))
    array = array[(*(index if isinstance(index, tuple) else (index,)), ...)]
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array


def check_round_trip(tensors, path, expected=None):
    save(tensors, path)
    validate(path)
    data = path.read_bytes()
    file, model = SpecFile(data).verify(), load(data)
    assert list(model) == list(file.tensors) == list(tensors)
    for name, array in (expected or tensors).items():
        assert (model[name].dtype, model[name].shape) == (array.dtype, array.shape)
        assert model[name].tobytes() == file.tensors[name].tobytes() == array.tobytes()
    return file


@pytest.mark.parametrize("name", golden.NUMPY_TYPES)
def test_every_dtype_keeps_every_bit(name, path):
    dtype = golden.NUMPY_TYPES[name]
    shapes = [(), (0,), (2, 0, 3), (5,), (64, 65)]
    tensors = {str(shape): noise(dtype, shape) for shape in shapes}
    file = check_round_trip(tensors | {"columns": noise(dtype, (64, 65), seed=1).T}, path)
    assert {file.dtype, *(entry.dtype for entry in file.tensors.values())} == {name}


@given(tensors=st.dictionaries(NAMES, arrays(), max_size=5))
def test_any_views_under_any_names(tensors, path):
    check_round_trip(tensors, path)


@given(
    dtype=st.sampled_from(["i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16", "M8[D]", "m8", "U3"]),
    shape=SHAPES,
)
def test_big_endian_arrays_are_stored_little_endian(dtype, shape, path):
    array = noise(dtype, shape)
    swapped = array.byteswap().view(array.dtype.newbyteorder(">"))
    check_round_trip({"a": swapped, "b": swapped.T}, path, {"a": array, "b": array.T})


def test_strided_arrays_of_several_pieces(path):
    array = noise("f4", (701, 3, 403))
    tensors = {"turned": array.transpose(2, 0, 1), "reversed": array[::-1, :, ::2]}
    file = check_round_trip(tensors | {"long items": noise("S700001", (3,))}, path)
    assert [len(entry.digests()) for entry in file.tensors.values()] == [4, 2, 3]


def test_python_values_become_arrays(path):
    values = {"int": 3, "float": 0.5, "list": [[1, 2]], "scalar": np.float16(2), "flag": True}
    check_round_trip(values, path, {name: np.asarray(value) for name, value in values.items()})


@given(array=arrays().filter(np.size))
def test_the_same_view_twice_is_stored_once(array, path):
    file = check_round_trip({"a": array, "other": ONE, "b": array[...], "c": array}, path)
    assert [entry.record.owner for entry in file.tensors.values()] == [0, 1, 0, 0]


def test_other_views_of_the_same_memory_are_not_tied(path):
    array = noise("f4", (4, 4))
    views = [array, array.T, array.view("i4"), array[:2], array.ravel(), array.copy()]
    file = check_round_trip({str(number): view for number, view in enumerate(views)}, path)
    assert [entry.record.owner for entry in file.tensors.values()] == list(range(len(views)))


def test_experts_are_never_tied(path):
    file = check_round_trip({"experts.0.w": ONE, "experts.1.w": ONE, "shared": ONE}, path)
    assert len({entry.record.offset for entry in file.tensors.values()}) == 3


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(
    metadata=st.dictionaries(st.text(), JSON, max_size=3),
    assets=st.dictionaries(NAMES, st.binary(), max_size=3),
)
def test_metadata_and_assets(metadata, assets, path):
    save({}, path, metadata=metadata, assets=assets)
    data = path.read_bytes()
    for reader in SpecFile(data).verify(), load(data):
        assert (reader.dtype, reader.metadata, dict(reader.assets)) == ("none", metadata, assets)


def test_a_tensor_and_an_asset_may_share_a_name(path):
    save({"metadata": ONE}, path, metadata={"a": 1}, assets={"metadata": b"asset"})
    with load(path, verify=True) as model:
        assert model["metadata"].tolist() == [1]
        assert (model.assets["metadata"], model.metadata) == (b"asset", {"a": 1})


def test_alignment(path):
    tensors = {"odd": noise("u1", (3,)), "small": ONE, "large": noise("u1", (1 << 20,))}
    tensors |= {"last": ONE.copy(), "experts.0.w": ONE, "experts.1.w": ONE}
    file = check_round_trip(tensors, path)
    with load(path) as model:
        for name, entry in file.tensors.items():
            alignment = 4096 if name == "large" or "experts" in name else 64
            assert entry.record.offset % alignment == model[name].ctypes.data % alignment == 0
    assert file.tensors["small"].record.offset == file.tensors["odd"].record.offset + 64


def test_equal_values_give_equal_bytes(tmp_path):
    array = noise("f4", (1500, 1500))  # enough for several threads
    copies = [array, array.copy(), np.asfortranarray(array), array.byteswap().view(">f4")]
    for number, copy in enumerate(copies):
        save({"w": copy}, tmp_path / f"{number}.bin", metadata={"a": 1})
    assert len({file.read_bytes() for file in tmp_path.iterdir()}) == 1


def test_the_content_id_follows_the_tensors_alone(path):
    def content_id(tensors, **extras):
        save(tensors, path, **extras)
        return load(path.read_bytes()).content_id

    a = np.arange(6, dtype=np.int32)
    original = content_id({"x": a, "y": a})
    assert content_id({"y": a.copy(), "x": a}, metadata={"a": 1}, assets={"b": b"c"}) == original
    others = [{"x": a, "z": a}, {"x": a}]
    others += [{"x": a, "y": y} for y in (a + 1, a.view("u4"), a.reshape(2, 3))]
    assert len({original, *map(content_id, others)}) == 1 + len(others)


def test_values_at_the_limits(path):
    tensors = {"é" * 2048: ONE, "rank": noise("u1", (1,) * 16), "item": noise("S1048576", ())}
    check_round_trip(tensors | {"elements": np.empty((1 << 42, 0), "u1")}, path)


def _endless(shape, dtype):
    return np.broadcast_to(np.zeros((), dtype), shape)


REFUSALS = {
    "objects": ({"w": np.array([{}])}, {}, "'w'"),
    "records": ({"w": np.zeros(1, "i4,f4")}, {}, "'w'"),
    "void": ({"w": np.zeros(1, "V4")}, {}, "'w'"),
    "None": ({"w": None}, {}, "'w'"),
    "a nested mapping": ({"w": {"inner": ONE}}, {}, "'w'"),
    "a time unit of ten digits": ({"w": np.zeros(1, "M8[2000000000s]")}, {}, "'w'"),
    "an element over the limit": ({"w": np.zeros(1, "S1048577")}, {}, "'w'"),
    "rank 17": ({"w": np.zeros((1,) * 17)}, {}, "'w'.*limit"),
    "too many elements": ({"w": _endless((1 << 42) + 1, "u1")}, {}, "'w'.*limit"),
    "too large an index": ({"w": _endless(1 << 42, "c16")}, {}, "index.*limit"),
    "a name that is not text": ({3: ONE}, {}, "name 3"),
    "a ragged list": ({"w": [[1], [1, 2]]}, {}, "cannot store 'w'"),
    "a masked array": ({"w": np.ma.masked_equal([1, 2], 1)}, {}, "MaskedArray"),
    "an asset that is text": ({}, {"assets": {"a": "text"}}, "give bytes"),
    "NUL in a name": ({"a\0b": ONE}, {}, "NUL"),
    "a surrogate in a name": ({"\ud800": ONE}, {}, "not text"),
    "a name of 4097 bytes": ({"é" * 2048 + "x": ONE}, {}, "4096"),
    "control codes in a refused name": ({"\x1b[2J": None}, {}, r"\\x1b"),
    "NUL in an asset's name": ({}, {"assets": {"a\0": b""}}, "NUL"),
    "metadata that is not JSON": ({}, {"metadata": {"a": {1, 2}}}, "not JSON"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_leaves_the_old_file(case, path):
    tensors, extras, message = REFUSALS[case]
    save({"old": ONE}, path)
    before = path.read_bytes()
    with pytest.raises(FormatError, match=f"model.bin: .*{message}") as caught:
        save(tensors, path, **extras)
    assert str(caught.value).isprintable()
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="longdouble is f64 here")
def test_longdouble_is_refused(path):
    with pytest.raises(FormatError, match="portable"):
        save({"w": np.ones(1, np.longdouble)}, path)
