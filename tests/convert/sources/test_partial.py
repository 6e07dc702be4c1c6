import pytest
import torch

from llama_convert.convert import convert
from llama_convert.convert.sources import open_source
from llama_convert.convert.steps.completeness import what_is_lacking
from llama_convert.format import FormatError
from support.adapters import save_adapter
from support.round_trips import edit_config, edit_weights, exported, rewrite_gguf
from support.running import outputs, pretrained, relative_error
from support.source_files import assert_refused
from support.tiny_models import SHAPE, save_tiny, tiny_family, tiny_llama, tiny_tokenizer


def lacking(path):
    return what_is_lacking(open_source(path))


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
def test_one_rank_among_others_is_a_piece(tmp_path, template):
    assert not lacking(saved(tmp_path, [template.format(0)]))
    saved(tmp_path, [template.format(1)])
    [message] = lacking(tmp_path / template.format(0))
    assert f"parallel run, beside {template.format(1).partition('/')[0]}," in message


def test_other_numbered_neighbours_are_not_ranks(tmp_path):
    assert not lacking(saved(tmp_path, ["lora_rank_8.pt", "lora_rank_16.pt"]))
    assert not lacking(saved(tmp_path, ["my-model_1.pt", "my-model_2.pt"]))
    assert not lacking(saved(tmp_path, ["dp_rank_0.pt", "dp_rank_1.pt"]))


@pytest.mark.parametrize(("query_rows", "is_shard"), [(10, True), (20, False), (16, False)])
def test_a_renamed_llama_shard_is_a_piece(tmp_path, query_rows, is_shard):
    tensors = {
        "tok_embeddings.weight": torch.ones(6, 20),
        "layers.0.attention.wq.weight": torch.ones(query_rows, 20),
    }
    warnings = lacking(saved(tmp_path, ["llama-13b.pth"], tensors))
    assert ["one of 2 shards" in warning for warning in warnings] == [True] * is_shard


def without(part):
    return lambda weights: {name: array for name, array in weights.items() if part not in name}


@pytest.mark.parametrize("part", [".1.", "0.mlp.up_proj", "lm_head", "model.norm"])
@pytest.mark.parametrize("output", [{"dst": "a.bin"}, {"dst": "a.npz"}, {"dst": "a", "to": "hf"}])
def test_a_known_family_that_lacks_tensors_is_refused(tmp_path, monkeypatch, part, output):
    monkeypatch.chdir(tmp_path)
    edit_weights(folder := tiny_llama(tmp_path / "m"), without(part))
    with pytest.raises(FormatError, match=f"missing .*{part}.*--partial"):
        convert(folder, **output)
    with pytest.warns(UserWarning, match="missing"):
        assert convert(folder, **output, partial=True).warnings


def test_a_layer_is_missed_under_another_head_or_an_unsupported_setting(tmp_path):
    folder = save_tiny(tmp_path, "LlamaForSequenceClassification", SHAPE | {"hidden_act": "mish"})
    assert not lacking(folder)
    edit_weights(folder, without(".1."))
    assert_refused(folder, "layers.1.mlp")


def test_slices_of_a_known_familys_matrices_are_refused(tmp_path):
    folder = tiny_llama(tmp_path / "m")
    edit_weights(folder, lambda w: {n: a[:32] if "q_proj" in n else a for n, a in w.items()})
    assert_refused(folder, "q_proj.weight' has shape (32, 64)")


def test_a_gguf_file_that_lacks_a_layer_is_refused(tmp_path):
    path = rewrite_gguf(exported(tiny_llama(tmp_path / "m")), tensors=without("blk.1."))
    assert_refused(path, "blk.1.attn_q.weight")


def test_whole_models_of_other_kinds_are_not_pieces(tmp_path):
    assert not lacking(save_tiny(tmp_path / "headless", "LlamaModel", SHAPE))
    folder = tiny_family(tmp_path / "m", "qwen2_moe", fused=True)
    edit_weights(folder, lambda weights: weights | {"v_head.weight": weights["model.norm.weight"]})
    assert not lacking(folder)
    edit_config(folder, model_type="novel", num_hidden_layers=9)
    assert not lacking(folder)


def test_a_template_whose_tokens_have_no_embeddings_is_refused(tmp_path):
    folder, tokenizer = tiny_llama(tmp_path / "m"), tiny_tokenizer()
    tokenizer.add_tokens(["<|turn|>"])
    tokenizer.save_pretrained(folder)
    assert not lacking(folder)
    (folder / "chat_template.jinja").write_text("<|turn|>{{ messages }}")
    assert_refused(folder, "chat template writes <|turn|>", "320 rows")


def test_an_adapter_beside_its_base_is_merged_only_on_request(tmp_path):
    attached = save_adapter(folder := tiny_llama(tmp_path / "m"), folder)
    assert_refused(folder, "--adapter")
    convert(folder, tmp_path / "out", to="hf", adapters=folder)
    assert relative_error(outputs(pretrained(tmp_path / "out")), outputs(attached)) < 1e-5


def test_a_folder_of_rotated_weights_is_refused(tmp_path):
    (tiny_llama(tmp_path) / "hadamard_packing.json").write_text("{}")
    assert_refused(tmp_path, "hadamard_packing.json", "rotated")
