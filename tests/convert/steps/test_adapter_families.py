"""Adapters on every family: merged into a folder or a GGUF file, and alone in llama.cpp."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from llama_convert.convert import convert
from llama_convert.format import FormatError
from support import oracle
from support.adapters import edit_json, save_adapter
from support.gguf_llamas import read_gguf
from support.running import outputs, pretrained, relative_error
from support.tiny_models import DECODERS, FAMILY_ROWS, PROSE, VOCABULARY, tiny_family

pytestmark = pytest.mark.filterwarnings("ignore:.*llama.cpp")

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
STACKS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
ENDS = ["embed_tokens", "lm_head"]
UNEVEN = {"use_rslora": True, "alpha_pattern": {"v_proj": 5}, "rank_pattern": {"q_proj": 6}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return a function from a family to a folder of its base and adapter, and PEFT's model."""
    made = {}

    def make(model_type):
        if model_type not in made:
            folder = tmp_path_factory.mktemp(model_type)
            base = tiny_family(folder / "base", model_type)
            convert(base, folder / "base.gguf")
            options = UNEVEN | {"target_parameters": STACKS}
            if model_type == "nemotron_h":  # PEFT refuses to adapt Mamba's out_proj
                options["target_modules"] = ["in_proj", "q_proj", "v_proj", "o_proj", "up_proj"]
                options["target_parameters"] = STACKS[1:]
            if model_type == "gemma4_text":  # llama.cpp cannot adapt it; see below
                options["exclude_modules"] = ["per_layer_model_projection"]
            attached = save_adapter(base, folder / "adapter", **options)
            made[model_type] = folder, attached
        return made[model_type]

    return make


def assert_merges_as(attached, base, adapter, tmp_path, **options):
    convert(base, tmp_path / "out", to="hf", adapters=adapter, force=True, **options)
    assert relative_error(outputs(pretrained(tmp_path / "out")), outputs(attached)) < 1e-4


def assert_llama_cpp_runs_as(attached, llama_cpp, *model):
    ids, logits = oracle.llama_cpp_output(llama_cpp, model[0], PROSE[:40], *model[1:])
    wanted = outputs(attached, torch.tensor([ids]))[0, -1].numpy()
    assert oracle.relative_error(logits, wanted) < 0.01


@pytest.mark.parametrize("model_type", FAMILY_ROWS)
def test_merging_into_a_folder_or_a_gguf_file(trained, tmp_path, model_type):
    folder, attached = trained(model_type)
    assert_merges_as(attached, folder / "base", folder / "adapter", tmp_path)
    assert_merges_as(attached, folder / "base.gguf", folder / "adapter", tmp_path)


@pytest.mark.parametrize("model_type", DECODERS)
def test_llama_cpp_applies_the_adapter_alone(trained, llama_cpp, tmp_path, model_type):
    folder, attached = trained(model_type)
    if model_type in ("deepseek_v3", "glm4_moe_lite"):
        with pytest.raises(FormatError, match=r"would ignore its change to blk\.0\.attn_q_a"):
            convert(folder / "adapter", tmp_path / "lora.gguf", config=folder / "base")
        return
    summary = convert(folder / "adapter", tmp_path / "lora.gguf", config=folder / "base")
    if any("before llama.cpp 1.0" in warning for warning in summary.warnings):
        oracle.skip_before_1_0(llama_cpp)
    base = folder / "base.gguf"
    assert_llama_cpp_runs_as(attached, llama_cpp, base, "--lora", tmp_path / "lora.gguf")


