import errno
import os
import sys

import numpy as np
import pytest

from llama_convert.format import FormatError, save
from llama_convert.format.container import map_container
from llama_convert.format.dtypes import DTYPES
from llama_convert.format.index import Entry, Expert
from llama_convert.format.placement import FilePlan
from llama_convert.format.specs import LAYOUTS, TensorSpec
from llama_convert.format.writer import write_to_file
from llama_convert.loader import ExpertCache, load, matmul
from llama_convert.native import system
from support.expert_files import EXPERT_BYTES, EXPERTS, LAYERS, use, write_experts
from support.packed_files import flip_byte, write_model


@pytest.mark.parametrize(
    "ids", [5, [], [[1, 7], [7, 1]], np.uint8([3, 3]), np.int32([[1, 2, 4]] * 2).T, np.ones((0, 2))]
)
def test_slots_have_the_shape_of_ids(cache, ids):
    slots = use(cache, np.int64(2), ids)
    assert (slots.shape, slots.dtype) == (np.shape(ids), np.int64)


def test_it_describes_itself(cache, path):
    assert (cache.layers, cache.slots, cache.expert_count(2)) == (LAYERS, 3, EXPERTS)
    assert (cache.nbytes, cache.content_id) == (6 * EXPERT_BYTES, load(path).content_id)
    assert [cache.max_batch(top_k) for top_k in (1, 2, 3, 4)] == [3, 1, 1, 0]
    assert {name: (type(w), w.shape) for name, w in cache.weights(2).items()} == {
        "l.2.experts.up": (np.ndarray, (3, 4, 8)),
        "l.2.experts.down": (np.ndarray, (3, 8, 4)),
    }
    with pytest.raises(ValueError, match="read-only"):
        cache.weights(2)["l.2.experts.up"][0] = 0
    use(cache, 0, [1, 1, 2])
    assert cache.stats.bytes_read == 2 * EXPERT_BYTES
    assert ExpertCache(path, slots=1 << 60).max_batch(2) == sys.maxsize


@pytest.mark.parametrize(
    ("budget", "slots"), [(16384, 1), (3 * 16384 - 1, 2), ("48K", 3), (5e4, 3), ("2G", EXPERTS)]
)
def test_a_budget_buys_whole_slots(path, budget, slots):
    assert ExpertCache(path, budget=budget).slots == slots


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either slots or budget"),
        ({"slots": 1, "budget": 1}, "either slots or budget"),
        ({"slots": 0}, "at least 1"),
        ({"budget": 16383}, "one slot a layer takes 16,384"),
        ({"budget": "lots"}, "not a size"),
        ({"slots": 1, "layout": "neon"}, "unknown layout"),
    ],
)
def test_bad_options(path, options, message):
    with pytest.raises(ValueError, match=message):
        ExpertCache(path, **options)


@pytest.mark.parametrize(
    ("layer", "ids", "message"),
    [
        (1, [0], "layer 1 has no experts"),
        (0, [0, 8], "expert 8 is out of range"),
        (0, [-1], "expert -1 is out of range"),
        (0, [1.0], "integers"),
        (0, [True], "integers"),
    ],
)
def test_bad_requests_change_nothing(cache, layer, ids, message):
    before = cache.stats
    for call in (use, ExpertCache.prefetch):
        with pytest.raises((TypeError, ValueError), match=message):
            call(cache, layer, ids)
    assert cache.stats == before


