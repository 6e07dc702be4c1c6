import errno
import gc
import mmap
import os
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory

import ml_dtypes
import numpy as np
import pytest

from llama_convert import native
from llama_convert.format import FormatError, save
from llama_convert.format.container import map_container
from llama_convert.format.specs import LAYOUTS
from llama_convert.loader import load, matmul
from llama_convert.loader.opening import Options, open_model
from llama_convert.native import system
from support.packed_files import ASSETS, METADATA, TENSORS, flip_byte, stored, write_model

IO = ["mmap", "read", "direct"]
REORDER = ["cache", "memory"]


def offset_of(path, name):
    index = map_container(path).index
    return index.offset(index.tensors[name])


@pytest.mark.parametrize("io", IO)
def test_arrays_come_back_exactly_and_read_only(tmp_path, io):
    arrays = {
        "matrix": np.arange(12, dtype=np.float32).reshape(3, 4),
        "scalar": np.array(7, np.int64),
        "large": np.arange(3_000_001, dtype=np.int32),
        "brain": np.ones(5, ml_dtypes.bfloat16),
        "layers.0.experts.up": np.arange(24, dtype=np.float16).reshape(2, 3, 4),
        "empty": np.zeros((0, 3), np.float16),
    }
    arrays |= {f"1.{name}": np.asarray(array + array) for name, array in arrays.items()}
    save(arrays, tmp_path / "a.bin")
    model = load(tmp_path / "a.bin", io=io)
    assert list(model) == list(arrays)
    for name, array in arrays.items():
        assert type(model[name]) is np.ndarray
        np.testing.assert_array_equal(model[name], array, strict=True)
        with pytest.raises(ValueError, match="WRITEABLE"):
            model[name].setflags(write=True)


def test_a_model_describes_itself(path):
    model = load(path)
    assert (model.dtype, model.layout) == ("q8_0", native.native_layout())
    assert model["up"].layout == model.layout
    assert bytes.fromhex(model.content_id) == map_container(path).header.content_id
    assert (model.metadata, dict(model.assets)) == (METADATA, ASSETS)
    assert len(model) == len(TENSORS)
    assert "up" in model
    assert model.get("config.json") is None
    assert model in {model}


@pytest.mark.parametrize("reorder", REORDER)
@pytest.mark.parametrize("base", LAYOUTS)
def test_any_layout_becomes_any_other(tmp_path, base, reorder):
    source = write_model(tmp_path / "source.bin", base)
    for layout in LAYOUTS:
        written = load(write_model(tmp_path / f"{layout}.bin", layout), layout)
        reordered = load(source, layout, reorder)
        assert stored(reordered) == stored(written)
        assert (reordered.layout, reordered.content_id) == (layout, written.content_id)
        marian = reordered["marian"]
        assert (marian.multiplier, marian.activation_multiplier) == (3, 5)
        np.testing.assert_array_equal(marian.row_sums, written["marian"].row_sums)


@pytest.mark.parametrize("reorder", REORDER)
@pytest.mark.parametrize("io", IO)
@pytest.mark.parametrize("prefetch", ["auto", "wait", "none"])
def test_every_way_in_gives_the_same_bytes(path, expected, io, prefetch, reorder):
    for verify in (False, True):
        model = load(path, "avx2", reorder, io, prefetch, verify=verify)
        assert stored(model) == expected
        assert dict(model.assets) == ASSETS
        assert np.shares_memory(model["head"].data, model["embed"].data)
        assert not model["up"].data.flags.writeable


def test_reordering_does_not_change_a_product(path):
    x = np.random.default_rng(0).standard_normal((3, 1024), np.float32)
    products = [matmul(x, load(path, layout)["large"]) for layout in ("portable", "auto")]
    np.testing.assert_array_equal(*products)


@pytest.mark.parametrize("io", IO)
def test_tensors_outlive_the_model(path, expected, io):
    with load(path, "avx2", io=io) as model:
        tensors = dict(model)
    with pytest.raises(ValueError, match="closed"):
        model["up"]
    model.close()
    del model
    gc.collect()
    assert stored(tensors) == expected


@pytest.mark.parametrize("io", IO)
def test_close_lets_go_of_the_files(path, io):
    process = pytest.importorskip("psutil").Process()
    count = getattr(process, "num_fds", None) or process.num_handles
    load(path, "avx2", io=io).close()
    gc.collect()
    before = count()
    with load(path, "avx2", io=io) as model:
        model["up"]
    assert count() <= before
    write_model(path, seed=1)  # Windows refuses this while the file is mapped
    assert load(path).content_id != model.content_id


