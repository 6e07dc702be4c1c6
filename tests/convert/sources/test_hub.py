"""hf:// addresses, against a stand-in for the hub and against real models."""

import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save

from llama_convert.convert import convert
from llama_convert.convert.sources import open_source
from llama_convert.convert.sources.folders.hub import parse_address
from support.source_files import assert_converts, assert_refused, converted
from support.tiny_models import tiny_llama

WEIGHTS = {"a": np.ones(2, "f4"), "b": np.zeros(3, "f2")}
COMMIT = "c" * 40


class FakeHub:
    """It fills a cache of huggingface_hub's layout."""

    def __init__(self, cache):
        self.cache, self.requests, self.reachable = cache / "models--org--name", {}, True
        self.revisions = {None, COMMIT, "refs/pr/1", "main", "feature/x"}
        index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
        self.files = {
            "config.json": b"{}",
            "model.safetensors.index.json": json.dumps(index).encode(),
            "1.safetensors": save({"a": WEIGHTS["a"]}),
            "2.safetensors": save({"b": WEIGHTS["b"]}),
            "README.md": b"card",
            **dict.fromkeys(["pytorch_model.bin", "onnx/config.json", ".gitattributes"], b"no"),
        }

    def list_repo_files(self, repo, revision):
        if not self.reachable or revision not in self.revisions:
            raise RuntimeError("no\nroute")
        return list(self.files)

    def get_paths_info(self, repo, paths, revision):
        return [SimpleNamespace(size=3_000_000) for _ in paths]

    def hf_hub_download(self, repo, name, revision):
        self.requests.setdefault(name, (repo, revision))
        path = self.cache / "snapshots" / COMMIT / name
        ref = self.cache / "refs" / (revision or "main")
        for place, content in ((path, self.files[name]), (ref, COMMIT.encode())):
            if not place.exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                place.write_bytes(content)
        return str(path)


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name in ("list_repo_files", "get_paths_info", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(fake, name))
    return fake


def test_a_gguf_file_comes_with_its_tower(fake_hub, tmp_path):
    path = tiny_llama(tmp_path / "llama").with_suffix(".gguf")
    convert(path.with_suffix(""), path)
    names = ["a.gguf", "mmproj-a.gguf", "mmproj-b.gguf"]
    fake_hub.files = dict.fromkeys(names, path.read_bytes())
    assert open_source("hf://org/name").left_out == names[2:]
    assert list(fake_hub.requests) == names[:2]


def test_downloads_only_what_is_needed_from_one_commit(fake_hub):
    result = assert_converts("hf://org/name@refs/pr/1", WEIGHTS)
    assert result.assets == {"config.json": b"{}"}
    assert result.left_out == ["pytorch_model.bin", "README.md, onnx/"]
    rest = ["config.json", "README.md", "1.safetensors", "2.safetensors"]
    assert fake_hub.requests == {
        "model.safetensors.index.json": ("org/name", "refs/pr/1"),
        **dict.fromkeys(rest, ("org/name", COMMIT)),
    }


def test_name_commit_and_card_come_from_the_hub_or_its_cache(fake_hub):
    snapshot = fake_hub.cache / "snapshots" / COMMIT
    for given in ("hf://org/name", snapshot, snapshot / "1.safetensors"):
        source = open_source(given)
        assert (source.hub_name, source.hub_revision) == ("org/name", COMMIT)
        assert source.model_card == b"card"


@pytest.mark.parametrize(
    "address",
    [
        "hf://org/name",
        "hf://models/org/name",
        "hf://org/name/m.gguf",
        "hf://org/name@main/sub/m.gguf",
        "hf://org/name@refs%2Fpr%2F1",
        "hf://org/name@refs/pr/1/m.gguf",
        "hf://models/org/name@v1.0/a b/c@d.gguf",
        "hf://org/name/c@d.gguf",
    ],
)
def test_addresses_mean_what_they_do_to_huggingface_hub(address):
    if not hasattr(huggingface_hub, "parse_hf_uri"):
        pytest.skip("this huggingface_hub has no parser for addresses")
    theirs = huggingface_hub.parse_hf_uri(address)
    assert parse_address(address) == (theirs.id, theirs.revision, theirs.path_in_repo)


