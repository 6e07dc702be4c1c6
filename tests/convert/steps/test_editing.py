"""`--set` takes effect, or is refused."""

import json

import pytest

from llama_convert.runtime import Decoder
from support.round_trips import exported
from support.tiny_models import tiny_llama


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tiny_llama(tmp_path_factory.mktemp("sources") / "m")
    return {"folder": folder, "gguf": exported(folder)}


@pytest.fixture
def run(cli, sources, tmp_path):
    """Return a function that converts with some edits, and returns the result and the output."""

    def convert(source, name, *edits):
        flags = [word for edit in edits for word in ("--set", edit)]
        flags += ["--to", "hf"] * ("." not in name)
        return cli(sources[source], tmp_path / name, *flags), tmp_path / name

    return convert


@pytest.mark.parametrize("key", ["rope_theta", "rope_parameters.rope_theta"])
def test_a_nested_key_is_found(run, key):
    decoder = Decoder(run("folder", "a.bin", f"{key}=5")[1])
    wanted = Decoder(run("gguf", "b.bin", "llama.rope.freq_base=5")[1]).context().feed(range(20))
    assert decoder.context().feed(range(20)) == pytest.approx(wanted, abs=0.01)
    plain = Decoder(run("folder", "c.bin")[1]).context().feed(range(20))
    assert plain != pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_generation_settings_go_where_they_are_read(run, source):
    edits = "repetition_penalty=1.5", "suppress_tokens=[4]", "stop_strings=END"
    wanted = {"repetition_penalty": 1.5, "suppress_tokens": [4], "stop_strings": "END"}
    assert Decoder(run(source, "a.bin", *edits)[1]).text.generation_settings == wanted
    folder = run(source, "out", *edits, "eos_token_id=[1,7]")[1]
    found = json.loads((folder / "generation_config.json").read_text())
    assert (wanted | {"eos_token_id": [1, 7]}).items() <= found.items()


@pytest.mark.parametrize(
    ("source", "name", "edit", "words"),
    [
        ("folder", "a.bin", "max_position_embeddings=1.5", "whole number"),
        ("folder", "out", "vocab_size=null", "whole number"),
        ("folder", "out", "hidden_size=32", "spoil"),
        ("folder", "a.bin", "rope_thta=5", "did you mean rope_theta"),
        ("folder", "a.bin", "rope_parameters.rope_thta=5", "changes nothing"),
        ("folder", "a.bin", "sliding_window=8", "changes nothing"),
        ("folder", "a.bin", "eos_token_id=999", "beyond the vocabulary"),
        ("folder", "a.bin", "top_k=many", "spoil"),
        ("folder", "a.bin", "llama.context_length=8", "only a GGUF file"),
        ("folder", "a.safetensors", "rope_theta=5", "no settings"),
        ("folder", "a.bin", "chat_template={% for m in messages %}{{ m }}", "endfor"),
        ("folder", "a.gguf", "llama.contxt_length=8", "did you mean llama.context_length"),
        ("gguf", "a.gguf", "llama.contxt_length=8", "did you mean llama.context_length"),
        ("gguf", "a.gguf", "qwen3.context_length=8", "did you mean llama.context_length"),
        ("gguf", "a.gguf", "llama.novel=8", "not supported"),
        ("gguf", "a.gguf", "llama.block_count=3", "missing"),
        ("gguf", "a.gguf", "rope_theta=5", "other names"),
        ("gguf", "a.gguf", "tokenizer.ggml.eos_token_id=999", "no token 999"),
        ("gguf", "a.gguf", "tokenizer.chat_template={% if a %}", "endif"),
    ],
)
def test_an_edit_that_would_be_lost_or_do_harm_is_refused(run, source, name, edit, words):
    result, path = run(source, name, edit)
    assert (result.exit_code, path.exists()) == (1, False)
    assert words in result.stderr


def test_a_malformed_template_never_reaches_llama_cpp(cli, tmp_path):
    template = tiny_llama(tmp_path / "m") / "chat_template.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}")
    assert "endfor" in cli(tmp_path / "m", tmp_path / "a.gguf").stderr
    assert "endfor" in cli(tmp_path / "m", tmp_path / "a.bin", "--chat-template", template).stderr
