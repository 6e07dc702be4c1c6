"""The main job on a real model, saved as users save it."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from llama_convert.loader import load, matmul
from support.commands import RUN_MAIN

pytestmark = pytest.mark.hub

WITHOUT_TORCH = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None; {RUN_MAIN}"]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def checkpoint(hub_model, tmp_path_factory):
    weights = load_file(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct") / "model.safetensors")
    path = tmp_path_factory.mktemp("smollm2") / "in.pth"
    torch.save(weights | {HEAD: weights[EMBEDDING]}, path)
    return path


def test_lossless(checkpoint, tmp_path, cli):
    subprocess.run([*WITHOUT_TORCH, checkpoint, tmp_path / "out.bin"], check=True)
    expected, model = torch.load(checkpoint), load(tmp_path / "out.bin")
    assert sorted(model) == sorted(expected)
    for name, tensor in expected.items():
        assert model[name].dtype.name == "bfloat16"
        assert np.array_equal(model[name].view(np.int16), tensor.view(torch.int16).numpy())
    assert model[HEAD].ctypes.data == model[EMBEDDING].ctypes.data
    report = json.loads(cli("inspect", tmp_path / "out.bin", "--json").stdout)
    assert report["padding"] < report["size"] / 1000


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0"])
def test_quantised(checkpoint, tmp_path, dtype):
    subprocess.run([*WITHOUT_TORCH, checkpoint, tmp_path / "q.bin", "--dtype", dtype], check=True)
    expected, model = torch.load(checkpoint), load(tmp_path / "q.bin")
    assert (model[UP].dtype, model[HEAD].dtype) == (dtype, "q8_0")
    for name, tensor in expected.items():
        if tensor.ndim == 2:
            kind = gguf.GGMLQuantizationType[model[name].dtype.upper()]
            values = gguf.dequantize(gguf.quantize(tensor.float().numpy(), kind), kind)
            assert np.array_equal(model[name].dequantize(), values), name
    x = np.random.default_rng(0).standard_normal((3, 576), np.float32)
    exact = x @ model[UP].dequantize().T
    assert np.linalg.norm(matmul(x, model[UP]) - exact) < 0.01 * np.linalg.norm(exact)
