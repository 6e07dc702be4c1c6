"""An output's bytes depend neither on what a program has imported nor on Python's hashing."""

import os
import subprocess
import sys

from support.tiny_models import tiny_family

PROGRAM = """
import sys
{imports}
from llama_convert.convert import convert
for number, folder in enumerate(sys.argv[2:]):
    for suffix in ("gguf", "bin"):
        convert(folder, f"{{sys.argv[1]}}/{{number}}.{{suffix}}", dtype="q8_0")
"""
IMPORTS = ("", "import llama_convert.models.ops.feed_forward, llama_convert.runtime")


def test_two_programs_write_the_same_bytes(tmp_path):
    models = [tiny_family(tmp_path / name, name) for name in ("llama", "deepseek_v3", "qwen3_next")]
    written = []
    for seed, imports in enumerate(IMPORTS):
        (folder := tmp_path / str(seed)).mkdir()
        command = [sys.executable, "-c", PROGRAM.format(imports=imports), folder, *models]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONHASHSEED": str(seed)})
        written.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert len(written[0]) == 2 * len(models)
    assert [name for name in written[0] if written[0][name] != written[1][name]] == []
