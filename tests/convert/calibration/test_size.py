"""--size: the closest model within a hard limit."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_convert.convert import convert
from llama_convert.convert.calibration.layerwise import OnRuntime, closeness
from llama_convert.convert.calibration.sensitivity import measure_sensitivities
from llama_convert.convert.calibration.size_search import Option, allocate, fill
from llama_convert.convert.calibration.work import Work
from llama_convert.convert.tensors import as_floats, quantize
from llama_convert.format import FormatError
from llama_convert.format.dtypes import DTYPES, Q4_0
from support.calibrating import UNSEEN_TEXT, changed, kl, model_of
from support.oracle import llama_cpp_output
from support.tiny_models import tiny_family, tiny_llama

WINDOWS = list(np.random.default_rng(0).integers(8, 250, (6, 64)))
_OPTIONS = st.builds(Option, st.integers(1, 50), st.floats(0, 1), st.just(Q4_0))
MENUS = st.lists(st.lists(_OPTIONS, min_size=1, max_size=4), min_size=1, max_size=5)


def total(options):
    return sum(option.size for option in options)


def smallest_size(source, path, **options):
    with pytest.raises(FormatError, match="smallest size") as refusal:
        convert(source, path, size=1000, **options)
    assert not path.exists()
    return int(re.search(r"--size (\d+) or more", str(refusal.value))[1])


@given(MENUS, st.integers(0, 250))
def test_no_single_change_within_the_budget_is_better(menus, budget):
    chosen = allocate(menus, budget)
    left = budget - total(chosen)
    assert left >= 0 or chosen == allocate(menus, 0)
    for now, menu in zip(chosen, menus, strict=True):
        assert not [o for o in menu if 0 < o.size - now.size <= left and o.loss < now.loss]


@given(MENUS, st.integers(0, 300))
def test_padding_never_takes_the_output_over_the_limit(menus, limit):
    def size_of(chosen):
        return 10 + sum(-(-option.size // 8) * 8 for option in chosen)

    chosen = fill(menus, limit, size_of)
    if chosen is None:
        assert min(map(size_of, itertools.product(*menus))) > limit
    else:
        assert size_of(chosen) <= limit


@pytest.mark.parametrize("name", ["out.bin", "out.gguf"])
def test_more_bytes_give_a_closer_model_and_none_exceeds_its_limit(wide, text, tmp_path, name):
    path, divergences = tmp_path / name, []
    least = smallest_size(wide, path)
    for limit in (least, least * 3 // 2, 2 * least + 1):
        summary = convert(wide, path, size=limit, calibrate=text, force=True)
        assert 0.97 * limit < path.stat().st_size == summary.size <= limit
        divergences.append(summary.quality.kl_divergence)
    assert divergences[0] > 2 * divergences[1] > 4 * divergences[2]


def test_a_size_out_of_reach_is_refused_before_the_model_runs(llama, tmp_path, monkeypatch):
    monkeypatch.delattr(OnRuntime, "embed")
    least = smallest_size(llama, tmp_path / "out.gguf")
    with pytest.raises(FormatError, match=f"{least} bytes"):
        convert(llama, tmp_path / "out.gguf", size=least - 1)
    assert smallest_size(llama, tmp_path / "out.gguf", tensor_types={"*.up_proj.*": "f32"}) > least


def test_bits_go_where_the_output_is_sensitive(llama, tmp_path):
    """The second layer's products err as much as the first's, but hardly reach the output."""

    def mute(tensors):
        for part in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.1.{part}.weight"] *= 0.01

    folder = changed(llama, tmp_path / "model", mute)
    even = convert(folder, tmp_path / "even.gguf", dtype="q5_0", calibrate="builtin")
    summary = convert(folder, tmp_path / "out.gguf", size=even.size)
    first, second = (summary.tensors[f"blk.{n}.ffn_up.weight"][0] for n in range(2))
    assert first in ("q5_1", "q8_0") and second in ("q4_0", "iq4_nl")
    assert kl(folder, tmp_path / "out.gguf") < 0.7 * kl(folder, tmp_path / "even.gguf")


def test_the_command_takes_binary_units_and_respects_tensor_types(llama, tmp_path, cli):
    path, rule = tmp_path / "out.gguf", "*.0.*.up_proj.weight=f16"
    result = cli(llama, path, "--size", "0.09M", "--tensor-type", rule)
    assert "of the built-in text" in result.stdout
    assert 90_000 < path.stat().st_size <= 0.09 * 2**20
    assert re.search(r"blk.0.ffn_up.weight +f16", cli("inspect", path, "--all").stdout)


def test_a_generous_size_keeps_the_floats(llama, tmp_path):
    summary = convert(llama, tmp_path / "out.bin", size="1G")
    assert {dtype for dtype, _ in summary.tensors.values()} == {"f32"}


def test_a_dry_run_gives_the_same_types_and_writes_nothing(llama, tmp_path):
    planned = convert(llama, tmp_path / "out.gguf", size="80K", dry_run=True)
    assert not list(tmp_path.iterdir())
    written = convert(llama, tmp_path / "out.gguf", size="80K")
    assert (planned.size, planned.tensors) == (written.size, written.tensors)


@pytest.mark.parametrize(
    ("family", "fused"),
    [("mixtral", False), ("qwen2_moe", True), ("granitemoe", False), ("gpt2", False)],
)
def test_llama_cpp_runs_what_a_size_gives(text, llama_cpp, tmp_path, family, fused):
    folder, path = tiny_family(tmp_path / "model", family, fused=fused), tmp_path / "out.gguf"
    limit = smallest_size(folder, path) * 5 // 4
    convert(folder, path, size=limit, calibrate=text)
    assert 0.95 * limit < path.stat().st_size <= limit
    assert llama_cpp_output(llama_cpp, path, UNSEEN_TEXT[:80])[1].std() > 0.1


def test_measuring_costs_the_same_for_each_layer_at_any_depth(tmp_path, monkeypatch):
    runs, counts = [], {}
    monkeypatch.setattr(OnRuntime, "layer", lambda *_: runs.append(1) or (lambda *_: None))
    for depth in (12, 36):
        model = model_of(tiny_llama(tmp_path / str(depth), num_hidden_layers=depth))
        runs.clear()
        groups = [(name,) for names in model.matrices for name in names]
        measure_sensitivities(model, WINDOWS[:1], groups, Work(tmp_path, is_kept=False))
        counts[depth] = len(runs) / depth
    assert counts[36] < 1.1 * counts[12]


def test_sensitivities_are_near_what_each_probe_does_alone(tmp_path):
    model = model_of(tiny_llama(tmp_path, num_hidden_layers=4))
    tensors, groups = model.source.tensors, [(n,) for names in model.matrices for n in names]
    found = measure_sensitivities(model, WINDOWS, groups, Work(tmp_path, is_kept=False))
    expected = model.run(tensors, WINDOWS, "")
    for (name,) in groups[::2]:
        probed = tensors | {name: as_floats(quantize(tensors[name], Q4_0))}
        output = model.head(probed), model.run(probed, WINDOWS, "")
        (alone,) = closeness(model.head(tensors), expected, [output])
        assert 0.5 < found[name,].multiplied / alone.kl_divergence < 2, name


def test_the_smallest_size_has_about_two_bits_a_weight(wide, text, tmp_path):
    least = smallest_size(wide, tmp_path / "out.gguf")
    found = convert(wide, tmp_path / "out.gguf", size=least, calibrate=text).tensors
    assert found["blk.0.ffn_down.weight"][0] == "iq2_xxs"
    assert not DTYPES[found["token_embd.weight"][0]].needs_importance  # nothing multiplies it
