"""Marian's .bin files, written and parsed without the converter's code."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llama_convert.loader import PackedTensor, load

CONFIG = "special:model.yml"
YAML = b"type: transformer\ndim-emb: 64\n"
FLOAT32, INT8 = 0x404, 0x101
FORK = {8: 0x4101, 16: 0x4102}
UPSTREAM = {
    8: {"portable": 0x10001, "ssse3": 0x18001, "avx2": 0x11001, "avx512": 0x12001},
    16: {"portable": 0x10002, "ssse3": 0x14002, "avx2": 0x11002, "avx512": 0x12002},
}
REGISTER_BYTES = {"ssse3": 16, "avx2": 32, "avx512": 64}
SAMPLES = Path(__file__).with_name("marian_samples")  # written by marian-conv; see make.py there


class Item(NamedTuple):
    code: int
    shape: tuple
    data: bytes


def pad(data):
    return data + bytes(-len(data) % 256)


def encode(items):
    names = [name.encode() + b"\0" for name in items]
    head = struct.pack("<2Q", 1, len(items))
    for name, item in zip(names, items.values(), strict=True):
        head += struct.pack("<4Q", len(name), item.code, len(item.shape), len(item.data))
    head += b"".join(names)
    head += b"".join(struct.pack(f"<{len(i.shape)}i", *i.shape) for i in items.values())
    gap = 256 - (len(head) + 8) % 256
    return head + struct.pack("<Q", gap) + bytes(gap) + b"".join(i.data for i in items.values())


def write(path, items):
    path.write_bytes(encode(items))
    return path


def parse(path):
    with open(path, "rb") as file:
        _, count = struct.unpack("<2Q", file.read(16))
        headers = [struct.unpack("<4Q", file.read(32)) for _ in range(count)]
        names = [file.read(header[0])[:-1].decode() for header in headers]
        shapes = [struct.unpack(f"<{rank}i", file.read(4 * rank)) for _, _, rank, _ in headers]
        file.read(*struct.unpack("<Q", file.read(8)))
        return {
            name: Item(code, shape, file.read(length))
            for name, shape, (_, code, _, length) in zip(names, shapes, headers, strict=True)
        }


def floats(array):
    return Item(FLOAT32, array.shape, pad(array.astype(np.float32).tobytes()))


def config(dialect="marian"):
    data = pad(YAML + b"\0") if dialect == "marian" else YAML + b"\0"
    return Item(INT8, (len(data),), data)


def quantize(weights, bits):
    """Return the integers and the multiplier."""
    multiplier = np.float32(127) / np.abs(weights).max() if bits == 8 else np.float32(1024)
    low, high = (-127, 127) if bits == 8 else (-32768, 32767)
    return np.rint(weights * multiplier).clip(low, high).astype(f"i{bits // 8}"), multiplier


def tiled(rows, layout):
    if layout == "portable":
        return rows.tobytes()
    run = REGISTER_BYTES[layout] // rows.itemsize
    return rows.reshape(len(rows) // 8, 8, -1, run).swapaxes(1, 2).tobytes()


def packed(code, shape, integers, multiplier):
    return Item(code, shape, pad(integers + struct.pack("<f", multiplier)))


def sample_path(bits, layout="portable", model="model"):
    isa = {"portable": "", "ssse3": "ssse3" if bits == 8 else "sse2", "avx2": "avx2"}[layout]
    return SAMPLES / f"{model}-intgemm{bits}{isa}.bin"


def sample_weights(name, model="model"):
    with np.load(SAMPLES / f"{model}.npz") as arrays:
        return arrays[name]


def sample_integers(name, bits, layout="portable", model="model"):
    """Return what intgemm prepared of `sample_weights`, as (outputs, inputs), and the scale."""
    item = parse(sample_path(bits, layout, model))[name]
    inputs, outputs = item.shape
    integers = np.frombuffer(item.data, f"i{bits // 8}", inputs * outputs)
    multiplier = np.frombuffer(item.data, np.float32, 1, integers.nbytes)[0]
    return integers.reshape(outputs, inputs), multiplier


def saturating_operands():
    """Return int8 A and B whose product overflows 16-bit sums, as only intgemm's VNNI avoids."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-127, 128, shape, np.int8) for shape in [(4, 256), (256, 8)])
    a[0], b[:, 0], b[:, 1] = 127, 127, -127
    return a, b


def toy_weights(*, alphas=False):
    rng = np.random.default_rng(0)
    shapes = {
        "Wemb": (48, 64),
        "decoder_ff_logit_out_b": (1, 48),
        "decoder_l1_rnn_W": (64, 64),
        "encoder_l1_ffn_W1": (64, 128),
        "encoder_l1_ffn_W2": (128, 64),
        "encoder_l1_ffn_b1": (1, 128),
        "encoder_l1_self_Wo_ln_scale": (1, 64),
    }
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    if alphas:
        weights |= {name: np.full((1, 1), alpha, np.float32) for name, alpha in ALPHAS.items()}
    return dict(sorted(weights.items()))


MATRICES = ("decoder_l1_rnn_W", "encoder_l1_ffn_W1", "encoder_l1_ffn_W2")
ALPHAS = {
    "Wemb_QuantMultA": 15.875,
    "none_QuantMultA": 15.875,
    **{f"{name}_QuantMultA": 10.5 + number for number, name in enumerate(MATRICES)},
}


def toy_items(dialect="marian", bits=None, layout="portable", *, alphas=False):
    """The toy model as marian-conv would write it."""
    items = {}
    for name, weights in toy_weights(alphas=alphas).items():
        is_embedding = dialect == "bergamot" and "Wemb" in name
        if bits and (name in MATRICES or is_embedding):
            integers, multiplier = quantize(weights if is_embedding else weights.T, bits)
            code = FORK[bits] if dialect == "bergamot" else UPSTREAM[bits][layout]
            items[name] = packed(code, weights.shape, tiled(integers, layout), multiplier)
        else:
            items[name] = floats(weights)
    return items | {CONFIG: config(dialect)}


def values(path):
    """Return one of our files as arrays in the model's own orientation."""

    def array(tensor):
        if not isinstance(tensor, PackedTensor):
            return np.array(tensor)
        return tensor.dequantize().T if tensor.transposed else tensor.dequantize()

    with load(path, reorder="memory") as model:
        return {name: array(tensor) for name, tensor in model.items()}
