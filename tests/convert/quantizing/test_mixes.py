"""A mix gives each tensor the type that llama-quantize gives it under the same name."""

import math
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.convert.quantizing.mixes import MIXES, ModelShape, Place
from llama_convert.convert.quantizing.policy import Conventions, choose_types
from llama_convert.convert.sources import open_source
from llama_convert.format import save
from llama_convert.loader import load
from support.gguf_blocks import random_blocks
from support.tiny_models import FAMILY_ROWS, tiny_family

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
MODELS = {
    "deep": ("llama", WIDE | {"num_hidden_layers": 16}),
    "odd widths, tied": (
        "llama",
        {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 9}
        | {"num_key_value_heads": 4, "tie_word_embeddings": True},
    ),
    "rows that fit no block": ("llama", {"intermediate_size": 80}),
    "eight experts": ("mixtral", WIDE | {"num_local_experts": 8, "num_hidden_layers": 4}),
    "a shared expert": (
        "qwen2_moe",
        WIDE
        | {
            "moe_intermediate_size": 256,
            "shared_expert_intermediate_size": 256,
            "num_hidden_layers": 16,
        },
    ),
    "a hybrid": (
        "lfm2",
        WIDE
        | {
            "num_hidden_layers": 16,
            "full_attn_idxs": [2, 5, 8, 10, 12, 14],
            "num_key_value_heads": 2,
        },
    ),
    "fused attention": ("phi3", WIDE | {"num_hidden_layers": 4}),
    "transposed": ("gpt2", {"hidden_size": 256, "num_hidden_layers": 4}),
}
MODELS |= {model_type: (model_type, WIDE) for model_type in FAMILY_ROWS if model_type != "gpt2"}
EVERY_MIX = ("deep", "eight experts", "a hybrid")
# Between them, these have a rule for every part and every way of counting.
TELLING_MIXES = ("iq2_m", "iq3_xxs", "iq3_xs", "q4_k_m")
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


def write_imatrix(floats, path):
    """Give every matrix of a GGUF file an importance of ones."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["ones"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(floats).tensors:
        if tensor.data.ndim > 1 and tensor.name.startswith("blk."):
            ones = np.ones((int(np.prod(tensor.shape[2:])), tensor.data.shape[-1]), np.float32)
            writer.add_tensor(f"{tensor.name}.in_sum2", ones)
            writer.add_tensor(f"{tensor.name}.counts", ones[:, :1].copy())
    return finished(writer, path)


def finished(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def quantizer(llama_cpp):
    """llama.cpp 1.0's llama-quantize if that has been built, since it knows more families."""
    built = Path(os.environ.get("LLAMA_CPP_DIR", "nowhere"), "build", "bin", "llama-quantize")
    return built if built.exists() else llama_cpp("llama-quantize")


def their_choices(quantizer, floats, mix, imatrix):
    """Return the types that llama-quantize would change, from what a dry run prints."""
    command = [quantizer, "--dry-run", "--imatrix", imatrix, floats, mix.upper()]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "unknown model architecture" in run.stderr:
        pytest.skip("this llama-quantize does not know the architecture")
    assert run.returncode == 0, run.stderr[-2000:]
    return dict(re.findall(r"\] +(\S+) +- \[.*-> .*\((\w+)\)$", run.stderr, re.MULTILINE))


def our_choices(source, mix):
    choices = choose_types(source, Conventions(source), mix, {}, has_importance=True)
    return {name: choice.dtype.name for name, choice in choices.changes.items()}


@pytest.mark.parametrize("label", MODELS)
def test_every_mix_chooses_as_llama_quantize_does(exported, quantizer, tmp_path, label):
    _, floats = exported(label)
    source, imatrix = open_source(str(floats)), write_imatrix(floats, tmp_path / "imatrix.gguf")
    for mix in NAMES if label in EVERY_MIX else TELLING_MIXES:
        theirs = their_choices(quantizer, floats, mix, imatrix)
        assert len(theirs) > 4
        assert our_choices(source, mix) == theirs, mix


