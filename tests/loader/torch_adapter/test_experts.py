import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.loader import ExpertCache, load
from llama_convert.loader.torch import load_model
from support.running import TOKENS, outputs, pretrained, relative_error, rewritten
from support.tiny_models import SHAPE, save_tiny, tiny_mixtral

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

_QWEN = SHAPE | {
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny_mixtral(tmp_path_factory.mktemp("mixtral"))


@pytest.fixture(scope="module", params=["mixtral", "mixtral-fused", "qwen", "qwen-fused"])
def mixture(request, tmp_path_factory):
    folder, fused = tmp_path_factory.mktemp(request.param), request.param.endswith("fused")
    if request.param.startswith("mixtral"):
        return tiny_mixtral(folder, fused=fused)
    return save_tiny(folder, "Qwen2MoeForCausalLM", _QWEN, save_original_format=not fused)


def budget_for(path, slots):
    with ExpertCache(path, slots) as cache:
        return cache.nbytes


@pytest.mark.parametrize("dtype", [None, "bf16", "q8_0"])
def test_a_quarter_of_the_experts_gives_the_resident_logits(mixture, converted, dtype):
    path, reference = converted(mixture, dtype), pretrained(mixture)
    quarter = reference.model.layers[0].mlp.experts.num_experts // 4
    resident = outputs(load_model(path))
    paged = load_model(path, expert_budget=budget_for(path, quarter))
    assert torch.equal(outputs(paged), resident)
    assert paged.expert_cache.slots == quarter
    assert paged.expert_cache.stats.evictions > 0
    # Rounding changes a few of the router's choices, so the typical token is what must be near.
    errors = list(map(relative_error, resident.flatten(0, 1), outputs(reference).flatten(0, 1)))
    assert max(errors) < 1e-5 if dtype is None else sorted(errors)[len(errors) // 2] < 0.04


def test_one_slot_is_enough_and_a_prompt_reads_each_expert_once(mixtral, converted):
    path = converted(mixtral, "q8_0")
    paged, resident = load_model(path, expert_budget=budget_for(path, 1)), load_model(path)
    assert torch.equal(outputs(paged), outputs(resident))
    assert 0 < paged.expert_cache.stats.bytes_read <= budget_for(path, 8)
    options = {"max_new_tokens": 5, "do_sample": False}
    wanted = resident.generate(TOKENS[:1], **options)
    assert torch.equal(paged.generate(TOKENS[:1], **options), wanted)


def test_threads_share_a_paged_model(mixtral, converted):
    path = converted(mixtral, "q8_0")
    paged = load_model(path, expert_budget=budget_for(path, 2))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(outputs, [paged] * 6))
    wanted = outputs(load_model(path))
    assert all(torch.equal(logits, wanted) for logits in found)


def test_no_variant_holds_paged_experts(mixtral, converted, cache_folder):
    path = converted(mixtral, "q8_0")
    load_model(path, expert_budget="1G", layout="avx2")
    cached = sum(file.stat().st_size for file in cache_folder.rglob("*") if file.is_file())
    assert 0 < cached < path.stat().st_size - budget_for(path, 8) + 2**16


def test_transposed_experts_with_biases(tmp_path, converted):
    settings = SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
    folder = save_tiny(tmp_path, "GptOssForCausalLM", settings)
    for budget in (None, budget_for(converted(folder), 1)):
        found = outputs(load_model(converted(folder), expert_budget=budget))
        assert relative_error(found, outputs(pretrained(folder))) < 1e-5


@pytest.mark.parametrize("is_marked", [True, False], ids=["marked", "as release 1.0 wrote it"])
def test_granites_experts(tmp_path, monkeypatch, is_marked):
    settings = SHAPE | {"num_local_experts": 2, "num_experts_per_tok": 2}
    folder, path = save_tiny(tmp_path / "folder", "GraniteMoeForCausalLM", settings), tmp_path / "x"
    with monkeypatch.context() as patch:
        if not is_marked:
            patch.setattr("llama_convert.format.experts._is_regular", lambda *_: False)
        convert(folder, path, dtype="q8_0")
    found = outputs(load_model(path))  # an expansion would warn
    assert relative_error(found, outputs(pretrained(folder))) < 0.06
    if is_marked:
        assert torch.equal(outputs(load_model(path, expert_budget=budget_for(path, 1))), found)
    else:
        with pytest.raises(FormatError, match="convert the model again"):
            load_model(path, expert_budget="1G")


def test_the_state_dict_is_whole(mixtral, converted):
    found, wanted = load_model(converted(mixtral)).state_dict(), pretrained(mixtral).state_dict()
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


def test_only_a_resident_mixture_pickles(mixtral, converted):
    path = converted(mixtral, "q8_0")
    model = load_model(path)
    assert torch.equal(outputs(pickle.loads(pickle.dumps(model))), outputs(model))
    with pytest.raises(TypeError, match="call load_model in each process"):
        pickle.dumps(load_model(path, expert_budget="1G"))


def test_budgets_that_cannot_work_are_refused(mixtral, llama, converted):
    with pytest.raises(ValueError, match="too small"):
        load_model(converted(mixtral), expert_budget=100)
    with pytest.raises(FormatError, match="no experts"):
        load_model(converted(llama), expert_budget="1G")


@pytest.mark.parametrize("lost", [".experts.7.", ".w3.", "layers.1.block_sparse_moe.experts.2.w2"])
def test_missing_experts_are_an_error(mixtral, converted, tmp_path, lost):
    names = [name for name in load(converted(mixtral)) if lost in name]
    path = rewritten(converted(mixtral), tmp_path / "x.bin", tensors=dict.fromkeys(names))
    for budget in (None, "1G"):
        with pytest.raises(FormatError, match=r"x\.bin"):
            load_model(path, expert_budget=budget)
