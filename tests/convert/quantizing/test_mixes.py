"""A mix gives each tensor the type that llama-quantize gives it under the same name."""

import subprocess

import gguf
import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.convert.quantizing.mixes import MIXES, ModelShape
from llama_convert.format import save
from llama_convert.loader import load
from support.tiny_models import tiny_family

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
MODELS = {
    "deep": ("llama", WIDE | {"num_hidden_layers": 16}),
    "odd widths, tied": (
        "llama",
        {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 9}
        | {"num_key_value_heads": 4, "tie_word_embeddings": True},
    ),
    "rows that fit no block": ("llama", {"intermediate_size": 80}),
    "eight experts": ("mixtral", WIDE | {"num_local_experts": 8}),
    "a shared expert": (
        "qwen2_moe",
        WIDE | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    ),
    "fused experts": ("granitemoe", WIDE),
    "fused attention": ("phi3", WIDE | {"num_hidden_layers": 4}),
    "transposed": ("gpt2", {"hidden_size": 256, "num_hidden_layers": 4}),
    "an encoder": ("bert", WIDE),
}
NAMES = sorted({mix.name for mix in MIXES.values() if mix.is_llamas})


def types_in(path):
    reader = gguf.GGUFReader(path)
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    return types | {"file": reader.fields["general.file_type"].contents()}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Return a function from a model's label to its folder and its f32 GGUF file."""
    made = {}

    def export(label):
        if label not in made:
            model_type, settings = MODELS[label]
            folder = tiny_family(tmp_path_factory.mktemp(model_type), model_type, **settings)
            made[label] = folder, tmp_path_factory.mktemp("gguf") / "f32.gguf"
            convert(*made[label])
        return made[label]

    return export


@pytest.mark.parametrize(
    ("label", "mix"),
    [(label, mix) for label in MODELS for mix in ("q4_k_m", "q2_K")]
    + [("deep", mix) for mix in NAMES if mix not in ("q4_k_m", "q2_K")],
)
def test_types_and_size_are_llama_quantizes(exported, llama_cpp, tmp_path, label, mix):
    folder, floats = exported(label)
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    command = [llama_cpp("llama-quantize"), floats, theirs, mix.upper(), "1"]
    subprocess.run(command, check=True, capture_output=True)
    summary = convert(folder, ours, dtype=mix)
    assert types_in(ours) == types_in(theirs)
    assert summary.size == pytest.approx(theirs.stat().st_size, rel=0.005)
    from_gguf = convert(floats, tmp_path / "again.gguf", dtype=mix, dry_run=True)
    assert from_gguf.tensors == summary.tensors


def test_an_unknown_family_is_mixed_by_its_names(tmp_path):
    parts = ["self_attn.q_proj", "self_attn.v_proj", "mlp.down_proj", "something_new"]
    names = [f"module.model.layers.{layer}.{part}.weight" for layer in range(8) for part in parts]
    random = np.random.default_rng(0)
    tensors = {name: random.standard_normal((4, 256), np.float32) for name in names}
    save(tensors | {"module.lm_head.weight": tensors[names[0]] + 1}, tmp_path / "in.bin")
    summary = convert(tmp_path / "in.bin", tmp_path / "out.bin", dtype="Q4_K")
    favoured = {f"{n}.{part}.weight" for n in (0, 3, 6, 7) for part in parts[1:3]}
    for name, (dtype, _) in summary.tensors.items():
        gets_more = name.removeprefix("module.model.layers.") in favoured or "lm_head" in name
        assert dtype == ("q6_K" if gets_more else "q4_K"), name
    assert load(tmp_path / "out.bin").dtype == "q4_K"


@pytest.mark.parametrize(
    ("architecture", "queries_per_key", "dtype"),
    [("llama", 8, "q5_K"), ("llama", 1, "q4_K"), ("qwen2", 1, "q5_K"), ("qwen3", 8, "q4_K")],
)
def test_the_rule_for_70b_models_goes_by_architecture(architecture, queries_per_key, dtype):
    shape = ModelShape(80, queries_per_key, 0, False, architecture)
    assert MIXES["q4_k_s"].type_for("value", 40, 256, shape).name == dtype
