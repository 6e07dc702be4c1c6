import json

import numpy as np
import pytest
import safetensors.numpy

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.loader import load
from support import marian_files as marian
from support.marian_files import ALPHAS, MATRICES, toy_items, toy_weights, write

ALPHA = "intgemm8shiftedAlpha"
ARRAYS = {name: np.array([alpha], np.float32) for name, alpha in ALPHAS.items()}
SAVERS = {
    "alphas.json": lambda path: path.write_text(json.dumps(ALPHAS), encoding="utf-8-sig"),
    "bare.json": lambda path: path.write_text(json.dumps(ALPHAS).replace("_QuantMultA", "")),
    "alphas.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "alphas.safetensors": lambda path: safetensors.numpy.save_file(ARRAYS, path),
    "fork.bin": lambda path: write(path, toy_items("bergamot", 8, alphas=True)),
}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in.bin", toy_items())


def json_file(folder, content):
    (folder / "alphas.json").write_text(json.dumps(content))
    return folder / "alphas.json"


@pytest.mark.parametrize("name", SAVERS)
def test_alphas_come_from_any_kind_of_file(tmp_path, source, name):
    SAVERS[name](tmp_path / name)
    convert(source, tmp_path / "out.bin", dtype=ALPHA, alphas=tmp_path / name, to="bergamot")
    assert marian.parse(tmp_path / "out.bin") == toy_items("bergamot", 8, alphas=True)


def test_alphas_come_from_the_model_itself(tmp_path):
    np.savez_compressed(tmp_path / "in.npz", **toy_weights(), **ARRAYS)
    convert(tmp_path / "in.npz", tmp_path / "out.bin", dtype=ALPHA)
    model = load(tmp_path / "out.bin")
    for name in MATRICES:
        assert model[name].activation_multiplier == ALPHAS[f"{name}_QuantMultA"]


def test_given_alphas_replace_the_models_own(tmp_path):
    source = write(tmp_path / "in.bin", toy_items("bergamot", 8, alphas=True))
    convert(source, tmp_path / "out.bin", alphas=json_file(tmp_path, {MATRICES[0]: 3, "none": 4}))
    model = load(tmp_path / "out.bin")
    found = [model[name].activation_multiplier for name in (*MATRICES[:2], "Wemb")]
    assert found == [3, ALPHAS[f"{MATRICES[1]}_QuantMultA"], 4]
    assert model[f"{MATRICES[0]}_QuantMultA"] == 3
    assert model["Wemb_QuantMultA"] == model["none_QuantMultA"] == 4


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_that_is_only_looked_up_needs_no_alpha(tmp_path, tied):
    table = np.ones((8, 64), np.float32)
    tensors = {"encoder_Wemb": table if tied else table.copy(), "decoder_Wemb": table}
    tensors["none_QuantMultA"] = np.ones((1, 1))
    save(tensors, tmp_path / "in.bin")
    convert(tmp_path / "in.bin", tmp_path / "out.bin", dtype=ALPHA, to="bergamot")
    items = marian.parse(tmp_path / "out.bin")
    assert items["decoder_Wemb_QuantMultA"] == marian.floats(np.ones((1, 1)))
    assert items["encoder_Wemb"].code == items["decoder_Wemb"].code == marian.FORK[8]


def test_other_models_get_no_extra_tensors(tmp_path):
    save({"up.weight": np.ones((16, 64), np.float32)}, tmp_path / "in.bin")
    alphas = json_file(tmp_path, {"up.weight": 2.5})
    with pytest.warns(UserWarning, match="not a Marian model"):
        convert(tmp_path / "in.bin", tmp_path / "out.bin", dtype=ALPHA, alphas=alphas)
    model = load(tmp_path / "out.bin")
    assert (list(model), model["up.weight"].activation_multiplier) == (["up.weight"], 2.5)


@pytest.mark.parametrize("dry_run", [False, True])
def test_missing_alphas_are_an_error_before_any_work(tmp_path, source, dry_run):
    with pytest.raises(FormatError, match=r"3 of 3 .*'decoder_l1_rnn_W_QuantMultA'.*--alphas"):
        convert(source, tmp_path / "out.bin", dtype=ALPHA, dry_run=dry_run)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "content, message",
    [
        *(
            ({MATRICES[0]: value}, "must be one positive float")
            for value in (0, -1, float("nan"), 1e39, 1e-50, 10**400, "8", True, [8], None)
        ),
        ({}, "holds no alphas"),
        ([8], "not a JSON object"),
        ({"Wemb": 1, "Wemb_QuantMultA": 2}, "two different alphas"),
        ({"misspelt": 8}, "no tensor would use the alphas"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_alphas_are_refused(tmp_path, source, content, message):
    with pytest.raises(FormatError, match=message):
        convert(source, tmp_path / "out.bin", alphas=json_file(tmp_path, content))


def test_an_alpha_must_be_one_number(tmp_path, source):
    save({"Wemb_QuantMultA": np.ones(2, np.float32)}, tmp_path / "alphas.bin")
    with pytest.raises(FormatError, match=r"'Wemb_QuantMultA'.*shape \(2,\)"):
        convert(source, tmp_path / "out.bin", dtype=ALPHA, alphas=tmp_path / "alphas.bin")


def test_a_file_with_an_unusable_alpha_still_converts(tmp_path):
    items = toy_items("bergamot", 8, alphas=True)
    items[f"{MATRICES[0]}_QuantMultA"] = marian.floats(np.full((1, 1), np.inf))
    with pytest.warns(UserWarning, match=f"'{MATRICES[0]}' stays intgemm8"):
        convert(write(tmp_path / "in.bin", items), tmp_path / "out.bin", to="bergamot")
    assert marian.parse(tmp_path / "out.bin") == items
