"""Damaged weights are never handed out, and sound ones are checked only once."""

import errno
import os
import shutil
import sys
import threading
import time

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, checked, save, validate
from llama_convert.format.container import Container, map_container
from llama_convert.loader import ExpertCache, load, load_state, save_state
from llama_convert.loader.opening import Options, open_model
from llama_convert.loader.variants.cache import Cache
from llama_convert.loader.variants.copies import cached_conversion
from llama_convert.native import system
from llama_convert.runtime import Decoder, Encoder
from support.editing import Editor
from support.packed_files import TENSORS, flip_byte, stored, write_model
from support.tiny_models import tiny_family, tiny_llama
from support.users import ALICE, BOB, acting_as, as_root, folder_for_everyone

pytestmark = pytest.mark.filterwarnings("error")
LARGE = TENSORS | {"huge": ("q8_0", (9000, 1024))}  # enough to be prefetched in the background
EXPERT = "layers.0.experts.0.up"


@pytest.fixture
def hashed(monkeypatch):
    """The names of the tensors that have had a piece checked, once for each piece."""
    names, check = [], Container.check_piece

    def noting(self, number, *arguments):
        if number < self.header.tensor_count:
            names.append(self.index.names[number])
        check(self, number, *arguments)

    monkeypatch.setattr(Container, "check_piece", noting)
    return names


@pytest.fixture
def later(monkeypatch):
    """Put the clock well past the tick in which any file was written."""
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 60 * 10**9)


@pytest.fixture
def decay(monkeypatch):
    """Return a function that damages a tensor as a disk does, changing no time of its file."""
    frozen, identity = {}, system.identity

    def damage_silently(path, name):
        with open(path, "rb") as file:
            before = identity(file.fileno())
        frozen[before[1]] = before
        damage(path, name)
        monkeypatch.setattr(system, "is_cached", lambda *_: False)

    monkeypatch.setattr(system, "identity", lambda fd: frozen.get(identity(fd)[1], identity(fd)))
    return damage_silently


def damage(path, name):
    index = map_container(path).index
    flip_byte(path, index.offset(index.tensors[name]) + 5)


def with_id_of(path, other):
    editor = Editor(path.read_bytes())
    return editor.set_header(content_id=map_container(other).header.content_id).write(path)


def records(folder):
    return list(folder.glob("*.checked"))


