"""--refine: rounding again by the output's gradients, and matching the original's stream."""

import sys

import numpy as np
import pytest

from llama_convert.convert import convert, package
from llama_convert.convert.calibration import Calibration, gradients, matching
from llama_convert.convert.calibration.gptq import round_rows, round_rows_in_turns
from llama_convert.convert.calibration.on_torch import OnTorch
from llama_convert.convert.calibration.work import Work
from llama_convert.convert.running.pipeline import Pipeline
from llama_convert.convert.sources import open_source
from llama_convert.convert.steps.translating import translated
from llama_convert.format.dtypes import DTYPES
from llama_convert.loader.packed import dequantize_blocks
from llama_convert.models.naming import gguf_naming, hugging_face_naming
from llama_convert.native import system
from support.calibrating import UNSEEN_TEXT, kl
from support.oracle import llama_cpp_output
from support.tiny_models import tiny_family

WINDOWS = list(np.random.default_rng(0).integers(8, 250, (2, 64)))


def differentiator_of(source, folder):
    return gradients.Differentiator(OnTorch(source, Pipeline([source], folder / "out"), "cpu"))


def test_a_refined_file_is_closer_on_other_text_and_llama_cpp_runs_it(
    wide, text, tmp_path, llama_cpp
):
    options = {"dtype": "iq2_m", "calibrate": text, "work_dir": tmp_path / "work"}
    usual = convert(wide, tmp_path / "usual.gguf", **options)
    refined = convert(wide, tmp_path / "refined.gguf", **options, refine=True)
    assert (refined.tensors, refined.size) == (usual.tensors, usual.size)
    assert refined.quality.kl_divergence < usual.quality.kl_divergence
    assert kl(wide, tmp_path / "refined.gguf") < 0.9 * kl(wide, tmp_path / "usual.gguf")
    assert np.isfinite(
        llama_cpp_output(llama_cpp, tmp_path / "refined.gguf", UNSEEN_TEXT[:80])[1]
    ).all()


@pytest.mark.parametrize("family", ["gpt2", "deepseek_v3"])
def test_each_step_brings_a_family_closer(tmp_path, text, family):
    folder, name = (
        tiny_family(tmp_path / "model", family),
        "out.bin" if family == "gpt2" else "out.gguf",
    )
    summary = convert(folder, tmp_path / name, dtype="q4_0", calibrate=text, refine=True)
    assert any("rounding again" in n and "matching" in n for n in summary.notices)


def test_matching_allows_for_a_scaled_residual_branch(tmp_path, text):
    folder = tiny_family(tmp_path / "model", "granite", residual_multiplier=0.1)
    usual, refined = (
        convert(folder, tmp_path / f"{n}.gguf", dtype="q4_0", calibrate=text, refine=bool(n))
        for n in range(2)
    )
    assert any("matching" in notice for notice in refined.notices)
    assert refined.quality.kl_divergence < 0.9 * usual.quality.kl_divergence


def test_matching_passes_over_products_that_are_normed_and_over_experts(tmp_path, text, mixture):
    for number, folder in enumerate((tiny_family(tmp_path / "model", "olmo2"), mixture)):
        options = {"dtype": "q4_0", "calibrate": text, "work_dir": tmp_path / str(number)}
        convert(folder, tmp_path / f"{number}.gguf", **options, refine=True)
        (matched,) = options["work_dir"].glob("*/matched-*")
        assert not list(matched.iterdir())


def test_a_package_refines_its_rounded_files(llama, text, tmp_path):
    (tmp_path / "score.txt").write_text(UNSEEN_TEXT, encoding="utf-8")
    options = {"calibrate": text, "text": tmp_path / "score.txt", "name": "Tiny", "refine": True}
    summary = package(llama, tmp_path / "release", types=["q4_0", "f16"], **options)
    assert any("--refine took" in notice for notice in summary.notices)
    assert "and then refined" in (tmp_path / "release" / "README.md").read_text(encoding="utf-8")


def test_steps_that_do_harm_are_not_taken(llama, tmp_path, monkeypatch):
    def in_reverse(weights, method, dtype, moments):
        return round_rows(weights[::-1].copy(), method, dtype)

    convert(llama, tmp_path / "usual.gguf", dtype="q4_0", calibrate="builtin")
    monkeypatch.setattr(matching, "_SHARE", -5.0)
    monkeypatch.setattr("llama_convert.convert.calibration.gptq.round_rows_in_turns", in_reverse)
    summary = convert(llama, tmp_path / "out.gguf", dtype="q4_0", refine=True)
    assert any("--refine came no closer" in notice for notice in summary.notices)
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "usual.gguf").read_bytes()


