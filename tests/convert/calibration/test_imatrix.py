"""--imatrix, with files that llama-imatrix wrote and with damaged ones."""

import re
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_convert.convert import convert
from llama_convert.convert.calibration.imatrix import read_imatrix
from llama_convert.format import FormatError, save
from llama_convert.format.dtypes import DTYPES
from llama_convert.loader import load
from llama_convert.runtime.network import Network
from support.calibrating import changed, kl
from support.oracle import run
from support.tiny_models import tiny_family

UNEVEN = np.where(np.arange(64) % 16, 1, 1000)


def legacy(path, entries):
    parts = [struct.pack("<i", len(entries))]
    for name, values in entries.items():
        head = struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, len(values))
        parts += [head, np.asarray(values, "<f4").tobytes()]
    path.write_bytes(b"".join(parts))
    return path


@pytest.fixture(scope="module", params=["llama", "mixtral", "phi3"])
def measured(request, tmp_path_factory, text, llama_cpp):
    """Return a model with a few strong features, its GGUF file and an imatrix in each format."""

    def strengthen(tensors):
        for name in (name for name in tensors if "layernorm" in name):
            tensors[name] *= np.float32(np.where(UNEVEN > 1, 3, 0.3))

    work = tmp_path_factory.mktemp("imatrix")
    folder = changed(tiny_family(work / "even", request.param), work / "model", strengthen)
    convert(folder, work / "f32.gguf")
    for form in ("gguf", "dat"):
        options = ("-o", work / f"imatrix.{form}", "--output-format", form, "-c", 128, "-t", 1)
        run(llama_cpp("llama-imatrix"), "-m", work / "f32.gguf", "-f", text, "--no-ppl", *options)
    return folder, work / "f32.gguf", work / "imatrix.gguf", work / "imatrix.dat"


@pytest.mark.parametrize("dtype", ["q4_0", "iq4_nl"])
def test_both_formats_bring_a_folder_or_a_gguf_closer(measured, tmp_path, monkeypatch, dtype):
    folder, floats, *imatrices = measured
    # An imatrix has no entries for these, and in a tiny model their errors would hide the rest.
    kept = {folder: ("*embed_tokens*", "lm_head*"), floats: ("token_embd*", "output.weight")}

    def run_convert(source, name, **options):
        types = dict.fromkeys(kept[source], "f32")
        convert(source, tmp_path / name, dtype=dtype, tensor_types=types, force=True, **options)

    run_convert(folder, "plain.bin")
    found = []
    for source, name in ((folder, "out.bin"), (floats, "out.gguf")):
        for imatrix in imatrices:
            with monkeypatch.context() as patch:
                patch.delattr(Network, "run")  # no forward pass
                run_convert(source, name, imatrix=imatrix)
            found.append(kl(folder, tmp_path / name))
    assert max(found) < 0.85 * kl(folder, tmp_path / "plain.bin")
    assert max(found) < 1.1 * min(found)


def test_another_model_is_refused_with_the_tensor_and_both_widths(measured, wide, tmp_path):
    widths = r"tensor 'model.layers.0.* (256 inputs.* 64|768 inputs.* 128) inputs"
    for imatrix in measured[2:]:
        with pytest.raises(FormatError, match=widths):
            convert(wide, tmp_path / "out.gguf", dtype="q4_k_m", imatrix=imatrix)
    with pytest.raises(FormatError, match="not an importance matrix"):
        convert(wide, tmp_path / "out.gguf", dtype="q4_k_m", imatrix=measured[1])
    assert not list(tmp_path.iterdir())


@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_clearly(measured, tmp_path, data):
    content = bytearray(data.draw(st.sampled_from(measured[2:])).read_bytes())
    place = data.draw(st.integers(0, 2000))
    content[place : place + data.draw(st.sampled_from([1, 4, len(content)]))] = b"\xff"
    (tmp_path / "damaged").write_bytes(content)
    try:
        entries = read_imatrix(tmp_path / "damaged")
    except FormatError as error:
        assert "damaged" in str(error)
    else:
        assert all(np.isfinite(values).all() for values in entries.values())


