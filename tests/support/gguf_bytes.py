"""GGUF and legacy ggml files made by hand, in forms that the gguf package cannot write."""

import struct

import numpy as np

from llama_convert.convert import convert
from llama_convert.loader import load

U32, F32, BOOL, STRING, ARRAY, U64 = 4, 6, 7, 8, 9, 10
LETTERS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
SETTINGS = {"n_embd": 64, "n_mult": 32, "n_head": 4, "n_layer": 0, "n_rot": 16, "ftype": 1}


def gguf_bytes(tensors=(), fields=(), *, version=3, order="<", alignment=32, offsets=None):
    """A tensor is (name, type, shape, data); a field is (key, type, value).

    An array's value is (the elements' type, the elements).
    """
    size = "I" if version == 1 else "Q"

    def pack(letters, *numbers):
        return struct.pack(order + letters, *numbers)

    def value(code, content):
        if code == STRING:
            content = content.encode() if isinstance(content, str) else content
            return pack(size, len(content)) + content
        if code == ARRAY:
            inner, items = content
            return pack("I" + size, inner, len(items)) + b"".join(value(inner, i) for i in items)
        return pack(LETTERS.get(code, "I"), content)

    head, data = b"GGUF" + pack("I" + 2 * size, version, len(tensors), len(fields)), b""
    for key, code, content in fields:
        head += value(STRING, key) + pack("I", code) + value(code, content)
    for number, (name, code, shape, content) in enumerate(tensors):
        offset = offsets[number] if offsets else len(data)
        head += value(STRING, name)
        head += pack(f"I{len(shape)}{size}IQ", len(shape), *shape[::-1], code, offset)
        data += content + bytes(-len(content) % alignment)
    return head + bytes(-len(head) % alignment) + data


def ggml_bytes(kind, version, tensors, vocabulary=((b"a", -1.0), (b"\xff", -2.0)), **settings):
    out = kind.encode()[::-1] + (struct.pack("<I", version) if version else b"")
    out += struct.pack("<7I", len(vocabulary), *(SETTINGS | settings).values())
    for text, score in vocabulary:
        out += struct.pack("<I", len(text)) + text + (struct.pack("<f", score) if version else b"")
    for name, code, shape, content in tensors:
        out += struct.pack(f"<3I{len(shape)}I", len(shape), len(name), code, *shape[::-1])
        out += name.encode()
        out += bytes(-len(out) % 32 if kind == "ggjt" else 0) + content
    return out


def plain(name, array):
    return name, {4: 0, 2: 1}[array.itemsize], array.shape, array.tobytes()


def written(path, content):
    path.write_bytes(content)
    return path


def imported(path, **options):
    """Convert to our format, and open the result."""
    convert(path, path.with_name("imported.bin"), **options)
    return load(path.with_name("imported.bin"), layout="portable")


def floats(tensor):
    return tensor if isinstance(tensor, np.ndarray) else tensor.dequantize()
