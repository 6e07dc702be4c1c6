import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from llama_convert.convert.cli.generate import _Output
from llama_convert.loader import load
from llama_convert.loader.variants import copies
from support.commands import RUN_MAIN
from support.running import pretrained, rewritten
from support.tiny_models import SHAPE, save_tiny, tiny_mixtral, tiny_tokenizer

_BLOCK_TORCH = "import sys; sys.modules['torch'] = sys.modules['transformers'] = None"


def printed(capsys, text):
    capsys.readouterr()
    _Output().write(text, 1)
    return capsys.readouterr().out


def continuation(folder, count, **settings):
    tokenizer = tiny_tokenizer()
    prompt = tokenizer("The ferry", return_tensors="pt").input_ids
    tokens = pretrained(folder).generate(prompt, max_new_tokens=count, **settings)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


def without_torch(*arguments, after="pass", **options):
    script = f"{_BLOCK_TORCH}\ntry: {RUN_MAIN}\nfinally: {after}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [sys.executable, "-X", "utf8", "-c", script, *map(str, arguments)]
    return subprocess.run(command, encoding="utf-8", **options)


@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 0.3}, {"no_repeat_ngram_size": 1}], ids=str
)
def test_the_text_is_that_of_transformers(cli, folder, converted, tmp_path, capsys, settings):
    assets = {"generation_config.json": json.dumps(settings).encode()}
    path = rewritten(converted(folder), tmp_path / "model.bin", assets=assets)
    result = cli("generate", path, "The ferry", "-n", 12)
    expected = continuation(folder, 12, **settings)
    assert (result.exit_code, result.stdout) == (0, printed(capsys, expected) + "\n")
    assert "12 tokens in" in result.stderr
    assert "tokens/s" not in result.stderr


def test_the_engine_is_named(cli, llama, refused, converted):
    def is_transformers(*model):
        line = cli("generate", converted(*model), "a", "-n", 1).stderr.splitlines()[0]
        assert line.startswith("kernel: ")
        return "transformers" in line

    assert not is_transformers(llama, "q8_0")
    assert is_transformers(refused, "q8_0")
    assert is_transformers(refused)


def test_a_stop_string_and_a_penalty(cli, folder, converted):
    def run(*options):
        result = cli("generate", converted(folder), "The ferry", "-n", 20, *options)
        return result.stdout_bytes.decode().removesuffix("\n"), "cut off" in result.stderr

    whole = continuation(folder, 20, repetition_penalty=0.3)
    assert run("--repetition-penalty", 0.3) == (whole, True) != run()
    drawing = "--temperature", 9, "--seed", 0
    drawn, _ = run(*drawing)
    stop = re.search("[ -~]{2}", drawn[3:])[0]
    assert run(*drawing, "--stop", "never", "--stop", stop) == (drawn.partition(stop)[0], False)


def test_tools_and_template_arguments(cli, folder, converted, tmp_path):
    template = b"{{ tools[0].name }} {{ messages[0].content }} {{ 'deep' if think else word }}"
    assets = {"chat_template.jinja": template}
    path = rewritten(converted(folder), tmp_path / "chat.bin", assets=assets)
    (tools := tmp_path / "tools.json").write_text('[{"name": "Nobody"}]', "utf-8-sig")
    arguments = "--template-argument", "think=False", "--template-argument", "word=board"
    chat = cli("generate", path, "on", "-n", 6, "--tools", tools, *arguments).stdout
    assert chat == cli("generate", path, "Nobody on board", "-n", 6, "--no-chat").stdout != ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stop", ""], "stop string is empty"),
        (["--min-p", 2], "--min-p"),
        (["--repetition-penalty", "nan"], "above 0"),
        (["--template-argument", "think"], "NAME=VALUE"),
        (["--template-argument", "a=1"], "no chat template"),
        (["--template-argument", "a=1", "--no-chat"], "leave --no-chat out"),
        (["--tools", __file__], "is not JSON"),
    ],
)
def test_bad_flags(cli, llama, converted, options, message):
    result = cli("generate", converted(llama), "a", *options)
    assert (bool(result.exit_code), result.stdout, message in result.stderr) == (True, "", True)


def test_only_a_terminal_gets_its_control_codes_escaped(capsys, monkeypatch):
    text = "one\n\ttwo \x1b[2J\r Zoë\u200c\u00a0\x9b"
    assert printed(capsys, text) == text
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert printed(capsys, text) == "one\n\ttwo \\x1b[2J\\r Zoë\u200c\u00a0\\x9b"


def test_a_seed_repeats_a_sample(cli, folder, converted):
    def text(*options):
        return cli("generate", converted(folder), "The ferry", "-n", 8, *options).stdout

    sample = text("--temperature", 2, "--seed", 1)
    assert sample == text("--temperature", 2, "--seed", 1) != text("--temperature", 2, "--seed", 2)
    assert text("--temperature", 2, "--top-k", 1) == text() != sample
    assert text("--temperature", 2, "--top-p", 1e-6) == text()
    assert text("--temperature", 2, "--min-p", 1) == text()
    assert "no effect" in cli("generate", converted(folder), "a", "-n", 1, "--top-k", 2).stderr


