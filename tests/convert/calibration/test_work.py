"""One collection for many files, and the work folder that outlasts a run."""

import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from llama_convert.convert import calibration, convert
from llama_convert.convert.calibration.layerwise import Layerwise
from llama_convert.convert.calibration.work import Work
from llama_convert.convert.conversion import Conversion, convert_all
from support.calibrating import CALIBRATION_TEXT, changed
from support.tiny_models import tiny_llama

# Kills itself just before the given one of its renames, when a file is whole but has no name yet.
DIE = """
import os, sys
from llama_convert.convert import convert
from llama_convert.native import system
left, rename = int(sys.argv[1]), system.replace
def replace(*paths):
    global left
    if not (left := left - 1):
        os._exit(9)
    rename(*paths)
system.replace = replace
convert(*sys.argv[2:4], size="80K", calibrate=sys.argv[4], work_dir=sys.argv[5])
"""


@pytest.fixture
def rounded(monkeypatch):
    """Counts how often each tensor is rounded to each type."""
    counts, round_turn = Counter(), calibration.round_turn

    def counting(model, turn, wanted, *rest):
        counts.update((n, c.dtype.name) for names, _, _ in turn for n in names for c in wanted[n])
        round_turn(model, turn, wanted, *rest)

    monkeypatch.setattr(calibration, "round_turn", counting)
    return counts


@pytest.fixture
def stages(monkeypatch):
    """Lists each stage that is run, and whether its inputs are collected."""
    found, run_stage = [], Layerwise.run_stage

    def noting(self, stage, tensors, stream, observe=None):
        found.append((stage, bool(observe)))
        run_stage(self, stage, tensors, stream, observe)

    monkeypatch.setattr(Layerwise, "run_stage", noting)
    return found


def test_many_files_share_one_collection_and_equal_those_made_alone(
    wide, text, tmp_path, rounded, stages
):
    first = Conversion(wide, "", calibrate=text)
    changes = [{"dtype": "q4_k_m"}, {"dtype": "q4_k_s"}, {"size": "600K"}, {"size": "700K"}]
    changes.append({"dtype": "bf16", "calibrate": None})
    asked = [replace(first, dst=tmp_path / f"{n}.gguf", **own) for n, own in enumerate(changes)]
    summaries = list(convert_all(asked))
    assert set(rounded.values()) == {1}
    assert stages.count((0, True)) == 2  # to try the types, and to round
    assert [bool(summary.quality) for summary in summaries] == [True] * 4 + [False]
    for conversion in asked[1:3]:
        convert(**vars(conversion) | {"dst": tmp_path / "alone.gguf", "force": True})
        assert (tmp_path / "alone.gguf").read_bytes() == conversion.dst.read_bytes()


def test_a_bad_output_among_many_is_refused_before_any_work(llama, tmp_path, stages):
    good = Conversion(llama, tmp_path / "a.gguf", dtype="q4_0", calibrate="builtin")
    other = replace(good, dst=tmp_path / "b.gguf")
    for bad, message in [
        (replace(other, dtype=None, size=1000), "smallest size"),
        (replace(other, calibrate="self"), "one model, format and text"),
    ]:
        with pytest.raises(ValueError, match=message):
            next(convert_all([good, bad]))
    assert (stages, list(tmp_path.iterdir())) == ([], [])


def test_one_more_type_makes_only_that(llama, text, tmp_path, rounded, stages):
    options = {"dtype": "q4_0", "calibrate": text, "force": True}
    more = {"tensor_types": {"*.0.mlp.up_proj.weight": "q5_0"}}
    convert(llama, tmp_path / "fresh.gguf", **options, **more)
    convert(llama, tmp_path / "out.gguf", **options, work_dir=tmp_path / "work")
    rounded.clear(), stages.clear()
    summary = convert(llama, tmp_path / "out.gguf", **options, **more, work_dir=tmp_path / "work")
    assert rounded == {("blk.0.ffn_up.weight", "q5_0"): 1}
    assert [stage for stage, is_collected in stages if is_collected] == [0]
    assert "took 14 rounded tensors from the work folder" in summary.notices
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "fresh.gguf").read_bytes()


