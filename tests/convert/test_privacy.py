"""Whatever is made from a private file is as private, from its first byte."""

import os
import shutil
import stat
import struct
import sys
import tempfile

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.convert.running.pipeline import Pipeline
from llama_convert.loader import load, save_state
from llama_convert.loader.torch import load_model, save_generation
from llama_convert.loader.variants.copies import cached_conversion
from llama_convert.runtime import Decoder
from support.adapters import save_adapter
from support.packed_files import write_model
from support.prose import ESSAY
from support.running import TOKENS
from support.tiny_models import tiny_llama
from support.users import STAFF, access, as_root

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs permission bits")
OUTPUTS = {
    "out.bin": {},
    "out.safetensors": {},
    "out.gguf": {"max_shard_size": "100K"},
    "out": {"to": "hf", "max_shard_size": "100K"},
}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def source(llama, tmp_path):
    """A model that anyone can read, in a folder of its own."""
    tmp_path.chmod(0o755)
    return made_public(shutil.copytree(llama, tmp_path / "home" / "model"))


@pytest.fixture
def public(tmp_path):
    (tmp_path / "public").mkdir()
    return tmp_path / "public"


def made_public(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return folder


def modes(folder):
    return {access(path)[0] for path in folder.rglob("*") if path.is_file()}


def exposed(folder):
    """Return the files with content that another user who can enter `folder` can read."""
    found = []
    for path in folder.iterdir():
        status = path.stat()
        if path.is_dir():
            found += exposed(path) if status.st_mode & stat.S_IXOTH else []
        elif status.st_size and status.st_mode & stat.S_IROTH:
            found.append(path.name)
    return found


@pytest.fixture
def seen(public, monkeypatch):
    """What was exposed in the public folder at the end of each pass over the weights."""
    passes, run = [], Pipeline.run

    def watching(*arguments, **options):
        run(*arguments, **options)
        passes.append(exposed(public))

    monkeypatch.setattr(Pipeline, "run", watching)
    return passes


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize(
    ("part", "mode", "wanted"),
    [
        ("model.safetensors", 0o644, 0o644),
        ("model.safetensors", 0o600, 0o600),
        ("model.safetensors", 0o640, 0o640),
        ("config.json", 0o400, 0o600),
        (".", 0o700, 0o600),
        ("..", 0o700, 0o600),
        ("..", 0o710, 0o640),
        ("..", 0o744, 0o600),
        ("..", 0o711, 0o644),
    ],
)
def test_an_output_has_no_reader_that_its_input_lacks(
    source, public, seen, name, part, mode, wanted
):
    (source / part).chmod(mode)
    convert(source, public / name, **OUTPUTS[name])
    assert modes(public) == {wanted}
    assert any(seen) == (wanted == 0o644)


def test_the_umask_and_a_replaced_file_still_narrow(source, public):
    (source / "config.json").chmod(0o640)
    convert(source, public / "out.bin")
    (public / "out.bin").chmod(0o666)
    convert(source, public / "out.bin")
    assert modes(public) == {0o660}
    os.umask(0o077)
    convert(source, public / "new.bin")
    assert access(public / "new.bin")[0] == 0o600


def test_a_link_is_judged_by_where_it_leads(source, public, tmp_path):
    source.parent.chmod(0o700)
    (tmp_path / "link").symlink_to(source)
    convert(tmp_path / "link", public / "out.bin")
    assert modes(public) == {0o600}


def test_a_folder_around_the_output_too_changes_nothing(source):
    source.parent.chmod(0o700)
    convert(source, source.parent / "out.bin")
    assert access(source.parent / "out.bin")[0] == 0o644


@pytest.mark.hub
def test_a_download_is_not_private_for_lying_in_a_private_home(hub_model, public, monkeypatch):
    name, status = "sentence-transformers/all-MiniLM-L6-v2", os.stat
    home = os.path.realpath(hub_model(name).parents[2])

    def in_private_home(path, **options):
        found = status(path, **options)
        return os.stat_result((found.st_mode & ~0o077, *found[1:])) if path == home else found

    monkeypatch.setattr(os, "stat", in_private_home)
    convert(f"hf://{name}", public / "out.bin")
    assert modes(public) == {0o644}


@as_root
def test_only_the_inputs_group_reads_the_output(source, public):
    os.chown(source.parent, -1, STAFF)
    source.parent.chmod(0o750)
    convert(source, public / "out.bin")
    assert access(public / "out.bin") == (0o640, 0, STAFF)
    (source / "config.json").chmod(0o640)  # for another group
    convert(source, public / "new.bin")
    assert access(public / "new.bin")[0] == 0o600


def test_the_mask_of_an_access_list_is_not_taken_for_a_group(source, public):
    owner, one_user, group, mask, others = (1, 6), (2, 4), (4, 0), (0x10, 4), (0x20, 0)
    entries = (struct.pack("<HHI", *e, 4242) for e in (owner, one_user, group, mask, others))
    try:
        os.setxattr(
            source / "config.json", "system.posix_acl_access", b"\2\0\0\0" + b"".join(entries)
        )
    except (AttributeError, OSError):
        pytest.skip("this system has no POSIX access lists")
    assert access(source / "config.json")[0] == 0o640
    convert(source, public / "out.bin")
    assert modes(public) == {0o600}


@pytest.mark.parametrize("option", ["adapters", "chat_template", "calibrate", "self"])
def test_every_input_counts_and_no_scratch_file_is_exposed(
    source, public, seen, tmp_path, monkeypatch, option
):
    monkeypatch.setattr("llama_convert.convert.calibration.texts.OWN_TOKENS", 256)
    secret = tmp_path / "secret"
    if option == "adapters":
        save_adapter(source, secret)
        made_public(secret).chmod(0o700)
    else:
        secret = source / "config.json" if option == "self" else secret
        if option != "self":
            secret.write_text(ESSAY + "{{ messages }}")
        secret.chmod(0o600)
    options = {"calibrate": "self"} if option == "self" else {option: secret}
    convert(source, public / "out.bin", dtype="q4_0", **options)
    assert (modes(public), any(seen)) == ({0o600}, False)


@pytest.mark.parametrize("command", ["diff", "convert"])
def test_a_compressed_input_is_unpacked_in_private(
    cli, tmp_path, public, seen, monkeypatch, command
):
    np.savez_compressed(path := tmp_path / "in.npz", w=np.ones(1000))
    path.chmod(0o600)
    monkeypatch.setattr(tempfile, "tempdir", str(public))
    assert cli(command, path, path if command == "diff" else public / "out.bin").exit_code == 0
    assert seen and not any(seen)


@pytest.mark.parametrize("name", ["out.gguf", "out"])
@pytest.mark.parametrize("size", ["100K", "200K"], ids=["same names", "other names"])
def test_force_keeps_replaced_files_private(source, public, name, size):
    convert(source, public / name, **OUTPUTS[name])
    for path in public.rglob("*-of-*"):
        path.chmod(0o600)
    convert(source, public / name, **OUTPUTS[name] | {"max_shard_size": size}, force=True)
    assert {access(path)[0] for path in public.rglob("*-of-*")} == {0o600}
    assert name != "out" or access(public / "out" / "config.json")[0] == 0o644


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_cache_follows_a_private_folder(source, cache_folder, when):
    def use():
        load(model, "avx2").close()
        with cached_conversion(model, write_model):
            return {access(entry)[0] for entry in cache_folder.glob("*.variant")}

    model = write_model(source / "model.bin")
    if when == "after":
        assert use() == {0o644}
    source.chmod(0o700)
    assert use() == {0o600}


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_state_is_as_private_as_its_model(source, public, mode):
    convert(source, path := source / "model.bin")
    path.chmod(mode)
    save_state({"keys": np.ones(3)}, public / "arrays", model=load(path))
    Decoder(path).context().save(public / "context")
    model = load_model(path)
    save_generation(model, public / "generation", TOKENS, model(TOKENS).cache)
    assert modes(public) == {mode}