@pytest.mark.parametrize("stored", ["portable", "avx2"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_experts_are_reordered_in_the_slot(tmp_path, cache_folder, stored, layout):
    dtypes = ["q8_0", "q4_0", "intgemm16", "intgemm8shiftedAlpha", "q4_K"]
    tensors = {f"experts.{dtype}": (dtype, (3, 40, 256)) for dtype in dtypes}
    tensors["experts.several_pieces"] = ("q8_0", (3, 1100, 1024))
    path = write_model(tmp_path / "moe.bin", stored, tensors)
    model, cache = load(path, layout, "memory"), ExpertCache(path, slots=2, layout=layout)
    for expert in (2, 0, 1, 2):
        with cache.acquire(0, expert) as slot:
            for name, stack in cache.weights(0).items():
                found, expected = stack[slot], model[name][expert]
                assert np.array_equal(found.data, expected.data)
                assert np.array_equal(found.scales, expected.scales)
                x = np.linspace(-1, 1, found.shape[1])
                assert np.array_equal(matmul(x, found), matmul(x, expected))
    assert not os.listdir(cache_folder)


def test_large_experts_are_read_a_tensor_at_a_time(tmp_path):
    random = np.random.default_rng(0)
    tensors = {
        f"l.0.experts.{expert}.{role}": random.integers(256, size=(3 << 20) + 5, dtype=np.uint8)
        for expert in range(3)
        for role in ("up", "down")
    }
    save(tensors, tmp_path / "large.bin")
    with ExpertCache(tmp_path / "large.bin", slots=2) as cache, cache.acquire(0, [2, 0]) as slots:
        for role in ("up", "down"):
            wanted = [tensors[f"l.0.experts.{expert}.{role}"] for expert in (2, 0)]
            assert np.array_equal(cache.weights(0)[f"l.0.experts.{role}"][slots], wanted)
        assert cache.stats.bytes_read == cache.nbytes


def test_layers_may_differ_in_their_experts(tmp_path):
    stacks = {"l.0.experts.w": np.arange(2.0)[:, None, None], "l.1.experts.w": np.ones((6, 40, 40))}
    save(stacks, tmp_path / "moe.bin")
    cache = ExpertCache(tmp_path / "moe.bin", budget=2 * 4096 + 4 * 16384)
    assert (cache.slots, cache.max_batch(2), len(cache.weights(0)["l.0.experts.w"])) == (4, 2, 2)
    use(cache, 0, [1, 0])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to replace a mapped file")
def test_a_replaced_or_deleted_file_is_still_served(cache, path):
    use(cache, 0, [0])
    write_experts(path, base=1000)
    use(cache, 0, [1, 2])
    path.unlink()
    use(cache, 2, [3])


def test_a_file_changed_in_place_is_an_error(cache, path):
    index = map_container(path).index
    offset = index.offset(index.tensors["l.0.experts.3.down"])
    flip_byte(path, offset + 1)
    with pytest.raises(FormatError, match=r"'l\.0\.experts\.3\.down' is damaged"):
        use(cache, 0, [3])
    with ExpertCache(path, slots=1, verify=False) as unchecked, unchecked.acquire(0, 3) as slot:
        assert unchecked.weights(0)["l.0.experts.down"][slot][0, 0] != 3
    if os.name == "posix":  # Windows refuses to shrink a mapped file
        os.truncate(path, offset)
        with pytest.raises(FormatError, match="truncated"):
            use(cache, 0, [4])
    use(cache, 0, [0, 1, 2])


@pytest.mark.parametrize("refusal", [None, "open", "read"])
def test_reads_bypass_the_page_cache_where_they_can(path, monkeypatch, refusal):
    open_read, read_at, uncached_fds, served_uncached = system.open_read, system.read_at, [], set()

    def opening(path, *, uncached=False):
        if uncached and refusal == "open":
            raise OSError(errno.EINVAL, "refused")
        fd = open_read(path)
        uncached_fds.extend([fd] * uncached)
        return fd

    def reading(fd, buffer, offset):
        if fd in uncached_fds and refusal == "read":
            raise OSError(errno.EINVAL, "refused")
        assert not (buffer.ctypes.data % 4096 or buffer.size % 4096 or offset % 4096)
        served_uncached.add(fd in uncached_fds)
        return read_at(fd, buffer, offset)

    monkeypatch.setattr(system, "open_read", opening)
    monkeypatch.setattr(system, "read_at", reading)
    use(ExpertCache(path, slots=3), 2, [0, 7])
    assert served_uncached == {refusal is None}


def record(name, number, shape=(2, 2), dtype="f32"):
    return Entry(
        name, TensorSpec(DTYPES[dtype], shape, stacked=number is None), expert=Expert(0, number)
    )


FIRST = record("experts.0.w", 0)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([FIRST._replace(name="w", expert=None)], "not a model with experts"),
        ([FIRST._replace(expert=None)], "experts are not marked.*convert the model again"),
        ([FIRST, record("experts.2.w", 2)], "expert 1 is missing"),
        ([FIRST, record("experts.1.w", 0)], "one is repeated"),
        ([FIRST, record("experts.1.w", 2**32 - 2)], "expert 1 is missing"),
        ([record("experts.1.w", 0), record("experts.0.w", 1)], "recorded as expert 0"),
        ([FIRST, record("experts.1.w", 1, shape=(4, 1))], r"'experts\.1\.w' is f32 \(4, 1\)"),
        ([FIRST, record("experts.1.w", 1, dtype="f16")], r"'experts\.1\.w' is f16"),
        ([FIRST, record("experts.v", None)], "it has 2 experts and 'experts.w' has 1"),
        ([record("experts.w", None), FIRST], "irregular"),
        ([record("experts.0.w", 0, shape=(0, 2))], "empty"),
    ],
)
def test_irregular_records_are_refused(tmp_path, entries, message):
    arrays = {
        entry.name: np.zeros(entry.spec.shape, entry.spec.dtype.array_dtype) for entry in entries
    }
    write_to_file(FilePlan("moe.bin", entries), arrays, tmp_path / "moe.bin")
    with pytest.raises(FormatError, match=message):
        ExpertCache(tmp_path / "moe.bin", slots=2)
