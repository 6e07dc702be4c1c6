"""Meta's LLaMA releases: shards cut from a whole model must merge back into it."""

import json

import pytest
import torch

from llama_convert.convert import convert
from llama_convert.loader import load
from support.source_files import assert_converts, assert_refused

DIM, HEADS, HIDDEN, VOCABULARY = 64, 8, 96, 48
TOKENIZER = b"\n\x0e\n\x05<unk>\xff"


def release(folder, shards, *, embedding_axis=1, key_heads=HEADS):
    """Write a release, and give the whole model."""
    key_rows = key_heads * DIM // HEADS
    layout = {  # name: shape, axis of the split
        "tok_embeddings.weight": ((VOCABULARY, DIM), embedding_axis),
        "layers.0.attention.wq.weight": ((DIM, DIM), 0),
        "layers.0.attention.wk.weight": ((key_rows, DIM), 0),
        "layers.0.attention.wv.weight": ((key_rows, DIM), 0),
        "layers.0.attention.wo.weight": ((DIM, DIM), 1),
        "layers.0.feed_forward.w1.weight": ((HIDDEN, DIM), 0),
        "layers.0.feed_forward.w2.weight": ((DIM, HIDDEN), 1),
        "layers.0.feed_forward.w3.weight": ((HIDDEN, DIM), 0),
        "layers.0.attention_norm.weight": ((DIM,), None),
        "layers.0.ffn_norm.weight": ((DIM,), None),
        "norm.weight": ((DIM,), None),
        "output.weight": ((VOCABULARY, DIM), 0),
        "rope.freqs": ((4,), None),
    }
    whole = {name: torch.randn(shape).bfloat16() for name, (shape, _) in layout.items()}

    def part(name, number):
        axis = layout[name][1]
        cuts = min(shards, key_heads) if ".wk." in name or ".wv." in name else shards
        tensor = whole[name]
        return tensor if axis is None else tensor.chunk(cuts, axis)[number * cuts // shards].clone()

    folder.mkdir(exist_ok=True)
    for number in range(shards):
        torch.save({n: part(n, number) for n in whole}, folder / f"consolidated.{number:02}.pth")
    params = {"dim": DIM, "n_heads": HEADS, "n_kv_heads": key_heads, "vocab_size": -1}
    (folder / "params.json").write_text(json.dumps(params))
    return whole


@pytest.mark.parametrize("embedding_axis", [0, 1])
@pytest.mark.parametrize(("shards", "key_heads"), [(1, 8), (2, 8), (4, 4), (8, 2)])
def test_shards_merge(tmp_path, shards, key_heads, embedding_axis):
    whole = release(tmp_path, shards, embedding_axis=embedding_axis, key_heads=key_heads)
    (tmp_path / "tokenizer.model").write_bytes(TOKENIZER)
    assert assert_converts(tmp_path, whole).assets == {
        "params.json": (tmp_path / "params.json").read_bytes(),
        "tokenizer.model": TOKENIZER,
    }
    assert_converts(tmp_path / f"consolidated.{shards - 1:02}.pth", whole)


def test_tokenizer_above_the_folder(tmp_path, monkeypatch):
    whole = release(tmp_path / "13B", 2)
    (tmp_path / "tokenizer.model").write_bytes(TOKENIZER)
    monkeypatch.chdir(tmp_path / "13B")
    assert assert_converts(".", whole).assets["tokenizer.model"] == TOKENIZER


def test_without_params(tmp_path):
    whole = release(tmp_path, 2, embedding_axis=0)
    (tmp_path / "params.json").unlink()
    assert_converts(tmp_path, whole)


def test_quantising_while_merging(tmp_path):
    torch.save(release(tmp_path / "model", 4), tmp_path / "whole.pth")
    convert(tmp_path / "model", tmp_path / "a.bin", dtype="q8_0")
    convert(tmp_path / "whole.pth", tmp_path / "b.bin", dtype="q8_0")
    with load(tmp_path / "a.bin") as merged, load(tmp_path / "b.bin") as whole:
        for name in ("layers.0.feed_forward.w2.weight", "output.weight"):
            assert (merged[name].dequantize() == whole[name].dequantize()).all()


@pytest.mark.parametrize("lost", [[0], [2], [3], [1, 2, 3]])
def test_missing_shard_is_named(tmp_path, lost):
    release(tmp_path, 4)
    for number in lost:
        (tmp_path / f"consolidated.{number:02}.pth").unlink()
    assert_refused(tmp_path, f"consolidated.{lost[0]:02}.pth", "missing", dry_run=True)


@pytest.mark.parametrize(("shards", "words"), [(2, "norm.weight"), (4, "does not match")])
def test_shard_of_another_model(tmp_path, shards, words):
    release(tmp_path / "a", 2)
    release(tmp_path / "b", shards)
    (tmp_path / "b/consolidated.01.pth").replace(tmp_path / "a/consolidated.01.pth")
    assert_refused(tmp_path / "a", "consolidated.01.pth", words)


def test_params_of_another_model(tmp_path):
    release(tmp_path, 2)
    (tmp_path / "params.json").write_text('{"dim": 4096}')
    assert_refused(tmp_path, "params.json", "4096", "64")


def test_sizes_as_people_type_them(tmp_path):
    whole = release(tmp_path, 4, key_heads=2)
    (tmp_path / "params.json").write_text('{"dim": 64.0, "n_heads": 8.0, "n_kv_heads": 2.0}')
    assert_converts(tmp_path, whole)
    (tmp_path / "params.json").write_text('{"dim": 64, "n_heads": 8, "n_kv_heads": "2"}')
    assert_refused(tmp_path, "params.json", "n_kv_heads", "whole number")


def test_shards_that_may_repeat_heads_need_params(tmp_path):
    release(tmp_path, 16)
    (tmp_path / "params.json").unlink()
    assert_refused(tmp_path, "16 shards needs params.json")