@pytest.mark.parametrize("reorder", REORDER)
@pytest.mark.parametrize("io", IO)
def test_writes_stay_in_one_model(path, expected, io, reorder):
    before = path.read_bytes()
    model = load(path, "avx2", reorder, io, writable=True)
    model["norm"][:] = 9
    model["embed"].data[:] = 100
    assert (model["norm"] == 9).all()
    assert (model["head"].data == 100).all()
    assert stored(load(path, "avx2")) == expected
    assert path.read_bytes() == before


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, "mmap", "array"])
def test_a_buffer_is_used_in_place(path, expected, kind):
    if kind == "mmap":
        with open(path, "rb") as file:
            buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    else:
        buffer = np.fromfile(path, np.uint8) if kind == "array" else kind(path.read_bytes())
    model, raw = load(buffer, "portable"), np.frombuffer(buffer, np.uint8)
    assert np.shares_memory(model["up"].data, raw)
    assert np.shares_memory(model["norm"], raw)
    assert not model["norm"].flags.writeable
    assert stored(load(buffer, "avx2", verify=True)) == expected


def test_shared_memory_can_be_longer_and_can_be_closed_afterwards(path, expected):
    content = path.read_bytes()
    memory = SharedMemory(create=True, size=len(content) + 5000)
    try:
        memory.buf[: len(content)] = content
        with load(memory, "avx2") as model:
            assert stored(model) == expected
        memory.close()
    finally:
        memory.unlink()


def test_a_writable_model_leaves_its_buffer_alone(path):
    buffer = bytearray(path.read_bytes())
    load(buffer, "avx2", "memory", writable=True)["norm"][:] = 9
    assert buffer == path.read_bytes()


@pytest.mark.parametrize("refused", ["mapping", "uncached open", "uncached read"])
def test_a_refusing_filesystem_gets_plain_reads(path, expected, monkeypatch, refused):
    open_read, read_at, uncached_fds, refusals = system.open_read, system.read_at, set(), []

    def refuse(*_, **__):
        refusals.append(refused)
        raise OSError(errno.EINVAL, "refused")

    def choosy_open(path, *, uncached=False):
        if uncached and refused == "uncached open":
            refuse()
        fd = open_read(path)
        (uncached_fds.add if uncached else uncached_fds.discard)(fd)
        return fd

    def choosy_read(fd, *arguments):
        return refuse() if fd in uncached_fds else read_at(fd, *arguments)

    monkeypatch.setattr(system, "map_file", refuse)
    monkeypatch.setattr(system, "open_read", choosy_open)
    monkeypatch.setattr(system, "read_at", choosy_read)
    assert stored(load(path, "avx2", io="mmap" if refused == "mapping" else "direct")) == expected
    assert refusals


@pytest.mark.parametrize("io", IO)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: b"", "empty"),
        (lambda content: content[:100], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content + b"\n", "trailing"),
        (lambda content: b"PK" + content, "magic"),
        (lambda content: content[:300] + b"?" + content[301:], "index"),
    ],
)
def test_bad_files_are_refused(path, io, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(FormatError, match=f"model.bin: .*{message}"):
        load(path, io=io)


@pytest.mark.parametrize("io", IO)
def test_verify_finds_damaged_data(path, io):
    flip_byte(path, offset_of(path, "norm"))
    with pytest.raises(FormatError, match="'norm' is damaged"):
        load(path, io=io, verify=True)


def test_a_file_that_shrinks_while_it_is_read(path, monkeypatch):
    read_at = system.read_at
    monkeypatch.setattr(system, "read_at", lambda *arguments: min(read_at(*arguments), 50_000))
    with pytest.raises(FormatError, match="truncated while"):
        load(path, "portable", io="read")


def test_things_that_are_not_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")
    with pytest.raises((FormatError, IsADirectoryError), match=tmp_path.name):
        load(tmp_path)
    with pytest.raises(TypeError, match="path or a contiguous buffer"):
        load(3)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs FIFOs")
def test_a_fifo_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FormatError, match="not a regular file"):
        load(tmp_path / "pipe")


@pytest.mark.parametrize("option", ["layout", "reorder", "io", "prefetch"])
def test_unknown_choices_are_named(path, option):
    with pytest.raises(ValueError, match=f"unknown {option} 'fast'; use "):
        load(path, **{option: "fast"})


def test_skipped_experts_are_left_where_they_lie(tmp_path, cache_folder):
    expert = "layers.0.experts.0.up"
    tensors = {"dense": ("q8_0", (16, 32)), expert: ("q8_0", (1024, 256))}
    path = write_model(tmp_path / "moe.bin", tensors=tensors)
    assert load(path, "avx2")[expert].layout == "avx2"
    whole = set(cache_folder.glob("*.variant"))

    flip_byte(path, offset_of(path, expert))
    model = open_model(path, Options("avx2", verify=True, skip_experts=True))
    assert (model["dense"].layout, model[expert].layout) == ("avx2", "portable")
    (dense,) = set(cache_folder.glob("*.variant")) - whole
    assert list(load(dense, "avx2")) == ["dense"]
    with pytest.raises(FormatError, match="is damaged"):
        load(path, "avx2")


def test_importing_the_loader_imports_nothing_slow():
    slow = {"click", "concurrent.futures", "logging", "torch", "tqdm"}
    code = "import sys, llama_convert.loader; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "llama_convert.loader.opening" in modules
    assert not slow.intersection(modules)
