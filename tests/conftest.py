import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from llama_convert import native

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def cache_of_shared_fixtures(tmp_path_factory):
    """Writing a model leaves a record in the cache, also from a fixture that outlives a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_CONVERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Keep every test away from the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LLAMA_CONVERT_CACHE", str(folder))
    return folder


@pytest.fixture(params=native.ISAS)
def isa(request):
    """Run the test on each instruction set."""
    if request.param not in native.supported_isas():
        pytest.skip(f"this CPU lacks {request.param}")
    with native.using_isa(request.param):
        yield request.param


@pytest.fixture(scope="session")
def shared():
    """The maintainers' sample files, which lie beside the checkout and are not part of it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("the sample files in ../shared are absent")
    return folder


@pytest.fixture(scope="session")
def hub_model():
    """Return a function from a model's name on Hugging Face to its downloaded folder."""

    @functools.cache
    def download(name):
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors"]
        try:
            return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="onnx/*"))
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")

    return download


@pytest.fixture
def cli():
    """Return a function that runs the command in this process and returns click's result."""
    from click.testing import CliRunner

    from llama_convert.convert.cli import main

    def run(*arguments):
        return CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)

    return run


@pytest.fixture(scope="session")
def llama_cpp():
    """Return a function from the name of one of llama.cpp's programs to its path.

    They are looked for in LLAMA_CPP_ORACLE/bin, which `.ci/run` fills, and then on PATH.
    """

    def find(program):
        prefix = os.environ.get("LLAMA_CPP_ORACLE")
        found = shutil.which(program, path=prefix and str(Path(prefix, "bin")))
        if not found:
            assert not prefix, f"LLAMA_CPP_ORACLE has no bin/{program}"
            pytest.skip(f"llama.cpp's {program} is not on PATH, and LLAMA_CPP_ORACLE is not set")
        return found

    return find


@pytest.fixture(scope="session")
def llama_cpp_source():
    """llama.cpp's source folder, which need not be built. `.ci/run` sets LLAMA_CPP_DIR."""
    if not os.environ.get("LLAMA_CPP_DIR"):
        pytest.skip("LLAMA_CPP_DIR does not name llama.cpp's source")
    return Path(os.environ["LLAMA_CPP_DIR"]).resolve()


@pytest.fixture(scope="session")
def llama_cpp_convert(llama_cpp_source, tmp_path_factory):
    """Return a function from a model's folder to the f32 GGUF that llama.cpp's converter writes.

    Further arguments go to the converter. A model that it refuses fails only its own test.
    """
    log = tmp_path_factory.mktemp("converter") / "log"
    command = [sys.executable, Path(__file__).parent / "support" / "peer_converter.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def convert(folder, *options):
        path, start = folder.with_name(f"{folder.name}-peer.gguf"), log.stat().st_size
        arguments = [folder, "--outfile", path, "--outtype", "f32", *options]
        print(json.dumps(list(map(str, arguments))), file=process.stdin, flush=True)
        answer = process.stdout.readline()
        if failure := json.loads(answer) if answer else "the converter's process ended":
            pytest.fail(f"{log.read_bytes()[start:][-2000:].decode(errors='replace')}\n{failure}")
        return path

    with (
        log.open("wb") as errors,
        subprocess.Popen(command, cwd=llama_cpp_source, stderr=errors, **pipes) as process,
    ):
        assert process.stdout.readline() == "ready\n", log.read_text(errors="replace")[-2000:]
        yield convert
        process.kill()  # a forked child of another test may hold its input open
