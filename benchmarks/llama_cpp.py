"""llama.cpp as the peer: a source folder, named by LLAMA_CPP_DIR, that was built for this CPU.

Packaged builds are made for old CPUs, so one that is merely on PATH is never used.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

from llama_convert import native

from .harness import WORK

THREADS = native.usable_cores()


def is_available(rows):
    """Whether the peer is there. If it is not, say which `rows` are skipped."""
    if "LLAMA_CPP_DIR" not in os.environ:
        print(f"skipped {rows}: set LLAMA_CPP_DIR to a native build of llama.cpp", file=sys.stderr)
    return "LLAMA_CPP_DIR" in os.environ


def program(name):
    return Path(os.environ["LLAMA_CPP_DIR"], "build", "bin", name)


@functools.cache
def hub_folder(name):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["onnx/*"]))


def smollm2(size):
    """Return the folder of the SmolLM2 of "135M", "360M" or "1.7B" parameters."""
    return hub_folder(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


def convert_command(folder, output, outtype="bf16"):
    script = Path(os.environ["LLAMA_CPP_DIR"], "convert_hf_to_gguf.py")
    return [sys.executable, script, folder, "--outfile", output, "--outtype", outtype]


def quantize_command(source, output, mix, *options):
    return [program("llama-quantize"), *options, source, output, mix, str(THREADS)]


def peer_gguf(size, mix="bf16"):
    """Return a SmolLM2 as llama.cpp's own tools write it, making it on first use."""
    path = WORK / f"SmolLM2-{size}-{mix}.gguf"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        if mix == "bf16":
            command = convert_command(smollm2(size), partial)
        else:
            command = quantize_command(peer_gguf(size), partial, mix)
        subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path
