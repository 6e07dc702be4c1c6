"""Finding the model in training checkpoints and in pickled modules."""

import argparse
import collections
import copy

import pytest
import torch
from torch import nn

from llama_convert.convert.sources import open_source
from support.source_files import assert_converts, assert_refused

Pair = collections.namedtuple("Pair", "first second")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        block = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
        self.blocks = nn.ModuleList([block, block])
        self.recurrent = nn.GRU(4, 2)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.head.owner = [self]
        self.register_buffer("mask", torch.ones(3), persistent=False)


class AttributeDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        vars(self).update(entries)


@pytest.fixture
def save(tmp_path):
    def write(value, **options):
        torch.save(value, tmp_path / "in.pt", **options)
        return tmp_path / "in.pt"

    return write


def state():
    return Network().state_dict()


def optimizer_state():
    layer = nn.Linear(2, 2)
    moments = {"step": torch.tensor(1.0), "exp_avg": layer.weight}
    return {"state": {0: moments}, "param_groups": [{"lr": 0.1, "params": [0]}]}


def prefixed(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]
)
def test_whole_module_gives_its_state_dict(save, options):
    network = Network()
    path = save(network, **options)
    result = assert_converts(path, network.state_dict())
    assert "mask (1 tensor)" in result.left_out
    assert not any("_flat_weights" in entry for entry in result.left_out)
    tensors = open_source(path).tensors
    assert tensors["head.weight"] == tensors["embed.weight"]
    assert tensors["blocks.0.0.weight"] == tensors["blocks.1.0.weight"]


@pytest.mark.parametrize(
    "key", ["state_dict", "model", "module", "model_state_dict", "net", "params", "generator"]
)
def test_model_beside_training_state(save, key):
    model = state()
    checkpoint = {
        "adam": optimizer_state(),
        key: model,
        "model_ema": state(),
        "rng_state": {"cpu": torch.get_rng_state()},
        "loss": torch.tensor(0.5),
        "args": argparse.Namespace(lr=0.1),
    }
    assert assert_converts(save(checkpoint), model).left_out == [
        "adam (2 tensors)",
        f"model_ema ({len(model)} tensors)",
        "rng_state (1 tensor)",
        "loss (1 tensor)",
        "args",
    ]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: {"state_dict": {"module": model, "step": 3}},
        lambda model: {"model": None, "ema": model, "optimizer": optimizer_state()},
        lambda model: {"model": model, "state_dict": model},
        lambda model: (model, optimizer_state(), 7),
        lambda model: {"student": model, "torch_rng_state": torch.get_rng_state()},
        lambda model: argparse.Namespace(model=model, epoch=1),
        lambda model: AttributeDict(model=model, epoch=1),
        lambda model: AttributeDict(**model),
        lambda model: {"state": {"model": model, "optimizers": {"Adam": optimizer_state()}}},
        lambda model: {
            "run": {"model": model, "adam": optimizer_state(), "loss": torch.ones(3)},
            "step": torch.tensor(5),
        },
    ],
)
def test_wrappers(save, wrap):
    model = state()
    assert_converts(save(wrap(model)), model)


def test_a_tree_of_weights_with_a_part_named_model_keeps_every_part(save):
    model, head = state(), {"weight": torch.ones(2)}
    tree = {"policy": {"model": model, "head": head, "args": {"depth": 2}}}
    assert_converts(save(tree), prefixed("policy.model", model) | prefixed("policy.head", head))


def test_traced_module(save):
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 3), nn.ReLU()))
    assert assert_converts(save(traced), traced.state_dict()).left_out == []


def test_module_inside_a_checkpoint(save):
    network = Network()
    checkpoint = {"model": network, "ema": copy.deepcopy(network), "epoch": 1}
    assert_converts(save(checkpoint), network.state_dict())


def test_trees_of_weights_get_dotted_names(save):
    a, b, c, d = torch.randn(4, 3)
    tree = {"encoder": {"layers": [{"w": a}, {"w": b}]}, "decoder": {7: Pair(c, None)}, "bias": d}
    expected = {"encoder.layers.0.w": a, "encoder.layers.1.w": b, "decoder.7.0": c, "bias": d}
    assert_converts(save(tree), expected)
    assert_converts(save([a, b]), {"0": a, "1": b})
    assert_converts(save(a), {"tensor": a})


def test_extra_state_is_kept_or_reported(save):
    model, scale = state(), torch.ones(2)
    path = save({**model, "head._extra_state": {"scale": scale}, "embed._extra_state": "text"})
    result = assert_converts(path, {**model, "head._extra_state.scale": scale})
    assert result.left_out == ["embed._extra_state"]


def test_weights_named_like_training_state_stay(save):
    model = {name: torch.randn(2) for name in ("optimizer.weight", "ema.weight", "args", "model")}
    assert_converts(save(model), model)


@pytest.mark.parametrize("names", [("generator", "critic"), ("model", "state_dict")])
def test_ambiguity_lists_the_candidates(save, names):
    models = {name: state() for name in names}
    path = save({**models, "optimizer": optimizer_state()})
    assert "optimizer" not in assert_refused(path, *names, "--key")
    assert_converts(path, models[names[1]], key=names[1])


def test_key_follows_levels_and_prefixes_alike(save):
    model, ema = state(), state()
    path = save({"model": prefixed("module", model), "averages": [{"a.b": {"ema": ema}}], "n": 1})
    assert_converts(path, prefixed("module", model))
    assert_converts(path, model, key="model.module")
    result = assert_converts(path, ema, key="averages.0.a.b.ema")
    assert result.left_out == [f"model ({len(model)} tensors)", "n"]
    everything = prefixed("model.module", model) | prefixed("averages.0.a.b.ema", ema)
    assert_converts(path, everything, key=".")
    assert_refused(path, "--key mod", "model", "averages", key="mod")


def test_colliding_names_are_refused(save):
    assert_refused(save({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}), "both named 'a.b'")


def test_checkpoints_without_a_model(save):
    assert_refused(save(argparse.Namespace(lr=1)), "no tensors")
    assert_refused(save(optimizer_state()), "optimizer", "no model")
    assert_refused(save({"optimizer": optimizer_state()}), "optimizer", "no model")
