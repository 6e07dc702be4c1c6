"""Starting points. Each function fills a target's folder and yields contents for its files."""

import argparse
import io
import json
import shutil
import struct
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import torch.distributed.checkpoint
from safetensors.numpy import save as safetensors_bytes
from safetensors.numpy import save_file

from llama_convert.convert import convert
from llama_convert.format import save
from llama_convert.format.gguf import read_header
from llama_convert.format.inputs import InputFile
from llama_convert.models.config import config_json, spec_from_config
from llama_convert.models.gguf_metadata import gguf_metadata
from support import gguf_llamas as llamas
from support.gguf_bytes import ARRAY, STRING, U32, ggml_bytes, gguf_bytes, plain
from support.source_files import npy_bytes, zip_members
from support.tiny_models import FAMILY_ROWS, UNRUN_ROWS, WRAPPED_ROWS, tiny_multimodal
from support.zero_files import save_zero

from .targets import BLOCK_TYPES, NEXT_FILE, STORAGE, TEMPLATE, ZERO_2_MODEL, ZERO_3_OPTIMIZER

MATRIX = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
ARRAYS = {"w": MATRIX, "tied": MATRIX, "ids": np.arange(3), "empty": np.zeros((0, 2), bool)}
GGML_Q4_0 = 2


def _converted(folder, tensors, name, assets=None, **options):
    save(tensors, folder / "seed", metadata={"a": "b"}, assets=assets)
    convert(folder / "seed", folder / name, force=True, **options)
    return (folder / name).read_bytes()


def _with_weights(settings, tensors):
    return json.dumps(settings).encode() + NEXT_FILE + safetensors_bytes(tensors)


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
    for dtype in ("q5_1", "q2_K", "q4_K", "q6_K", "iq4_xs"):
        yield _converted(folder, {"w": np.tile(MATRIX, 8)}, "seed.bin", dtype=dtype)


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


def dcp(folder):
    model = {"a.weight": torch.ones(4, 2), "b": torch.arange(2)}
    for state in (model, {"model": model, "optimizer": {"state": [torch.ones(1)]}, "step": 1}):
        torch.distributed.checkpoint.save(state, checkpoint_id=folder / "run", no_dist=True)
        files = (folder / "run" / name for name in (".metadata", "__0_0.distcp"))
        yield NEXT_FILE.join(map(Path.read_bytes, files))


def _zero_pickle(folder, stage, file):
    save_zero(folder / "run", stage, 2)
    members = zip_members(shutil.copy(folder / file, folder / TEMPLATE))
    return [content for name, content in members.items() if name.endswith("data.pkl")]


def zero_optimizer(folder):
    return _zero_pickle(folder, 3, ZERO_3_OPTIMIZER)


def zero_model(folder):
    return _zero_pickle(folder, 2, ZERO_2_MODEL)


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


def gguf_blocks(folder):
    for number in range(len(BLOCK_TYPES)):
        yield bytes([number]) + bytes(range(60)) * 15  # as f16, these are small and finite


def gguf_model(folder):
    byte_level = {"tokenizer.json": llamas.byte_level_tokenizer("smollm").to_str().encode()}
    for name, files in (("pieces", None), ("bytes", byte_level)):
        convert(llamas.hugging_face_folder(folder / name, files=files), folder / f"{name}.gguf")
        header = read_header(InputFile.at(folder / f"{name}.gguf"))
        yield header.file.path.read_bytes()[: header.data_start]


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


def modules(folder):
    files = {"1_Pooling/config.json": {}, "layers/linear.py": b""}
    llamas.hugging_face_folder(folder / "model", {"w": MATRIX}, files)
    stages = [{"path": "", "type": "net.Net"}, {"path": "1_Pooling", "type": "models.Pooling"}]
    yield json.dumps(stages).encode() + NEXT_FILE + b"from .layers import (linear,\n x)\nimport os"


def config(folder):
    llamas.hugging_face_folder(folder / "model")
    for scaling in (None, llamas.LLAMA3_ROPE, {"type": "yarn", "factor": 2.0}):
        yield json.dumps(llamas.CONFIG | {"rope_scaling": scaling, "rope_theta": 1e4}).encode()


