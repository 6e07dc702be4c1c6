import os
import tracemalloc
from multiprocessing.shared_memory import SharedMemory

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from llama_convert.format import FormatError, parallel, save, validate
from llama_convert.format.atomic import publishing
from llama_convert.format.container import map_container
from llama_convert.format.dtypes import Q8_0
from llama_convert.format.header import STATE
from llama_convert.format.index import Entry
from llama_convert.format.pieces import FileSink, Planes, write_piece
from llama_convert.format.placement import FilePlan
from llama_convert.format.specs import TensorSpec
from llama_convert.loader import load, load_state, save_state, state_size
from llama_convert.native import system
from support.packed_files import flip_byte, write_model

DTYPES = ["?", "u1", "<i2", ">i4", "i8", "f2", ">f4", "f8", "c8", "S3", ml_dtypes.bfloat16]
METADATA = {"tokens": [1, 2, 3], "note": "é"}


@st.composite
def views(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    array = np.arange(np.prod(shape)).reshape(shape).astype(draw(st.sampled_from(DTYPES)))
    return array[draw(hnp.basic_indices(shape))].T


def kv_cache(tokens=5):
    full = np.random.default_rng(0).random((2, 8, tokens + 3, 32), np.float32)
    return {"keys": full[0, :, :tokens], "values": full[1, :, :tokens], "position": np.int64(5)}


def assert_same(state, arrays):
    assert list(state) == list(arrays)
    for name, value in arrays.items():
        expected = np.asarray(value)
        assert state[name].shape == expected.shape
        assert state[name].dtype == expected.dtype.newbyteorder("=")
        assert np.array_equal(state[name], expected)


@pytest.fixture(params=["file", "buffer"])
def place(request, tmp_path):
    return tmp_path / "state.bin" if request.param == "file" else bytearray(1 << 16)


def content(place):
    return bytes(place) if isinstance(place, bytearray) else place.read_bytes()


@given(st.dictionaries(st.text("ab.é", max_size=4), views(), max_size=5))
def test_a_dirty_buffer_gets_the_bytes_of_a_file(tmp_path, arrays):
    size, path = state_size(arrays, metadata=METADATA), tmp_path / "state.bin"
    buffer = bytearray(b"\xa5" * (size + 9))
    assert save_state(arrays, buffer, metadata=METADATA) == size
    assert save_state(arrays, path, metadata=METADATA) == size
    assert buffer == path.read_bytes() + b"\xa5" * 9
    validate(path)
    for source in (path, str(path), buffer, bytes(buffer)):
        state = load_state(source)
        assert_same(state, arrays)
        assert state.metadata == METADATA


def test_large_state_needs_no_temporary_and_is_verified(tmp_path):
    arrays = kv_cache(tokens=12_000) | {f"small.{n}": np.full(n, n) for n in range(200)}
    buffer, path = np.ones(state_size(arrays), np.uint8), tmp_path / "state.bin"
    save_state(arrays, path)
    tracemalloc.start()
    save_state(arrays, buffer)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < buffer.size / 30
    assert buffer.tobytes() == path.read_bytes()
    validate(path)
    assert_same(load_state(path), arrays)
    flip_byte(path, buffer.size - 1_000_000)
    with pytest.raises(FormatError, match="'values' is damaged"):
        load_state(path)


def test_sizing_touches_no_data():
    terabyte = np.broadcast_to(np.uint8(0), (1 << 20, 1 << 20))
    assert 1 << 40 < state_size({"huge": terabyte}) < 1.001 * (1 << 40)


def test_size_ignores_shared_memory_and_expert_names(place):
    one = np.ones((2, 3), np.float32)
    experts = {"l.0.experts.0.w": one, "l.0.experts.1.w": one}
    assert state_size(experts) == state_size({"l.0.ordinal.0.w": one, "l.0.ordinal.1.w": one + 1})
    save_state(experts, place)
    state = load_state(place)
    assert not np.shares_memory(*state.values())


def test_writes_to_loaded_state_stay_private(place):
    save_state(kv_cache(), place)
    before, state = content(place), load_state(place)
    state["keys"][...] = -1
    assert (state["keys"] == -1).all()
    assert content(place) == before
    assert_same(load_state(place), kv_cache())


def test_loaded_state_can_be_saved_over_its_source(place):
    if os.name == "nt" and isinstance(place, os.PathLike):
        pytest.skip("Windows refuses to replace a mapped file")
    save_state(kv_cache(), place)
    state = load_state(place)
    save_state({"first": np.ones(999), **state}, place)
    assert_same(state, kv_cache())
    assert_same(load_state(place), {"first": np.ones(999), **kv_cache()})


def test_shared_memory_is_a_buffer_and_is_let_go():
    memory = SharedMemory(create=True, size=state_size(kv_cache()))
    try:
        save_state(kv_cache(), memory)
        state = load_state(memory)
        memory.close()
    finally:
        memory.unlink()
    assert_same(state, kv_cache())


def test_unsuitable_buffers_are_refused_untouched():
    arrays = kv_cache()
    size = state_size(arrays)
    memory = np.full(2 * size, 7, np.uint8)
    with pytest.raises(ValueError, match=f"needs {size} bytes and it has {size - 1}"):
        save_state(arrays, memory[: size - 1])
    with pytest.raises(ValueError, match="read-only"):
        save_state(arrays, memory.data.toreadonly())
    with pytest.raises(ValueError, match="overlaps 'inside'"):
        save_state(arrays | {"inside": memory[size - 4 : size]}, memory)
    for target in (memory[::2], 5):
        with pytest.raises(TypeError, match="contiguous buffer"):
            save_state(arrays, target)
    with pytest.raises(FormatError, match="cannot store 'bad'"):
        save_state(arrays | {"bad": None}, memory)
    with pytest.raises(FormatError, match="not JSON"):
        save_state(arrays, memory, metadata={"bad": b""})
    assert (memory == 7).all()
    assert save_state({"beyond": memory[-4:]}, memory) < size


def test_state_is_bound_to_weights_not_to_their_layout(tmp_path, place):
    model = load(write_model(tmp_path / "a.bin"), layout="portable")
    same = load(write_model(tmp_path / "b.bin", layout="avx2"))
    other = load(write_model(tmp_path / "c.bin", seed=1))
    assert save_state(kv_cache(), place, model=model) == state_size(kv_cache())
    for accepted in (model, same, same.content_id, None):
        assert_same(load_state(place, model=accepted), kv_cache())
    with pytest.raises(FormatError, match=f"another model.*{model.content_id}"):
        load_state(place, model=other)
    save_state(kv_cache(), place)
    with pytest.raises(FormatError, match="saved without a model"):
        load_state(place, model=model)


@pytest.mark.parametrize("model", ["model.bin", "", "0" * 32, {}, 0])
def test_only_a_model_or_its_id_binds(place, model):
    with pytest.raises((TypeError, ValueError), match=r"content.id"):
        save_state(kv_cache(), place, model=model)


def test_a_model_is_not_state(tmp_path):
    save(kv_cache(), tmp_path / "model.bin")
    for source in (tmp_path / "model.bin", (tmp_path / "model.bin").read_bytes()):
        with pytest.raises(FormatError, match="a model, not saved state"):
            load_state(source)


def test_packed_tensors_are_not_state(tmp_path):
    spec, path = TensorSpec(Q8_0, (16, 32)), tmp_path / "state.bin"
    plan = FilePlan("state", [Entry("w", spec)], kind=STATE)
    with publishing(path, plan.size) as partial:
        sink, ((_, offset),) = FileSink(partial.fd), plan.owners()
        planes = Planes(np.zeros(512, np.uint8), np.zeros(32, np.uint8))
        plan.note([write_piece(sink, spec, offset, spec.piece(0), planes)])
        plan.finish(sink)
    with pytest.raises(FormatError, match="cannot hold q8_0"):
        load_state(path)


def test_damage_is_refused_unless_the_caller_opts_out(tmp_path):
    path = tmp_path / "state.bin"
    save_state(kv_cache(), path)
    flip_byte(path, map_container(path).index.offset(1))
    damaged = path.read_bytes()
    for source in (path, damaged):
        with pytest.raises(FormatError, match="'values' is damaged"):
            load_state(source)
        assert not np.array_equal(load_state(source, verify=False)["values"], kv_cache()["values"])
    for size in (0, 100, len(damaged) - 1):
        with pytest.raises(FormatError, match=r"empty|truncated"):
            load_state(damaged[:size], verify=False)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    save_state(kv_cache(), tmp_path / "state.bin")
    monkeypatch.setattr(system, "write_at", fail)
    with pytest.raises(OSError, match="full"):
        save_state(kv_cache(9), tmp_path / "state.bin")
    assert os.listdir(tmp_path) == ["state.bin"]
    assert_same(load_state(tmp_path / "state.bin"), kv_cache())


def test_an_interrupted_save_leaves_no_state_in_a_buffer(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    buffer = bytearray(1 << 16)
    save_state(kv_cache(), buffer)
    monkeypatch.setattr(FilePlan, "finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_state(kv_cache(9), buffer)
    with pytest.raises(FormatError):
        load_state(buffer, verify=False)


def test_small_state_starts_no_thread(place, monkeypatch):
    monkeypatch.setattr(parallel, "start_thread", lambda _: pytest.fail("a thread was started"))
    save_state(kv_cache(), place)
    assert_same(load_state(place), kv_cache())


def test_a_large_state_has_the_same_bytes_in_a_buffer_as_in_a_file(tmp_path):
    """Large buffers are filled by another route, which depends on each array's strides."""
    cache = np.random.default_rng(0).integers(1 << 16, size=(2, 6, 1500, 128), dtype=np.uint16)
    arrays = {
        "whole": cache,
        "long runs": cache[:, :, :701],
        "short runs": cache[:, :, :, :64],
        "reversed": cache.ravel()[::-1],
        "big-endian": cache[0].astype(">u2"),
    }
    buffer = np.full(state_size(arrays) + 3, 255, np.uint8)[3:]
    save_state(arrays, buffer)
    save_state(arrays, tmp_path / "state")
    assert buffer.size > 8 << 20 and buffer.tobytes() == (tmp_path / "state").read_bytes()
    assert all(np.array_equal(found, arrays[name]) for name, found in load_state(buffer).items())
