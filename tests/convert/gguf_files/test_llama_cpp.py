"""Llama's older formats and tokenizers, with llama.cpp as the oracle."""

import numpy as np
import pytest
import sentencepiece
from tokenizers import Tokenizer

from llama_convert.convert import convert
from support import gguf_llamas as tiny
from support.gguf_bytes import floats, imported
from support.oracle import llama_cpp_ids, llama_cpp_output, run, transformers_output
from support.tiny_models import PROSE

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = f"{PROSE} {tiny.AWKWARD_TEXT}"


def exported(source, **options):
    convert(source, source.with_name("out.gguf"), **options)
    return source.with_name("out.gguf")


def assert_same_logits(llama_cpp, path, folder):
    ids, found = llama_cpp_output(llama_cpp, path, PROSE[:120])
    np.testing.assert_allclose(found, transformers_output(folder, ids)[-1], atol=2e-3)


@pytest.mark.hub
def test_smollm_tokenises_alike_and_talks_sense(llama_cpp, tmp_path, hub_model, cli):
    folder, path = hub_model(SMOLLM), tmp_path / "smol.gguf"
    assert cli(folder, path, "--dtype", "q8_0").exit_code == 0
    text = f"<|im_start|>user\n{TEXT}<|im_end|>\n"
    assert (
        llama_cpp_ids(llama_cpp, path, text)
        == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    )
    question = ["-p", "What is the capital of France?", "--jinja", "-st", "-n", 20, "--temp", 0]
    assert "Paris" in run(llama_cpp("llama-completion"), "-m", path, "-c", 256, "-t", 1, *question)


@pytest.mark.hub
def test_a_split_q4_k_m_file_reads_back_and_returns(llama_cpp, tmp_path, hub_model):
    real = tmp_path / "real.gguf"
    convert(hub_model(SMOLLM), tmp_path / "floats.gguf")
    run(llama_cpp("llama-quantize"), tmp_path / "floats.gguf", real, "q4_K_M", 2)
    run(llama_cpp("llama-gguf-split"), "--split-max-tensors", 100, real, tmp_path / "part")
    _, tensors = tiny.read_gguf(real)
    assert {"Q4_K", "Q6_K"} <= {tensor.tensor_type.name for tensor in tensors.values()}
    with imported(tmp_path / "part-00002-of-00003.gguf") as model:
        assert model.keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert np.array_equal(floats(model[name]), tiny.values(tensor)), name
    assert exported(tmp_path / "imported.bin").read_bytes() == real.read_bytes()


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"head_dim": 32, "attention_bias": True, "mlp_bias": True},
        {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "rope_theta": 1e6},
        {"rope_scaling": tiny.LLAMA3_ROPE},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    ],
    ids=["plain", "biases", "mistral", "llama3", "linear", "yarn"],
)
def test_logits_equal_those_of_transformers(llama_cpp, tmp_path, config):
    weights = tiny.meta_weights(head_width=config.get("head_dim", 16), biases="mlp_bias" in config)
    folder = tiny.hugging_face_folder(tmp_path / "m", tiny.hugging_face_weights(weights), **config)
    assert_same_logits(llama_cpp, exported(folder), folder)


@pytest.mark.parametrize("layout", ["meta", "ggjt"])
def test_meta_and_legacy_models_run_and_tokenise(llama_cpp, tmp_path, layout):
    model = tiny.sentencepiece_model()
    if layout == "meta":
        path = exported(tiny.meta_folder(tmp_path / "meta", tiny.meta_weights(), model))
    else:
        path = exported(tiny.legacy_file(tmp_path / "old.bin"))
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert llama_cpp_ids(llama_cpp, path, TEXT) == pieces.encode(TEXT, add_bos=True)
    assert_same_logits(llama_cpp, path, tiny.hugging_face_folder(tmp_path / "m"))


def test_sentencepiece_saved_as_tokenizer_json(llama_cpp, tmp_path):
    from transformers import LlamaTokenizer

    old = tiny.write_files(tmp_path / "old", {"tokenizer.model": tiny.sentencepiece_model()})
    tokenizer = LlamaTokenizer.from_pretrained(old, add_bos_token=True)
    folder = tiny.hugging_face_folder(tmp_path / "m", files={})
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    assert llama_cpp_ids(llama_cpp, exported(folder), TEXT) == tokenizer.encode(TEXT)


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken"])
def test_byte_level_tokenizers(llama_cpp, tmp_path, name):
    tokenizer = tiny.byte_level_tokenizer(name)
    files = {"tokenizer.json": tokenizer.to_str().encode()}
    path = exported(tiny.hugging_face_folder(tmp_path / "m", files=files))
    assert llama_cpp_ids(llama_cpp, path, TEXT + "</s>") == tokenizer.encode(TEXT + "</s>").ids


def test_llama_3_ranks_tokenise_as_tiktoken_does(llama_cpp, tmp_path):
    tiktoken = pytest.importorskip("tiktoken")
    ranks = tiny.tiktoken_ranks()
    weights = tiny.meta_weights(len(ranks) + 256)
    path = exported(tiny.meta_folder(tmp_path / "m", weights, tiny.ranks_file(ranks)))
    oracle = tiktoken.Encoding(
        "", pat_str=tiny.LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )
    assert llama_cpp_ids(llama_cpp, path, TEXT + "<|eot_id|>") == [
        len(ranks),
        *oracle.encode(TEXT),
        len(ranks) + 9,
    ]
