import copy
import io
import json
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import transformers

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.loader.torch import Linear, load_model, load_state_dict, load_tokenizer
from llama_convert.loader.torch.lazy import LazyWeight
from support.packed_files import write_model
from support.running import outputs, pretrained, relative_error, rewritten
from support.tiny_models import PROSE, SHAPE, save_tiny, tiny_llama

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

_BERT = {key: SHAPE[key] for key in SHAPE if "token" not in key and "key" not in key}
_BART = {"vocab_size": 320, "d_model": 64, "max_position_embeddings": 64, "init_std": 0.1} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
_T5 = {"vocab_size": 320, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
ARCHITECTURES = {
    "LlamaForCausalLM": SHAPE | {"attention_bias": True},
    "GPT2LMHeadModel": _BERT,  # Conv1D
    "Gemma3ForCausalLM": SHAPE | {"head_dim": 16},  # an Embedding with its own forward
    "FalconForCausalLM": _BERT,  # a Linear with its own forward
    "GPTNeoXForCausalLM": _BERT,
    "OPTForCausalLM": _BERT | {"ffn_dim": 64},
    "BertForMaskedLM": _BERT,
    "T5ForConditionalGeneration": _T5,  # reads wo.weight.dtype
    "BartForConditionalGeneration": _BART,
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_lossless_is_exact_and_quantised_runs_packed(architecture, tmp_path, converted):
    folder = save_tiny(tmp_path, architecture, ARCHITECTURES[architecture])
    reference = pretrained(folder)
    wanted = outputs(reference)
    model = load_model(converted(folder))
    assert type(model) is type(reference)
    assert not any(module.training for module in model.modules())
    assert torch.equal(outputs(model), wanted)

    packed = load_model(converted(folder, "q8_0"))  # any expansion would warn, and so fail
    assert isinstance(packed.get_input_embeddings().weight, LazyWeight)
    assert 0 < relative_error(outputs(packed), wanted) < 0.04
    with torch.inference_mode():
        inferred = outputs(packed)
    assert torch.equal(inferred, outputs(packed))


@pytest.mark.parametrize("dtype", ["q4_0", "intgemm16", "intgemm8"])
def test_other_packed_types_match_their_own_weights_in_floats(llama, converted, dtype):
    with warnings.catch_warnings(action="ignore"):  # that intgemm's types are for Marian
        path = converted(llama, dtype)
    model, reference = load_model(path), pretrained(llama)
    reference.load_state_dict(model.state_dict())
    assert relative_error(outputs(model), outputs(reference)) < 0.06


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_lossless_weights_lie_in_the_mapping(llama, converted):
    path = converted(llama, "bf16")
    model = load_model(path)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    mapped = [range(int(start, 16), int(stop, 16)) for start, stop in spans]
    assert model.dtype is torch.bfloat16
    assert all(any(w.data_ptr() in span for span in mapped) for w in model.parameters())
    assert torch.equal(outputs(model), outputs(pretrained(llama, dtype=torch.bfloat16)))


def test_dtype_chooses_the_type_to_compute_in(llama, converted):
    model = load_model(converted(llama), dtype=torch.float16)
    assert torch.equal(outputs(model), outputs(pretrained(llama, dtype=torch.float16)))
    with pytest.raises(ValueError, match="dtype must be"):
        load_model(converted(llama), dtype=torch.int8)


def test_a_tied_head_shares_the_packed_embedding(llama, converted):
    model = load_model(converted(llama, "q8_0"))
    assert type(model.lm_head) is Linear
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("dtype", [None, "q8_0"])
def test_a_checkpoint_that_holds_both_tied_names_loads(llama, converted, tmp_path, dtype):
    torch.save(pretrained(llama).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    model = load_model(converted(tmp_path, dtype))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(outputs(model), outputs(load_model(converted(llama, dtype))))


def test_every_layout_gives_the_same_logits(llama, converted):
    path = converted(llama, "q8_0")
    first, *others = (
        outputs(load_model(path, layout=name)) for name in ("portable", "avx2", "auto")
    )
    assert all(torch.equal(first, other) for other in others)


def test_conv1d_packed_the_models_way_round_is_not_run_as_linear(tmp_path):
    folder = save_tiny(tmp_path / "gpt2", "GPT2LMHeadModel", _BERT)
    convert(folder, tmp_path / "plain.bin")
    bare = rewritten(tmp_path / "plain.bin", tmp_path / "bare.bin", assets={"config.json": None})
    convert(bare, tmp_path / "packed.bin", dtype="q8_0")
    model = pretrained(folder)
    wanted = outputs(model)
    model.load_state_dict(load_state_dict(tmp_path / "packed.bin"), assign=True, strict=False)
    with pytest.warns(UserWarning, match="expanded to floats"):
        assert relative_error(outputs(model), wanted) < 0.03


def test_casting_never_corrupts_packed_weights(llama, converted):
    model = load_model(converted(llama, "q8_0"))
    wanted, weight = outputs(model), model.lm_head.weight.clone()
    halved = outputs(model.to(torch.bfloat16))
    assert halved.dtype is torch.bfloat16
    assert relative_error(halved, wanted) < 0.06
    assert isinstance(model.float().lm_head.weight, LazyWeight)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight.clone(), weight)


@pytest.mark.parametrize("dtype", [None, "q8_0"])
def test_models_survive_pickling_and_copying(llama, converted, dtype):
    model = load_model(converted(llama, dtype))
    stream = io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    saved = torch.load(stream, weights_only=False)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), saved):
        assert torch.equal(outputs(twin), outputs(model))
        assert twin.lm_head.weight is twin.model.embed_tokens.weight


