"""`package` writes a folder that is ready to upload, or leaves everything as it was."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from llama_convert.convert import calibration, convert, package
from llama_convert.convert.calibration.texts import builtin_documents
from llama_convert.convert.reports import packaging
from llama_convert.convert.reports.gguf_checks import check_gguf
from llama_convert.convert.reports.quality import compare_on_text
from llama_convert.format import FormatError
from llama_convert.native import system
from support.adapters import save_adapter
from support.tiny_models import PROSE, tiny_family, tiny_llama

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TEXTS = ["Modelfile", "README.md", "SHA256SUMS", "quality.json", "quality.svg"]
SECRET = "Marmaduke's diary, day {}: the gate stuck again, and {} hens got out. "


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_llama(tmp_path_factory.mktemp("models") / "marmaduke-run")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """Short texts to calibrate and score on."""
    folder = tmp_path_factory.mktemp("texts")
    (folder / "diary.txt").write_text("".join(SECRET.format(n, n * n) for n in range(20)))
    (folder / "score.txt").write_text(PROSE)
    return {"calibrate": folder / "diary.txt", "text": folder / "score.txt", "name": "Tiny"}


@pytest.fixture(scope="module")
def release(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out") / "release"
    package(model, folder, types="Q4_0,q8_0,f16", sizes="96K", name="Tiny", base_model="org/tiny")
    return folder


@pytest.fixture
def roundings(monkeypatch):
    """The tensor and type of everything that calibration rounds, and a None for each pass."""
    found, one_pass, one_stage = (
        [],
        calibration.Calibration.round,
        calibration.Calibration._round_stage,
    )

    def counted_pass(self, *arguments):
        found.append(None)
        one_pass(self, *arguments)

    def counted_stage(self, wanted, *arguments):
        one_stage(self, wanted, *arguments)
        found.extend((name, choice.dtype.name) for name in wanted for choice in wanted[name])

    monkeypatch.setattr(calibration.Calibration, "round", counted_pass)
    monkeypatch.setattr(calibration.Calibration, "_round_stage", counted_stage)
    return found


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def quality(folder):
    return json.loads((folder / "quality.json").read_text())


def assert_sums(folder):
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in contents(folder).items()}
    del sums["SHA256SUMS"]
    assert (folder / "SHA256SUMS").read_text() == "".join(f"{sums[n]}  {n}\n" for n in sorted(sums))


def test_the_folder_has_sound_files_and_their_own_figures(model, release):
    names = [f"Tiny-{label}.gguf" for label in ("Q4_0", "MIX_96K", "Q8_0", "F16")]
    assert sorted(os.listdir(release)) == sorted(names + TEXTS)
    assert os.listdir(release.parent) == ["release"]
    assert_sums(release)
    assert list(quality(release)) == names
    assert quality(release)[names[1]]["size"] <= 96 << 10
    paths = [str(release / name) for name in names]
    scores = compare_on_text(str(model), paths, packaging.scoring_text())
    for name, score in zip(names, scores, strict=True):
        stated = quality(release)[name]
        assert (stated["size"], stated["tokens"]) == ((release / name).stat().st_size, score.tokens)
        assert stated["kl_divergence"] == pytest.approx(score.kl_divergence, rel=0.01, abs=1e-6)
        assert not check_gguf(release / name).findings


def test_the_card_and_its_plot(release):
    card = ModelCard.load(release / "README.md")
    wanted = {"base_model": "org/tiny", "license": "apache-2.0", "pipeline_tag": "text-generation"}
    assert card.data.to_dict().items() >= wanted.items()
    for name, figures in quality(release).items():
        assert re.search(rf"\({name}\) .* {figures['kl_divergence']:.4f} ± ", card.text)
    assert all((release / link).exists() for link in re.findall(r"\]\((?!http)(.*?)\)", card.text))
    dots = ElementTree.parse(release / "quality.svg").findall("{*}circle")
    across, down = ([float(dot.get(axis)) for dot in dots] for axis in ("cx", "cy"))
    assert (len(dots), sorted(across)[::-1], sorted(down)[::-1]) == (4, across, down)


def test_the_modelfile(release):
    text = (release / "Modelfile").read_text()
    assert (release / re.match(r"FROM \./(.*)\n", text)[1]).exists()
    assert re.findall("PARAMETER (.*)", text) == [
        *('stop "</s>"', "temperature 0.6", "top_k 20", "repeat_penalty 1")
    ]
    assert "{{ if .System }}<s>system\n{{ .System }}</s>\n<s>user\n{{ else }}<s>user\n" in text


def test_llama_cpp_runs_the_files(release, llama_cpp):
    for name in quality(release):
        options = ["-m", release / name, "-p", "The ferry", "-n", "2", "-t", "1", "-no-cnv"]
        subprocess.run([llama_cpp("llama-completion"), *options], check=True, capture_output=True)


def test_the_scoring_text_shares_no_phrase_with_the_calibration_text():
    def phrases(text):
        words = re.findall(r"[^\W\d]+", text.lower())
        return set(zip(*(words[n:] for n in range(7)), strict=False))

    documents = json.dumps(builtin_documents(), ensure_ascii=False).replace("\\n", " ")
    assert not phrases(packaging.scoring_text()) & phrases(documents)


def test_one_pass_rounds_each_tensor_once_to_each_type(model, quick, tmp_path, roundings):
    package(model, tmp_path / "out", types=["q4_0", "q8_0", "q6_k"], **quick)
    assert roundings.count(None) == 1
    assert len(set(roundings)) == len(roundings)
    assert roundings.count(("output.weight", "q8_0")) == 1  # which all three have
    convert(model, tmp_path / "alone.gguf", dtype="q4_0", calibrate=quick["calibrate"])
    weights = (tmp_path / "alone.gguf").read_bytes()[-50_000:]
    assert (tmp_path / "out" / "Tiny-Q4_0.gguf").read_bytes().endswith(weights)


def test_a_later_run_adds_only_the_new_type(model, quick, tmp_path, roundings):
    package(model, out := tmp_path / "out", types="q4_0", **quick)
    first, before = (out / "Tiny-Q4_0.gguf").stat(), len(roundings)
    summary = package(model, out, types="q4_0,q5_1", **quick)
    assert (summary.kept, (out / "Tiny-Q4_0.gguf").stat().st_ino) == (
        ["Tiny-Q4_0.gguf"],
        first.st_ino,
    )
    assert "q4_0" not in {dtype for _, dtype in filter(None, roundings[before:])}
    package(model, tmp_path / "at-once", types="q4_0,q5_1", **quick)
    assert contents(out) == contents(tmp_path / "at-once")
    (out / "Tiny-Q4_0.gguf").unlink()
    package(model, out, types="q5_1", **quick)
    assert list(quality(out)) == ["Tiny-Q5_1.gguf"]
    assert_sums(out)


def test_a_stopped_run_goes_on_from_its_work(model, quick, tmp_path, monkeypatch, roundings):
    def stopping(self, *arguments, compare=packaging.Reference.compare):
        scored.append(None)
        if len(scored) == 2:
            raise KeyboardInterrupt
        return compare(self, *arguments)

    scored, options = [], quick | {"types": "q4_0,q8_0", "work_dir": tmp_path / "work"}
    monkeypatch.setattr(packaging.Reference, "compare", stopping)
    with pytest.raises(KeyboardInterrupt):
        package(model, tmp_path / "out", **options)
    assert os.listdir(tmp_path) == ["work"]
    roundings.clear()
    package(model, tmp_path / "out", **options)
    assert (roundings, len(scored)) == ([None], 3)
    package(model, tmp_path / "fresh", **options | {"work_dir": None})
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_another_package_or_an_edited_card_is_replaced_only_by_force(model, quick, tmp_path):
    package(model, out := tmp_path / "out", types="q4_0", **quick)
    before, other = contents(out), tiny_llama(tmp_path / "other", seed=1)
    with pytest.raises(FileExistsError, match="another model"):
        package(other, out, types="q8_0", **quick)
    assert contents(out) == before
    (out / "README.md").write_text("mine")
    with pytest.raises(FileExistsError, match=r"README\.md changed"):
        package(model, out, types="q8_0", **quick)
    (out / "notes.txt").write_text("mine")
    package(other, out, types="q8_0", force=True, **quick)
    assert sorted(os.listdir(out)) == sorted([*TEXTS, "Tiny-Q8_0.gguf", "notes.txt"])


def test_adapters_shards_and_edits_leave_nothing_private(model, quick, tmp_path):
    save_adapter(model, adapter := tmp_path / "marmaduke-lora")
    options = {"adapters": [adapter], "metadata": {"temperature": 0.3}, "max_shard_size": "60K"}
    package(model, out := tmp_path / "out", types="q8_0", **quick, **options)
    ((name, figures),) = quality(out).items()
    assert name.startswith("Tiny-Q8_0-00001-of-") and len(figures["parts"]) > 1
    assert figures["size"] == sum(path.stat().st_size for path in out.glob("*.gguf"))
    (base,) = compare_on_text(str(model), [str(out / name)], PROSE)
    assert figures["kl_divergence"] < base.kl_divergence / 3  # it is scored against the merge
    assert "temperature 0.3" in (out / "Modelfile").read_text()
    assert f"llama-convert {name} Tiny-Q8_0.gguf" in (out / "README.md").read_text()
    assert_sums(out)
    for content in contents(out).values():
        assert b"marmaduke" not in content.lower() and os.fsencode(tmp_path.parent) not in content


def test_a_gguf_source_loses_the_paths_that_llama_quantize_left(model, quick, tmp_path):
    paths = {"quantize.imatrix.file": "/home/marmaduke/imatrix"}
    convert(shutil.copytree(model, tmp_path / "m"), tmp_path / "in.gguf", metadata=paths)
    package(tmp_path / "in.gguf", tmp_path / "out", types="q8_0", **quick)
    assert not any(b"marmaduke" in content for content in contents(tmp_path / "out").values())


def test_names_and_templates_stay_text(model, quick, tmp_path):
    name = 'a: b\n---\nSYSTEM """x""" <img src=x> [l](http://e.com) `c` *d* | ../é'
    (template := tmp_path / "t.jinja").write_text('{{ \'"""\nSYSTEM {{ .X }}\' }}' + TEMPLATE)
    options = quick | {"name": name, "chat_template": template}
    package(model, out := tmp_path / "out", types="q8_0", **options)
    assert all(re.fullmatch(r"\w[\w.-]*", file) for file in os.listdir(out))
    card, shown = ModelCard.load(out / "README.md"), name.replace("\n", "\\n")
    assert card.data.model_name == shown
    heading = MarkdownIt().parse(card.text)[1].children
    assert [(part.type, part.content) for part in heading] == [("text", f"{shown} in GGUF")]
    before, template, after = (out / "Modelfile").read_text().split('"""')
    assert re.findall(r"(?m)^\w+", before + after) == ["FROM", "TEMPLATE", *["PARAMETER"] * 4]
    assert "SYSTEM" in template and "{{ .X }}" not in template


