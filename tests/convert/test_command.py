"""The command line: converting, inspect, verify and diff."""

import importlib.metadata
import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

from llama_convert import native
from llama_convert.format import save
from support.commands import COMMAND
from support.packed_files import flip_byte

WEIGHT = np.linspace(-1, 1, 16 * 64, dtype=np.float32).reshape(16, 64)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", w=WEIGHT, norm=np.ones(3))


def test_converting_prints_a_summary(cli):
    result = cli("--dtype", "q8_0", "in.npz", "out.bin")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "Wrote out.bin: 2 tensors" in result.stdout
    assert "Left unquantised (norm): norm" in result.stdout
    assert cli("in.npz", "out.bin", "--quiet").output == ""


def test_a_dry_run_prints_the_plan_and_the_exact_size(cli):
    plan = cli("in.npz", "out.bin", "--tensor-type", "w=q4_0", "--dry-run").stdout
    assert not os.path.exists("out.bin")
    cli("in.npz", "out.bin", "--tensor-type", "w=q4_0")
    assert ["w", "q4_0", "16x64"] in [line.split() for line in plan.splitlines()]
    assert f"({os.path.getsize('out.bin')} bytes)" in plan


def test_swapped_arguments_destroy_nothing(cli):
    cli("in.npz", "out.bin")
    with open("in.npz", "rb") as file:
        before = file.read()
        result = cli("out.bin", "in.npz")
        assert (result.exit_code, "--force" in result.stderr) == (1, True)
        assert os.path.samestat(os.fstat(file.fileno()), os.stat("in.npz"))
        file.seek(0)
        assert file.read() == before
    assert cli("out.bin", "in.npz", "--force").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["missing.pth", "out.bin"], 1, "missing.pth"),
        (["in.npz", "no/such/out.bin"], 1, "no such folder"),
        (["in.npz", "out/"], 1, "names a folder"),
        (["in.npz", ".", "--force"], 1, "Error"),
        (["verify", "in.npz"], 1, "not a llama-convert file"),
        (["in.npz"], 2, "OUT"),
        (["in.npz", "out.bin", "--dtype", "q9"], 2, "q8_0"),
        (["in.npz", "out.bin", "--tensor-type", "w"], 2, "GLOB=T"),
    ],
)
def test_failures_exit_with_a_message(cli, arguments, code, words):
    result = cli(*arguments)
    assert (result.exit_code, words in result.stderr) == (code, True)
    assert os.listdir() == ["in.npz"]


def test_inspect(cli):
    cli("in.npz", "out.bin", "--dtype", "q8_0", "--layout", "ssse3")
    report = json.loads(cli("inspect", "out.bin", "--json").stdout)
    assert (report["dtype"], report["layout"], report["isa"]) == ("q8_0", "ssse3", native.isa())
    tensors = {tensor["name"]: tensor for tensor in report["tensors"]}
    assert (tensors["w"]["shape"], tensors["w"]["size"]) == ([16, 64], 16 * 2 * 34)
    with open("out.bin", "rb") as file:
        assert file.read()[tensors["norm"]["offset"] :][:24] == np.ones(3).tobytes()
    assert 0 < report["padding"] < 3 * 64
    text = cli("inspect", "out.bin").stdout
    assert all(word in text for word in ("q8_0", "ssse3", "16x64", "padding", "extents"))
    assert json.loads(cli("inspect", "in.npz", "--json").stdout)["tensors"][0]["dtype"] == "f32"


def test_verify(cli):
    cli("in.npz", "out.bin")
    assert cli("verify", "out.bin").exit_code == 0
    flip_byte("out.bin", 2000)
    result = cli("verify", "out.bin")
    assert (result.exit_code, "out.bin: tensor 'w' is damaged" in result.stderr) == (1, True)


def test_diff_finds_no_difference_across_formats_and_layouts(cli):
    cli("in.npz", "out.bin")
    cli("in.npz", "a.bin", "--dtype", "q4_0")
    cli("in.npz", "b.bin", "--dtype", "q4_0", "--layout", "avx512")
    for pair in (("in.npz", "out.bin"), ("a.bin", "b.bin")):
        result = cli("diff", *pair)
        assert (result.exit_code, result.stdout) == (0, "2 tensors identical\n")