def test_the_bytes_do_not_depend_on_stops(llama, tmp_path, monkeypatch):
    options, save, saved = {"dtype": "q4_0", "refine": True}, Work.save, []
    summary = convert(llama, tmp_path / "expected.gguf", **options)
    assert any("matching" in notice for notice in summary.notices)

    def save_and_stop(self, name, arrays):
        save(self, name, arrays)
        saved.append(name)
        if name in ("differentiating", "matching"):
            raise KeyboardInterrupt

    monkeypatch.setattr(Work, "save", save_and_stop)
    options["work_dir"] = tmp_path / "work"
    for _ in range(3 * 2 + 1):  # forwards, the head, backwards and matching, for two layers
        with pytest.raises(KeyboardInterrupt):
            convert(llama, tmp_path / "out.gguf", **options)
    convert(llama, tmp_path / "out.gguf", **options)
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "expected.gguf").read_bytes()
    saved.clear()
    convert(llama, tmp_path / "again.gguf", **options)
    assert not saved


def test_gradients_follow_the_rows_that_a_format_reorders(llama, tmp_path):
    source, found = open_source(str(llama)), []
    family = source.binding.spec.family
    for naming in (hugging_face_naming(family), gguf_naming(family)):
        differentiator = differentiator_of(translated(source, naming), tmp_path)
        with differentiator.model.working():
            measured = differentiator.measure(
                WINDOWS, Work(tmp_path, is_kept=False).part(str(len(found)))
            )
        name = next(name for name in measured if "q_proj" in name or "attn_q" in name)
        rows = differentiator.model.read_floats(name, differentiator.model.source.tensors[name])
        diagonal = measured[name].moments.diagonal()
        found.append((diagonal, diagonal[np.argsort(rows.astype(np.float64).sum(1))]))
    (own, own_sorted), (moved, moved_sorted) = found
    assert not np.allclose(own, moved, rtol=0.01)
    np.testing.assert_allclose(moved_sorted, own_sorted, rtol=1e-3)


def test_gradients_in_bf16_are_close_to_those_in_f32(llama, tmp_path, monkeypatch):
    found = []
    for is_native in (False, True):
        monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda n=is_native: n)
        differentiator = differentiator_of(open_source(str(llama)), tmp_path)
        with differentiator.model.working():
            work = Work(tmp_path, is_kept=False).part(str(is_native))
            measured = differentiator.measure(WINDOWS, work)
        found.append(measured["model.layers.0.mlp.up_proj.weight"].moments)
    assert 0 < np.linalg.norm(found[0] - found[1]) < 0.1 * np.linalg.norm(found[0])


def test_feedback_between_rows_lowers_the_error_that_the_gradients_see():
    random, dtype = np.random.default_rng(0), DTYPES["q4_0"]
    weights = random.normal(size=(200, 64)).astype(np.float32)
    seen = random.normal(size=(20, 200)).astype(np.float32)
    alone = round_rows(weights, None, dtype)
    in_turns = round_rows_in_turns(weights, None, dtype, seen.T @ seen)
    before, after = (seen @ (dequantize_blocks(dtype, b) - weights) for b in (alone, in_turns))
    assert np.square(after).sum() < 0.5 * np.square(before).sum()


def test_what_cannot_be_refined_is_refused_before_the_work(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(Calibration, "_round_pass", None)
    out = tmp_path / "out.gguf"
    with pytest.raises(ValueError, match="not --imatrix"):
        convert(llama, out, dtype="q4_0", imatrix="imatrix.gguf", refine=True)
    with pytest.raises(ValueError, match="no tensor is being rounded"):
        convert(llama, out, dtype="f16", refine=True)
    monkeypatch.setattr(gradients, "_LOGIT_COPIES", system.available_memory())
    with pytest.raises(MemoryError, match="bytes of memory"):
        convert(llama, out, dtype="q4_0", refine=True)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, gradients.__name__)
    with pytest.raises(ImportError, match=r"llama-convert\[torch\]"):
        convert(llama, out, dtype="q4_0", refine=True)
    assert not list(tmp_path.iterdir())
