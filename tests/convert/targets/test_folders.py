"""A folder appears whole or not at all, and never at the cost of the user's other files."""

import errno
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.native import system

CONFIG = b'{"dtype": "float32"}'
TEMPLATE = "additional_chat_templates/tools.jinja"


def model(folder, assets=None, value=1.0):
    assets = {"config.json": CONFIG} | (assets or {})
    save({"w": np.full(4, value, np.float32)}, folder / "in.bin", assets=assets)
    return folder / "in.bin"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def fill(folder, names):
    folder.mkdir()
    for name in names:
        (folder / name).write_bytes(b"old")
    return folder


@pytest.mark.parametrize("exists", [False, True])
def test_a_new_or_empty_folder_gets_everything(tmp_path, exists):
    source = model(tmp_path, {TEMPLATE: b"{{ x }}", "merges.txt": b""})
    out = fill(tmp_path / "out", []) if exists else tmp_path / "out"
    planned = convert(source, out, to="hf", dry_run=True)
    assert out.exists() == exists
    convert(source, out, to="hf")
    found = contents(out)
    assert planned.size == sum(map(len, found.values()))
    assert found.pop("model.safetensors")
    assert found == {"config.json": CONFIG, TEMPLATE: b"{{ x }}", "merges.txt": b""}
    assert sorted(os.listdir(tmp_path)) == ["in.bin", "out"]


def test_the_current_folder_can_be_the_output(tmp_path, monkeypatch):
    source = model(tmp_path)
    monkeypatch.chdir(fill(tmp_path / "out", []))
    convert(source, ".", to="hf")
    assert sorted(os.listdir()) == ["config.json", "model.safetensors"]


def test_force_replaces_the_weights_and_keeps_the_rest(tmp_path):
    kept = ["README.md", "adapter_model.safetensors", "pytorch_model.bin"]
    stale = ["model.safetensors.index.json", "model-00001-of-00002.safetensors"]
    out = fill(tmp_path / "out", [*kept, *stale, "config.json"])
    with pytest.raises(FileExistsError, match=r"not empty.*--force"):
        convert(model(tmp_path), out, to="hf")
    convert(model(tmp_path), out, to="hf", force=True)
    found = contents(out)
    assert found.pop("model.safetensors")
    assert found == {"config.json": CONFIG, **dict.fromkeys(kept, b"old")}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("fault", ["values", "disk", "interrupt"])
def test_a_failure_changes_nothing(tmp_path, monkeypatch, exists, fault):
    source, out = model(tmp_path, value=1e9 if fault == "values" else 1), tmp_path / "out"
    if exists:
        fill(out, ["config.json", "model.safetensors", "model.safetensors.index.json"])
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    error = OSError(errno.ENOSPC, "full") if fault == "disk" else KeyboardInterrupt()
    write_at = system.write_at

    def fail_on_the_weights(fd, data, offset):
        if offset:
            raise error
        write_at(fd, data, offset)

    monkeypatch.setattr(system, "write_at", fail_on_the_weights)
    with pytest.raises(FormatError if fault == "values" else type(error)) as caught:
        convert(source, out, to="hf", dtype="f16", force=True)
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before
    if fault == "disk":
        assert caught.value.filename == str(out / "model.safetensors")


def test_asset_names_stay_in_the_folder(tmp_path):
    unsafe = [
        *("../up.txt", str(tmp_path / "absolute.txt"), "..\\up.txt", "C:up.txt", "a/b.txt", ".."),
        *("a.txt:stream", "NUL", "com1.txt", "config.json.", "CONFIG.JSON", ".bashrc", "x" * 256),
        *("additional_chat_templates/../../up.txt", "additional_chat_templates", "\x1b[2J"),
        *("Model.safetensors", "model.safetensors.index.json"),
    ]
    summary = convert(model(tmp_path, dict.fromkeys(unsafe, b"x")), tmp_path / "out", to="hf")
    assert set(contents(tmp_path)) == {"in.bin", "out/config.json", "out/model.safetensors"}
    (notice,) = summary.notices
    assert "../up.txt" in notice
    assert notice.isprintable()


@pytest.mark.skipif(os.name == "nt", reason="making links needs a privilege on Windows")
def test_links_in_the_folder_are_not_written_through(tmp_path):
    elsewhere, out = fill(tmp_path / "blobs", ["config"]), fill(tmp_path / "out", [])
    (out / "config.json").symlink_to(elsewhere / "config")
    convert(model(tmp_path), out, to="hf", force=True)
    (out / "additional_chat_templates").symlink_to(elsewhere)
    with pytest.raises(FileExistsError, match="needs a real folder"):
        convert(model(tmp_path, {TEMPLATE: b"x"}), out, to="hf", force=True)
    assert contents(elsewhere) == {"config": b"old"}


def test_a_file_is_never_replaced_by_a_folder(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    with pytest.raises(FileExistsError, match="it is a file"):
        convert(model(tmp_path), tmp_path / "out", to="hf", force=True)


@pytest.mark.parametrize(
    "stated, expected",
    [
        ({}, {"dtype": "float32", "torch_dtype": "float32"}),
        ({"torch_dtype": "float16", "transformers_weights": "x"}, {"torch_dtype": "float32"}),
        (
            {"dtype": None, "text_config": {"dtype": "bfloat16"}, "vocabulary": {"dtype": 7}},
            {"dtype": "float32", "text_config": {"dtype": "float32"}, "vocabulary": {"dtype": 7}},
        ),
        ({"dtype": "float16", "quantization_config": {"bits": 4}},) * 2,
    ],
)
def test_the_config_tells_the_truth(tmp_path, stated, expected):
    source = model(tmp_path, {"config.json": json.dumps(stated).encode()})
    convert(source, tmp_path / "out", to="hf")
    assert json.loads((tmp_path / "out" / "config.json").read_bytes()) == expected


@pytest.mark.parametrize(
    "name, assets, message",
    [
        ("w", {}, "no config.json.*convert a folder"),
        ("token_embd.weight", {"config.json": CONFIG}, "GGUF's"),
        ("Wemb", {}, "Marian's"),
    ],
)
def test_a_model_that_transformers_could_not_open_is_refused(tmp_path, name, assets, message):
    save({name: np.ones(1)}, tmp_path / "in.bin", assets=assets)
    with pytest.raises(FormatError, match=message):
        convert(tmp_path / "in.bin", tmp_path / "out", to="hf")
    assert os.listdir(tmp_path) == ["in.bin"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_export_leaves_no_output_and_no_lasting_debris(tmp_path, exists):
    source = model(tmp_path)
    out = fill(tmp_path / "out", []) if exists else tmp_path / "out"
    script = (
        "import os, sys\n"
        "from llama_convert.convert import convert\n"
        "from llama_convert.convert.running import pipeline\n"
        "pipeline.Pipeline.check_inputs = lambda self: os._exit(9)\n"
        "convert(*sys.argv[1:], to='hf')"
    )
    assert subprocess.run([sys.executable, "-c", script, source, out]).returncode == 9
    assert (out.exists(), list(out.glob("[!.]*"))) == (exists, [])
    convert(source, out, to="hf")
    assert set(contents(tmp_path)) == {"in.bin", "out/config.json", "out/model.safetensors"}