def test_gemma_4s_projection_of_layer_inputs_only_merges(trained, tmp_path):
    base, adapter = trained("gemma4_text")[0] / "base", tmp_path / "adapter"
    attached = save_adapter(base, adapter, target_modules=["per_layer_model_projection"])
    assert_merges_as(attached, base.with_suffix(".gguf"), adapter, tmp_path)
    with pytest.raises(FormatError, match="would ignore its change to per_layer_model_proj"):
        convert(adapter, tmp_path / "lora.gguf", config=base)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"target_modules": ["q_proj", *ENDS]}),
        ("phi3", {"target_modules": ["gate_up_proj"], "lora_alpha": -3}),
    ],
)
def test_other_adapters_alone(trained, llama_cpp, tmp_path, model_type, options):
    folder, _ = trained(model_type)
    attached = save_adapter(folder / "base", tmp_path / "adapter", **options)
    lora = tmp_path / "lora.gguf"
    convert(tmp_path / "adapter", lora, config=folder / "base" / "config.json", dtype="f16")
    assert_llama_cpp_runs_as(attached, llama_cpp, folder / "base.gguf", "--lora", lora)


def for_each_expert(tensors, experts=4):
    """Return a Mixtral's adapter as transformers 4 had it, which reaches only some experts."""
    kept = {name.replace(".mlp.", ".block_sparse_moe."): t for name, t in tensors.items()}
    kept = {name: tensor for name, tensor in kept.items() if ".experts." not in name}
    for expert, module, outputs_, inputs in (1, "w1", 128, 64), (experts - 1, "w2", 64, 128):
        stem = f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.{module}"
        kept[f"{stem}.lora_A.weight"] = 0.2 * torch.randn(4, inputs)
        kept[f"{stem}.lora_B.weight"] = 0.2 * torch.randn(outputs_, 4)
    return kept


def test_an_adapter_with_a_module_for_each_expert(trained, llama_cpp, tmp_path):
    folder, _ = trained("mixtral")
    adapter = shutil.copytree(folder / "adapter", tmp_path / "adapter")
    torch.manual_seed(0)
    tensors = for_each_expert(load_file(adapter / WEIGHTS))
    save_file(tensors, adapter / WEIGHTS)
    edit_json(adapter / CONFIG, target_parameters=None)
    convert(folder / "base", tmp_path / "by-name", to="hf", adapters=adapter)
    stem = "model.layers.0.block_sparse_moe.experts.3.w2"
    a, b = (tensors[f"base_model.model.{stem}.lora_{part}.weight"] for part in "AB")
    old, new = (load_file(f / "model.safetensors") for f in (folder / "base", tmp_path / "by-name"))
    torch.testing.assert_close(new[f"{stem}.weight"], old[f"{stem}.weight"] + 6 * b @ a)

    wanted = pretrained(tmp_path / "by-name")
    for base in tiny_family(tmp_path / "stacked", "mixtral", fused=True), folder / "base.gguf":
        assert_merges_as(wanted, base, adapter, tmp_path)
    convert(adapter, tmp_path / "lora.gguf", config=folder / "base")
    base = folder / "base.gguf"
    assert_llama_cpp_runs_as(wanted, llama_cpp, base, "--lora", tmp_path / "lora.gguf")


@pytest.mark.parametrize("version", [None, "0.18.1", "0.19.0"])
def test_stacks_as_earlier_peft_saved_them(tmp_path, version):
    """Its A spanned the outputs. Here gate_up_proj is square, so that only the version tells."""
    base = tiny_family(tmp_path / "base", "mixtral", intermediate_size=32)
    attached = save_adapter(base, tmp_path / "adapter")
    tensors = load_file(tmp_path / "adapter" / WEIGHTS)
    for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
        tensors[name] = b.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[other] = a.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1, 2).contiguous()
    save_file(tensors, tmp_path / "adapter" / WEIGHTS)
    edit_json(tmp_path / "adapter" / CONFIG, peft_version=version)
    assert_merges_as(attached, base, tmp_path / "adapter", tmp_path)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"use_dora": True, "modules_to_save": ["input_layernorm"]}),
        ("gemma3_text", {"modules_to_save": ["norm"], "target_modules": ENDS[:1]}),
        ("granite", {"trainable_token_indices": [7, 9]}),
        ("qwen2", {"bias": "all", "trainable_token_indices": [7, 9]}),
    ],
)
def test_gguf_to_gguf_keeps_the_files_keys(trained, llama_cpp, tmp_path, model_type, options):
    folder, _ = trained(model_type)
    attached = save_adapter(folder / "base", tmp_path / "adapter", **options)
    convert(folder / "base.gguf", tmp_path / "out.gguf", adapters=tmp_path / "adapter")
    assert_llama_cpp_runs_as(attached, llama_cpp, tmp_path / "out.gguf")
    old, new = (read_gguf(path)[0] for path in (folder / "base.gguf", tmp_path / "out.gguf"))
    changed = {key for key in old if old[key] != new[key]}
    assert changed - {"GGUF.tensor_count"} == {"llama_convert.provenance"}


