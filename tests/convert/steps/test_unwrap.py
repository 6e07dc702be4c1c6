"""A model that was wrapped for training is the same model."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from llama_convert.convert import convert
from llama_convert.format import FormatError
from support.gguf_llamas import read_gguf
from support.round_trips import edit_config, edit_weights, exported
from support.tiny_models import tiny_family

WRAPPINGS = {
    "DataParallel": lambda name: f"module.{name}",
    "compiled PEFT": lambda name: f"_orig_mod.base_model.model.{name}",
    "checkpointed layers": lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    "inner": lambda name: name.replace("model.", "model.module._fsdp_wrapped_module."),
}


def tensor_bytes(path):
    return {name: tensor.data.tobytes() for name, tensor in read_gguf(path)[1].items()}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_folder_or_gguf_gets_plain_names_and_other_targets_keep_them(tmp_path, wrapping):
    folder = tiny_family(tmp_path / "m", "qwen2")
    names = load_file(folder / "model.safetensors").keys()
    expected = tensor_bytes(exported(folder, dtype="q4_0"))
    edit_weights(folder, lambda weights: {WRAPPINGS[wrapping](n): weights[n] for n in weights})
    assert tensor_bytes(exported(folder, dtype="q4_0", force=True)) == expected
    assert convert(folder, tmp_path / "out", to="hf").tensors.keys() == names
    for kept in ("out.bin", "out.safetensors", "out.npz"):
        assert convert(folder, tmp_path / kept).tensors.keys() == set(
            map(WRAPPINGS[wrapping], names)
        )


def test_an_unknown_model_keeps_a_module_of_its_own(tmp_path):
    folder = tiny_family(tmp_path / "m", "llama")
    edit_config(folder, model_type="conformer")
    edit_weights(folder, lambda _: {"module.block.module.weight": np.ones(2, "f4")})
    assert list(convert(folder, tmp_path / "out", to="hf").tensors) == ["block.module.weight"]


def test_two_models_under_different_wrappers_are_refused(tmp_path):
    folder = tiny_family(tmp_path / "m", "llama")
    edit_weights(folder, lambda weights: weights | {f"module.{n}": -weights[n] for n in weights})
    with pytest.raises(FormatError, match=r"different wrappers.*--key"):
        convert(folder, tmp_path / "out", to="hf")
