"""What is fuzzed: each target changes one file in a folder and then uses that folder."""

import io
import zipfile
from collections.abc import Callable
from typing import NamedTuple

from support.editing import resign

HEADER_BYTES = 256
STORAGE = bytes(range(256))  # the data of each storage of a fuzzed pickle
STORAGES = 8


def signed(data):
    """Mend the checksums, which would otherwise stop every change at the door."""
    return resign(data) if len(data) >= HEADER_BYTES else data


def in_checkpoint(pickle):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("model/data.pkl", pickle)
        for key in range(STORAGES):
            writer.writestr(f"model/data/{key}", STORAGE)
    return archive.getvalue()


class Target(NamedTuple):
    file: str
    source: str | None = None  # what is converted, if not `file` itself
    outputs: tuple[str, ...] = ("out.bin",)
    wrap: Callable[[bytes], bytes] = bytes


EXPORTS = ("out.bin", "out.safetensors", "out.npz")
TARGETS = {
    "container": Target("in.bin", outputs=EXPORTS, wrap=signed),
    "pickle": Target("in.pth", wrap=in_checkpoint),
    "archive": Target("in.zip"),  # PyTorch's and numpy's
    "torch-legacy": Target("in.pth"),
    "safetensors": Target("in.safetensors", outputs=EXPORTS),
    "npy": Target("in.npy", outputs=EXPORTS),
    "gguf": Target("in.gguf", outputs=("out.bin", "out.gguf")),
    "ggml": Target("in.ggml"),
    "marian": Target("in.bin", outputs=("out.bin", "out.npz")),
    "shard-index": Target("model/model.safetensors.index.json", "model"),
    "config": Target("model/config.json", "model", ("out.gguf",)),
    "params": Target("model/params.json", "model", ("out.gguf",)),
    "tokenizer-model": Target("model/tokenizer.model", "model", ("out.gguf",)),
    "tokenizer-json": Target("model/tokenizer.json", "model", ("out.gguf",)),
}