def test_names_without_an_owner_and_branches_with_a_slash(fake_hub):
    assert parse_address("hf://gpt2@main") == ("gpt2", "main", "")
    assert_converts("hf://org/name@feature/x", WEIGHTS)
    assert fake_hub.requests["model.safetensors.index.json"] == ("org/name", "feature/x")


def test_a_file_or_a_folder_in_the_repository(fake_hub):
    fake_hub.files = {f"sub/{name}": content for name, content in fake_hub.files.items()}
    fake_hub.files |= {"imatrix.gguf": b"", "config.json": b"other"}
    assert_refused("hf://org/name", "no weights", "folders to the address: sub")
    assert not fake_hub.requests
    for path in ("sub", "sub/", "sub/model.safetensors.index.json"):
        assert assert_converts(f"hf://org/name/{path}", WEIGHTS).assets == {"config.json": b"{}"}
    fake_hub.files["one.safetensors"] = save(WEIGHTS)
    assert assert_converts("hf://org/name/one.safetensors", WEIGHTS).assets == {}


def test_modules_and_code_are_downloaded(fake_hub):
    assets = {
        "config.json": b'{"auto_map": {"AutoModel": "modeling.Net"}}',
        "modeling.py": b"from .layers import Block",
        "layers.py": b"",
        "modules.json": b'[{"path": ""}, {"path": "2_Dense"}]',
        "2_Dense/model.safetensors": save(WEIGHTS),
    }
    fake_hub.files |= assets | {"2_Dense/pytorch_model.bin": b"twin", "train.py": b""}
    result = assert_converts("hf://org/name", WEIGHTS)
    assert result.assets == assets
    assert result.left_out[0] == "2_Dense/pytorch_model.bin, pytorch_model.bin"
    assert not {"2_Dense/pytorch_model.bin", "train.py"} & fake_hub.requests.keys()


@pytest.mark.parametrize("has_config", [True, False])
def test_without_a_connection_the_cache_serves(fake_hub, has_config):
    if not has_config:
        del fake_hub.files["config.json"]
    fake_hub.reachable = False
    with pytest.raises(OSError, match=r"hf://org/name: cannot download it \(no route\)"):
        converted("hf://org/name")
    fake_hub.reachable = True
    converted("hf://org/name")
    fake_hub.reachable = False
    assert_converts(Path("hf://org/name"), WEIGHTS)


@pytest.mark.filterwarnings("error")
def test_a_download_is_announced_before_it_starts(fake_hub, tmp_path):
    with pytest.raises(UserWarning, match=r"downloaded .* \(2 files, 6 MB\)"):
        convert("hf://org/name", tmp_path / "out.bin", dry_run=True)
    assert list(fake_hub.requests) == ["model.safetensors.index.json"]
    open_source("hf://org/name")
    open_source("hf://org/name", announce_download=True)  # nothing is left to download


def test_config_from_the_hub_downloads_no_weights(fake_hub, tmp_path):
    (tmp_path / "bare").write_bytes(save(WEIGHTS))
    source = open_source(tmp_path / "bare", config="hf://org/name")
    assert source.assets == {"config.json": b"{}"}
    assert source.hub_name is None
    assert fake_hub.requests.keys() == {"config.json", "README.md"}


def test_refusals(fake_hub):
    assert_refused("hf://org/name/c/d", "hf://org/name[@revision]")
    assert_refused("hf://org name", "org/name[@revision]")
    assert_refused("hf://datasets/org/name", "a dataset")
    del fake_hub.files["2.safetensors"]
    assert_refused("hf://org/name", "2.safetensors", "missing")
    assert "1.safetensors" not in fake_hub.requests
    fake_hub.files = {"q4.gguf": b"", "m-Q8_0-imatrix.gguf": b"", "m.imatrix.gguf": b""}
    assert_refused("hf://org/name", "(m-Q8_0-imatrix.gguf, q4.gguf)")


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


def test_a_partial_cache_never_stands_for_the_repository(fake_hub):
    fake_hub.files["chat_template.jinja"] = b"{{ messages }}"
    for name in ("config.json", "model.safetensors.index.json", "1.safetensors", "2.safetensors"):
        fake_hub.hf_hub_download("org/name", name, None)
    fake_hub.reachable = False
    with pytest.raises(OSError, match="cannot download it"):
        converted("hf://org/name")