@pytest.mark.parametrize("label", MODELS)
def test_a_folder_gets_the_types_of_its_gguf_file_in_any_output(exported, tmp_path, label):
    folder, floats = exported(label)
    for mix in ("q4_k_m", "q3_k_m", "iq3_m"):
        expected = convert(floats, tmp_path / "out.gguf", dtype=mix, dry_run=True).tensors
        assert convert(folder, tmp_path / "out.gguf", dtype=mix, dry_run=True).tensors == expected
        if label in ("qwen3_next", "deepseek_v3", "glm4_moe_lite"):
            continue  # GGUF cuts one of their matrices into parts that get different types
        found = convert(folder, tmp_path / "out.bin", dtype=mix, dry_run=True).tensors
        assert weights_by_type(found) == weights_by_type(expected)


def weights_by_type(tensors):
    counts = Counter()
    for dtype, shape in tensors.values():
        counts[dtype] += math.prod(shape) * (dtype != "f32")
    return +counts


@pytest.mark.parametrize("mix", NAMES)
def test_types_label_and_size_are_llama_quantizes(exported, llama_cpp, tmp_path, mix):
    """llama-quantize takes seconds to set up an IQ2 grid, so there all rows fall back."""
    folder, floats = exported("rows that fit no block" if MIXES[mix].is_iq2 else "odd widths, tied")
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    imatrix = write_imatrix(floats, tmp_path / "ones.gguf") if MIXES[mix].needs_importance else None
    options = ("--imatrix", imatrix) if imatrix else ()
    command = [llama_cpp("llama-quantize"), *options, floats, theirs, mix.upper(), "1"]
    subprocess.run(command, check=True, capture_output=True)
    summary = convert(folder, ours, dtype=mix, imatrix=imatrix)
    assert types_in(ours) == types_in(theirs)
    assert summary.size == pytest.approx(theirs.stat().st_size, rel=0.005)


def test_the_summary_counts_the_rows_that_fall_back(exported, tmp_path):
    folder, _ = exported("odd widths, tied")
    summary = convert(folder, tmp_path / "out.gguf", dtype="iq3_s", dry_run=True)
    [told] = [notice for notice in summary.notices if "fell back" in notice]
    assert told.startswith("55 tensors") and "54 to iq4_nl" in told and "1 to q8_0" in told


@pytest.mark.parametrize(
    ("mix", "patterns"), [("iq2_m", {}), ("iq3_xs", {}), ("q2_k_s", {}), (None, {"*": "iq2_xs"})]
)
def test_nothing_that_needs_importance_is_chosen_without(exported, mix, patterns):
    source = open_source(str(exported("deep")[1]))
    with pytest.raises(ValueError, match=r"without calibration|unknown dtype"):
        choose_types(source, Conventions(source), mix, patterns)


@pytest.mark.parametrize("dtype", [None, "q8_0", "q4_0", "q4_k_m", "iq3_m"])
@pytest.mark.parametrize("output", ["out.gguf", "out.bin"])
def test_experts_that_come_as_mxfp4_keep_their_bytes(tmp_path, dtype, output):
    experts = random_blocks("mxfp4", 4 * 32, 256).data.reshape(4, 32, -1)
    writer = gguf.GGUFWriter(tmp_path / "in.gguf", "something_new")
    name = "blk.0.ffn_down_exps.weight"
    writer.add_tensor(name, experts, raw_dtype=gguf.GGMLQuantizationType.MXFP4)
    writer.add_tensor("blk.0.attn_q.weight", np.ones((32, 256), np.float32))
    summary = convert(finished(writer, tmp_path / "in.gguf"), tmp_path / output, dtype=dtype)
    assert summary.tensors[name][0] == "mxfp4"
    assert (summary.tensors["blk.0.attn_q.weight"][0] == "f32") == (dtype is None)
    assert all(expert.tobytes() in (tmp_path / output).read_bytes() for expert in experts)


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
    assert MIXES["q4_k_s"].wanted_type("value", Place(40, 80), shape).name == dtype