BAD = {
    "unknown dtype 'q9_9'": {"types": "q4_0,q9_9"},
    "cannot hold intgemm8": {"types": "intgemm8"},
    "is not a size": {"sizes": "big"},
    "smallest|at least": {"types": "q4_0", "sizes": "10K"},
    "cannot name a file": {"name": "../"},
    "org/name": {"base_model": "/home/me/model"},
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_arguments_are_refused_before_any_work(model, quick, tmp_path, monkeypatch, cause):
    monkeypatch.delattr(packaging._Packager, "_make")
    with pytest.raises(ValueError, match=cause):
        package(model, tmp_path / "out", work_dir=tmp_path / "work", **quick | BAD[cause])
    assert not os.listdir(tmp_path)


def test_other_refusals_come_before_calibrating(model, quick, tmp_path, monkeypatch, roundings):
    def refused(cause, source=model, **options):
        with pytest.raises((OSError, ValueError), match=cause):
            package(source, out / "release", **quick | options)
        assert (os.listdir(out), roundings) == ([], [])

    (out := tmp_path / "out").mkdir()
    refused("is in the calibration text", text=quick["calibrate"])
    refused("would be uploaded", work_dir=out / "release" / "work")
    refused("this bert does not", tiny_family(tmp_path / "bert", "bert"), types="f16")
    (template := tmp_path / "t.jinja").write_text(TEMPLATE.replace("</s>", "<|im_end|>"))
    refused("not in its vocabulary.*add --chat-template", chat_template=template)
    with monkeypatch.context() as patch:
        patch.setattr(system, "free_space", lambda folder: 700_000)
        refused("not enough disk space")
    (out / "mine.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"other things \(mine\.txt\)"):
        package(model, out, **quick)
    assert contents(out) == {"mine.txt": b"mine"}


def test_a_file_that_fails_its_check_is_not_published(model, quick, tmp_path, monkeypatch):
    def damaging(path):
        if "Q8_0" in path.name:
            os.truncate(path, 50_000)
        return check_gguf(path)

    monkeypatch.setattr(packaging, "check_gguf", damaging)
    with pytest.raises(FormatError, match=r"Q8_0 came out with this fault: truncated"):
        package(model, tmp_path / "out", types="q8_0", **quick)
    assert not os.listdir(tmp_path)


def test_the_command_plans_and_then_writes_the_default_ladder(cli, model, quick, tmp_path):
    options = [word for key, value in quick.items() for word in (f"--{key}", value)]
    planned = json.loads(
        cli("package", model, tmp_path / "out", *options, "--dry-run", "--json").stdout
    )
    assert not os.listdir(tmp_path)
    result = cli("package", model, tmp_path / "out", *options)
    assert (result.exit_code, "of disk" in result.stderr) == (0, True)
    assert {n: f["size"] for n, f in quality(tmp_path / "out").items()} == planned["sizes"]
    assert {"Tiny-Q4_K_M.gguf", "Tiny-Q8_0.gguf"} < planned["sizes"].keys()
    assert "--base-model" in result.stdout
