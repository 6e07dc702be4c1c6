import pytest
import torch

from llama_convert.convert.sources import open_source


def saved(folder, names, tensors=None):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        torch.save(tensors or {"a.weight": torch.ones(2, 2)}, folder / name)
    return folder / names[0]


@pytest.mark.parametrize(
    "template",
    [
        "mp_rank_0{}/model_optim_rng.pt",
        "mp_rank_00_00{}/model_optim_rng.pt",
        "mp_rank_0{}_model_states.pt",
        "zero_pp_rank_{}_mp_rank_00_model_states.pt",
        "layer_03-model_0{}-model_states.pt",
        "model_world_size_2_rank_{}.pt",
        "[1] reshard-model_part-{}.pt",
    ],
)
def test_one_rank_among_others_is_warned_of(tmp_path, template):
    assert not open_source(saved(tmp_path, [template.format(0)])).warnings
    saved(tmp_path, [template.format(1)])
    [warning] = open_source(tmp_path / template.format(0)).warnings
    assert f"parallel run, beside {template.format(1).partition('/')[0]}," in warning


def test_other_numbered_neighbours_are_not_ranks(tmp_path):
    assert not open_source(saved(tmp_path, ["lora_rank_8.pt", "lora_rank_16.pt"])).warnings
    assert not open_source(saved(tmp_path, ["my-model_1.pt", "my-model_2.pt"])).warnings


@pytest.mark.parametrize(("query_rows", "is_shard"), [(10, True), (20, False), (16, False)])
def test_a_renamed_llama_shard_is_warned_of(tmp_path, query_rows, is_shard):
    tensors = {
        "tok_embeddings.weight": torch.ones(6, 20),
        "layers.0.attention.wq.weight": torch.ones(query_rows, 20),
    }
    warnings = open_source(saved(tmp_path, ["llama-13b.pth"], tensors)).warnings
    assert ["one of 2 shards" in warning for warning in warnings] == [True] * is_shard
