import json
import random

import pytest
from tokenizers import normalizers, processors

from llama_convert.format import FormatError
from llama_convert.runtime.text import Text
from support import gguf_llamas as tiny
from support.tiny_models import tiny_tokenizer
from support.vocabularies import AWKWARD_TEXTS, as_metadata, to_fields

CHAT = [{"role": "user", "content": "é <b>", "extra": {"z": "<é>", "a": 1}}]


def text_of(files, metadata=None):
    assets = {n: c if isinstance(c, bytes) else json.dumps(c).encode() for n, c in files.items()}
    return Text(assets, metadata or {}, "model")


def byte_level(**files):
    pipeline = tiny_tokenizer().backend_tokenizer.to_str().encode()
    return text_of({"tokenizer.json": pipeline} | {f"{n}.json": c for n, c in files.items()})


def pieces(template=""):
    files = {"tokenizer.model": tiny.sentencepiece_model()}
    return text_of(files | {"chat_template.jinja": template.encode()})


def streamed(text, tokens, before=()):
    stream = text.stream(before)
    return [*map(stream.add, tokens), stream.finish()]


@pytest.mark.parametrize("make", [byte_level, pieces])
def test_a_stream_gives_whole_characters_and_continues_the_prompt(make):
    text = make()
    for sample in AWKWARD_TEXTS:
        assert "".join(streamed(text, text.tokenize(sample))) == sample
    prompt, whole = text.tokenize("The ferry"), text.tokenize("The ferry left 東")
    assert "".join(streamed(text, whole[len(prompt) :], prompt)) == " left 東"
    assert "".join(streamed(text, whole[len(prompt) : -1], prompt)).rstrip("\ufffd") == " left "


def test_a_stream_of_any_bytes_is_the_decoded_text():
    text, draw = byte_level(), random.Random(0)
    for _ in range(200):
        tokens = draw.choices(range(330), k=12)  # the last ten only pad the embedding
        assert "".join(streamed(text, tokens)) == text.detokenize(tokens, skip_special_tokens=True)


def test_templates_render_as_in_transformers():
    template = (
        "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}{{ m.content }}"
        "{% endgeneration %}{{ m.extra | tojson }}{% break %}{% endfor %}\n"
        "{% if add_generation_prompt and tools is none %}{{ strftime_now('%%') }}{% endif %}\n"
    )
    text = byte_level(tokenizer_config={"chat_template": template, "bos_token": {"content": "<s>"}})
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    assert text.render_chat(CHAT) == tiny_tokenizer().apply_chat_template(CHAT, **options)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.clear() }}", "SecurityError"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% include 'other' %}", "cannot use its chat template"),
        ("", "no chat template"),
    ],
)
def test_templates_stay_in_the_sandbox(template, message):
    with pytest.raises(FormatError, match=message):
        pieces(template).render_chat(CHAT)


def test_only_the_start_of_a_context_gets_a_bos_token():
    text = pieces("{{ bos_token }}{{ messages[0].content }}")
    for prompt in ("the", CHAT):
        first, later = text.prompt_tokens(prompt), text.prompt_tokens(prompt, before=[1, 5])
        assert (first, 1 in later) == ([1, *later], False)


def test_stop_tokens_and_the_penalty_come_from_the_files_or_from_gguf():
    text = byte_level(
        config={"eos_token_id": 1},
        generation_config={"eos_token_id": [1, 7], "repetition_penalty": 1.25},
    )
    assert (text.stop_tokens, text.repetition_penalty) == ({1, 7}, 1.25)
    assert byte_level(config={"eos_token_id": 5}).stop_tokens == {5}
    assert byte_level(tokenizer_config={"eos_token": "</s>"}).stop_tokens == {1}
    metadata = as_metadata(to_fields(text._assets, 320)[0])
    imported = text_of({}, metadata | {"general.sampling.penalty_repeat": 1.25})
    assert (imported.stop_tokens, imported.repetition_penalty) == ({1, 7}, 1.25)


def test_a_tokenizer_json_with_a_bom_is_read():
    text = byte_level()
    saved = text_of({"tokenizer.json": b"\xef\xbb\xbf" + text._assets["tokenizer.json"]})
    assert saved.tokenize("the ferry") == text.tokenize("the ferry")


def test_bad_input():
    with pytest.raises(ValueError, match="out of range"):
        byte_level().detokenize([-1])
    with pytest.raises(FormatError, match=r"model: .*neither tokenizer\.json"):
        text_of({}).tokenize("x")
    with pytest.raises(FormatError, match=r"tokenizer\.json is malformed"):
        text_of({"tokenizer.json": b"{"}).tokenize("x")
    with pytest.raises(FormatError, match="repetition_penalty"):
        _ = byte_level(generation_config={"repetition_penalty": "high"}).repetition_penalty


@pytest.mark.parametrize("name", ["smollm", "llama-bpe", "qwen2"])
def test_ggufs_shortcuts_agree_with_the_whole_tokenizer(name):
    source = tiny.byte_level_tokenizer(name)
    source.normalizer = normalizers.NFC()
    source.add_tokens(["<a tool>"])
    source.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    assets = {"tokenizer.json": source.to_str().encode(), "config.json": b'{"eos_token_id": 2}'}
    metadata = as_metadata(to_fields(assets, 400)[0])
    for sample in [*AWKWARD_TEXTS, "", "the</s> ferry<a tool>", "nai\u0308ve"]:
        text, expected = text_of({}, metadata), source.encode(sample).ids
        assert text.tokenize(sample) == text.tokenize(sample) == expected
        assert text.detokenize([*expected, 399, 400]) == text_of({}, metadata).tokenizer.decode(
            expected, False
        )
        assert ("tokenizer" in vars(text._own)) == ("\u0308" in sample)
        assert text.tokenize("the island") == source.encode("the island").ids
    assert text.detokenize(range(400), skip_special_tokens=True) == text.tokenizer.decode(
        range(400)
    )
