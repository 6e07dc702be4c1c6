"""Starting points. Each function fills a target's folder and yields contents for its file."""

import argparse
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

from llama_convert.convert import convert
from llama_convert.format import save
from support import gguf_llamas as llamas
from support.gguf_bytes import ARRAY, STRING, U32, ggml_bytes, gguf_bytes, plain
from support.source_files import npy_bytes

from .targets import STORAGE

MATRIX = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
ARRAYS = {"w": MATRIX, "tied": MATRIX, "ids": np.arange(3), "empty": np.zeros((0, 2), bool)}
GGML_Q4_0 = 2


def _converted(folder, tensors, name, assets=None, **options):
    save(tensors, folder / "seed", metadata={"a": "b"}, assets=assets)
    convert(folder / "seed", folder / name, force=True, **options)
    return (folder / name).read_bytes()


def _checkpoints(**options):
    def storage():
        return torch.arange(len(STORAGE) // 4, dtype=torch.float32)

    module = torch.nn.Linear(8, 8, bias=False)
    views = {"a.w": storage().view(8, 8).T, "b": storage()[3:9], "c": storage().view(torch.uint16)}
    training = {"model": module.state_dict(), "args": argparse.Namespace(a=1), "np": np.ones(2)}
    for protocol, value in ((2, views), (2, training), (4, module), (5, [views, {"x": views}])):
        buffer = io.BytesIO()
        torch.save(value, buffer, pickle_protocol=protocol, **options)
        yield buffer.getvalue()


def container(folder):
    experts = {f"l.0.experts.{n}.w": MATRIX + n for n in range(2)}
    yield _converted(folder, ARRAYS, "seed.bin", {"a.txt": b"text"})
    yield _converted(folder, ARRAYS, "seed.bin", dtype="q8_0", layout="avx2")
    yield _converted(folder, ARRAYS, "seed.bin", dtype="intgemm8shifted", layout="ssse3")
    yield _converted(folder, experts, "seed.bin", dtype="q4_0")
    yield _converted(folder, {"l.0.experts.w": MATRIX.reshape(1, 2, 32)}, "seed.bin")


def pickle(folder):
    for checkpoint in _checkpoints():
        yield zipfile.ZipFile(io.BytesIO(checkpoint)).read("archive/data.pkl")


def archive(folder):
    yield next(_checkpoints())
    yield _converted(folder, ARRAYS, "seed.npz")
    np.savez_compressed(folder / "compressed.npz", **ARRAYS)
    yield (folder / "compressed.npz").read_bytes()


def torch_legacy(folder):
    yield from _checkpoints(_use_new_zipfile_serialization=False)


def safetensors(folder):
    yield _converted(folder, ARRAYS, "seed.safetensors")
    yield _converted(folder, {"w": MATRIX}, "seed.safetensors", dtype="bf16")


def npy(folder):
    yield from map(npy_bytes, (MATRIX, MATRIX.T, MATRIX.astype(">c8"), np.array(["text"])))


def gguf(folder):
    tensors = [plain("w", MATRIX), ("q", GGML_Q4_0, (2, 32), bytes(range(36)))]
    fields = [("general.architecture", STRING, "toy"), ("general.alignment", U32, 32)]
    fields.append(("nested", ARRAY, (ARRAY, [(STRING, ["a", "b"]), (U32, [1])])))
    for options in ({}, {"version": 1}, {"order": ">"}):
        yield gguf_bytes(tensors, fields, **options)


def ggml(folder):
    yield ggml_bytes("ggml", None, [plain("w", MATRIX)])
    yield ggml_bytes("ggmf", 1, [("q", GGML_Q4_0, (2, 32), bytes(range(40)))])
    yield ggml_bytes("ggjt", 3, [plain("w", MATRIX), ("q", GGML_Q4_0, (2, 32), bytes(range(36)))])


def marian(folder):
    config = np.frombuffer(b"type: transformer\n\0", np.int8)
    weights = {"Wemb": MATRIX, "l1_W": np.ones((64, 8), "f4"), "special:model.yml": config}
    np.savez(folder / "marian.npz", **weights)
    for options in (
        {"to": "marian"},
        {"to": "marian", "dtype": "intgemm16", "layout": "avx2"},
        {"to": "bergamot", "dtype": "intgemm8"},
    ):
        convert(folder / "marian.npz", folder / "seed.bin", force=True, **options)
        yield (folder / "seed.bin").read_bytes()


def shard_index(folder):
    (folder / "model").mkdir()
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    for name, shard in shards.items():
        save_file({name: MATRIX}, folder / "model" / shard)
    yield json.dumps({"metadata": {"total_size": 2 * MATRIX.nbytes}, "weight_map": shards}).encode()


def config(folder):
    llamas.hugging_face_folder(folder / "model")
    for scaling in (None, llamas.LLAMA3_ROPE, {"type": "yarn", "factor": 2.0}):
        yield json.dumps(llamas.CONFIG | {"rope_scaling": scaling, "rope_theta": 1e4}).encode()


def params(folder):
    options = {"rope_theta": 5e5, "use_scaled_rope": False, "multiple_of": 32}
    model = folder / "model"
    llamas.meta_folder(model, llamas.meta_weights(), llamas.sentencepiece_model(), **options)
    yield (model / "params.json").read_bytes()


def tokenizer_model(folder):
    llamas.hugging_face_folder(folder / "model")
    yield llamas.sentencepiece_model()
    yield llamas.ranks_file(llamas.tiktoken_ranks())


def tokenizer_json(folder):
    llamas.hugging_face_folder(folder / "model", files={})
    for name in ("llama-bpe", "smollm"):
        yield llamas.byte_level_tokenizer(name).to_str().encode()


def write_seeds(name: str, folder: Path, corpus: Path):
    for number, content in enumerate(globals()[name.replace("-", "_")](folder)):
        (corpus / f"seed-{number}").write_bytes(content)
