"""hf:// addresses, against a stand-in for the hub and against real models."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save

from support.source_files import assert_converts, assert_refused, converted

WEIGHTS = {"a": np.ones(2, "f4"), "b": np.zeros(3, "f2")}
COMMIT = "c" * 40


class FakeHub:
    def __init__(self, snapshot):
        self.snapshot, self.requests, self.reachable = snapshot, {}, True
        index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
        self.files = {
            "config.json": b"{}",
            "model.safetensors.index.json": json.dumps(index).encode(),
            "1.safetensors": save({"a": WEIGHTS["a"]}),
            "2.safetensors": save({"b": WEIGHTS["b"]}),
            **dict.fromkeys(["pytorch_model.bin", "onnx/config.json", "README.md"], b"unwanted"),
        }

    def list_repo_files(self, repo, revision):
        if not self.reachable:
            raise RuntimeError("no\nroute")
        return list(self.files)

    def try_to_load_from_cache(self, repo, name, revision):
        return str(self.snapshot / name) if (self.snapshot / name).exists() else None

    def hf_hub_download(self, repo, name, revision):
        self.requests[name] = repo, revision
        (self.snapshot / name).write_bytes(self.files[name])
        return str(self.snapshot / name)


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    (tmp_path / COMMIT).mkdir()
    fake = FakeHub(tmp_path / COMMIT)
    for name in ("list_repo_files", "try_to_load_from_cache", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(fake, name))
    return fake


def test_downloads_only_what_is_needed_from_one_commit(fake_hub):
    assert assert_converts("hf://org/name@refs/pr/1", WEIGHTS).assets == {"config.json": b"{}"}
    assert fake_hub.requests == {
        "model.safetensors.index.json": ("org/name", "refs/pr/1"),
        **dict.fromkeys(["config.json", "1.safetensors", "2.safetensors"], ("org/name", COMMIT)),
    }


def test_without_a_connection_the_cache_serves(fake_hub):
    fake_hub.reachable = False
    with pytest.raises(OSError, match=r"hf://org/name: cannot download it \(no route\)"):
        converted("hf://org/name")
    fake_hub.reachable = True
    converted("hf://org/name")
    fake_hub.reachable = False
    assert_converts(Path("hf://org/name"), WEIGHTS)


def test_refusals(fake_hub):
    assert_refused("hf://a/b/c/d", "hf://org/name[@revision]")
    del fake_hub.files["2.safetensors"]
    assert_refused("hf://org/name", "2.safetensors", "missing")
    assert "1.safetensors" not in fake_hub.requests
    fake_hub.files = {"q4.gguf": b"", "q8.gguf": b""}
    assert_refused("hf://org/name", "q4.gguf, q8.gguf")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "asset"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json"),
        ("openai-community/gpt2", "merges.txt"),
        ("google-t5/t5-small", "spiece.model"),
        ("openai/whisper-tiny", "preprocessor_config.json"),
        ("timm/resnet18.a1_in1k", "config.json"),
    ],
)
def test_real_models_equal_their_source(hub_model, name, asset):
    folder = hub_model(name)
    result = assert_converts(f"hf://{name}", load_file(folder / "model.safetensors"))
    assert result.assets[asset] == (folder / asset).read_bytes()
