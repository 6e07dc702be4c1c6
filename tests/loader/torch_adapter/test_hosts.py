"""The adapter in a server's process: forks, quotas, late threads and other libraries' versions."""

import inspect
import subprocess
import sys

import pytest
import torch

from llama_convert import native
from llama_convert.loader.torch import load_model, threads
from llama_convert.native import system
from support.forking import skip_unless_children_can_thread
from support.running import TOKENS, outputs
from support.tiny_models import tiny_llama, tiny_mixtral

FORK = """
import os, signal, sys, torch
from llama_convert.loader.torch import load_model
torch.set_num_threads(2)
model = load_model(sys.argv[1])
assert torch.get_num_threads() == 2
assert "llama_convert.loader.torch.stacking" not in sys.modules
if not (child := os.fork()):
    signal.alarm(60)
    model(torch.arange(8)[None])
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
needs_openmp = pytest.mark.skipif(
    not threads._torch_function("omp_set_num_threads"), reason="this torch has no OpenMP"
)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny_mixtral(tmp_path_factory.mktemp("mixtral"))


def test_a_child_forked_after_loading_a_wide_model_runs(tmp_path, converted):
    skip_unless_children_can_thread()
    wide = {"hidden_size": 8192, "head_dim": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    path = converted(tiny_llama(tmp_path, **wide), "q8_0")
    subprocess.run([sys.executable, "-c", FORK, path], check=True)


@needs_openmp
@pytest.mark.parametrize(
    ("quota", "resting", "wanted"),
    [(None, False, (3, 3)), (2, False, (2, 2)), (None, True, (1, 3))],
)
def test_threads_within_a_call(llama, converted, monkeypatch, quota, resting, wanted):
    def matmul(*arguments, multiply=native.matmul):
        seen.add((torch.get_num_threads(), arguments[-1]))
        multiply(*arguments)

    model, seen = load_model(converted(llama, "q8_0")), set()
    monkeypatch.setattr(threads, "_quota", lambda: quota)
    monkeypatch.setattr(native, "team_is_resting", lambda: resting)
    monkeypatch.setattr(native, "matmul", matmul)
    torch.set_num_threads(3)
    model.generate(TOKENS[:1, :2], max_new_tokens=2)
    outputs(model, TOKENS[:1, :2])
    with pytest.raises(IndexError):
        outputs(model, torch.tensor([[10**6]]))
    assert seen == {wanted}  # torch's own, and the kernels'
    assert torch.get_num_threads() == 3
    assert "logits_to_keep" in inspect.signature(model.forward).parameters


@pytest.mark.parametrize("dtype", [None, "q8_0"])
def test_windows_is_not_charged_for_paged_experts(mixtral, converted, monkeypatch, dtype):
    def map_file(fd, size, *, map_file=system.map_file, **options):
        charged.append(size * options.get("copy_on_write", False))
        return map_file(fd, size, **options)

    path, charged = converted(mixtral, dtype), []
    wanted = outputs(load_model(path))
    monkeypatch.setattr(system, "CHARGES_COPY_ON_WRITE", True)
    monkeypatch.setattr(system, "map_file", map_file)
    model = load_model(path, expert_budget="1G")
    assert 0 < sum(charged) < path.stat().st_size - model.expert_cache.nbytes + (32 << 10)
    assert torch.equal(outputs(model), wanted)
    before = path.read_bytes()
    model.model.norm.weight.zero_()
    assert not outputs(model).any()
    assert path.read_bytes() == before


def test_only_mixtures_need_the_private_names_of_transformers(
    llama, mixtral, converted, monkeypatch
):
    paths = converted(llama), converted(mixtral)
    monkeypatch.delitem(sys.modules, "llama_convert.loader.torch.stacking", raising=False)
    monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)
    assert outputs(load_model(paths[0])).shape == (*TOKENS.shape, 320)
    with pytest.raises(ImportError, match=r"transformers==5\.27"):
        load_model(paths[1])
