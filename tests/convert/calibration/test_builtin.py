"""--calibrate builtin, the text that comes with the package."""

import re
import shutil
import unicodedata

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.convert.calibration import texts
from llama_convert.convert.calibration.texts import builtin_documents, builtin_text
from llama_convert.format import FormatError
from support.calibrating import kl, model_of
from support.prose import ESSAY
from support.tiny_models import tiny_llama

TURNS = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}CALLS</s>{% endfor %}"
WITH_TOOLS = "{% for t in tools or [] %}[offer {{ t.function.name }}]{% endfor %}" + TURNS.replace(
    "CALLS", "{% for c in m.tool_calls %}[call {{ c.function.name }}]{% endfor %}"
)
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("roomy"), max_position_embeddings=4096)


@pytest.fixture
def read(roomy, tmp_path, monkeypatch):
    """Return a function that gives the whole text under a chat template, and any notices."""
    monkeypatch.setattr(texts, "builtin_documents", builtin_documents)
    monkeypatch.setattr(texts, "WINDOW", 4096)

    def read(template):
        folder = shutil.copytree(roomy, tmp_path / "chat")
        (folder / "chat_template.jinja").write_text(template)
        model = model_of(folder)
        windows = builtin_text(model).calibration
        return [model.text.detokenize(w.tolist()) for w in windows], model.source.notices.told

    return read


def test_chats_and_tools_go_through_the_models_template(read):
    windows, notices = read("{{ strftime_now('%H:%M:%S.%f') }}" + WITH_TOOLS)
    chats = [window for window in windows if "<s>user: " in window]
    assert len(chats) > 5 and not notices
    assert any("[offer get_forecast]" in chat and "[call get_forecast]" in chat for chat in chats)
    assert len({re.split(r"<s>|\[", chat)[0] for chat in chats}) == 1  # not the time of day


@pytest.mark.parametrize("check", ["", STRICT], ids=["ignores tools", "refuses other roles"])
def test_a_simple_template_gets_the_calls_as_text(read, check):
    windows, notices = read(check + TURNS.replace("CALLS", ""))
    assert any('<s>assistant: {"name": "get_forecast"' in window for window in windows)
    assert not notices


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{% if %}"])
def test_chats_are_plain_text_if_the_template_fails(read, template):
    windows, notices = read(template)
    assert any(window.startswith("User: ") for window in windows)
    assert "read as plain text" in notices[0]


def test_the_text_has_many_scripts_and_shares_nothing_with_the_tests_prose(read):
    whole = " ".join(read(WITH_TOOLS)[0])
    scripts = {unicodedata.name(c).split()[0] for c in set(whole) if c.isalpha()}
    assert scripts > {"LATIN", "CYRILLIC", "CJK", "HIRAGANA", "HANGUL", "ARABIC", "DEVANAGARI"}
    words = ESSAY.split()
    assert not [n for n in range(len(words) - 6) if " ".join(words[n : n + 6]) in whole]


def test_held_out_documents_are_not_calibrated_on(llama):
    calibration, held_out = builtin_text(model_of(llama))
    assert held_out and not any(np.array_equal(a, b) for a in calibration for b in held_out)


def test_it_gives_a_closer_model(llama, tmp_path):
    convert(llama, tmp_path / "plain.gguf", dtype="q4_0")
    convert(llama, tmp_path / "out.gguf", dtype="q4_0", calibrate="builtin")
    assert kl(llama, tmp_path / "out.gguf") < 0.8 * kl(llama, tmp_path / "plain.gguf")


def test_without_a_tokenizer_a_size_has_the_model_write_its_text(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    assert "that the model wrote" in str(convert(folder, tmp_path / "out.bin", size="80K").notices)
    with pytest.raises(FormatError, match=r"no tokenizer.*--calibrate self"):
        convert(folder, tmp_path / "out.bin", dtype="q4_0", calibrate="builtin")


@pytest.mark.parametrize("asked", [{"dtype": "iq2_xs"}, {"tensor_types": {"*.up_*": "iq3_xxs"}}])
def test_a_type_that_needs_importance_implies_it(wide, tmp_path, asked):
    summary = convert(wide, tmp_path / "implied.gguf", **asked)
    assert any("--calibrate builtin is implied" in notice for notice in summary.notices)
    convert(wide, tmp_path / "asked.gguf", **asked, calibrate="builtin")
    assert (tmp_path / "implied.gguf").read_bytes() == (tmp_path / "asked.gguf").read_bytes()
