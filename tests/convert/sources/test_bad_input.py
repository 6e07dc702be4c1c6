"""What users give by mistake is called by its name."""

import gzip
import io
import os
import pickle
import tarfile

import pytest

from llama_convert.convert import convert
from support.source_files import LFS_POINTER, assert_refused, write_zip


def tar_bytes():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pth"))
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["weights", "model.safetensors", "consolidated.00.pth"])
@pytest.mark.parametrize(
    ("cause", "content"),
    [
        ("empty", b""),
        ("git lfs pull", LFS_POINTER),
        ("git lfs pull", b"\xef\xbb\xbf" + LFS_POINTER.replace(b"\n", b"\r\n")),
        ("git annex get", b"/annex/objects/SHA256E-s1--00.pth\n"),
        ("symbolic link", b"../../blobs/" + b"a" * 64),
        ("HTML", b"\n<!DOCTYPE html><html>"),
        ("HTML", b'<?xml version="1.0"?>\n<!-- notice -->\n<html lang="en">'),
        ("error message", b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>'),
        ("JSON", b'{"error": "Invalid credentials"}'),
        ("JSON", b'{\n  "a":{"b": 1}}'),
        ("Entry not found", b"Entry not found"),
        ("only zeros", bytes(5000)),
        ("gzip", gzip.compress(b"model")),
        ("tar archive", tar_bytes()),
        ("HDF5", b"\x89HDF\r\n\x1a\n" + bytes(9)),
        ("ONNX", b"\x08\x07\x12\x07pytorch"),
        ("plain Python pickle", pickle.dumps({"w": [1.0]})),
        ("unknown format", bytes(range(200, 256))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_is_named(tmp_path, name, cause, content):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, name, cause)


def test_zip_of_something_else(tmp_path):
    path = write_zip(tmp_path / "in.zip", {"model/\x1b[2Jweights.pth": b"PK"})
    assert_refused(path, "unzip", r"model/\x1b[2Jweights.pth")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this platform has no named pipes")
def test_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        convert(tmp_path / "pipe", tmp_path / "out.bin")
    assert_refused(tmp_path, "no model weights")