def test_a_chat_template_is_used_unless_told_not_to(cli, folder, converted, tmp_path):
    template = {"chat_template.jinja": b"Nobody on board {{ messages[0].content }} knew"}
    path = rewritten(converted(folder), tmp_path / "chat.bin", assets=template)
    chat = cli("generate", path, "x", "-n", 4).stdout
    assert chat == cli("generate", path, "Nobody on board x knew", "-n", 4, "--no-chat").stdout
    assert chat != cli("generate", path, "x", "-n", 4, "--no-chat").stdout
    assert "no chat template" in cli("generate", converted(folder), "x", "--chat").stderr
    broken = rewritten(path, tmp_path / "bad.bin", assets={"chat_template.jinja": b"{{"})
    assert "cannot use its chat template" in cli("generate", broken, "x").stderr


def test_it_keeps_within_the_context(cli, folder, converted):
    assert "\n2 tokens in" in cli("generate", converted(folder), "#" * 254).stderr
    assert "context of 256" in cli("generate", converted(folder), "#" * 256).stderr
    assert cli("generate", converted(folder), "").exit_code == 2


def test_activations_beyond_f16_are_an_error(cli, folder, converted, tmp_path):
    with load(converted(folder, "f16")) as model:
        large = {name: model[name] * np.float16(5e4) for name in model if "v_proj" in name}
        large |= {name: model[name] * np.float16(9) for name in model if "input_layernorm" in name}
    path = rewritten(converted(folder, "f16"), tmp_path / "large.bin", tensors=large)
    result = cli("generate", path, "The ferry")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "overflow" in result.stderr


def test_the_engine_does_not_depend_on_whether_torch_is_there(cli, llama, converted, tmp_path):
    settings = {"suppress_tokens": list(range(2, 300)), "no_repeat_ngram_size": 1}
    assets = {"generation_config.json": json.dumps(settings).encode()}
    path = rewritten(converted(llama), tmp_path / "model.bin", assets=assets)
    results = [run("generate", path, "The ferry", "-n", 6) for run in (cli, without_torch)]
    assert {result.stdout for result in results} == {continuation(llama, 6, **settings) + "\n"}
    assert not any("transformers" in result.stderr for result in results)


def test_an_expert_budget_gives_the_same_text(cli, tmp_path, converted):
    path = converted(tiny_mixtral(tmp_path), "q8_0")
    paged = cli("generate", path, "The ferry", "-n", 5, "--expert-budget", "150K")
    assert paged.stdout == cli("generate", path, "The ferry", "-n", 5).stdout
    assert "misses" in paged.stderr
    assert cli("generate", path, "x", "--expert-budget", "lots").exit_code == 2


def test_a_model_without_a_head_is_refused(cli, tmp_path, converted):
    result = cli("generate", converted(save_tiny(tmp_path, "LlamaModel", SHAPE)), "x")
    assert (result.exit_code, "lm_head.weight" in result.stderr) == (1, True)


def test_a_gguf_file_is_converted_once(cli, llama, converted, tmp_path, monkeypatch):
    path = shutil.copy(converted(llama, "q8_0", "model.gguf"), tmp_path)
    calls, write = [], copies._write_copy
    monkeypatch.setattr(copies, "_write_copy", lambda *paths: calls.append(write(*paths)))
    expected = cli("generate", converted(llama, "q8_0"), "The ferry", "-n", 6).stdout
    assert [cli("generate", path, "The ferry", "-n", 6).stdout for _ in "12"] == [expected] * 2
    assert len(calls) == 1
    assert f"Error: {path}: " in cli("generate", path, "x", "--expert-budget", "1M").stderr

    os.utime(path, (0, 0))
    cli("generate", path, "x", "-n", 1)
    assert len(calls) == 2

    monkeypatch.setenv("LLAMA_CONVERT_CACHE_SIZE", "1K")
    os.utime(path, (1, 1))
    uncached = cli("generate", path, "The ferry", "-n", 6)
    assert (uncached.stdout, "converts it again" in uncached.stderr) == (expected, True)


def test_neither_torch_nor_the_converter_is_imported(cli, llama, converted):
    arguments = "generate", converted(llama, "q8_0"), "The ferry", "-n", 4
    done = without_torch(
        *arguments, after="assert 'llama_convert.convert.sources' not in sys.modules"
    )
    assert (done.returncode, done.stdout) == (0, cli(*arguments).stdout)


def test_without_torch_a_refusal_names_the_setting_and_the_extra(refused, converted):
    done = without_torch("generate", converted(refused), "x")
    assert done.returncode == 1
    assert re.search(r"mish.*llama-convert\[torch\]", done.stderr)


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_gets_the_speeds(llama, converted):
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        without_torch(
            "generate", converted(llama), "a", "--temperature", 9, "--seed", 0, stderr=terminal
        )
        shown = screen.read(4096)
    assert re.search(rb"prompt of \d+: \d+ tokens/s; decoding: [\d.]+ tokens/s", shown)
