"""Checkpoints that torch and DeepSpeed saved from several processes, against those libraries."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from llama_convert.convert.arrays.lazy import Constant
from llama_convert.convert.arrays.reader import Reader
from llama_convert.convert.sources import open_source
from llama_convert.convert.sources.pytorch import assembling
from support import training_runs
from support.source_files import LFS_POINTER, assert_converts, assert_refused
from support.zero_files import save_zero


def run_training(library, folder, ranks):
    if sys.platform != "linux":
        pytest.skip("the ranks are forked, and meet on Linux's loopback device")
    command = [sys.executable, training_runs.__file__, library, folder, str(ranks)]
    subprocess.run(command, check=True, timeout=300)
    return folder


@pytest.fixture(scope="module")
def torch_run(tmp_path_factory):
    return run_training("torch", tmp_path_factory.mktemp("torch"), 4)


@pytest.fixture(scope="module")
def deepspeed_run(tmp_path_factory):
    return run_training("deepspeed", tmp_path_factory.mktemp("deepspeed"), 3)


@pytest.fixture
def sharded(torch_run, tmp_path):
    return Path(shutil.copytree(torch_run / "sharded", tmp_path / "sharded"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["sharded", "files", "uncoordinated", "sharded/.metadata", "sharded/__2_0.distcp"]
)
def test_chunks_on_any_axes_make_the_model(torch_run, name):
    result = assert_converts(torch_run / name, torch.load(torch_run / "sharded.pt"))
    assert [note.removeprefix("app.") for note in result.left_out] == [
        "optimizer (6 tensors)",
        "step",
    ]


def test_key_and_config(torch_run, sharded):
    model = torch.load(torch_run / "sharded.pt")
    moments = {f"{name}.exp_avg": tensor * 2 for name, tensor in model.items()}
    assert_converts(sharded, moments, key="optimizer.state")
    (sharded.parent / "config.json").write_text("{}")
    assert "--config" in open_source(sharded).left_out[-1]
    assert open_source(sharded, config=sharded.parent).assets == {"config.json": b"{}"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_bare_state_dict_from_one_process(tmp_path):
    model = {"model.a.weight": torch.randn(3, 4).T, "head": torch.ones(2), "none": torch.ones(0, 2)}
    dcp.save(model, checkpoint_id=tmp_path, no_dist=True)
    (tmp_path / "config.json").write_text("{}")
    assert assert_converts(tmp_path, model).assets == {"config.json": b"{}"}


@pytest.mark.parametrize(
    ("name", "lost", "cause"),
    [
        ("sharded", "__3_0.distcp", "__3_0.distcp"),
        ("sharded", ".metadata", "hidden file"),
        ("uncoordinated", "__1.metadata", "__1.metadata"),
        ("uncoordinated", "__3*", "rank is missing"),
    ],
)
def test_a_missing_rank(torch_run, tmp_path, name, lost, cause):
    shutil.copytree(torch_run / name, tmp_path / "run", ignore=shutil.ignore_patterns(lost))
    assert_refused(tmp_path / "run", cause, dry_run=True)


def test_slices_in_safetensors_never_pass_for_the_model(torch_run, tmp_path):
    assert_refused(torch_run / "slices", "consolidate_safetensors_files")
    shutil.copy(min((torch_run / "slices").iterdir()), tmp_path)
    assert_refused(tmp_path, "consolidate_safetensors_files")


def test_damaged_ranks(torch_run, sharded):
    rank = sharded / "__1_0.distcp"
    content = rank.read_bytes()
    row = torch.load(torch_run / "sharded.pt")["rows.weight"][3].numpy().tobytes()
    for changed, cause in (
        (content[:-1], "truncated"),
        (LFS_POINTER, "LFS"),
        (b"\1" + content, "another save"),
        (content.replace(row, row[::-1]), "CRC"),
    ):
        rank.write_bytes(changed)
        assert_refused(sharded, rank.name, cause)


@pytest.mark.parametrize("name", ["../__1_0.distcp", "a/../../__1_0.distcp", "..\\x", None])
def test_names_in_the_metadata_stay_inside_the_folder(sharded, name):
    outside = shutil.copy(sharded / "__1_0.distcp", sharded.parent)
    metadata = pickle.loads((sharded / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        if place.relative_path == "__1_0.distcp":
            place.relative_path = name or outside
    (sharded / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_refused(sharded, "outside")


@pytest.mark.peers
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_gives_what_zero_to_fp32_does(deepspeed_run, stage):
    folder, expected = deepspeed_run / f"zero{stage}", torch.load(deepspeed_run / f"zero{stage}.pt")
    for path in (folder, folder / "global_step1"):
        assert "optimizer" in assert_converts(path, expected).left_out[0]


@pytest.mark.peers
def test_the_imitation_of_deepspeed_is_one_that_it_reads(deepspeed_run, tmp_path):
    model = save_zero(tmp_path / "2", 2, 11)
    save_zero(tmp_path / "3", 3, 11)
    script = (
        "import sys, torch\n"
        "from zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as f\n"
        "for folder in sys.argv[1:]: torch.save(f(folder), folder + '.pt')"
    )
    command = [sys.executable, "-c", script, tmp_path / "2", tmp_path / "3"]
    subprocess.run(command, cwd=deepspeed_run / "zero1", check=True)
    for stage in "23":
        torch.testing.assert_close(dict(torch.load(tmp_path / f"{stage}.pt")), model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("ranks", [1, 11])
def test_zero_ranks_are_joined_in_numeric_order(tmp_path, stage, ranks):
    model = save_zero(tmp_path, stage, ranks)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "latest").write_text("global_step1\r\n", "utf-8-sig")
    assert assert_converts(tmp_path, model).assets == {"config.json": b"{}"}
    tensors = open_source(tmp_path).tensors
    assert tensors["head.weight"] == tensors["embedding.weight"]


@pytest.mark.parametrize(
    ("stage", "lost"), [(2, "0_*optim*"), (2, "2_*optim*"), (3, "1_*optim*"), (3, "2_*model*")]
)
def test_a_missing_zero_rank(tmp_path, stage, lost):
    save_zero(tmp_path, stage, 3)
    next(tmp_path.glob(f"*/zero_pp_rank_{lost}")).unlink()
    assert_refused(tmp_path, f"rank {lost[0]} is missing", dry_run=True)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_files_that_do_not_belong_together(tmp_path, stage):
    save_zero(tmp_path / "a", stage, 2)
    save_zero(tmp_path / "b", stage, 2, rows=40)
    name = "global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(tmp_path / "b" / name, tmp_path / "a" / name)
    assert_refused(tmp_path / "a", "do not make up one model")
    shutil.copy(tmp_path / "b" / name, tmp_path / "b" / name.replace("rank_1", "rank_2"))
    assert_refused(tmp_path / "b", "3 optim files for 2 ranks")
    (tmp_path / "b/global_step1/mp_rank_01_model_states.pt").touch()
    assert_refused(tmp_path / "b", "parallelism", "mp_rank_01")
    for text, cause in (("../a/global_step1", "outside"), ("global_step2", "missing")):
        (tmp_path / "b/latest").write_text(text)
        assert_refused(tmp_path / "b", "latest", cause)


@given(st.data(), st.lists(st.integers(1, 6), max_size=3), st.sampled_from([4, 40, 4000]))
def test_any_box_of_a_flat_parameter(monkeypatch, data, shape, span_bytes):
    monkeypatch.setattr(assembling, "_SPAN_BYTES", span_bytes)
    whole = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    starts = [data.draw(st.integers(0, length - 1)) for length in shape]
    box = tuple(
        slice(a, data.draw(st.integers(a + 1, n))) for a, n in zip(starts, shape, strict=True)
    )
    out = np.empty(whole[box].shape, "f4", data.draw(st.sampled_from("CF")))
    assembling.Unflattened(Constant.of(whole.ravel()), tuple(shape)).read_into(box, out, Reader())
    assert out.tolist() == whole[box].tolist()


@pytest.mark.parametrize(
    "rows", [[(0, 2), (3, 1)], [(0, 3), (2, 2)], [(0, 2), (2, 3)], [(1, 3)], []]
)
def test_chunks_with_gaps_or_overlaps_make_nothing(rows):
    chunks = [assembling.Chunk((at, 0), Constant.of(np.ones((n, 2)))) for at, n in rows]
    assert assembling.from_chunks(chunks, (4, 2)) is None
