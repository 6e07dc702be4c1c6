import errno
import os
import shutil
import sys
import time

import numpy as np
import pytest

from llama_convert.format import FormatError, save, validate
from llama_convert.format.container import map_container
from llama_convert.format.inputs import parse_size
from llama_convert.loader import load
from llama_convert.loader.variants import variant as variant_module
from llama_convert.loader.variants.cache import Cache
from llama_convert.native import system
from support.packed_files import TENSORS, flip_byte, stored, write_model

pytestmark = pytest.mark.filterwarnings("error")  # falling back to memory must not go unnoticed


@pytest.fixture
def builds(monkeypatch):
    """The paths of the variants written so far."""
    written, write = [], variant_module.Variant.write

    def counting(self, plan, path):
        written.append(path)
        write(self, plan, path)

    monkeypatch.setattr(variant_module.Variant, "write", counting)
    return written


def variants(folder):
    return sorted(folder.glob("*.variant"))


def cached(path, age=0):
    """Return the model's variant, last used `age` hours ago."""
    with load(path, "avx2") as model:
        key = model.content_id
    (variant,) = (entry.path for entry in Cache().contents() if entry.key.startswith(key))
    for name in (variant, variant.removesuffix("variant") + "lock"):
        os.utime(name, (time.time() - 3600 * age,) * 2)
    return variant


def test_a_variant_is_an_ordinary_file_of_the_tensors_that_change(path, expected):
    variant = cached(path)
    validate(variant)
    assert stored(load(variant, "avx2")) == {
        name: planes for name, planes in expected.items() if name not in ("norm", "bias")
    }


def test_nothing_is_written_unless_needed(path, tmp_path):
    folder = tmp_path / "cache"
    save({"a": np.ones(3)}, tmp_path / "floats.bin")
    load(tmp_path / "floats.bin", "avx2", cache_dir=folder)
    load(path, "portable", cache_dir=folder)
    load(path, "avx2", reorder="memory", cache_dir=folder)
    assert all(file.suffix == ".checked" for file in folder.glob("*"))


def test_copies_and_other_layouts_share_one_variant(path, tmp_path, expected, builds):
    copy = shutil.copy(path, tmp_path / "copy.bin")
    reversed_order = {name: TENSORS[name] for name in reversed(TENSORS) if name != "head"}
    relaid = write_model(tmp_path / "b.bin", "ssse3", reversed_order | {"head": "embed"})
    for source in (path, path, copy, relaid, path.read_bytes()):
        assert stored(load(source, "avx2")) == expected
    assert len(builds) == 1


def test_cpu_types_and_layout_versions_share_a_folder(path, cache_folder, builds, monkeypatch):
    for layout in ("ssse3", "avx2", "ssse3", "avx2"):
        assert load(path, layout).layout == layout
    assert len(builds) == 2
    monkeypatch.setattr(variant_module, "LAYOUT_VERSION", 2)
    load(path, "avx2")
    assert len(variants(cache_folder)) == 3


