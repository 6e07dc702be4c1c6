"""Shards, edited metadata and provenance."""

import json
import shutil
import subprocess

import gguf
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.loader import load
from support.packed_files import flip_byte
from support.tiny_models import tiny_llama

CARD = "\ufeff---\r\nlicense: mit\r\nmodel_name: Ferry\r\n---\r\n# A model\r\n"
TEMPLATE = "{% for m in messages %}{{ m.content }}é{% endfor %}"
SHARD_BYTES = 150_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny_llama(tmp_path_factory.mktemp("models") / "ferry")
    (folder / "README.md").write_bytes(CARD.encode())
    return folder


def keys_of(path):
    return {key: (f.contents(), f.types) for key, f in gguf.GGUFReader(path).fields.items()}


def provenance_of(cli, path):
    return json.loads(cli("inspect", path, "--json").stdout)["provenance"]


def test_transformers_opens_a_sharded_folder(cli, folder, tmp_path):
    from transformers import AutoModelForCausalLM

    convert(folder, tmp_path / "out", to="hf", max_shard_size=SHARD_BYTES)
    shards = sorted((tmp_path / "out").glob("*.safetensors"))
    assert shards[0].name == f"model-00001-of-{len(shards):05}.safetensors" and len(shards) > 2
    assert max(shard.stat().st_size for shard in shards) <= SHARD_BYTES
    ours, theirs = (AutoModelForCausalLM.from_pretrained(f) for f in (tmp_path / "out", folder))
    assert all(map(lambda a, b: a.equal(b), ours.parameters(), theirs.parameters()))


def test_llama_cpp_joins_a_split_gguf(cli, folder, llama_cpp, tmp_path):
    parts = convert(folder, tmp_path / "out.gguf", max_shard_size="150K").files
    assert parts[0].endswith(f"out-00001-of-{len(parts):05}.gguf") and len(parts) > 2
    command = [llama_cpp("llama-quantize"), parts[0], tmp_path / "joined.gguf", "COPY"]
    subprocess.run(command, check=True, capture_output=True)
    convert(folder, tmp_path / "whole.gguf")
    for other in (parts[0], tmp_path / "joined.gguf"):
        assert "21 tensors identical" in cli("diff", tmp_path / "whole.gguf", other).stdout


@pytest.mark.parametrize(("name", "to"), [("out", "hf"), ("out.gguf", None)])
def test_a_failure_leaves_no_shard(folder, tmp_path, name, to):
    size = convert(folder, tmp_path / "in.bin").size
    flip_byte(tmp_path / "in.bin", size * 3 // 4)
    with pytest.raises(FormatError, match="damaged"):
        convert(tmp_path / "in.bin", tmp_path / name, to=to, max_shard_size=SHARD_BYTES)
    assert [path.name for path in tmp_path.iterdir()] == ["in.bin"]


def test_an_export_removes_files_that_would_outrank_its_own(folder, tmp_path):
    out = tmp_path / "out"
    convert(folder, out, to="hf", max_shard_size=SHARD_BYTES)
    (out / "chat_template.jinja").write_text(TEMPLATE)
    (out / "notes.txt").write_text("mine")
    summary = convert(folder, out, to="hf", force=True)
    convert(folder, tmp_path / "fresh", to="hf")
    names = [{path.name for path in top.iterdir()} for top in (out, tmp_path / "fresh")]
    assert names[0] == names[1] | {"notes.txt"}
    assert "chat_template.jinja" in summary.notices[-1]


def test_one_key_of_a_gguf_changes_and_keeps_its_type(cli, folder, tmp_path):
    convert(folder, tmp_path / "in.gguf", dtype="q8_0")
    edits = ["--set", "llama.rope.freq_base=500000", "--set", "general.name=7"]
    assert cli(tmp_path / "in.gguf", tmp_path / "out.gguf", *edits).exit_code == 0
    before, after = keys_of(tmp_path / "in.gguf"), keys_of(tmp_path / "out.gguf")
    changed = {key: value for key, (value, _) in after.items() if after[key] != before[key]}
    assert changed == {"llama.rope.freq_base": 500000.0, "general.name": "7"}
    assert all(after[key][1] == before[key][1] for key in changed)
    result = cli(tmp_path / "in.gguf", tmp_path / "bad.gguf", "--set", "llama.block_count=two")
    assert (result.exit_code, "llama.block_count" in result.stderr) == (1, True)


def test_an_edited_config_reaches_every_target(cli, folder, tmp_path):
    edit = ["--set", "max_position_embeddings=128"]
    cli(folder, tmp_path / "out", "--to", "hf", *edit)
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == 128
    cli(folder, tmp_path / "out.gguf", *edit)
    assert keys_of(tmp_path / "out.gguf")["llama.context_length"][0] == 128


def test_a_chat_template_is_taken_as_an_editor_saves_it(folder, tmp_path):
    from transformers import AutoTokenizer

    template = tmp_path / "new.jinja"
    template.write_text(TEMPLATE, encoding="utf-8-sig")
    convert(folder, tmp_path / "out.gguf", chat_template=template)
    assert keys_of(tmp_path / "out.gguf")["tokenizer.chat_template"][0] == TEMPLATE
    convert(folder, tmp_path / "out", to="hf", chat_template=template)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE


def test_the_name_and_licence_come_along_through_our_format(cli, folder, tmp_path):
    convert(folder, tmp_path / "a.bin")
    convert(tmp_path / "a.bin", tmp_path / "b.gguf", dtype="q4_k_s")
    keys, record = keys_of(tmp_path / "b.gguf"), provenance_of(cli, tmp_path / "b.gguf")
    assert (keys["general.name"][0], keys["general.license"][0]) == ("Ferry", "mit")
    assert (record["source"], record["type"]) == ("ferry", "q4_k_s")


def test_provenance_has_no_path_and_leaves_the_model_alone(cli, folder, tmp_path):
    for name in ("a/ferry", "b/renamed"):
        convert(shutil.copytree(folder, tmp_path / name), tmp_path / f"{name[0]}.bin")
    convert(folder, tmp_path / "c.bin")
    assert (tmp_path / "a.bin").read_bytes() == (tmp_path / "c.bin").read_bytes()
    a, b = load(tmp_path / "a.bin"), load(tmp_path / "b.bin")
    assert provenance_of(cli, tmp_path / "b.bin")["source"] == "renamed"
    assert (a.content_id, a.metadata, set(a.assets)) == (b.content_id, b.metadata, set(b.assets))
