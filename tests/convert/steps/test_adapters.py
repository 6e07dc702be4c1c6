"""A merged model computes what PEFT computes with the adapter attached."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from llama_convert import native
from llama_convert.convert import convert
from llama_convert.convert.arrays.lazy import Constant, Transposed
from llama_convert.convert.arrays.reader import Reader
from llama_convert.convert.steps.adapters.arrays import LowRankSum, Rescaled
from llama_convert.format import FormatError
from llama_convert.format.container import map_container
from llama_convert.loader import load
from support.adapters import edit_json, save_adapter
from support.running import outputs, pretrained, relative_error
from support.tiny_models import VOCABULARY, tiny_family, tiny_llama

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
QUERY = "model.layers.0.self_attn.q_proj"
ENDS = ["embed_tokens", "lm_head"]
GROWN = VOCABULARY + 3
TOKENS = "trainable_token_indices"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    tiny_llama(folder / "llama")
    tiny_llama(folder / "tied", tie_word_embeddings=True)
    tiny_llama(folder / "bf16", dtype=torch.bfloat16)
    for family in ("gpt2", "bert", "qwen2", "mixtral"):
        tiny_family(folder / family, family)
    save_adapter(folder / "llama", folder / "adapter")
    return folder


@pytest.fixture
def adapter(bases, tmp_path):
    return shutil.copytree(bases / "adapter", tmp_path / "adapter")


def merged(base, *adapters, **options):
    out = adapters[0].parent / "out"
    return out, convert(base, out, to="hf", adapters=adapters, **options)


def edit_tensors(adapter, change):
    tensors = load_file(adapter / WEIGHTS)
    save_file(change(tensors), adapter / WEIGHTS)


PATTERNS = {
    "rank_pattern": {r"layers\.1\..*_proj": 2, "q_proj": 6, "proj": 9},
    "alpha_pattern": {"^model.layers.0.mlp.up_proj": 3, "v_proj": 40},
}
# name: the base, PEFT's options, and whether the result is tied
CASES = {
    "lora": ("llama", {}, False),
    "rslora with patterns": ("llama", {"use_rslora": True, **PATTERNS}, False),
    "dora": ("llama", {"use_dora": True, "target_modules": ["k_proj", "down_proj", *ENDS]}, False),
    "saved modules": ("llama", {"modules_to_save": ["norm", "lm_head"]}, False),
    "conv1d": ("gpt2", {}, True),
    "conv1d dora": ("gpt2", {"use_dora": True}, True),
    "conv1d and linear": ("gpt2", {"target_modules": ["c_proj", "wpe", "lm_head"]}, False),
    "encoder": ("bert", {"target_modules": ["query", "word_embeddings"]}, None),
    "tie untouched": ("tied", {}, True),
    "tied embedding": ("tied", {"target_modules": ENDS[:1]}, False),
    "tied head": ("tied", {"target_modules": ENDS[1:]}, False),
    "tied embedding saved": ("tied", {"modules_to_save": ENDS[:1]}, False),
    "tied head saved": ("tied", {"modules_to_save": ENDS[1:]}, False),
    "tie kept": ("tied", {"target_modules": ENDS, "ensure_weight_tying": True}, True),
    "tie kept and saved": ("tied", {"modules_to_save": ENDS, "ensure_weight_tying": True}, True),
    "grown": ("llama", {"tokens": GROWN, "target_modules": ENDS}, False),
    "grown and tied": ("tied", {"tokens": GROWN}, True),
    "grown and untied": ("tied", {"tokens": GROWN, "modules_to_save": ENDS}, False),
    "biases": ("qwen2", {"bias": "all"}, True),
    "lora's biases": ("gpt2", {"bias": "lora_only", "lora_bias": True}, True),
    "tokens": ("llama", {TOKENS: list(range(300, 2, -2))}, False),
    "tied tokens": ("tied", {TOKENS: [7, 9]}, True),
    "tokens of a tied head": ("tied", {TOKENS: {"lm_head": [7, 9]}}, False),
    "other tokens in each": ("tied", {TOKENS: {"embed_tokens": [3], "lm_head": [7, 9]}}, False),
    "grown by tokens": ("tied", {"tokens": GROWN, TOKENS: [5, 320, 322]}, True),
    "saved experts": (
        "mixtral",
        {"target_modules": ["q_proj"], "modules_to_save": ["experts"]},
        False,
    ),
    "one stack": (
        "mixtral",
        {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"]},
        False,
    ),
}


@pytest.mark.filterwarnings("ignore:.*no tokenizer that knows")
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_peft(bases, tmp_path, case):
    base, options, tied = CASES[case]
    attached = save_adapter(bases / base, tmp_path / "adapter", **options)
    out, summary = merged(bases / base, tmp_path / "adapter", partial="grown" in case)
    model, report = pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert relative_error(outputs(model), outputs(attached)) < 1e-5
    assert not (out / CONFIG).exists()
    assert ("lm_head.weight" in summary.tensors) == (tied is False)
    assert tied is None or model.config.tie_word_embeddings == tied


def test_adapters_apply_in_order(bases, adapter, tmp_path):
    from peft import PeftModel

    save_adapter(bases / "llama", tmp_path / "second", seed=2, use_dora=True)
    model = pretrained(bases / "llama")
    for folder in (adapter, tmp_path / "second"):
        model = PeftModel.from_pretrained(model, folder).merge_and_unload()
    out, _ = merged(bases / "llama", adapter, tmp_path / "second")
    assert relative_error(outputs(pretrained(out)), outputs(model)) < 1e-5


def test_sums_are_rounded_once(bases, adapter):
    def query(**options):
        out, _ = merged(bases / "bf16", adapter, adapter, force=True, **options)
        return load_file(out / "model.safetensors")[f"{QUERY}.weight"].clone()

    factors = load_file(adapter / WEIGHTS)
    a, b = (factors[f"base_model.model.{QUERY}.lora_{part}.weight"].double() for part in "AB")
    base = load_file(bases / "bf16" / "model.safetensors")[f"{QUERY}.weight"]
    exact = query(dtype="f32")
    torch.testing.assert_close(exact, (base + 2 * 3 * b @ a).float(), atol=1e-7, rtol=1e-6)
    assert torch.equal(query(), exact.bfloat16())
    assert torch.equal(query(dtype="f16"), exact.half())
    assert torch.equal(query(tensor_types={"*q_proj*": "f16"}), exact.half())


@pytest.mark.parametrize("options", [{}, {"dtype": "q8_0"}])
def test_gguf_is_that_of_the_merged_folder(bases, adapter, tmp_path, options):
    import gguf

    out, _ = merged(bases / "llama", adapter)
    convert(out, tmp_path / "a.gguf", **options)
    convert(bases / "llama", tmp_path / "b.gguf", adapters=adapter, **options)
    first, second = (gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors for name in "ab")
    assert [(t.name, t.data.tobytes()) for t in first] == [
        (t.name, t.data.tobytes()) for t in second
    ]


def test_a_base_saved_without_its_head_or_quantised(bases, tmp_path):
    attached = save_adapter(bases / "gpt2", tmp_path / "adapter")
    base = shutil.copytree(bases / "gpt2", tmp_path / "base")
    tensors = load_file(bases / "gpt2" / "model.safetensors")
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    save_file(bare, base / "model.safetensors")
    convert(base, tmp_path / "q8.bin", dtype="q8_0")
    for source, tolerance in ((base, 1e-5), (tmp_path / "q8.bin", 0.05)):
        out, _ = merged(source, tmp_path / "adapter", force=True)
        assert relative_error(outputs(pretrained(out)), outputs(attached)) < tolerance


def test_a_grown_vocabulary_brings_its_tokenizer(bases, tmp_path):
    base = shutil.copytree(bases / "tied", tmp_path / "base")
    (base / "added_tokens.json").write_text('{"<stale>": 320}')
    save_adapter(base, tmp_path / "adapter", tokens=GROWN)
    with pytest.raises(FormatError, match="adds 3 tokens but has no tokenizer"):
        merged(base, tmp_path / "adapter", dry_run=True)
    tokenizer = AutoTokenizer.from_pretrained(bases / "tied")
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    tokenizer.chat_template = "{{ messages }}"
    tokenizer.save_pretrained(tmp_path / "adapter")
    out, summary = merged(base, tmp_path / "adapter")
    found = AutoTokenizer.from_pretrained(out)
    assert (len(found), found.encode("<c>")) == (GROWN, [GROWN - 1])
    assert found.chat_template == "{{ messages }}"
    assert json.loads((out / "config.json").read_text())["vocab_size"] == GROWN
    assert "added_tokens.json" in str(summary.left_out)


def test_a_tokenizer_that_outgrew_the_model_is_reported(bases, adapter):
    tokenizer = AutoTokenizer.from_pretrained(bases / "llama")
    tokenizer.add_tokens(["<a>"])
    tokenizer.save_pretrained(adapter)
    with pytest.warns(UserWarning, match="321 tokens but the model only 320"):
        merged(bases / "llama", adapter)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("bias", "some"),
        ("target_parameters", "mlp.experts.down_proj"),
        ("trainable_token_indices", [-1]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [5]),
        ("use_qalora", True),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "loftq"),
        ("a_later_option", {"on": True}),
        ("r", 0),
        ("lora_alpha", "16"),
        ("lora_alpha", float("nan")),
        ("use_rslora", "false"),
        ("modules_to_save", "lm_head"),
        ("rank_pattern", {"(": 4}),
        ("alpha_pattern", {"(.*)*x": 4}),
    ],
)
def test_options_are_refused_by_name(bases, adapter, key, value):
    edit_json(adapter / CONFIG, **{key: value})
    with pytest.raises(FormatError, match=rf"\b{key} .*in {CONFIG}"):
        merged(bases / "llama", adapter)
    assert not (adapter.parent / "out").exists()


A = f"base_model.model.{QUERY}.lora_A.weight"
DEFECTS = {
    "matches the adapter's model.layers.7": lambda t: {
        name.replace("layers.1", "layers.7"): t[name] for name in t
    },
    "matches the adapter's score.weight": lambda t: t | {"score.weight": torch.ones(2, 64)},
    r"lora_B.bias, but": lambda t: t | {f"{QUERY}.lora_B.bias": torch.ones(64)},
    "q_proj' has lora_B, but": lambda t: {name: t[name] for name in t if name != A},
    "lora_magnitude_vector, but": lambda t: t | {f"{QUERY}.lora_magnitude_vector": torch.ones(64)},
    "gives it rank 4": lambda t: t | {A: torch.ones(0)},
    r"shape \(64, 32\) in the adapter": lambda t: t | {A: torch.ones(4, 32)},
    r"shape \(65,\) in the adapter": lambda t: t | {"model.norm.weight": torch.ones(65)},
    "are not floats": lambda t: t | {A: t[A].int()},
    "under two names": lambda t: t | {A.replace(".weight", ".default.weight"): t[A] + 1},
    "save_embedding_layers": lambda t: t | {"lm_head.weight": torch.ones(GROWN, 64)},
    "no tensors": lambda t: {},
}


@pytest.mark.parametrize("message", DEFECTS)
def test_tensors_are_refused_by_name(bases, adapter, message):
    edit_tensors(adapter, DEFECTS[message])
    with pytest.raises(FormatError, match=message):
        merged(bases / "llama", adapter)


def test_trained_tokens_can_grow_a_vocabulary_by_themselves(bases, tmp_path):
    options = {"tokens": GROWN, TOKENS: [322, 320, 321]}
    attached = save_adapter(bases / "tied", tmp_path / "adapter", **options)
    edit_tensors(tmp_path / "adapter", lambda t: {n: t[n] for n in t if "base_layer" not in n})
    with pytest.warns(UserWarning, match="no tokenizer that knows"):
        out, _ = merged(bases / "tied", tmp_path / "adapter", partial=True)
    assert relative_error(outputs(pretrained(out)), outputs(attached)) < 1e-5
    edit_json(tmp_path / "adapter" / CONFIG, **{TOKENS: [323, 320, 321]})
    with pytest.raises(FormatError, match="save_embedding_layers"):
        merged(bases / "tied", tmp_path / "adapter", force=True)


def test_tokens_trained_without_a_lora(bases, tmp_path):
    import peft

    config = peft.TrainableTokensConfig(token_indices=[7, 9], init_weights=False)
    attached = peft.get_peft_model(pretrained(bases / "tied"), config)
    attached.save_pretrained(tmp_path / "adapter")
    out, _ = merged(bases / "tied", tmp_path / "adapter")
    assert relative_error(outputs(pretrained(out)), outputs(attached)) < 1e-5


def test_a_bias_needs_a_layer_that_has_one(bases, tmp_path):
    save_adapter(bases / "llama", tmp_path / "adapter", lora_bias=True)
    with pytest.raises(FormatError, match="only into layers that have a bias"):
        merged(bases / "llama", tmp_path / "adapter")


def test_a_model_is_no_adapter(bases, tmp_path):
    with pytest.raises(FormatError, match="not a PEFT adapter"):
        convert(bases / "llama", tmp_path / "out.bin", adapters=[bases / "tied"])


def test_the_adapter_counts_as_input(bases, adapter):
    with pytest.raises(FileExistsError, match="the output is the input"):
        convert(bases / "llama", adapter / WEIGHTS, adapters=[adapter])
    assert (adapter / WEIGHTS).read_bytes() == (bases / "adapter" / WEIGHTS).read_bytes()


def test_a_pickled_adapter_beside_other_files(bases, adapter, tmp_path):
    convert(bases / "llama", tmp_path / "wanted.bin", adapters=[adapter])
    tensors = load_file(adapter / WEIGHTS)
    named = {name.replace(".weight", ".default.weight"): tensors[name] for name in tensors}
    torch.save(named, adapter / "adapter_model.bin")
    (adapter / WEIGHTS).rename(adapter / "model.safetensors")
    (adapter / CONFIG).write_text((adapter / CONFIG).read_text(), "utf-8-sig", newline="\r\n")
    summary = convert(bases / "llama", tmp_path / "found.bin", adapters=[adapter])
    assert (tmp_path / "found.bin").read_bytes() == (tmp_path / "wanted.bin").read_bytes()
    assert "the adapter's model.safetensors" in summary.left_out


def test_the_command_records_names_but_no_paths(bases, adapter, tmp_path, cli):
    out = tmp_path / "out.bin"
    result = cli(bases / "llama", out, "--adapter", adapter, "--adapter", adapter / WEIGHTS)
    assert "merged adapter into 14 tensors" in result.output and not result.stderr
    assert json.loads(map_container(out).provenance())["adapters"] == ["adapter", "adapter"]
    assert tmp_path.name.encode() not in out.read_bytes()


def test_an_adapter_as_input_names_its_base(adapter, tmp_path):
    edit_json(adapter / CONFIG, base_model_name_or_path="org/base")
    with pytest.warns(UserWarning, match="only an adapter"):
        summary = convert(adapter, tmp_path / "out.bin")
    assert any("org/base" in notice and "--adapter" in notice for notice in summary.notices)
    with load(tmp_path / "out.bin") as model:
        assert np.array_equal(model[A], load_file(adapter / WEIGHTS)[A])


def test_merging_imports_no_torch(bases, adapter, tmp_path):
    script = (
        "import sys; from llama_convert.convert import convert;"
        "convert(*sys.argv[1:3], adapters=sys.argv[3:]); assert 'torch' not in sys.modules"
    )
    arguments = [bases / "llama", tmp_path / "out.bin", adapter]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)


@pytest.mark.parametrize("by_columns", [False, True])
def test_any_piece_has_the_same_bits_on_every_isa(by_columns):
    random = np.random.default_rng(0)
    shapes = [(700, 900), (700, 5), (5, 900), (900 if by_columns else 700,)]
    weight, left, right, lengths = (random.standard_normal(s, np.float32) for s in shapes)
    total = LowRankSum(*map(Constant.of, (weight, left, right)), 0.3)
    array = pickle.loads(pickle.dumps(Rescaled(total, Constant.of(lengths), by_columns)))
    whole = array.read_flat(0, weight.size, Reader()).reshape(weight.shape)
    wanted = weight + 0.3 * left.astype(np.float64) @ right
    norms = np.linalg.norm(wanted, axis=0 if by_columns else 1, keepdims=True)
    np.testing.assert_allclose(whole, wanted * lengths.reshape(norms.shape) / norms, atol=1e-6)
    for isa in native.supported_isas():
        with native.using_isa(isa):
            assert np.array_equal(array.read_flat(451, 9999, Reader()), whole.flat[451:9999])
            turned = Transposed(array).read_flat(451, 9999, Reader())
            assert np.array_equal(turned, whole.T.flat[451:9999])
