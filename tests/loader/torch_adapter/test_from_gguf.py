"""Files that came from GGUF keep its names and transforms, and run as the models they were."""

import sys

import pytest
import torch

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.loader import ExpertCache, load
from llama_convert.loader.torch import load_model
from llama_convert.loader.torch.lazy import LazyWeight
from support.running import outputs, pretrained, relative_error
from support.tiny_models import FAMILY_ROWS, tiny_family

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*give llama.cpp", "ignore:llama.cpp rounds"
)
# transformers has some of their matrices in an arrangement that no view of GGUF's gives.
REARRANGED = {"gpt_oss", "deepseek_v3", "glm4_moe_lite"}


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """Return a function from a family and a type to its folder and its file, by way of GGUF."""
    root = tmp_path_factory.mktemp("families")

    def run(model_type, dtype=None):
        folder, path = root / model_type, root / f"{model_type}-{dtype}.bin"
        if not folder.exists():
            tiny_family(folder, model_type)
        if not path.exists():
            convert(folder, path.with_suffix(".gguf"), dtype=dtype)
            convert(path.with_suffix(".gguf"), path)
        return folder, path

    return run


def mapped_addresses(path):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


@pytest.mark.parametrize("model_type", FAMILY_ROWS)
def test_every_family_gives_its_own_logits_off_the_mapping(imported, model_type):
    folder, path = imported(model_type)
    wanted, model = outputs(pretrained(folder)), load_model(path)
    assert relative_error(outputs(model), wanted) < 1e-5
    if sys.platform == "linux":
        mapped = mapped_addresses(path)
        for weight in model.parameters():
            is_matrix = weight.ndim > 1 and weight.shape[1] > 1  # and not a convolution's kernel
            if is_matrix and not isinstance(weight, LazyWeight) and model_type not in REARRANGED:
                assert any(weight.data_ptr() in span for span in mapped)

    packed = load_model(imported(model_type, "q8_0")[1])  # any expansion would warn, and so fail
    assert isinstance(packed.get_input_embeddings().weight, LazyWeight)
    # Rounding changes a few of a router's choices, so the typical token is what must be near.
    errors = sorted(map(relative_error, outputs(packed).flatten(0, 1), wanted.flatten(0, 1)))
    assert 0 < errors[len(errors) // 2] < 0.15


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "granitemoe"])
def test_its_experts_can_be_paged(imported, model_type):
    path = imported(model_type, "q8_0")[1]
    with ExpertCache(path, 1) as cache:
        paged = load_model(path, expert_budget=cache.nbytes)
    assert torch.equal(outputs(paged), outputs(load_model(path)))
    assert paged.expert_cache.stats.evictions


def rearranged(path, target, change):
    with load(path) as model:
        tensors = dict(model)
        for layer in range(2):
            change(tensors, f"blk.{layer}.")
        save(tensors, target, metadata=model.metadata)
    return target


def fuse(tensors, block):
    parts = [torch.tensor(tensors.pop(f"{block}attn_{part}.weight")) for part in "qkv"]
    tensors[f"{block}attn_qkv.weight"] = torch.cat(parts).numpy()


def split(tensors, block):
    parts = torch.tensor(tensors.pop(f"{block}attn_qkv.weight")).split([64, 32, 32])
    tensors |= {f"{block}attn_{n}.weight": p.numpy() for n, p in zip("qkv", parts, strict=True)}


def number_experts(tensors, block):
    for matrix in ("gate", "up", "down"):
        for number, expert in enumerate(tensors.pop(f"{block}ffn_{matrix}_exps.weight")):
            tensors[f"{block}ffn_{matrix}.{number}.weight"] = expert


@pytest.mark.parametrize(
    ("model_type", "change"), [("llama", fuse), ("phi3", split), ("mixtral", number_experts)]
)
def test_other_converters_arrangements(imported, tmp_path, model_type, change):
    folder, path = imported(model_type)
    model, wanted = load_model(rearranged(path, tmp_path / "x.bin", change)), pretrained(folder)
    assert relative_error(outputs(model), outputs(wanted)) < 1e-5
    found = model.state_dict()
    assert all(torch.equal(found[name], weight) for name, weight in wanted.state_dict().items())


def test_it_generates_with_the_files_own_stop_token(imported):
    folder, path = imported("llama")
    model, options = load_model(path), {"max_new_tokens": 4, "do_sample": False}
    assert model.generation_config.eos_token_id == 1
    prompt = torch.tensor([[5, 6, 7]])
    wanted = pretrained(folder).generate(prompt, **options)
    assert torch.equal(model.generate(prompt, **options), wanted)


def test_a_missing_tensor_is_named(imported, tmp_path):
    def lose(tensors, block):
        del tensors[f"{block}ffn_up.weight"]

    with pytest.raises(FormatError, match=r"x\.bin.*blk\.0\.ffn_up\.weight"):
        load_model(rearranged(imported("llama")[1], tmp_path / "x.bin", lose))
