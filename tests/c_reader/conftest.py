import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from xxhash import xxh3_128_digest

HERE = Path(__file__).resolve().parent
C_FOLDER = HERE.parents[1] / "c"
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Wshadow", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Return a function that compiles c/example.c or report.c, or skips without the compiler."""

    def run(source, *flags, compiler=None):
        compiler = compiler or next(filter(shutil.which, ["cc", "gcc", "clang"]), "cc")
        if not shutil.which(compiler):
            pytest.skip(f"there is no {compiler}")
        program = tmp_path_factory.mktemp("c") / "program.exe"
        path = (C_FOLDER if source == "example.c" else HERE) / source
        command = [compiler, *STRICT, *flags, f"-I{C_FOLDER}", path, "-o", program]
        result = subprocess.run(command, capture_output=True, text=True)
        return (program if result.returncode == 0 else None), result.stderr

    return run


@pytest.fixture(scope="session")
def sanitized(build):
    """report.c with ASan and UBSan, or None where they do not link or start."""
    program, _ = build("report.c", "-std=c99", "-O1", "-g", *SANITIZERS)
    starts = program and subprocess.run([program], input=b"", capture_output=True).returncode == 0
    return program if starts else None


@pytest.fixture(scope="session")
def statuses():
    """The names of lcv_status, by value."""
    header = (C_FOLDER / "llama_convert.h").read_text()
    body = re.search(r"typedef enum \{(.*?)\} lcv_status;", header, re.DOTALL)[1]
    names, value = {}, -1
    for name, given in re.findall(r"^ +LCV_(\w+)(?: = (\d+))?", body, re.MULTILINE):
        value = int(given) if given else value + 1
        names[value] = name
    return names


@pytest.fixture(scope="session")
def report_program(build, sanitized):
    program, errors = (sanitized, "") if sanitized else build("report.c", "-std=c99", "-O1")
    assert program, errors
    return program


@pytest.fixture
def c_reader(report_program, statuses):
    """Return a function from a file's bytes to report.c's findings, with statuses by name."""
    # The reader allocates nothing, and looking for leaks fails under a debugger or an emulator.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([report_program], env=environment, **pipes) as process:

        def exchange(message):
            process.stdin.write(message)
            process.stdin.flush()
            return process.stdout.readline()

        def read(data):
            line = exchange(b"%d\n" % len(data) + data)
            while line.startswith(b"digest "):
                line = exchange(xxh3_128_digest(process.stdout.read(int(line.split()[1]))))
            assert line.endswith(b"}\n"), "the C reader died; see its standard error"
            found = json.loads(line)
            return found | {
                k: statuses[found[k]] for k in ("on_disk", "without_digests", "verified")
            }

        yield read
    assert process.returncode == 0
