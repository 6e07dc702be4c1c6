import tracemalloc
from dataclasses import dataclass

import pytest

from llama_convert.format import FormatError
from llama_convert.models.tokenizers import chat_template
from llama_convert.models.tokenizers.chat_template import ChatTemplate
from support.tiny_models import tiny_tokenizer

CHAT = [{"role": "user", "content": "hi"}]
REPEAT = "{% set n = namespace(v=START) %}{% for _ in range(99) %}{% set n.v = STEP %}{% endfor %}"
LONG = "{% set s = 'ab ' * 99999 %}"


@dataclass
class Message:
    role: str
    content: str | None
    tool_calls: list | None = None
    reasoning: str | None = None


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages | tojson(indent=2) }}",
        "{% for m in messages %}{{ 'tool_calls' in m }}{{ m.content }}{{ m.thinking }}{% endfor %}",
        "{% for m in messages if m.reasoning_content %}{{ loop.length ~ loop.last }}{% endfor %}",
        "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='role') | join(', ') }}",
        "{% macro f(x) %}<{{ x }}>{% endmacro %}{% set a, b = 1, 2 %}{{ f(a) ~ f([b]) + '=' * 3 }}",
        "{{ '{} {x}'.format(1, x=2) }} {{ '%s: %03d' % ('a', 7) }} {{ 'a\\nb' | indent(2) }}",
        "{% for k, v in messages[0] | items %}{{ k.replace('o', '00').split('l')[0] }}{% endfor %}",
        "{% set n = namespace(l=[]) %}{% set n.l = n.l + [{'a': 2 ** 3}] %}{{ n.l | last }}",
        "{% set n = namespace(name=1, function=2) %}{{ n.name }}{{ dict(name=n.function) }}",
    ],
)
def test_it_renders_as_transformers_does(template):
    chat = [*CHAT, Message("assistant", None, reasoning="why"), {"role": "tool", "content": None}]
    wanted = tiny_tokenizer().apply_chat_template(chat, chat_template=template, tokenize=False)
    assert ChatTemplate(template, "model").render(chat) == wanted


def test_published_templates_render_as_in_transformers(llama_cpp_source):
    names = "Seed-OSS GLM-4 LFM2-8B LFM3 MiniMax-M2 Nemotron-3 Qwen3.5 DeepSeek-V3.2 gemma-4 "
    names += "granite-4.0 Ministral-3 muse-glimmer gpt-oss"
    city = {"type": "object", "properties": {"city": {"type": "string", "description": "<é>"}}}
    function = {"name": "tide", "description": "When it turns", "parameters": city}
    call = {"id": "call12345", "function": {"name": "tide", "arguments": {"city": "Århus"}}}
    asking = {"role": "assistant", "content": "", "reasoning": "why", "tool_calls": [call]}
    chat = [*CHAT, asking, {"role": "tool", "tool_call_id": "call12345", "content": "noon"}]
    tokenizer, folder = tiny_tokenizer(), llama_cpp_source / "models" / "templates"
    options = {"tools": [{"type": "function", "function": function}], "add_generation_prompt": True}
    for name in names.split():
        source = min(folder.glob(f"*{name}*")).read_text()
        wanted = tokenizer.apply_chat_template(
            chat, chat_template=source, tokenize=False, **options
        )
        named = tokenizer.special_tokens_map
        assert ChatTemplate(source, name).render(chat, **named, **options) == wanted


def doubling(start, step):
    return REPEAT.replace("START", start).replace("STEP", step) + "{{ n.v }}"


@pytest.mark.parametrize(
    "template",
    [
        *(doubling("'ab'", step) for step in ("n.v + n.v", "n.v ~ n.v", "[n.v, n.v]")),
        *(doubling("'aa'", step) for step in ("n.v.replace('a', n.v)", "n.v | replace('a', n.v)")),
        doubling("'ab'", "namespace(a=n.v, b=n.v)"),
        doubling("3", "n.v * n.v"),
        *("{{ 'a' * 10 ** 10 }}", "{{ [0] * 10 ** 10 }}", "{{ 9 ** (9 ** 9) }}"),
        *("{{ 'a' | center(10 ** 10) }}", "{{ 'a'.ljust(10 ** 10) }}"),
        *("{{ '%9999999999s' % 1 }}", "{{ '{:9999999999}'.format(1) }}"),
        *(LONG + tail for tail in ("{{ s.join(s) }}", "{{ s | join(s) }}")),
        LONG + "{{ s.split() | map('center', 9999) | list }}",
        LONG + "{% set t %}{% for i in range(9999) %}{{ s + i | string }}{% endfor %}{% endset %}",
    ],
)
def test_output_is_limited_before_it_fills_the_memory(template):
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match="over the limit"):
            ChatTemplate(template, "model").render(CHAT)
        assert tracemalloc.get_traced_memory()[1] < 64e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set _ = f(n - 1), f(n - 1) %}{% endif %}{% endmacro %}"
        "{{ f(60) }}",
    ],
)
def test_time_is_limited(template, monkeypatch):
    monkeypatch.setattr(chat_template, "_CPU_SECONDS", 0.05)
    with pytest.raises(FormatError, match="seconds"):
        ChatTemplate(template, "model").render(CHAT)


def test_the_limits_grow_with_the_chat():
    chat = [{"role": "user", "content": "word " * 400}] * 2000
    template = "{% for m in messages %}{{ m.content | trim }}{{ messages | length }}{% endfor %}"
    assert len(ChatTemplate(template, "model").render(chat)) == 2000 * (1999 + 4)


def test_a_model_can_keep_control_tokens_out_of_messages():
    template = ChatTemplate("{{ messages[0].content }}", "model")
    assert template.render(CHAT, ["</s>"]) == "hi"
    with pytest.raises(ValueError, match="control token </s>"):
        template.render([{"role": "user", "content": "a</s>"}], ["</s>"])
