import json
import random

import pytest
from tokenizers import AddedToken, normalizers, processors

from llama_convert.format import FormatError
from llama_convert.runtime.text import Text, TextStream
from support import gguf_llamas as tiny
from support.tiny_models import PROSE, tiny_tokenizer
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
    return [*map(stream.add, tokens[:-1]), stream.add(tokens[-1], is_last=True)]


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
    first, later = (text.prompt_tokens("the", 99, first=first) for first in (True, False))
    assert (first, 1 in later) == ([1, *later], False)
    assert text.prompt_tokens(CHAT, 99).count(1) == 1


def test_every_file_adds_its_stop_tokens():
    named = {"tokenizer_config": {"eos_token": "</s>"}}
    text = byte_level(
        config={"eos_token_id": 5.0}, generation_config={"eos_token_id": ["7"]}, **named
    )
    assert text.stop_tokens == {1, 5, 7}
    assert text_of({}, as_metadata(to_fields(text._assets, 320)[0])).stop_tokens == {1, 5, 7}


@pytest.mark.parametrize("from_gguf", [False, True])
def test_an_added_token_keeps_its_accents(from_gguf):
    tokenizer = tiny_tokenizer().backend_tokenizer
    tokenizer.add_tokens(["café"])
    text = text_of(
        {"tokenizer.json": tokenizer.to_str().encode(), "config.json": {"eos_token_id": 1}}
    )
    if from_gguf:
        text = text_of({}, as_metadata(to_fields(text._assets, 321)[0]))
    assert 320 in (tokens := text.tokenize("un café 東"))
    assert text.detokenize(tokens) == "".join(streamed(text, tokens)) == "un café 東"


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_text_is_cut_without_tokenising_all_of_it(side, monkeypatch):
    text, long = byte_level(), PROSE * 500
    whole, lengths, encode = text.tokenize(long), [], text._encode
    monkeypatch.setattr(
        text, "_encode", lambda s, *a, **k: lengths.append(len(s)) or encode(s, *a, **k)
    )
    assert text.truncated_tokens(long, 50, side) == (whole[:50] if side == "right" else whole[-50:])
    with pytest.raises(ValueError, match="context length of 50"):
        text.prompt_tokens(long, 50)
    assert sum(lengths) < len(long) / 3
    assert text.prompt_tokens(long, len(whole)) == whole


def test_a_stop_string_is_never_half_shown():
    words = ["a\n", "b\n", "\nUs", "er: c", "the EN", "D\ufffd"]

    def pieces(*tokens):
        stream = TextStream(lambda ids: "".join(words[n] for n in ids), stops=["\n\nUser:", "END"])
        return [stream.add(n, is_last=n == -2) for n in tokens], stream.stopped

    assert pieces(0, 1, 2, 3) == (["a", "\nb", "", ""], True)
    assert pieces(4, -2) == (["the ", "ENthe EN"], False)
    assert pieces(4, 5) == (["the ", ""], True)  # it does not wait for the next character's end


@pytest.mark.parametrize("from_gguf", [False, True])
def test_the_special_tokens_that_a_reply_shows(from_gguf):
    tokenizer = tiny_tokenizer().backend_tokenizer
    tokenizer.add_special_tokens(["<|channel|>", "<|python_tag|>", "<|user|>"])
    files = {"tokenizer.json": tokenizer.to_str().encode(), "config.json": {"eos_token_id": 1}}
    text = text_of(files)
    text = text_of({}, as_metadata(to_fields(text._assets, 323)[0])) if from_gguf else text
    tokens = text.tokenize("<|channel|>a<|python_tag|>b\n<|user|>c</s>")

    def shown(*stops, **options):
        stream = text.stream((), stops, **options)
        return "".join(stream.add(token) for token in tokens if not stream.stopped)

    assert shown() == "<|channel|>ab\nc"
    assert shown("\n<|user|>") == "<|channel|>ab"
    assert shown(has_tools=True) == "<|channel|>a<|python_tag|>b\n<|user|>c"


def test_tools_choose_their_template_and_arguments_are_its_variables():
    tools = [{"type": "function", "function": {"name": "météo"}}]
    templates = {
        "default": "{{ a }}{{ add_generation_prompt }}",
        "tool_use": "{{ tools | tojson }}",
    }
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    text = byte_level(tokenizer_config={"chat_template": listed})
    assert text.render_chat(CHAT, tools=tools) == json.dumps(tools, ensure_ascii=False)
    assert text.render_chat(CHAT, arguments={"a": 1, "add_generation_prompt": False}) == "1False"
    with pytest.raises(ValueError, match="never shows them"):
        pieces("{{ messages }}").render_chat(CHAT, tools=tools)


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
    with pytest.raises(FormatError, match="split_special_tokens"):
        byte_level(tokenizer_config={"split_special_tokens": True}).tokenize("x")


@pytest.mark.parametrize("name", ["smollm", "llama-bpe", "qwen2", "sentencepiece", "gemma4"])
def test_an_excerpt_of_ggufs_tokenizer_agrees_with_the_whole(name):
    source = (
        pieces().tokenizer
        if name in ("sentencepiece", "gemma4")
        else tiny.byte_level_tokenizer(name)
    )
    if name != "sentencepiece":
        source.normalizer = normalizers.Replace(" ", "▁") if name == "gemma4" else normalizers.NFC()
    source.add_tokens([AddedToken(text, normalized=False) for text in ("<a tool>", "<turn|>")])
    source.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    assets = {"tokenizer.json": source.to_str().encode(), "config.json": b'{"eos_token_id": 2}'}
    metadata = as_metadata(to_fields(assets, 400)[0])
    whole = text_of({}, metadata).tokenizer
    for sample in [*AWKWARD_TEXTS, "", "the</s>ferry<a tool>the", "nai\u0308ve"]:
        text, expected = text_of({}, metadata), source.encode(sample).ids
        assert text.tokenize(sample) == text.tokenize(sample) == expected
        assert text.detokenize([*expected, 399, 400]) == whole.decode(expected, False)
        assert text.detokenize(range(400), skip_special_tokens=True) == whole.decode(range(400))
        assert ("tokenizer" in vars(text._own)) == ("\u0308" in sample)
        assert text.tokenize("the island") == source.encode("the island").ids
