"""Real Marian and real Bergamot translate with what we write.

PYMARIAN_PYTHON and BERGAMOT_PYTHON name interpreters that have those packages; the default is
this one. bergamot has wheels only up to Python 3.10.
"""

import json
import os
import subprocess
import sys

import pytest

from llama_convert import native
from llama_convert.convert import convert
from support import marian_files as marian

pytestmark = pytest.mark.interop

SCRIPTS = {
    "pymarian": """
import sys, pymarian
print(pymarian.Translator("--config " + sys.argv[1]).translate("one two three"))
""",
    # Only the compiled engine: importing the package downloads a catalogue of models.
    "bergamot": """
import importlib.util, sys
sys.path += importlib.util.find_spec("bergamot").submodule_search_locations
import _bergamot as bergamot
service = bergamot.Service(bergamot.ServiceConfig(numWorkers=1, logLevel="off"))
text = bergamot.VectorString(["one two three"])
model = service.modelFromConfigPath(sys.argv[1])
print(service.translate(model, text, bergamot.ResponseOptions())[0].target.text)
""",
}
SETTINGS = {
    "pymarian": {"cpu-threads": 1, "quiet": True},
    "bergamot": {"max-length-break": 128, "mini-batch-words": 1024, "ssplit-mode": "sentence"},
}


@pytest.fixture
def samples(shared):
    return shared / "reference" / "samples"


@pytest.fixture
def translate(samples, tmp_path):
    def run(package, model, **more):
        variable = f"{package.upper()}_PYTHON"
        python = os.environ.get(variable, sys.executable)
        probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
        if subprocess.run([python, "-c", probe]).returncode:
            pytest.skip(f"{package} is not installed; install it, or set {variable}")
        settings = {"models": [str(model)], "vocabs": [str(samples / "vocab.spm")] * 2}
        settings |= {"beam-size": 1, "workspace": 128, **SETTINGS[package], **more}
        (tmp_path / "decoder.yml").write_text(json.dumps(settings))
        command = [python, "-c", SCRIPTS[package], tmp_path / "decoder.yml"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run


@pytest.mark.parametrize(
    "dtype, layout",
    [
        (None, "portable"),
        ("intgemm8", "portable"),
        ("intgemm16", "portable"),
        ("intgemm8", "native"),
        ("intgemm16", "native"),
    ],
)
def test_marian_runs_our_bin(tmp_path, samples, translate, dtype, layout):
    if dtype and native.native_layout() == "portable":
        pytest.skip("intgemm needs an x86 processor")
    convert(samples / "marian-f32.npz", tmp_path / "ours.bin", dtype=dtype)
    convert(tmp_path / "ours.bin", tmp_path / "model.bin", to="marian", layout=layout)
    assert translate("pymarian", tmp_path / "model.bin") == "eins zwei drei"


@pytest.mark.parametrize("name, to", [("model.npz", None), ("model.bin", "marian")])
def test_marian_runs_a_model_from_the_fork(tmp_path, samples, translate, name, to):
    convert(samples / "fork-intgemm8-alphas.bin", tmp_path / name, to=to)
    assert translate("pymarian", tmp_path / name) == "eins zwei drei"


def test_marian_runs_a_model_with_its_own_output_layer(tmp_path, samples, translate):
    items = marian.parse(samples / "marian-f32.bin")
    names = ("encoder_Wemb", "decoder_Wemb", "decoder_ff_logit_out_Wt")
    items |= dict.fromkeys(names, items.pop("Wemb"))
    config = items[marian.CONFIG]
    untied = config.data.replace(b"tied-embeddings-all: true", b"tied-embeddings-all: no  ")
    items[marian.CONFIG] = config._replace(data=untied)
    source = marian.write(tmp_path / "in.bin", items)
    convert(source, tmp_path / "model.bin", to="marian", dtype="intgemm8")
    assert translate("pymarian", tmp_path / "model.bin") == "eins zwei drei"


@pytest.mark.parametrize(
    "name, dtype, precision",
    [
        ("marian-f32.npz", "intgemm8", "int8"),
        ("marian-f32.npz", "intgemm8shifted", "int8shiftAll"),
        ("marian-f32.npz", "intgemm8shiftedAlpha", "int8shiftAlphaAll"),
        ("upstream-intgemm8avx2.bin", None, "int8shiftAlphaAll"),
    ],
)
def test_bergamot_runs_our_bin(tmp_path, samples, translate, name, dtype, precision):
    alphas = samples / "fork-intgemm8-alphas.bin" if "Alpha" in precision else None
    convert(samples / name, tmp_path / "model.bin", to="bergamot", dtype=dtype, alphas=alphas)
    settings = {"gemm-precision": precision}
    assert translate("bergamot", tmp_path / "model.bin", **settings) == "eins zwei drei"
