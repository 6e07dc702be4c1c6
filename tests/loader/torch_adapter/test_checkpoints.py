"""Models as training runs and other tools save them."""

import ml_dtypes
import numpy as np
import pytest
import torch

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.loader import load
from llama_convert.loader.torch import load_model
from llama_convert.loader.torch.lazy import LazyWeight
from support.running import outputs, pretrained, relative_error, rewritten
from support.tiny_models import SHAPE, save_tiny, tiny_family

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
UP = "model.layers.1.mlp.up_proj"


def renamed(path, target, rename, **changes):
    tensors = dict(load(path))
    moved = dict.fromkeys(tensors) | {rename(name): array for name, array in tensors.items()}
    return rewritten(path, target, tensors=moved, **changes)


def wrap(name):
    if "experts" in name:
        return f"module.{name}"
    inner = name.replace(".self_attn.", "._checkpoint_wrapped_module.self_attn.")
    inner = inner.replace(".1.", ".1._fsdp_wrapped_module.")
    return f"module._orig_mod.base_model.model.{inner}"


@pytest.mark.parametrize(("model_type", "budget"), [("llama", None), ("mixtral", "1G")])
def test_a_wrapped_model_is_the_same_model(tmp_path, converted, model_type, budget):
    path = converted(tiny_family(tmp_path / "folder", model_type))
    config = {"architectures": ["DistributedDataParallel"]}
    wrapped = renamed(path, tmp_path / "x.bin", wrap, config=config)
    assert torch.equal(
        outputs(load_model(wrapped, expert_budget=budget)), outputs(load_model(path))
    )


@pytest.mark.parametrize("stated", [None, [], ["PeftModelForCausalLM"], ["FSDPLlamaForCausalLM"]])
def test_the_model_type_stands_in_for_a_class(llama, converted, tmp_path, stated):
    path = rewritten(converted(llama), tmp_path / "x.bin", config={"architectures": stated})
    assert torch.equal(outputs(load_model(path)), outputs(pretrained(llama)))


@pytest.mark.parametrize("architecture", ["BertModel", "BertForMaskedLM", "GPTNeoXForCausalLM"])
def test_the_class_is_the_one_that_fits_the_tensors(tmp_path, converted, architecture):
    folder = save_tiny(tmp_path / "folder", architecture, SHAPE)
    path = rewritten(converted(folder), tmp_path / "x.bin", config={"architectures": None})
    assert type(load_model(path)).__name__ == architecture


def test_a_model_under_a_key_is_pointed_out(llama, converted, tmp_path):
    path = renamed(converted(llama), tmp_path / "x.bin", "ema_weights.{}".format)
    with pytest.raises(FormatError, match="convert with --key ema_weights"):
        load_model(path)
    convert(path, tmp_path / "y.bin", key="ema_weights")
    assert torch.equal(outputs(load_model(tmp_path / "y.bin")), outputs(pretrained(llama)))


def test_two_models_in_one_file_are_not_mixed(llama, converted, tmp_path):
    other = {f"module.{UP}.weight": np.zeros((128, 64), np.float32)}
    with pytest.raises(FormatError, match=r"twice.*--key"):
        load_model(rewritten(converted(llama), tmp_path / "x.bin", tensors=other))


@pytest.mark.parametrize(
    "changes",
    [
        {"assets": {"hf_quant_config.json": b"{}"}},
        {"tensors": {f"{UP}.weight_scale_inv": np.ones((1, 1), np.float32)}},
        {
            "tensors": {
                f"{UP}.weight": np.ones((128, 64), ml_dtypes.float8_e4m3fn),
                f"{UP}.weight_scale": np.float32(0.01),
            }
        },
    ],
)
def test_weights_never_run_without_their_scales(llama, converted, tmp_path, changes):
    with pytest.raises(FormatError, match=r"another library.*--dtype"):
        load_model(rewritten(converted(llama), tmp_path / "x.bin", **changes))


def test_a_routing_bias_stays_in_float32(tmp_path, converted):
    settings = SHAPE | {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
    }
    folder = save_tiny(tmp_path / "folder", "Glm4MoeForCausalLM", settings, dtype=torch.bfloat16)
    name, bias = "model.layers.1.mlp.gate.e_score_correction_bias", 5 + np.arange(4) / 1000
    path = rewritten(converted(folder), tmp_path / "x.bin", tensors={name: np.float32(bias)})
    model = load_model(path)
    assert model.dtype is torch.bfloat16
    np.testing.assert_array_equal(model.state_dict()[name].numpy(), np.float32(bias))


@pytest.mark.parametrize(
    ("model_type", "kept"), [("llama", "*.up_proj.*"), ("qwen2", "*embed*"), ("gpt2", "*.c_fc.*")]
)
def test_half_floats_in_a_quantised_file_are_not_widened(tmp_path, model_type, kept):
    folder = tiny_family(tmp_path / "folder", model_type, dtype=torch.bfloat16)
    convert(folder, tmp_path / "x.bin", dtype="q8_0", tensor_types={kept: "bf16"})
    model, reference = load_model(tmp_path / "x.bin"), pretrained(folder, dtype=torch.float32)
    lazy = [w for w in model.parameters() if isinstance(w, LazyWeight)]
    assert any(not weight.source.packed_types for weight in lazy)
    assert relative_error(outputs(model), outputs(reference)) < 0.04