def test_save_pretrained_of_packed_weights_says_what_to_do(llama, converted, tmp_path):
    with pytest.raises(RuntimeError, match="export the model with llama-convert"):
        load_model(converted(llama, "q8_0")).save_pretrained(tmp_path)


def test_a_pipeline_runs(llama, converted):
    path = converted(llama, "q8_0")
    model, tokenizer = load_model(path), load_tokenizer(path)
    options = {"max_new_tokens": 4, "do_sample": False}
    wanted = model.generate(**tokenizer("The ferry", return_tensors="pt"), **options)[0]
    run = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    assert (
        run("The ferry", return_tensors=True, **options)[0]["generated_token_ids"]
        == wanted.tolist()
    )


def test_architecture_picks_another_class(llama, converted):
    model = load_model(converted(llama), architecture="LlamaModel")
    assert torch.equal(outputs(model), outputs(pretrained(llama).model))


def test_generation_settings_come_along(llama, converted, tmp_path):
    own = {"generation_config.json": b'{"repetition_penalty": 1.5}'}
    path = rewritten(converted(llama), tmp_path / "own.bin", assets=own)
    assert load_model(path).generation_config.repetition_penalty == 1.5
    none = {"generation_config.json": None}
    path = rewritten(converted(llama), tmp_path / "old.bin", config={"num_beams": 3}, assets=none)
    assert load_model(path).generation_config.num_beams == 3


