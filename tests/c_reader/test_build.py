"""The header compiles cleanly wherever it may be embedded, and the example works."""

import subprocess

import pytest

from support import golden
from support.defects import DEFECTS
from support.spec_reader import SpecFile

C99, CPP = ["-std=c99"], ["-x", "c++", "-std=c++11"]
COMPILERS = {"gcc": C99, "clang": C99, "g++": CPP, "clang++": CPP, "x86_64-w64-mingw32-gcc": C99}


@pytest.mark.parametrize("compiler", COMPILERS)
def test_it_compiles_without_a_warning(compiler, build):
    program, errors = build("example.c", *COMPILERS[compiler], "-O2", "-c", compiler=compiler)
    assert program, errors


def test_the_other_tests_run_under_sanitizers(sanitized):
    if not sanitized:
        pytest.skip("ASan and UBSan are not available, so the C reader runs without them")
    assert b"__asan_init" in sanitized.read_bytes()


def test_the_example(build, tmp_path):
    program, errors = build("example.c", *C99)
    assert program, errors

    def run(data, name):
        (tmp_path / "model.bin").write_bytes(data)
        command = [program, "model.bin", name]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    data = golden.read("packed-avx2")
    offset = SpecFile(data).tensors["q4_0"].record.offset
    line = f"q4_0 (20, 96), layout avx2, tiling (8, 4), 1728 bytes at {offset}\n"
    assert run(data, "q4_0") == (0, line)
    for name in "q4", "config.json", "metadata":
        assert run(data, name) == (1, f"{name}: no such tensor\n")
    assert run(data[:-1], "q4_0") == (1, "model.bin: the file is cut short\n")
    assert "upgrade llama-convert" in run(DEFECTS["newer version"].tobytes(), "f32")[1]
