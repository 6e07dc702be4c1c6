"""Every file of a folder is carried or listed."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save

from llama_convert.convert.sources import open_source
from llama_convert.format import FormatError
from support.gguf_bytes import STRING, gguf_bytes, plain
from support.source_files import assert_converts, assert_refused

WEIGHTS = {"w": np.ones((2, 3), "f4")}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def modules(*paths):
    return json.dumps([{"path": path, "type": f"st.{path[2:]}"} for path in paths]).encode()


@pytest.mark.filterwarnings("error")
def test_sentence_transformers_stages_and_quantisation_settings(tmp_path):
    assets = {
        "modules.json": modules("", "1_Pooling", "2_Dense", "3_Router", "4_Normalize"),
        "1_Pooling/config.json": b"{}",
        "2_Dense/config.json": b"{}",
        "2_Dense/model.safetensors": save(WEIGHTS),
        "3_Router/query/pytorch_model.bin": b"\x80\2",
        **dict.fromkeys(["sentence_bert_config.json", "config_sentence_transformers.json"], b"{}"),
        **dict.fromkeys(["hf_quant_config.json", "quantize_config.json"], b"{}"),
    }
    others = ["2_Dense/pytorch_model.bin", "onnx/a/model.onnx", "LICENSE", ".git/HEAD"]
    fill(tmp_path, assets | dict.fromkeys(others, b"?") | {"model.safetensors": save(WEIGHTS)})
    result = assert_converts(tmp_path, WEIGHTS)
    assert result.assets == assets
    assert result.left_out == ["2_Dense/pytorch_model.bin", "LICENSE, onnx/"]


def test_stages_that_are_missing_or_outside(tmp_path):
    fill(tmp_path, {"model.safetensors": save(WEIGHTS), "modules.json": modules("2_Dense")})
    assert_refused(tmp_path, "2_Dense is missing", "--partial")
    assert_refused(fill(tmp_path, {"modules.json": modules("../x")}), "outside")
    assert_refused(fill(tmp_path, {"modules.json": b"[{"}), "modules.json", "not valid JSON")


def test_the_first_stage_given_alone_is_refused(tmp_path):
    listing = modules("0_Transformer", "1_Pooling")
    fill(tmp_path, {"0_Transformer/model.safetensors": save(WEIGHTS), "modules.json": listing})
    assert_refused(tmp_path / "0_Transformer", "one stage", "1_Pooling")


def test_code_that_a_config_names_is_carried_with_what_it_imports(tmp_path):
    config = {"auto_map": {"AutoModel": "modeling.Net"}, "custom_pipelines": {"a": {"impl": "p.P"}}}
    assets = {
        "config.json": json.dumps(config).encode(),
        "tokenizer_config.json": b'{"auto_map": {"AutoTokenizer": ["org/name--words.T", null]}}',
        "modeling.py": b"import os\nfrom . import (a,\n b)\nif x:\n  from .ops.fast import f\n1/0",
        "a.py": b"from .modeling import Net\nimport c",
        "ops/fast.py": b"from ..d import x\nfrom ...outside import y",
        **dict.fromkeys(["b.py", "c.py", "d.py", "p.py", "words.py", "ops/__init__.py"], b""),
    }
    others = {"train.py": b"", "ops/slow.py": b"", "../outside.py": b""}
    folder = fill(tmp_path / "m", assets | others | {"model.safetensors": save(WEIGHTS)})
    result = assert_converts(folder, WEIGHTS)
    assert result.assets == assets
    assert result.left_out == ["ops/slow.py, train.py"]


def test_a_config_beside_a_file_of_any_name_is_listed(tmp_path):
    fill(tmp_path, {"best.safetensors": save(WEIGHTS), "config.json": b"{}"})
    [note] = open_source(tmp_path / "best.safetensors").left_out
    assert "config.json" in note and "--config" in note
    result = assert_converts(tmp_path / "best.safetensors", WEIGHTS, config=tmp_path)
    assert (result.assets, result.left_out) == ({"config.json": b"{}"}, [])


def test_config_replaces_settings_and_a_whole_tokenizer(tmp_path):
    own = {"config.json": b"{ }", "tokenizer.json": b"{}", "hf_quant_config.json": b"{}"}
    run = fill(tmp_path / "run", own | {"model.safetensors": save(WEIGHTS)})
    base = fill(tmp_path / "base", {"config.json": b"{}", "model.safetensors": b"never read"})
    for given in (base, base / "config.json"):
        assert open_source(run, config=given).assets == own | {"config.json": b"{}"}
    fill(base, {"tokenizer.model": b"\n", "large.json": b'{"a": 1}'})
    source = open_source(run, config=base)
    assert source.assets.keys() == {"config.json", "tokenizer.model", "hf_quant_config.json"}
    assert source.left_out == ["its own config.json, tokenizer.json, which --config replaces"]
    assert open_source(run, config=base / "large.json").assets["config.json"] == b'{"a": 1}'
    with pytest.raises(FormatError, match=r"found no config\.json"):
        open_source(run, config=tmp_path)
    with pytest.raises(FileNotFoundError):
        open_source(run, config=tmp_path / "mistyped")


@pytest.mark.parametrize("name", ["imatrix.gguf", "statistics.gguf"])
def test_an_importance_matrix_is_never_the_model(tmp_path, name):
    tensors = [plain("w", WEIGHTS["w"])]
    fill(tmp_path, {name: gguf_bytes(tensors, [("general.type", STRING, "imatrix")])})
    assert "not a model" in open_source(tmp_path / name).notices.warnings[0]
    assert_refused(tmp_path, "no model weights")
    fill(tmp_path, {"m.gguf": gguf_bytes(tensors, [])})
    assert assert_converts(tmp_path, WEIGHTS).left_out == [name]


def test_more_shards_than_descriptors(tmp_path):
    pytest.importorskip("resource")
    shards = {f"model-{n:05}-of-00400.safetensors": f"w{n}" for n in range(1, 401)}
    folder = fill(tmp_path / "m", {s: save({name: WEIGHTS["w"]}) for s, name in shards.items()})
    script = (
        "import resource, sys; from llama_convert.convert import convert;"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)); convert(*sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", script, folder, tmp_path / "out.bin"], check=True)
    assert_converts(tmp_path / "out.bin", dict.fromkeys(shards.values(), WEIGHTS["w"]))
