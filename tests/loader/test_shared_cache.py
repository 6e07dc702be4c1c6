"""Permissions in the cache, and users without a home or with a folder in common."""

import os
import shutil
import sys

import pytest

from llama_convert.format.atomic import move_into_place, publishing
from llama_convert.loader import load
from llama_convert.loader.variants import cache
from llama_convert.loader.variants.cache import Cache
from llama_convert.loader.variants.copies import cached_conversion
from llama_convert.native import system
from support.packed_files import stored, write_model
from support.users import ALICE, BOB, STAFF, access, acting_as, as_root, folder_for_everyone

pytestmark = pytest.mark.filterwarnings("error")  # falling back to memory must not go unnoticed
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs permission bits")


@pytest.fixture(autouse=True)
def open_folder(tmp_path):
    """pytest's own folders are private, and so is whatever is made from a file in one."""
    tmp_path.chmod(0o755)


@pytest.fixture
def shared(path, monkeypatch):
    """A cache folder that anyone may write, with a model in it that anyone may read."""
    load(path, "avx2").close()  # imports all that other users will need
    with folder_for_everyone() as folder:
        monkeypatch.setenv("LLAMA_CONVERT_CACHE", str(folder))
        os.chmod(shutil.copy(path, folder), 0o644)
        yield folder


@pytest.fixture
def first_modes(monkeypatch):
    """The mode that each written file had before it had any content."""
    modes, preallocate = [], system.preallocate

    def noting(fd, size):
        modes.append(os.fstat(fd).st_mode & 0o777)
        preallocate(fd, size)

    monkeypatch.setattr(system, "preallocate", noting)
    return modes


@posix_only
@pytest.mark.parametrize(("mode", "wanted"), [(0o400, 0o600), (0o660, 0o640), (0o755, 0o644)])
def test_a_variant_has_its_models_readers(path, cache_folder, first_modes, mode, wanted):
    path.chmod(mode)
    load(path, "avx2").close()
    assert first_modes == [wanted]
    assert access(*cache_folder.glob("*.variant"))[0] == wanted


@posix_only
def test_the_variant_of_a_buffer_is_private(path, cache_folder):
    load(path.read_bytes(), "avx2").close()
    assert access(*cache_folder.glob("*.variant"))[0] == 0o600


@posix_only
def test_a_variant_follows_its_own_model_into_privacy(path, tmp_path, cache_folder):
    path.chmod(0o644)
    private_copy = shutil.copy(path, tmp_path / "copy.bin")
    os.chmod(private_copy, 0o600)
    for source in (path, private_copy):
        load(source, "avx2").close()
    assert access(*cache_folder.glob("*.variant"))[0] == 0o644
    path.chmod(0o600)
    load(path, "avx2").close()
    assert access(*cache_folder.glob("*.variant"))[0] == 0o600


@as_root
def test_root_warms_for_the_models_owner_and_no_other_group(shared):
    model = shared / "model.bin"
    os.chown(model, ALICE, STAFF)
    model.chmod(0o640)
    load(model, "avx2").close()
    assert access(*shared.glob("*-avx2-*.variant")) == (0o640, ALICE, STAFF)
    with acting_as(ALICE):  # who is not in the model's group
        load(model, "ssse3").close()
    assert access(*shared.glob("*-ssse3-*.variant")) == (0o600, ALICE, ALICE)


@as_root
@pytest.mark.parametrize("older_lock", [False, True])
def test_a_second_user_locks_records_a_use_and_evicts(shared, older_lock):
    with acting_as(ALICE):
        running = load(shared / "model.bin", "avx2")
    (lock,) = shared.glob("*.lock")
    os.utime(lock, (0, 0))
    if older_lock:
        lock.chmod(0o644)
    with acting_as(BOB):
        load(shared / "model.bin", "avx2").close()
        assert lock.stat().st_mtime > 0
        with cache.turn_to_build(str(lock), "absent", 0):
            assert cache.is_in_use(str(lock))
        assert Cache().prune(0) == []
        running.close()
        assert len(Cache().prune(0)) == 1
    assert os.listdir(shared) == ["model.bin"]


@as_root
def test_users_with_private_copies_leave_each_others_variants_alone(shared, expected):
    for user in (ALICE, BOB, ALICE, BOB):
        with acting_as(user):
            own = shutil.copy(shared / "model.bin", shared / f"{user}.bin")
            os.chmod(own, 0o600)
            assert stored(load(own, "avx2")) == expected
    found = sorted(map(access, shared.glob("*.variant")))
    assert found == [(0o600, ALICE, ALICE), (0o600, BOB, BOB)]


@as_root
@pytest.mark.parametrize("staged", [False, True])
def test_replacing_a_file_keeps_its_owner(path, tmp_path, first_modes, staged):
    os.chown(path, ALICE, STAFF)
    path.chmod(0o640)
    if staged:
        (tmp_path / "new").write_bytes(bytes(9))
        move_into_place(tmp_path / "new", path)
    else:
        with publishing(path, 9):
            assert first_modes == [0o640]
    assert (path.stat().st_size, access(path)) == (9, (0o640, ALICE, STAFF))


@posix_only
def test_without_a_home_the_cache_is_unusable(cli, path, tmp_path, expected, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("LLAMA_CONVERT_CACHE", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.warns(RuntimeWarning, match="no home folder.*LLAMA_CONVERT_CACHE"):
        assert stored(load(path, "avx2")) == expected
    for command in (("warm", path, "--layout", "avx2"), ("cache", "list"), ("cache", "prune")):
        result = cli(*command)
        assert result.exit_code == 1
        assert "LLAMA_CONVERT_CACHE" in result.output
        assert len(result.output.splitlines()) == 1
    assert cli("verify", path).exit_code == 0
    assert os.listdir() == ["model.bin"]


def test_a_converted_copy_is_built_once_for_each_state_of_its_source(tmp_path):
    def build(target):
        built.append(write_model(target, tensors={"w": ("f32", (len(built) + 1,))}))

    built, source = [], tmp_path / "model.gguf"
    for content, length in ((b"one", 1), (None, 1), (b"other", 2)):
        if content:
            source.write_bytes(content)
            source.chmod(0o600)
        with cached_conversion(source, build) as copy:
            assert len(load(copy)["w"]) == length
            assert sys.platform == "win32" or access(copy)[0] == 0o600
    with cached_conversion(source, build) as copy:
        assert len(Cache().prune(0)) == 1
        assert [cached.path for cached in Cache().contents()] == [str(copy)]


def test_a_failed_conversion_leaves_no_copy(path, cache_folder):
    def build(target):
        target.write_bytes(b"half")
        raise ValueError("refused")

    with pytest.raises(ValueError, match="refused"), cached_conversion(path, build):
        pass
    assert [file.suffix for file in cache_folder.iterdir()] == [".lock"]
