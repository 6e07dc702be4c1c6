"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from llama_convert.convert import convert
from support.adapters import save_adapter
from support.prequantized import gptq, save_quantized
from support.sentence_models import tiny_cross_encoder
from support.tiny_models import tiny_family, tiny_llama, tiny_mixtral

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Return each Python block, and each llama-convert command of an `sh` block but downloads."""
    for language, code in re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text("utf-8")):
        if language == "python":
            yield code
        else:
            commands = (shlex.split(line, comments=True) for line in code.splitlines())
            ours = (words[1:] for words in commands if words[:1] == ["llama-convert"])
            yield from (words for words in ours if not words[0].startswith("hf://"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_llama(folder / "model-folder")
    tiny_mixtral(folder / "moe-folder")
    tiny_family(folder / "bert-folder", "bert")
    tiny_cross_encoder(folder / "reranker-folder", "roberta")
    save_adapter(folder / "model-folder", folder / "adapter-folder")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    save_quantized(folder / "model-folder", folder / "gptq-folder", gptq, settings)
    convert(folder / "model-folder", folder / "model.bin", dtype="q8_0")
    convert(folder / "moe-folder", folder / "moe.bin", dtype="q8_0")
    (folder / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    (folder / "sample.txt").write_text("The ferry left the harbour before dawn.")
    torch.save(load_file(folder / "model-folder" / "model.safetensors"), folder / "in.pth")
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_examples_run(page, models, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "work"))
    namespace = {}
    for example in examples(page):
        if isinstance(example, str):
            exec(compile(example, page.name, "exec"), namespace)
        else:
            result = cli(*example)
            differs = example[0] == "diff" and "different" in result.stdout
            assert result.exit_code == differs, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
