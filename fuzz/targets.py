"""What is fuzzed: each target changes files in a folder and then uses that folder."""

import io
import zipfile
from collections.abc import Callable
from typing import NamedTuple

from llama_convert.format.gguf import TENSOR_TYPES
from support.editing import resign
from support.gguf_bytes import gguf_bytes
from support.source_files import zip_members

HEADER_BYTES = 256
STORAGE = bytes(range(256))  # the data of each storage of a fuzzed pickle
STORAGES = 8
NEXT_FILE = b"<next file>"  # separates the contents of a target's files
TEMPLATE = "template"  # a sound file that the seeds leave in the folder, to be partly replaced
BLOCK_TYPES = [code for code, dtype in TENSOR_TYPES.items() if dtype.has_blocks]
BLOCKS_SHAPE = (3, 256)
ZERO_3_OPTIMIZER = "run/global_step1/zero_pp_rank_0_mp_rank_00_optim_states.pt"
ZERO_2_MODEL = "run/global_step1/mp_rank_00_model_states.pt"


def signed(data):
    """Mend the checksums, which would otherwise stop every change at the door."""
    return resign(data) if len(data) >= HEADER_BYTES else data


def _zipped(members):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, content in members.items():
            writer.writestr(name, content)
    return archive.getvalue()


def in_checkpoint(pickle):
    storages = {f"model/data/{key}": STORAGE for key in range(STORAGES)}
    return _zipped({"model/data.pkl": pickle} | storages)


def in_template(pickle):
    members = zip_members(TEMPLATE)
    return _zipped({n: pickle if n.endswith("data.pkl") else members[n] for n in members})


def as_blocks(data):
    """Make a GGUF matrix: the first byte chooses its type, and the rest are its blocks."""
    code = BLOCK_TYPES[sum(data[:1]) % len(BLOCK_TYPES)]
    dtype, (rows, columns) = TENSOR_TYPES[code], BLOCKS_SHAPE
    size = rows * columns // dtype.block_elements * dtype.block_bytes
    return gguf_bytes([("w.weight", code, BLOCKS_SHAPE, data[1 : 1 + size].ljust(size, b"\0"))])


def before_weights(header):
    return header + bytes(1 << 19)  # enough for the tensors of the seed's Llama


class Target(NamedTuple):
    files: tuple[str, ...]
    source: str | None = None  # what is converted, if not the first file
    outputs: tuple[str, ...] = ("out.bin",)  # one with no suffix is a folder
    wrap: Callable[[bytes], bytes] = bytes
    options: tuple[dict, ...] = ({},)  # for `convert`; each input gets one of them
    multiplies: bool = False  # whether the output is also loaded and used


EXPORTS = ("out.bin", "out.safetensors", "out.npz")
GGUF = ("out.gguf",)
TARGETS = {
    "container": Target(("in.bin",), outputs=EXPORTS, wrap=signed),
    "pickle": Target(("in.pth",), wrap=in_checkpoint),
    "archive": Target(("in.zip",)),  # PyTorch's and numpy's
    "torch-legacy": Target(("in.pth",)),
    "dcp": Target(("run/.metadata", "run/__0_0.distcp"), "run"),
    "zero-optimizer": Target((ZERO_3_OPTIMIZER,), "run", wrap=in_template),
    "zero-model": Target((ZERO_2_MODEL,), "run", wrap=in_template),
    "safetensors": Target(("in.safetensors",), outputs=EXPORTS),
    "npy": Target(("in.npy",), outputs=EXPORTS),
    "gguf": Target(("in.gguf",), outputs=("out.bin", "out.gguf")),
    "gguf-blocks": Target(
        ("in.gguf",),
        wrap=as_blocks,
        options=({}, {"dtype": "f32"}, {"dtype": "q4_K"}),
        multiplies=True,
    ),
    "gguf-model": Target(("in.gguf",), outputs=("out",), wrap=before_weights),
    "ggml": Target(("in.ggml",)),
    "marian": Target(("in.bin",), outputs=("out.bin", "out.npz")),
    "shard-index": Target(("model/model.safetensors.index.json",), "model"),
    "modules": Target(("model/modules.json", "model/net.py"), "model", ("out",)),
    "config": Target(("model/config.json",), "model", GGUF),
    "families": Target(("settings.json",)),  # a config and GGUF's keys, without any tensors
    "tower": Target(("model/config.json",), "model", GGUF),
    "params": Target(("model/params.json",), "model", GGUF),
    "tokenizer-model": Target(("model/tokenizer.model",), "model", GGUF),
    "tokenizer-json": Target(("model/tokenizer.json",), "model", GGUF),
    "adapter": Target(
        ("lora/adapter_config.json", "lora/adapter_model.safetensors"),
        "model",
        options=({"adapters": ["lora"]},),
    ),
    "prequantized": Target(
        ("model/config.json", "model/model.safetensors"),
        "model",
        options=({"dtype": "f32"}, {"dtype": "q4_0"}),
    ),
    "imatrix": Target(("imatrix",), "model", options=({"dtype": "q4_0", "imatrix": "imatrix"},)),
}