@pytest.mark.parametrize("tensors", [TENSORS, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("layout", ["avx2", "ssse3"], ids=["own layout", "variant"])
@pytest.mark.parametrize(
    "options",
    [{}, {"prefetch": "none"}, {"prefetch": "wait"}, {"io": "read"}, {"io": "direct"},
     {"writable": True}, {"reorder": "memory"}, "buffer"],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("name", ["norm", "large"])
def test_a_damaged_tensor_is_never_handed_out(tmp_path, later, tensors, layout, options, name):
    path = write_model(tmp_path / "model.bin", "avx2", tensors)
    load(path, layout, prefetch="wait").close()  # so there is a record, and any variant
    damage(path, name)
    source, options = (path.read_bytes(), {}) if options == "buffer" else (path, options)
    for _ in range(2):
        with pytest.raises(FormatError, match=f"'{name}' is damaged"):
            load(source, layout, **options)[name]


def test_a_tied_name_is_checked_too(path):
    damage(path, "embed")
    with pytest.raises(FormatError, match="'embed' is damaged"):
        load(path, "portable", prefetch="none")["head"]


@pytest.mark.parametrize("kind", ["decoder", "encoder", "load_model", "load_state_dict"])
def test_no_engine_opens_a_damaged_model(tmp_path, kind):
    pytest.importorskip("torch")
    from llama_convert.loader import torch as adapter

    source = tmp_path / "in"
    tiny_family(source, "bert") if kind == "encoder" else tiny_llama(source)
    convert(source, path := tmp_path / "out.bin", dtype="q8_0", layout="native")
    damage(path, next(name for name in map_container(path).index.tensors if "1." in name))
    opener = {"decoder": Decoder, "encoder": Encoder}.get(kind) or getattr(adapter, kind)
    with pytest.raises(FormatError, match="is damaged"):
        opener(path)


@pytest.mark.parametrize("options", [{}, {"prefetch": "none"}, {"io": "read"}], ids=str)
def test_a_damaged_variant_is_rebuilt(path, expected, cache_folder, options):
    load(path, "avx2").close()
    (variant,) = cache_folder.glob("*.variant")
    damage(variant, "large")
    assert stored(load(path, "avx2", **options)) == expected
    validate(variant)


@pytest.mark.parametrize("part", ["tensor", "asset", "decay"])
def test_a_damaged_copy_of_another_format_is_rebuilt(tmp_path, decay, part):
    (source := tmp_path / "model.gguf").write_bytes(b"GGUF")
    with cached_conversion(source, write_model) as copy:
        sound = copy.read_bytes()
    if part == "asset":
        flip_byte(copy, sound.rindex(b"{}"))
    else:
        (decay if part == "decay" else damage)(copy, "large")
    with cached_conversion(source, write_model) as copy:
        assert copy.read_bytes() == sound


def test_writers_leave_nothing_to_check(tmp_path, hashed):
    weights = {"up_proj.weight": np.ones((64, 64), np.float32)}
    save(weights, saved := tmp_path / "saved.bin")
    convert(saved, converted := tmp_path / "converted.bin", dtype="q8_0")
    load(converted, "avx2").close()
    with cached_conversion(saved, lambda path: save(weights, path)) as copy:
        hashed.clear()
        for path in (saved, converted, copy):
            assert stored(load(path, "avx2"))
    assert hashed == []


@pytest.mark.parametrize("layout", ["portable", "avx2"])
@pytest.mark.parametrize("checker", ["load", "take", "background", "build", "validate"])
def test_a_copy_is_checked_once(tmp_path, later, hashed, layout, checker):
    path = write_model(tmp_path / "copy.bin", layout, LARGE)
    if checker == "validate":
        validate(path)
    elif checker == "take":
        dict(load(path, layout, prefetch="none"))
    elif checker == "background":
        load(path, layout)
        for thread in threading.enumerate():
            if thread.name == "llama-prefetch":
                thread.join()
    else:
        load(path, "ssse3" if checker == "build" else layout, prefetch="wait")
    index = map_container(path).index
    assert len(hashed) == sum(
        index.spec(index.tensors[n]).piece_count for n in LARGE.keys() - {"head"}
    )
    hashed.clear()
    assert stored(load(path, layout))
    assert hashed == []


def test_a_tool_pays_only_for_what_it_takes(path, later, hashed, cache_folder):
    damage(path, "large")
    with load(path, "portable", prefetch="none") as model:
        assert model["norm"].shape == model["norm"].shape == (64,)
        assert len(model.content_id) == 32
    assert (hashed, records(cache_folder)) == (["norm"], [])


def test_paging_checks_the_dense_part_once_and_vouches_for_no_expert(tmp_path, later, hashed):
    path = write_model(
        tmp_path / "moe.bin", tensors={"w": ("f32", (9,)), EXPERT: ("q8_0", (16, 32))}
    )
    damage(path, EXPERT)
    for _ in range(2):
        open_model(path, Options("portable", skip_experts=True)).close()
    assert hashed == ["w"]
    with pytest.raises(FormatError, match="is damaged"):
        load(path, "portable")
    with (
        ExpertCache(path, 1) as cache,
        pytest.raises(FormatError, match="is damaged"),
        cache.acquire(0, [0]),
    ):
        pass


def test_a_write_to_a_writable_model_is_not_taken_for_damage(tmp_path):
    path = write_model(tmp_path / "model.bin", "avx2")
    with load(path, "avx2", prefetch="none", writable=True) as model:
        model["embed"].data[:] = 7
        assert (dict(model)["head"].data == 7).all()
        assert model.content_id == load(path).content_id


@pytest.mark.skipif(sys.platform == "win32", reason="Wine keeps no time of change")
def test_damage_that_puts_the_mtime_back(path, later):
    load(path, "portable").close()
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    damage(path, "norm")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(FormatError, match="is damaged"):
        load(path, "portable")


@pytest.mark.parametrize("tick", [4_000_001, 2 * 10**9], ids=["jiffies", "FAT"])
@pytest.mark.parametrize("writer", ["ours", "another"])
def test_a_write_in_the_same_tick(tmp_path, monkeypatch, tick, writer):
    """On a clock that stands still, every write gets the same times. Only utime can give others."""
    now, identity, utime, set_back = 1_700_000_000 * tick, system.identity, os.utime, []

    def coarse(fd):
        status = os.fstat(fd)
        return *identity(fd)[:3], now - tick * (status.st_mtime_ns in set_back), now

    def noting(path, ns):
        utime(path, ns=ns)
        set_back.append(os.stat(path).st_mtime_ns)

    monkeypatch.setattr(system, "identity", coarse)
    monkeypatch.setattr(os, "utime", noting)
    monkeypatch.setattr(time, "time_ns", lambda: now + tick // 2)
    path = tmp_path / "model.bin"
    save({"norm": np.ones(9)}, path) if writer == "ours" else write_model(path)
    load(path, "portable").close()
    damage(path, "norm")
    with pytest.raises(FormatError, match="is damaged"):
        load(path, "portable")


def test_a_large_file_that_was_just_written_is_recorded(tmp_path, cache_folder, monkeypatch):
    path, waits = write_model(tmp_path / "model.bin", tensors=LARGE), []
    if not path.stat().st_ctime_ns % 10**9:
        pytest.skip("this filesystem keeps whole seconds")
    monkeypatch.setattr(time, "time_ns", lambda: path.stat().st_ctime_ns)
    monkeypatch.setattr(time, "sleep", waits.append)
    load(path, "portable", prefetch="wait").close()
    assert (len(waits), len(records(cache_folder))) == (1, 1)


@pytest.mark.parametrize("options", [{}, {"prefetch": "wait"}, {"io": "read"}], ids=str)
def test_a_cold_read_finds_decay_and_later_loads_know(tmp_path, decay, monkeypatch, options):
    save({"w": np.ones(1 << 20)}, path := tmp_path / "model.bin")
    decay(path, "w")
    for _ in ("cold", "warm"):
        with pytest.raises(FormatError, match="'w' is damaged"):
            load(path, **options)["w"]
        monkeypatch.setattr(system, "is_cached", lambda *_: True)


def test_a_decayed_variant_is_rebuilt(path, expected, cache_folder, decay):
    load(path, "avx2").close()
    decay(*cache_folder.glob("*.variant"), "large")
    assert stored(load(path, "avx2")) == expected


def test_a_system_that_cannot_tell_what_is_cached_checks_once(tmp_path, hashed, monkeypatch):
    save({"w": np.ones(1 << 20)}, tmp_path / "model.bin")
    monkeypatch.setattr(system, "is_cached", lambda *_: None)
    assert load(tmp_path / "model.bin")["w"].all()
    assert hashed == []


@pytest.mark.parametrize("layout", ["portable", "ssse3"])
@pytest.mark.parametrize("first", ["sound", "other"])
@pytest.mark.parametrize("prefetch", ["auto", "none"])
def test_another_models_id_shares_no_variant(path, expected, tmp_path, layout, first, prefetch):
    other = with_id_of(write_model(tmp_path / "other.bin", layout, seed=1), path)
    if first == "sound":
        load(path, "avx2").close()
    with pytest.raises(FormatError, match="states the content id"):
        load(other, "avx2", prefetch=prefetch)
    assert stored(load(path, "avx2")) == expected


@pytest.mark.parametrize("layout", ["portable", "ssse3"])
def test_another_models_id_fails_verification_and_gets_no_state(cli, path, tmp_path, layout):
    other = with_id_of(write_model(tmp_path / "other.bin", layout, seed=1), path)
    save_state({"keys": np.ones(3)}, tmp_path / "state", model=load(path))
    with pytest.raises(FormatError, match="states the content id"):
        load_state(tmp_path / "state", model=load(other, layout, prefetch="none"))
    with pytest.raises(FormatError, match="states the content id"):
        validate(other)
    assert cli("verify", other).exit_code == 1
    convert(other, tmp_path / "mended.bin")
    validate(tmp_path / "mended.bin")


@pytest.mark.parametrize("cause", ["read-only", "below a file", "memory"])
def test_without_a_writable_cache_a_process_checks_once(
    path, later, hashed, cache_folder, monkeypatch, cause
):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "read-only")

    if cause == "read-only":
        monkeypatch.setattr(system, "open_write", refuse)
    elif cause == "below a file":
        monkeypatch.setenv("LLAMA_CONVERT_CACHE", str(path / "cache"))
    for _ in range(2):
        load(path, "portable", "memory" if cause == "memory" else "cache").close()
    assert (hashed.count("norm"), records(cache_folder)) == (1, [])


def test_records_are_few_empty_and_nameless(tmp_path, cache_folder, monkeypatch, hashed):
    monkeypatch.setattr(checked, "MOST_RECORDS", 6)
    (mine := cache_folder / "mine.checked").touch()
    for number in range(20):
        for record in records(cache_folder):  # so that the next is the newest on any clock
            os.utime(record, (number, number))
        save({"w": np.ones(1)}, last := tmp_path / f"secret-{number}.bin")
    assert len(records(cache_folder)) <= 7
    assert not any("secret" in r.name or r.stat().st_size for r in records(cache_folder))
    load(last)
    assert hashed == []
    Cache().prune(0)
    assert list(cache_folder.iterdir()) == [mine]


@as_root
def test_one_users_check_serves_another(path, later, hashed, monkeypatch):
    with folder_for_everyone() as folder:
        monkeypatch.setenv("LLAMA_CONVERT_CACHE", str(folder))
        os.chmod(model := shutil.copy(path, folder), 0o644)
        for user in (ALICE, BOB):
            with acting_as(user):
                load(model, "portable").close()
    assert hashed.count("norm") == 1
