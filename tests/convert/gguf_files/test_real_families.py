"""Trained models to GGUF and back, against llama.cpp and transformers."""

import pytest
from tokenizers import Tokenizer

from llama_convert.convert import convert
from support.gguf_llamas import AWKWARD_TEXT
from support.oracle import llama_cpp_ids, llama_cpp_output, relative_error, transformers_output
from support.round_trips import imported
from support.tiny_models import PROSE

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
def test_llama_cpp_and_the_round_trip_agree_with_the_original(llama_cpp, hub_model, tmp_path, name):
    from transformers import AutoTokenizer

    folder, path, is_encoder = hub_model(name), tmp_path / "m.gguf", "MiniLM" in name
    convert(folder, path)
    back = imported(path)

    options = ("--embedding", "--embd-normalize", -1) if is_encoder else ()
    ids, found = llama_cpp_output(llama_cpp, path, PROSE, "-c", 256, *options)
    expected = transformers_output(folder, ids)
    assert relative_error(found, expected.mean(0) if is_encoder else expected[-1]) < 0.01
    assert relative_error(transformers_output(back, ids), expected) < 1e-4

    original, returned = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(back)
    text = f"{AWKWARD_TEXT}{original.eos_token or original.sep_token}  x"
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.no_padding()
    expected_ids = reference.encode(text).ids
    assert llama_cpp_ids(llama_cpp, path, text) == returned.encode(text) == expected_ids
    assert returned.chat_template == original.chat_template