_UP = "model.layers.1.mlp.up_proj.weight"
REFUSALS = {
    f"needs '{_UP}'": {"tensors": {_UP: None}},
    f"'{_UP}' has shape .3, 64.": {"tensors": {_UP: np.zeros((3, 64), np.float32)}},
    "without 'model.layers.1.input_layernorm.weight'": {"config": {"num_hidden_layers": 1}},
    "without 'model.layers.1.mlp.up_proj.bias'": {
        "tensors": {_UP.replace("weight", "bias"): np.ones(128, np.float32)}
    },
    "without 'model.layers.1.mlp.up_proj.lora_A.weight'": {
        "tensors": {_UP.replace("weight", "lora_A.weight"): np.ones((2, 64), np.float32)}
    },
    "has no config.json": {"assets": {"config.json": None}},
    "config.json is not a JSON object": {"assets": {"config.json": b"[1"}},
    "own code is never run": {"config": {"model_type": "mine", "auto_map": {"AutoModel": "m.M"}}},
    "no model class 'pipeline'": {"config": {"architectures": ["pipeline"]}},
    "names no model class": {"config": {"architectures": None, "model_type": "blip_text_model"}},
    "another library": {"config": {"quantization_config": {"quant_method": "gptq"}}},
    "cannot use its config.json": {"config": {"hidden_act": "none\x1b[2J"}},
    "but the file holds": {"config": {"vocab_size": 10**10}},
    "far more layers": {"config": {"num_hidden_layers": 10**5}},
    "over the limit": {"config": {"num_hidden_layers": 10**12}},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_cause(llama, converted, tmp_path, message):
    path = rewritten(converted(llama), tmp_path / "bad.bin", **REFUSALS[message])
    with pytest.raises(FormatError, match=message) as caught:
        load_model(path)
    assert "bad.bin" in str(caught.value)
    assert "\x1b" not in str(caught.value)


def test_unused_tensors_get_a_notice(llama, converted, tmp_path, capfd):
    path = rewritten(converted(llama), tmp_path / "x.bin", tensors={"odd\x1b": np.zeros(1)})
    capfd.readouterr()
    with pytest.warns(UserWarning, match=r"does not use 'odd\\x1b'"):
        load_model(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("value_head.weight", {}),
        ("vision.layers.0.up.weight", {}),
        ("model.layers.0.self_attn.bias", {}),
        ("model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}),
    ],
)
def test_other_heads_towers_and_masks_are_left_aside(llama, converted, tmp_path, name, config):
    extra = {name: np.ones((2, 2), np.float32)}
    path = rewritten(converted(llama), tmp_path / "x.bin", tensors=extra, config=config)
    with pytest.warns(UserWarning, match="does not use"):
        assert torch.equal(outputs(load_model(path)), outputs(load_model(converted(llama))))


def test_settings_that_name_code_or_files_are_ignored(llama, converted, tmp_path):
    marker = tmp_path / "ran"
    other = tiny_llama(tmp_path / "other") / "tokenizer.json"
    other.write_text("not a tokenizer")
    code = {"AutoConfig": "m.C", "AutoModelForCausalLM": "m.M", "AutoTokenizer": ["m.T", "m.T"]}
    settings = json.loads((llama / "tokenizer_config.json").read_text())
    settings |= {"auto_map": code, "tokenizer_file": str(other)}
    path = rewritten(
        converted(llama),
        tmp_path / "code.bin",
        config={"auto_map": code, "attn_implementation": "no_such_kernel"},
        assets={
            "m.py": f"open({str(marker)!r}, 'w')".encode(),
            "tokenizer_config.json": b"\xef\xbb\xbf" + json.dumps(settings).encode(),
        },
    )
    assert torch.equal(outputs(load_model(path)), outputs(pretrained(llama)))
    wanted = transformers.AutoTokenizer.from_pretrained(llama)(PROSE)
    assert load_tokenizer(path)(PROSE) == wanted
    assert not marker.exists()


def test_asset_names_stay_in_their_folder(llama, converted, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    names = "../up.json", "../../out.json", str(tmp_path / "absolute.json")
    path = rewritten(converted(llama), tmp_path / "x.bin", assets=dict.fromkeys(names, b"{}"))
    assert len(load_tokenizer(path)) == 320
    assert not list(tmp_path.rglob("*.json"))


def test_a_missing_tokenizer_is_named(llama, converted, tmp_path):
    path = rewritten(converted(llama), tmp_path / "x.bin", assets={"tokenizer.json": None})
    with pytest.raises(FormatError, match="has no tokenizer"):
        load_tokenizer(path)


def test_without_torch_the_error_names_the_extra():
    script = "import sys; sys.modules['torch'] = None; import llama_convert.loader.torch"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'llama-convert[torch]'" in result.stderr


def test_every_block_type_multiplies_packed(tmp_path):
    types = ["q4_K", "q5_K", "q6_K", "q3_K", "q2_K", "q5_0", "q5_1", "q4_1", "iq4_nl", "iq4_xs"]
    tensors = {name: (name, (32, 256)) for name in (*types, "mxfp4")}
    weights = load_state_dict(write_model(tmp_path / "blocks.bin", tensors=tensors))
    x = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    for weight in weights.values():
        assert isinstance(weight, LazyWeight)
        assert 0 < relative_error(Linear(weight)(x), x @ weight.clone().T) < 0.03
        rows = torch.nn.functional.embedding(torch.tensor([31, 2]), weight)
        assert torch.equal(rows, weight.clone()[[31, 2]])