@pytest.mark.parametrize(
    "options",
    [{"size": "330K", "calibrate": "self"}, {"dtype": "q4_0", "engine": "torch"}],
    ids=["size", "torch"],
)
def test_a_run_that_is_stopped_again_and_again_gives_the_same_bytes(
    mixture, tmp_path, monkeypatch, stages, options
):
    options = {"calibrate": "builtin"} | options
    expected = convert(mixture, tmp_path / "expected.gguf", **options)
    uninterrupted, save = len(stages), Work.save

    def save_and_stop(self, name, arrays):
        save(self, name, arrays)
        if name != "scarcity":
            raise KeyboardInterrupt

    monkeypatch.setattr(Work, "save", save_and_stop)
    stages.clear()
    for stops in range(20):
        try:
            found = convert(mixture, tmp_path / "out.gguf", **options, work_dir=tmp_path / "work")
            break
        except KeyboardInterrupt:
            assert not (tmp_path / "out.gguf").exists(), stops
    assert stops > 3 and len(stages) == uninterrupted
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "expected.gguf").read_bytes()
    assert found.quality == expected.quality and set(expected.notices) < set(found.notices)


def test_kills_and_damage_leave_nothing_that_is_used(llama, text, tmp_path):
    out, work = tmp_path / "out.gguf", tmp_path / "work"
    convert(llama, tmp_path / "expected.gguf", size="80K", calibrate=text)
    for renames in (2, 12):
        command = [sys.executable, "-c", DIE, str(renames), llama, out, text, work]
        assert subprocess.run(command).returncode == 9
    files = sorted(path for path in work.glob("*/*.*q*") if path.suffix != ".unfinished")
    files[0].write_bytes(files[0].read_bytes()[:-100])
    files[1].write_bytes(bytes(8) + files[1].read_bytes()[8:])
    convert(llama, out, size="80K", calibrate=text, work_dir=work)
    assert out.read_bytes() == (tmp_path / "expected.gguf").read_bytes()
    assert not list(work.glob("*/*.unfinished"))


def test_work_for_another_model_text_or_engine_is_not_mixed_in(llama, text, tmp_path):
    def nudge(tensors):
        tensors["model.layers.0.input_layernorm.weight"][0] += 1

    def notices(source=llama, **changes):
        options = {"dtype": "q4_0", "calibrate": text, "force": True} | changes
        found = convert(source, tmp_path / "out.gguf", **options, work_dir=tmp_path / "work")
        return " ".join(found.notices)

    assert "work" not in notices()
    assert "from the work folder" in notices(shutil.copytree(llama, tmp_path / "copy"))
    (tmp_path / "other.txt").write_text(CALIBRATION_TEXT.replace("town", "city"))
    for other in (
        notices(changed(llama, tmp_path / "nudged", nudge)),
        notices(tiny_llama(tmp_path / "turned", tie_word_embeddings=True, rope_theta=500.0)),
        notices(calibrate=tmp_path / "other.txt"),
        notices(engine="torch"),
        notices(to="llama-convert"),
    ):
        assert "from the work folder" not in other and "which is not used" in other


def test_two_runs_cannot_share_their_work_at_once(llama, text, tmp_path):
    options = {"dtype": "q4_0", "calibrate": text, "work_dir": tmp_path / "work"}
    running = convert_all([Conversion(llama, tmp_path / "a.gguf", **options)])
    next(running)
    with pytest.raises(OSError, match="another run"):
        convert(llama, tmp_path / "b.gguf", **options)
    running.close()
    assert convert(llama, tmp_path / "b.gguf", **options).quality


def test_a_file_is_no_work_folder(llama, text, tmp_path):
    with pytest.raises(NotADirectoryError, match="must be a folder"):
        convert(llama, tmp_path / "out.gguf", dtype="q4_0", calibrate=text, work_dir=text)
