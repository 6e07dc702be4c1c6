import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from llama_convert.convert import convert
from llama_convert.convert.sources import open_source
from llama_convert.format import FormatError
from llama_convert.loader.torch import load_tokenizer
from llama_convert.models.tokenizers.from_gguf import special_token_ids, tokenizer_assets
from support import gguf_llamas as tiny
from support.vocabularies import AWKWARD_TEXTS, as_metadata, to_fields

TEMPLATES = {"default": "{{ bos_token }}{{ messages[0].content }}<|end|>", "tool_use": "tools"}


def metadata(**changes):
    assets = {"tokenizer.model": tiny.sentencepiece_model()}
    own = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return as_metadata(to_fields(assets, tiny.TOKENS)[0]) | own


def test_transformers_loads_the_tokenizer_of_a_file_and_of_a_folder_from_gguf(tmp_path):
    from transformers import AutoTokenizer

    source = tiny.byte_level_tokenizer("smollm")
    source.add_special_tokens(["<|end|>"])
    templates = [{"name": name, "template": text} for name, text in TEMPLATES.items()]
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": templates}
    files = {"tokenizer.json": source.to_str().encode(), "tokenizer_config.json": options}
    convert(tiny.hugging_face_folder(tmp_path / "m", files=files), tmp_path / "m.gguf")
    convert(tmp_path / "m.gguf", tmp_path / "m.bin")
    convert(tmp_path / "m.gguf", tmp_path / "back", to="hf")
    for back in (
        load_tokenizer(tmp_path / "m.bin"),
        AutoTokenizer.from_pretrained(tmp_path / "back"),
    ):
        for text in (*AWKWARD_TEXTS, "a<|end|> b</s>"):
            assert back.encode(text) == source.encode(text).ids
            assert back.decode(back.encode(text)) == text
        assert (back.chat_template, len(back)) == (TEMPLATES, source.get_vocab_size())
        chat = back.apply_chat_template([{"role": "user", "content": "x"}], tokenize=False)
        assert chat == "<s>x<|end|>"
    stops = json.loads((tmp_path / "back/generation_config.json").read_text())["eos_token_id"]
    assert stops == [2, source.token_to_id("<|end|>")]


def test_every_stop_token_comes_back():
    config = json.dumps({"eos_token_id": [2, 300, 301, 302, 303]}).encode()
    assets = {"tokenizer.model": tiny.sentencepiece_model(), "generation_config.json": config}
    fields, notices = to_fields(assets, tiny.TOKENS)
    assert sorted(special_token_ids(as_metadata(fields))["eos_token_id"]) == [2, 300, 301, 302, 303]
    assert ["(300)" in notices[0], "(301)" in notices[0], "(302)" in notices[0]] == [1, 1, 0]


def test_unusable_tokens_become_placeholders():
    tokens = metadata()["tokenizer.ggml.tokens"]
    tokens[300:303] = "", "\udcff", tokens[303]
    assets, notices = tokenizer_assets(metadata(tokens=tokens), "model")
    assert "3 tokens" in notices[0]
    back = Tokenizer.from_buffer(assets["tokenizer.json"])
    assert (back.id_to_token(301), back.token_to_id(tokens[303])) == ("[PAD301]", 303)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "rwkv"}, "of the kind 'rwkv'"),
        ({"model": "t5", "precompiled_charsmap": [9, 9, 9, 9, 9]}, "malformed"),
        ({"model": "gemma4"}, "malformed.*merges"),
        ({"model": "gpt2", "pre": "unheard-of"}, "unheard-of"),
        ({"model": "gpt2", "pre": "gpt-2"}, "malformed.*merges"),
        ({"scores": [0.0]}, "malformed"),
        ({"tokens": [1, 2]}, "malformed"),
        ({"added_tokens.lstrip": 3}, "malformed"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused(changes, message):
    with pytest.raises(FormatError, match=f"^model: .*{message}"):
        tokenizer_assets(metadata(**changes), "model")


def test_a_templates_name_cannot_leave_the_folder():
    with pytest.raises(FormatError, match="cannot be a file's"):
        tokenizer_assets(metadata() | {"tokenizer.chat_template.../../x": "text"}, "model")


@pytest.mark.parametrize(
    "name", ["bert-bge", "gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen35"]
)
def test_llama_cpps_own_vocabularies_give_its_own_ids(llama_cpp_source, name):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    assets, _ = tokenizer_assets(open_source(str(path)).metadata, path)
    tokenizer = Tokenizer.from_buffer(assets["tokenizer.json"])
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    found = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    lines = Path(f"{path}.out").read_text().splitlines()
    assert found == [list(map(int, line.split())) for line in lines]