def test_a_gguf_base_takes_the_adapters_tokenizer(trained, llama_cpp, tmp_path):
    folder, _ = trained("llama")
    attached = save_adapter(folder / "base", tmp_path / "adapter", tokens=VOCABULARY + 1)
    out = tmp_path / "out.gguf"
    with pytest.raises(FormatError, match="adds 1 tokens but has no tokenizer"):
        convert(folder / "base.gguf", out, adapters=tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(folder / "base")
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.chat_template = "{{ messages }}"
    tokenizer.save_pretrained(tmp_path / "adapter")
    convert(folder / "base.gguf", out, adapters=tmp_path / "adapter")
    assert_llama_cpp_runs_as(attached, llama_cpp, out)
    assert oracle.llama_cpp_ids(llama_cpp, out, "<|im_end|>") == [VOCABULARY]
    keys = read_gguf(out)[0]
    assert keys["tokenizer.ggml.eos_token_id"] == VOCABULARY
    assert keys["tokenizer.chat_template"] == "{{ messages }}"


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("llama", {"modules_to_save": ["lm_head"]}, "the saved 'lm_head.weight'"),
        ("llama", {"tokens": VOCABULARY + 1}, "the saved '"),
        ("llama", {"trainable_token_indices": [7]}, "trained values of 'model.embed_tokens"),
        ("qwen2", {"bias": "lora_only"}, r"the saved '.*\.bias'"),
        ("qwen2", {"target_modules": ENDS[1:]}, "holds as one tensor"),
        ("gpt2", {"target_modules": ["wpe"]}, "would ignore its change to position_embd"),
    ],
)
def test_what_an_adapters_file_cannot_hold(trained, tmp_path, model_type, options, message):
    folder, _ = trained(model_type)
    save_adapter(folder / "base", tmp_path / "adapter", **options)
    with pytest.raises(FormatError, match=f"{message}.*; merge it instead"):
        convert(tmp_path / "adapter", tmp_path / "lora.gguf", config=folder / "base")
    assert not (tmp_path / "lora.gguf").exists()


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("mixtral", {"num_hidden_layers": 1}, "matches"),
        ("mixtral", {"num_local_experts": 2}, "matches|experts|shape"),
        ("mixtral", {"num_local_experts": 8}, "4 experts in the adapter but 8"),
        ("mixtral", {"intermediate_size": 96}, "has shape"),
        ("llama", {}, "matches"),
    ],
)
def test_another_base_is_refused(trained, tmp_path, model_type, settings, message):
    adapter = trained("mixtral")[0] / "adapter"
    other = tiny_family(tmp_path / "other", model_type, **settings)
    convert(other, tmp_path / "other.gguf")
    for base in other, tmp_path / "other.gguf":
        with pytest.raises(FormatError, match=f"({message}).*the model that it was trained on"):
            convert(base, tmp_path / "out.bin", adapters=adapter)
    with pytest.raises(FormatError, match=f"({message}).*the model that it was trained on"):
        convert(adapter, tmp_path / "out.gguf", config=other)


def test_an_adapter_alone_needs_its_bases_config(trained, tmp_path):
    adapter = trained("llama")[0] / "adapter"
    named = json.loads((adapter / CONFIG).read_text())["base_model_name_or_path"]
    with pytest.raises(FormatError, match=f"add --config .* {named}"):
        convert(adapter, tmp_path / "out.gguf")