def test_a_replaced_file_never_gets_a_stale_variant(path, tmp_path):
    cached(path)
    before = path.stat()
    write_model(path, seed=1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    fresh = write_model(tmp_path / "fresh.bin", "avx2", seed=1)
    assert stored(load(path, "avx2")) == stored(load(fresh, "avx2"))


def test_ties_follow_the_file_not_the_variant(path, tmp_path, builds):
    apart = write_model(tmp_path / "apart.bin", tensors=TENSORS | {"head": TENSORS["embed"]})
    assert load(apart, "portable").content_id == load(path, "portable").content_id
    for source in (path, apart, path, apart):
        with load(source, "avx2") as model:
            assert np.shares_memory(model["head"].data, model["embed"].data) == (source == path)
    assert len(builds) == 2


def test_damage_is_never_copied(path, cache_folder):
    index = map_container(path).index
    flip_byte(path, index.offset(index.tensors["large"]) + 1_050_000)
    for reorder in ("cache", "memory"):
        with pytest.raises(FormatError, match=r"model\.bin: tensor 'large' is damaged"):
            load(path, "avx2", reorder)
    assert not any(file.stat().st_size for file in cache_folder.iterdir())


@pytest.mark.parametrize("harm", ["empty", "cut", "index", "other model", "other layout", "model"])
def test_a_bad_variant_is_rebuilt(path, tmp_path, expected, builds, harm):
    variant = cached(path)
    if harm in ("empty", "cut"):
        os.truncate(variant, 0 if harm == "empty" else os.path.getsize(variant) - 1)
    elif harm == "index":
        flip_byte(variant, 300)
    elif harm == "model":
        write_model(variant, "avx2", seed=1)
    else:
        source = write_model(tmp_path / "b.bin", seed=1) if harm == "other model" else path
        load(source, "avx2" if harm == "other model" else "ssse3", cache_dir=tmp_path / "c").close()
        shutil.copy(*variants(tmp_path / "c"), variant)
    assert stored(load(path, "avx2")) == expected
    assert builds.count(variant) == 2


@pytest.mark.parametrize("io", ["mmap", "read"])
def test_verify_rebuilds_a_variant_with_damaged_data(path, expected, io):
    variant = cached(path)
    flip_byte(variant, os.path.getsize(variant) // 2)
    assert stored(load(path, "avx2", io=io, verify=True)) == expected
    validate(variant)


def test_the_folder_is_the_argument_the_variable_or_the_default(path, tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("LLAMA_CONVERT_CACHE", str(tmp_path / "variable"))
    load(path, "avx2", cache_dir=tmp_path / "argument")
    assert [v.parent.name for v in tmp_path.glob("*/*.variant")] == ["argument"]
    load(path, "avx2")
    monkeypatch.setenv("LLAMA_CONVERT_CACHE", "")
    load(path, "avx2")
    folders = {variant.relative_to(tmp_path).parts[0] for variant in tmp_path.rglob("*.variant")}
    assert folders == {"argument", "variable", "llama-convert"}


def test_the_least_recently_used_variant_is_evicted(tmp_path, monkeypatch):
    old, newer, newest = (write_model(tmp_path / f"{n}.bin", seed=n) for n in range(3))
    first, second = cached(old, age=2), cached(newer, age=1)
    load(old, "avx2").close()
    monkeypatch.setenv("LLAMA_CONVERT_CACHE_SIZE", str(os.path.getsize(first) * 5 // 2))
    third = cached(newest)
    assert [os.path.exists(variant) for variant in (first, second, third)] == [True, False, True]


def test_a_variant_in_use_is_not_evicted(path, cache_folder, expected):
    with load(path, "avx2") as model:
        tensors = dict(model)
    assert Cache().prune(0) == []
    assert stored(tensors) == expected
    del tensors
    assert len(Cache().prune(0)) == 1
    assert not list(cache_folder.iterdir())


def test_pruning_removes_only_our_own_files(path, tmp_path):
    others = [tmp_path / name for name in ("notes.variant", "poetry.lock")]
    for other in others:
        other.write_text("mine")
    load(path, "avx2", cache_dir=tmp_path).close()
    Cache(tmp_path).prune(0)
    assert sorted(tmp_path.iterdir()) == sorted([path, *others])


def refuse(code):
    def refusal(*_, **__):
        raise OSError(code, os.strerror(code))

    return refusal


def assert_warns_once_and_works(path, expected, cause):
    with pytest.warns(RuntimeWarning, match=f"{cause}.*private memory") as caught:
        models = [load(path, "avx2") for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert all(stored(model) == expected for model in models)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("open_write", errno.EROFS),
        ("preallocate", errno.ENOSPC),
        ("write_at", errno.ENOSPC),
        ("flush", errno.ENOSPC),
    ],
)
def test_a_read_only_or_full_cache(path, expected, cache_folder, monkeypatch, call, code):
    monkeypatch.setattr(system, call, refuse(code))
    assert_warns_once_and_works(path, expected, os.strerror(code))
    assert not any(file.stat().st_size for file in cache_folder.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_FSIZE")
def test_a_disk_that_really_refuses_the_space(path, expected):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        assert_warns_once_and_works(path, expected, "File too large")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_folder_that_cannot_be_made(path, expected, monkeypatch):
    monkeypatch.setenv("LLAMA_CONVERT_CACHE", str(path / "below a file"))
    assert_warns_once_and_works(path, expected, "below a file")


def test_a_variant_over_the_limit_is_not_cached(path, expected, cache_folder, monkeypatch):
    monkeypatch.setenv("LLAMA_CONVERT_CACHE_SIZE", "1M")
    assert_warns_once_and_works(path, expected, "LLAMA_CONVERT_CACHE_SIZE")
    assert {file.suffix for file in cache_folder.iterdir()} <= {".checked"}


def test_a_read_only_cache_serves_what_it_has(path, expected, builds, monkeypatch):
    cached(path, age=1)
    monkeypatch.setattr(system, "open_write", refuse(errno.EROFS))
    assert stored(load(path, "avx2")) == expected
    assert len(builds) == 1


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("512", 512), ("2G", 2 << 30), (" 1.5 MiB", 3 << 19), ("1kb", 1024)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["lots", "-1G", "1e999", "2X", "G"])
def test_a_bad_limit_is_named(path, monkeypatch, text):
    monkeypatch.setenv("LLAMA_CONVERT_CACHE_SIZE", text)
    with pytest.raises(ValueError, match=r"LLAMA_CONVERT_CACHE_SIZE: .* is not a size"):
        load(path, "avx2")
