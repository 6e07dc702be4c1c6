"""Converting an input of any format and holding the result against what it should be."""

import io
import json
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError
from llama_convert.loader import load

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


class Converted(NamedTuple):
    tensors: dict
    assets: dict
    metadata: dict
    left_out: list


def converted(source, **options):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.bin"
        summary = convert(source, output, **options)
        with load(output.read_bytes()) as model:
            assets = {name: bytes(content) for name, content in model.assets.items()}
            return Converted(dict(model), assets, dict(model.metadata), summary.left_out)


def described(value):
    """Return the dtype's name, the shape and the little-endian bytes of an array or a tensor."""
    if isinstance(value, np.ndarray):
        names = {("real", "imag"): "complex32", ("pair",): "float4_e2m1fn_x2"}
        native = value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
        return names.get(value.dtype.names, value.dtype.name), value.shape, native.tobytes()
    import torch

    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
    content = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    return str(value.dtype).removeprefix("torch."), tuple(value.shape), content


def assert_converts(source, expected, **options):
    result = converted(source, **options)
    assert sorted(result.tensors) == sorted(expected)
    for name, value in expected.items():
        assert described(result.tensors[name]) == described(value), name
    return result


def assert_refused(source, *words, **options):
    with tempfile.TemporaryDirectory() as folder:
        with pytest.raises(FormatError) as caught:
            convert(source, Path(folder) / "out.bin", **options)
        assert not list(Path(folder).iterdir())
    # pytest names a test's folder after the test, which would satisfy many a word.
    message = str(caught.value).replace(str(Path(source).parent), "")
    for word in words:
        assert word in message, message
    return message


def zip_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def npy_bytes(array, **options):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, **options)
    return buffer.getvalue()


def write_safetensors(path, header, data=b""):
    """Write a file by hand; `header` is a dict or its text."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path
