"""`inspect` fits a screen, and `--json` gives each command's result to a program."""

import json

import gguf
import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import save
from support.packed_files import flip_byte
from support.tiny_models import tiny_llama


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=12)


@pytest.mark.parametrize("name", ["out.bin", "out.gguf"])
def test_a_model_is_summed_up_and_its_layers_are_folded(cli, folder, tmp_path, name):
    summary = convert(folder, tmp_path / name, dtype="q4_k_m")
    text = cli("inspect", tmp_path / name).stdout
    parameters = sum(np.prod(shape) for _, shape in summary.tensors.values())
    facts = ["llama", f"{parameters:,}", "256 tokens", "BPE, 320 tokens", "Q4_K_M", "{0..11}"]
    assert [fact for fact in facts if fact not in text] == []
    assert len(text.splitlines()) <= 40
    in_full = cli("inspect", tmp_path / name, "--all").stdout
    assert all(f"\n{tensor} " in in_full for tensor in summary.tensors)


def test_tensors_that_do_not_fold_are_counted(cli, tmp_path):
    save({f"name{n}": np.float32([n]) for n in range(100)}, tmp_path / "in.bin")
    lines = cli("inspect", tmp_path / "in.bin").stdout.splitlines()
    shown = sum(line.startswith("name") for line in lines)
    assert (len(lines), lines[-1]) == (40, f"and {100 - shown} more tensors; --all lists them")


def test_another_tools_mix_is_named_by_its_label(cli, tmp_path):
    writer, types = gguf.GGUFWriter(tmp_path / "in.gguf", "llama"), gguf.GGMLQuantizationType
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_tensor("output.weight", np.zeros((4, 210), np.uint8), raw_dtype=types.Q6_K)
    for layer in range(9):
        blocks = np.zeros((2, 144), np.uint8)
        writer.add_tensor(f"blk.{layer}.ffn_up.weight", blocks, raw_dtype=types.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    report = json.loads(cli("inspect", tmp_path / "in.gguf", "--json").stdout)
    assert (report["dtype"], report["mix"], report["parameters"]) == ("q4_K", "Q4_K_M", 22 * 256)


def test_a_conversion_and_its_check_print_one_object_each(cli, folder, tmp_path):
    out = tmp_path / "out.bin"
    summary = json.loads(cli(folder, out, "--dtype", "Q8_0", "--json").stdout)
    assert summary["size"] == out.stat().st_size
    assert summary["tensors"]["lm_head.weight"] == ["q8_0", [320, 64]]
    assert json.loads(cli("verify", out, "--json").stdout)["ok"] is True
    flip_byte(out, summary["size"] // 2)
    result = cli("verify", out, "--json")
    verdict = json.loads(result.stdout)
    assert (result.exit_code, verdict["ok"], "is damaged" in verdict["error"]) == (1, False, True)