def test_diff_lists_every_kind_of_difference_worst_first(cli):
    a = {"gone": [1.0], "shape": [1, 2], "small": [3.0, 4.0], "big": [3.0, 4.0], "type": [1.0]}
    b = {
        "new": [1.0],
        "shape": [[1, 2]],
        "small": [3.0, 4.5],
        "big": [0.0, 4.0],
        "type": np.float16([1]),
    }
    save(a | {"nan": [np.nan, 1], "lost": [1.0], "same": [np.nan]}, "a.bin")
    save(b | {"nan": [np.nan, 1.25], "lost": [np.nan], "same": [np.nan]}, "b.bin")
    result = cli("diff", "a.bin", "b.bin")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert lines[0].endswith("a.bin: gone") and lines[1].endswith("b.bin: new")
    assert lines[2:] == [
        "shape of shape (i64): 2 -> 1x2",
        "tensor dtype relative error largest error",
        "lost f64 inf inf",
        "big f64 0.6 3",
        "nan f64 0.25 0.25",
        "small f64 0.1 0.5",
        "type f64 -> f16 0 0",
        "1 tensor identical; 8 missing or different",
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "evil.bin"],
        ["inspect", "evil.bin", "--json"],
        ["diff", "evil.bin", "in.npz"],
        ["evil.bin", "out.bin", "--dry-run"],
        ["evil.bin", "out.bin", "--dtype", "q8_0"],
        ["evil.bin", "out.bin", "--dtype", "f16"],
    ],
    ids=" ".join,
)
def test_names_never_send_control_codes(cli, arguments):
    name = "evil\x1b]0;title\x07\x9b\r\u202e"
    save({name: np.float32([1e9])}, "evil.bin", metadata={name: name}, assets={name: b""})
    output = cli(*arguments).output
    assert "title" in output and output.replace("\n", "").isprintable()


def test_names_survive_a_narrow_console():
    save({"\u91cd\u307f": WEIGHT}, "wide.bin")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output([*COMMAND, "inspect", "wide.bin"], env=environment)
    assert rb"\u91cd\u307f" in output


def test_version_and_help(cli):
    assert importlib.metadata.version("llama-convert") in cli("--version").stdout
    assert all(word in cli("--help").stdout for word in ("Examples", "--dtype", "inspect"))


@pytest.mark.parametrize(
    ("words", "suggestion"), [("ins", "inspect"), ("in.npz out.bin --dtype q8", "q8_0")]
)
def test_shell_completion(words, suggestion):
    request = {"COMP_WORDS": f"llama-convert {words}", "COMP_CWORD": str(len(words.split()))}
    environment = os.environ | request | {"_LLAMA_CONVERT_COMPLETE": "bash_complete"}
    assert f"plain,{suggestion}" in subprocess.check_output(COMMAND, env=environment, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_appears_on_a_terminal():
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run([*COMMAND, "in.npz", "out.bin"], stderr=theirs, check=True)
    assert b"converting" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("FP16", "f16"), ("float32", "f32"), ("torch.bfloat16", "bf16"), ("Q8_0", "q8_0")],
)
def test_types_are_taken_as_users_spell_them(cli, spelling, dtype):
    for flags in (["--dtype", spelling], ["--tensor-type", f"w={spelling}"]):
        assert (
            json.loads(cli("in.npz", "out.bin", "--json", *flags).stdout)["tensors"]["w"][0]
            == dtype
        )


def test_a_mistyped_command_gets_the_nearest(cli):
    result = cli("inpsect", "in.npz")
    assert (result.exit_code, "Did you mean 'inspect'" in result.stderr) == (2, True)


@pytest.mark.parametrize("name", ["out.pth", "out.ONNX", "pytorch_model.bin", "out.safetensor"])
def test_another_formats_name_is_refused(cli, name):
    assert "named as a format that is not written" in cli("in.npz", name, "--quiet").stderr
    assert not os.path.exists(name)
    assert not cli("in.npz", name, "--quiet", "--to", "llama-convert").stderr


@pytest.mark.parametrize("name", ["../../x", "/x", "C:x", "a\\..\\..\\x"])
def test_no_member_of_an_npz_leads_outside(cli, name):
    save({name: WEIGHT}, "in.bin")
    assert (cli("in.bin", "out.npz").exit_code, os.path.exists("out.npz")) == (1, False)


def test_advice_can_be_pasted_into_a_shell(cli):
    save({"it's [1] $x": np.float32([1e9])}, "in.bin")
    advice = cli("in.bin", "out.bin", "--dtype", "f16").stderr.partition("; add ")[2]
    assert cli("in.bin", "out.bin", "--dtype", "f16", *shlex.split(advice)).exit_code == 0