@pytest.mark.parametrize("entry", ["blk.0.attn_q.weight", "model.layers.0.self_attn.q_proj.weight"])
def test_a_family_without_a_record_is_weighted_by_its_names(tmp_path, entry):
    name, random = "model.layers.0.self_attn.q_proj.weight", np.random.default_rng(0)
    tensors = {key: random.standard_normal((64, 64), "f") for key in (name, "other.weight")}
    save(tensors, tmp_path / "in.bin")
    imatrix = legacy(tmp_path / "imatrix.dat", {entry: UNEVEN})
    summary = convert(tmp_path / "in.bin", tmp_path / "out.bin", dtype="q4_0", imatrix=imatrix)
    assert any("no entry for" in notice and "other.weight" in notice for notice in summary.notices)
    with load(tmp_path / "out.bin") as found:
        errors = np.mean((found[name].dequantize() - tensors[name]) ** 2, axis=0)
    assert errors[UNEVEN > 1].mean() < 0.5 * errors[UNEVEN == 1].mean()


def test_an_expert_that_saw_nothing_is_rounded_plainly_and_counted(mixture, tmp_path):
    values = np.concatenate([UNEVEN, 0 * UNEVEN, UNEVEN, UNEVEN])
    entries = {f"blk.{layer}.ffn_up_exps.weight": values for layer in range(2)}
    imatrix = legacy(tmp_path / "imatrix.dat", entries)
    convert(mixture, tmp_path / "plain.bin", dtype="q4_0")
    summary = convert(mixture, tmp_path / "out.bin", dtype="q4_0", imatrix=imatrix)
    assert any("saw no tokens for 4 " in notice for notice in summary.notices)
    names = [f"model.layers.0.block_sparse_moe.experts.{n}.w3.weight" for n in range(4)]
    with load(tmp_path / "plain.bin") as plain, load(tmp_path / "out.bin") as found:
        same = [np.array_equal(plain[name].data, found[name].data) for name in names]
    assert same == [False, True, False, False]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({}, "not an importance matrix"),
        ({"blk.0.attn_q.weight": -UNEVEN}, "negative, NaN or infinite"),
        ({"blk.0.attn_q.weight": UNEVEN * np.nan}, "negative, NaN or infinite"),
        ({"unheard.of": UNEVEN}, "none of its entries"),
        ({f"blk.{n}.attn_q.weight": UNEVEN for n in range(3)}, "no layer for entry 'blk.2"),
    ],
)
def test_entries_that_cannot_be_this_models_are_refused(llama, tmp_path, entries, message):
    imatrix = legacy(tmp_path / "imatrix.dat", entries)
    with pytest.raises(FormatError, match=f"imatrix.dat: .*{message}"):
        convert(llama, tmp_path / "out.bin", dtype="q4_0", imatrix=imatrix)
    assert list(tmp_path.iterdir()) == [imatrix]


def test_a_size_is_met_without_running_the_model(refused, tmp_path):
    entries = {f"blk.{layer}.attn_q.weight": UNEVEN for layer in range(2)}
    imatrix = legacy(tmp_path / "imatrix.dat", entries)
    summary = convert(refused, tmp_path / "out.bin", size=120_000, imatrix=imatrix)
    assert 110_000 < (tmp_path / "out.bin").stat().st_size <= 120_000
    assert any("chosen by the weights' errors" in notice for notice in summary.notices)


def test_a_type_that_needs_importance_needs_its_entry(wide, tmp_path):
    imatrix = legacy(tmp_path / "up.dat", {"blk.0.ffn_up.weight": np.ones(256)})
    with pytest.raises(FormatError, match=r"no entry for .*q_proj.*, which iq2_xs needs"):
        convert(wide, tmp_path / "out.gguf", dtype="iq2_xs", imatrix=imatrix)
    with pytest.raises(FormatError, match="smallest size") as refusal:
        convert(wide, tmp_path / "out.gguf", size=1, imatrix=imatrix)
    least = int(re.search(r"--size (\d+)", str(refusal.value))[1])
    found = convert(wide, tmp_path / "out.gguf", size=least, imatrix=imatrix).tensors
    coarse = {name for name, (dtype, _) in found.items() if DTYPES[dtype].needs_importance}
    assert coarse == {"blk.0.ffn_up.weight", "blk.0.ffn_gate.weight"}  # they share their input