def families(folder):
    for model_type, (_, settings, *_) in (FAMILY_ROWS | WRAPPED_ROWS | UNRUN_ROWS).items():
        spec = spec_from_config({"model_type": model_type} | settings | {"ple_layer_ids": []})
        yield json.dumps(config_json(spec.config)).encode()
        yield json.dumps(gguf_metadata(spec)[0]).encode()


def tower(folder):
    yield (tiny_multimodal(folder / "model", "qwen3_vl_text") / "config.json").read_bytes()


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


def _small_model(folder):
    names = ("model.embed_tokens", "model.layers.0.self_attn.q_proj", "lm_head")
    weights = {f"{name}.weight": MATRIX for name in names}
    llamas.hugging_face_folder(folder / "model", weights, {})


def adapter(folder):
    _small_model(folder)
    (folder / "lora").mkdir()
    query, a, b = "base_model.model.model.layers.0.self_attn.q_proj", MATRIX, np.eye(2, dtype="f4")
    factors = {f"{query}.lora_A.weight": a, f"{query}.lora_B.weight": b}
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "fan_in_fan_out": False}
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {".*0.*": 1}, "use_rslora": True}
    yield _with_weights(settings | patterns, factors)
    more = {f"{query}.lora_magnitude_vector": b[0], "base_model.model.lm_head.weight": MATRIX}
    options = {"use_dora": True, "modules_to_save": ["lm_head"]}
    yield _with_weights(settings | options, factors | more)


def prequantized(folder):
    def seed(method, parts, **settings):
        tensors = {f"model.layers.0.mlp.up_proj.{name}": part for name, part in parts.items()}
        stated = {"quantization_config": {"quant_method": method} | settings}
        return _with_weights({"model_type": "llama"} | stated, tensors)

    def words(*shape):
        return np.full(shape, 0x77777777, "i4")

    (folder / "model").mkdir()
    scales = np.ones((1, 8), "f2")  # 8 outputs, and one group of 32 inputs
    grouped = {"scales": scales, "qzeros": words(1, 1)}
    gptq = grouped | {"qweight": words(4, 8), "g_idx": np.zeros(32, "i4")}
    yield seed("gptq", gptq, bits=4, group_size=32, desc_act=True, checkpoint_format="gptq")
    yield seed("awq", grouped | {"qweight": words(32, 1)}, bits=4, group_size=32, version="gemm")
    fp8 = {"weight": MATRIX.astype(ml_dtypes.float8_e4m3fn), "weight_scale_inv": scales[:, :2]}
    yield seed("fp8", fp8, weight_block_size=[2, 16])
    packed = {"weight_packed": words(8, 4), "weight_scale": scales.T.copy()}
    groups = {"a": {"weights": {"num_bits": 4, "group_size": 32, "symmetric": True}}}
    packed["weight_shape"] = np.array([8, 32])
    yield seed("compressed-tensors", packed, format="pack-quantized", config_groups=groups)
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [2, 32]}).encode()
    nf4 = {"weight": np.arange(32, dtype="u1"), "weight.absmax": np.ones(1, "f4")}
    nf4["weight.quant_map"] = MATRIX[0, :16]
    nf4["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(state, "u1")
    yield seed("bitsandbytes", nf4, load_in_4bit=True)
    yield seed("bitsandbytes", {"weight": np.ones((2, 32), "i1"), "SCB": np.ones(2, "f4")})
    blocks, exponents = np.ones((2, 2, 1, 16), "u1"), np.full((2, 2, 1), 127, "u1")
    yield seed("mxfp4", {"experts_blocks": blocks, "experts_scales": exponents})


def imatrix(folder):
    _small_model(folder)
    name, sums = "blk.0.attn_q.weight", MATRIX[:1] ** 2
    yield gguf_bytes([plain(f"{name}.in_sum2", sums), plain(f"{name}.counts", sums[:, :1])])
    yield struct.pack(f"<2i{len(name)}s2i", 1, len(name), name.encode(), 1, 32) + sums.tobytes()


def write_seeds(name: str, folder: Path, corpus: Path):
    for number, content in enumerate(globals()[name.replace("-", "_")](folder)):
        (corpus / f"seed-{number}").write_bytes(content)
