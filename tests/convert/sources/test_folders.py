"""Hugging Face folders, as downloads and training runs really leave them."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from llama_convert.convert import convert
from support.source_files import LFS_POINTER, assert_converts, assert_refused

INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
ASSETS = {
    "config.json": '{"model_type": "tiny", "note": "café"}'.encode(),
    "generation_config.json": b"{}",
    "preprocessor_config.json": b"{}",
    "tokenizer.json": b'{"model": {}}',
    "tokenizer.model": b"\n\xff\xfe",
    "merges.txt": b"a b\n",
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model/additional_chat_templates").mkdir(parents=True)
    for name, content in ASSETS.items():
        (tmp_path / "model" / name).write_bytes(content)
    return tmp_path / "model"


def write(path, names="abcd"):
    tensors = {f"{name}.weight": torch.randn(3, 2) for name in names}
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    return tensors


def write_sharded(folder, shards=SHARDS, index=INDEX):
    parts = [
        write(folder / shard, names) for shard, names in zip(shards, ["ab", "cd"], strict=True)
    ]
    shard_of = {name: shard for shard, part in zip(shards, parts, strict=True) for name in part}
    (folder / index).write_text(
        json.dumps({"metadata": {"total_size": 96}, "weight_map": shard_of})
    )
    return parts[0] | parts[1]


def edit_index(folder, old, new):
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(old, new))


def link(path, target):
    try:
        path.symlink_to(target)
    except OSError:
        pytest.skip("this account cannot make symbolic links")


def test_training_folder(folder):
    model = write(folder / "model.safetensors")
    (folder / "checkpoint-500").mkdir()
    others = ["model.fp16.safetensors", "optimizer.pt", "pytorch_model.bin", "training_args.bin"]
    for name in (*others, "checkpoint-500/model.safetensors"):
        write(folder / name)
    for name in ("README.md", "trainer_state.json", "._config.json", "modeling.py"):
        (folder / name).write_text("?")
    result = assert_converts(folder, model)
    assert result.assets == ASSETS
    assert result.left_out == [
        ", ".join(others),
        "README.md, checkpoint-500/, modeling.py, trainer_state.json",
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shards", "index"),
    [
        (SHARDS, INDEX),
        (["first.safetensors", "mtp.safetensors"], INDEX),
        ([f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)], "pytorch_model.bin.index.json"),
        ([s.replace("model", "model.fp16") for s in SHARDS], "model.safetensors.index.fp16.json"),
    ],
)
def test_folder_index_or_any_shard_gives_the_whole_model(folder, shards, index):
    model = write_sharded(folder, shards, index)
    stray = write(folder / "stray.safetensors", "x")
    for given in (folder, folder / index, folder / shards[1]):
        assert assert_converts(given, model).assets == ASSETS
    assert assert_converts(folder / "stray.safetensors", stray).assets == {}


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "model.fp16.safetensors", "model.pth"]
)
def test_standard_file_takes_the_assets_beside_it(folder, name):
    assert assert_converts(folder / name, write(folder / name)).assets == ASSETS


def test_the_one_model_of_any_name(folder):
    for name in ("optimizer.pt", "rng_state_0.pth", "last.ckpt.part"):
        write(folder / name)
    assert assert_converts(folder, write(folder / "last.ckpt")).assets == ASSETS
    write(folder / "best")
    assert_refused(folder, "several models", "best, last.ckpt")


def test_an_earlier_output_is_the_model_only_when_alone(folder):
    first = write(folder / "in.pth")
    convert(folder, folder / "out.bin")
    assert_converts(folder, write(folder / "in.pth"))
    (folder / "in.pth").unlink()
    assert_converts(folder, first)


def test_split_gguf(tmp_path):
    arrays = {name: np.full(4, number, "f4") for number, name in enumerate("abc")}
    writer = gguf.GGUFWriter(tmp_path / "tiny.gguf", "tiny", split_max_tensors=1)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert assert_converts(tmp_path, arrays).left_out == []


def test_adapters(folder):
    adapter = write(folder / "adapter_model.safetensors", "x")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="only an adapter"):
        assert "adapter_config.json" in assert_converts(folder, adapter).assets
    model = write(folder / "model.safetensors")
    assert_refused(folder, "adapter beside its weights", "--adapter", "--partial")
    with pytest.warns(UserWarning, match="adapter beside"):
        result = assert_converts(folder, model, partial=True)
    assert result.assets == ASSETS
    assert result.left_out == ["adapter_model.safetensors", "adapter_config.json"]


def test_folder_without_weights_points_to_those_below(folder):
    assert_refused(folder, "no model weights")
    write(folder / "training_args.bin")
    for name in ("checkpoint-1", "checkpoint-2"):
        (folder / name).mkdir()
        write(folder / name / "model.safetensors")
    assert_refused(folder, "checkpoint-1, checkpoint-2")


def test_shards_without_an_index(folder):
    model = write_sharded(folder)
    (folder / INDEX).unlink()
    assert_converts(folder, model)
    write(folder / SHARDS[1], "bc")
    assert_refused(folder, SHARDS[1], "b.weight")
    (folder / SHARDS[1]).unlink()
    assert_refused(folder / SHARDS[0], SHARDS[1], "missing")


def test_shards_are_checked_against_the_index(folder):
    write_sharded(folder)
    write(folder / SHARDS[1], "cx")
    assert_refused(folder, SHARDS[1], "lacks d.weight", dry_run=True)
    (folder / SHARDS[1]).unlink()
    assert_refused(folder, SHARDS[1], "missing", dry_run=True)


def test_what_the_index_does_not_list(folder):
    model = write_sharded(folder)
    second = write(folder / SHARDS[1], "acdx")
    with pytest.warns(UserWarning, match="does not list x.weight|states 96 bytes") as caught:
        result = assert_converts(folder, model | second | {"a.weight": model["a.weight"]})
    assert len(caught) == 2
    assert result.left_out == [f"a second a.weight in {SHARDS[1]}"]


@pytest.mark.parametrize("name", [SHARDS[1], INDEX, "tokenizer.json", "tokenizer.model"])
def test_pointer_among_the_files(folder, name):
    write_sharded(folder)
    (folder / name).write_bytes(LFS_POINTER)
    assert_refused(folder, name, "LFS")


@pytest.mark.parametrize("name", [INDEX, "config.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{"weight_map": {', "line 1"),
        (b"[]", "not a JSON object"),
        (b'{"weight_map": {"w": "a", "w": "b"}}', "duplicate key 'w'"),
    ],
)
def test_bad_json(folder, name, content, cause):
    write_sharded(folder)
    (folder / name).write_bytes(content)
    assert_refused(folder, name, cause)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(folder, encoding):
    model = write_sharded(folder)
    index = json.dumps(json.loads((folder / INDEX).read_bytes()), indent=2)
    (folder / INDEX).write_text(index, encoding, newline="\r\n")
    for name in ("config.json", "chat_template.jinja", "merges.txt"):
        (folder / name).write_bytes(ASSETS[name].decode().encode(encoding))
    assert assert_converts(folder, model).assets == ASSETS


@pytest.mark.parametrize("name", ["../{}", "a/../../{}", "..\\{}", "C:{}", "{}\0", None])
def test_shard_names_stay_inside_the_folder(folder, name):
    write_sharded(folder)
    outside = (folder / SHARDS[1]).rename(folder.parent / SHARDS[1])
    name = name.format(SHARDS[1]) if name else str(outside)
    edit_index(folder, f'"{SHARDS[1]}"', json.dumps(name))
    assert_refused(folder, INDEX, "outside")


@pytest.mark.parametrize("name", [SHARDS[1], "tokenizer.model"])
def test_links_stay_inside_the_folder(folder, name):
    write_sharded(folder)
    link(folder / name, (folder / name).rename(folder.parent / name))
    assert_refused(folder, name, "outside")


@pytest.mark.parametrize("store", ["blobs", "blobs/ab", "another disk"])
def test_download_caches_and_folders_of_links(folder, tmp_path, store):
    model = write_sharded(folder)
    (tmp_path / store).mkdir(parents=True)
    for number, path in enumerate([p for p in folder.rglob("*") if p.is_file()]):
        link(path, path.rename(tmp_path / store / str(number)))
    for given in (folder, folder / SHARDS[0]):
        assert assert_converts(given, model).assets == ASSETS


def test_one_file_cannot_be_two_shards(folder):
    tensors = write(folder / SHARDS[0], "ab")
    link(folder / SHARDS[1], SHARDS[0])
    shard_of = dict(zip(tensors, SHARDS, strict=True))
    (folder / INDEX).write_text(json.dumps({"weight_map": shard_of}))
    assert_refused(folder, "same file")
