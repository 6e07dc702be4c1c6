"""Inputs of kinds that break converters, beyond those in each format's own tests."""

import json
import sys
import types
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from support.source_files import LFS_POINTER, assert_converts, write_zip, zip_members


@pytest.fixture
def model():
    return {"embed.weight": torch.randn(5, 4), "norm.weight": torch.randn(4).half()}


def saved(folder, value):
    torch.save(value, folder / "in.pth")
    return folder / "in.pth"


def test_a_small_archive_with_zip64_records(tmp_path, model):
    members = zip_members(saved(tmp_path, model))
    with mock.patch("zipfile.ZIP64_LIMIT", 0):
        path = write_zip(tmp_path / "wide.pth", members)
    assert b"PK\6\6" in path.read_bytes()
    assert_converts(path, model)


def test_classes_of_an_absent_trainer_as_keys_and_as_dicts(tmp_path, model):
    """As PyTorch Lightning saves its callbacks and hyperparameters."""
    trainer = types.ModuleType("trainer")
    trainer.Callback = type("Callback", (), {"__module__": "trainer"})
    trainer.Options = type("Options", (dict,), {"__module__": "trainer"})
    checkpoint = {
        "state_dict": model,
        "callbacks": {trainer.Callback: {"best": torch.tensor(0.5)}},
        "hyper_parameters": trainer.Options(width=4),
    }
    with mock.patch.dict(sys.modules, trainer=trainer):
        path = saved(tmp_path, checkpoint)
    assert assert_converts(path, model).left_out == ["callbacks (1 tensor)", "hyper_parameters"]


def test_extreme_values_keep_their_bits(tmp_path):
    weight = torch.randn(8, 64)
    weight[0, :6] = torch.tensor([torch.nan, torch.inf, -torch.inf, 7e4, -0.0, 1e-44])
    assert_converts(saved(tmp_path, {"up.weight": weight}), {"up.weight": weight})


def test_long_names_and_odd_shapes(tmp_path):
    shapes = [(), (0,), (0, 8), (1, 1), (2, 1, 3, 2, 2)]
    tensors = {f"{'block.' * 20}größe/{n}:0": torch.randn(shape) for n, shape in enumerate(shapes)}
    assert_converts(saved(tmp_path, tensors), tensors)


def test_an_index_wins_over_a_consolidated_copy(tmp_path, model):
    shards = dict(zip(model, ["model-00001-of-00002.safetensors", "mtp.safetensors"], strict=True))
    for name, shard in shards.items():
        save_file({name: model[name]}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    save_file({"tok_embeddings.weight": torch.randn(5, 4)}, tmp_path / "consolidated.safetensors")
    assert assert_converts(tmp_path, model).left_out == ["consolidated.safetensors"]


@pytest.mark.parametrize("cause", ["empty", "LFS", "HTML", "truncated"])
def test_the_command_names_a_failed_download_and_leaves_nothing(cli, tmp_path, model, cause):
    path = saved(tmp_path, model)
    contents = {"empty": b"", "LFS": LFS_POINTER, "HTML": b"<!doctype html><html>"}
    path.write_bytes(contents.get(cause, path.read_bytes()[:-200]))
    result = cli(path, tmp_path / "out.bin")
    message = result.stderr.replace(str(tmp_path), "")
    assert (result.exit_code, "in.pth" in message, cause in message) == (1, True, True)
    assert list(tmp_path.iterdir()) == [path]
