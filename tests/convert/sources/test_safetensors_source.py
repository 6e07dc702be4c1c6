import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from llama_convert.convert.sources.safetensors import SAFETENSORS_DTYPES
from support.source_files import assert_converts, assert_refused, write_safetensors


def entry(start, stop, **changes):
    return {"dtype": "U8", "shape": [stop - start], "data_offsets": [start, stop]} | changes


def test_every_dtype(tmp_path):
    names = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32
    float64 complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2"""
    tensors = {
        name: torch.randint(2, (3, 16), dtype=torch.uint8).view(getattr(torch, name))
        for name in names.split()
    }
    assert len(tensors) == len(SAFETENSORS_DTYPES)
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), "tête": torch.ones(1)}
    save_file(tensors, tmp_path / "in.ckpt", metadata={"format": "pt"})
    assert assert_converts(tmp_path / "in.ckpt", tensors).metadata["format"] == "pt"


def test_header_in_any_order_and_with_any_spacing(tmp_path):
    text = b""" {\n "b": {"dtype": "I16", "shape": [1], "data_offsets": [1, 3]},
        "__metadata__": null, "a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}"""
    path = write_safetensors(tmp_path / "in", text, b"\7\2\1")
    assert_converts(path, {"a": np.array(7, "u1"), "b": np.array([258], "i2")})


def test_key_strips_a_prefix(tmp_path):
    header = {"model.w": entry(0, 1), "model_ema.w": entry(1, 2)}
    path = write_safetensors(tmp_path / "in", header, b"\1\2")
    result = assert_converts(path, {"w": np.array([1], "u1")}, key="model")
    assert result.left_out == ["model_ema (1 tensor)"]
    assert_refused(path, "--key ema", "model_ema", key="ema")


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(0, 3), "b": entry(2, 4)}, "'b' overlaps"),
        ({"a": entry(0, 4), "b": entry(0, 4)}, "'b' overlaps"),
        ({"a": entry(0, 1), "b": entry(2, 4)}, "'b' leaves a gap"),
        ({"a": entry(0, 3)}, "too long"),
        ({"a": entry(0, 5)}, "truncated: expected 73 bytes, found 72"),
        ({"a": entry(0, 4, shape=[5])}, "'a' needs 5 bytes"),
        ({"a": entry(0, 4, shape=[-2, -2])}, "impossible shape"),
        ({"a": entry(0, 4, shape=[4.0])}, "impossible shape"),
        ({"a": entry(0, 4, shape=[4] + [1] * 16)}, "limit of 16"),
        ({"a": entry(0, 4), "b": entry(4, 4, shape=[0, 1 << 62])}, "limit"),
        ({"a": entry(0, 4, dtype="F6_E2M3")}, "F6_E2M3"),
        ({"a": entry(0, 4, dtype=[])}, "no dtype"),
        ({"a": entry(0, 4, data_offsets=None)}, "data_offsets"),
        ({"a" * 5000: entry(0, 4)}, "limit of 4096"),
        ({"\ud800": entry(0, 4)}, "Unicode"),
        ({"a": entry(0, 4), "__metadata__": {"a": []}}, "__metadata__"),
        (b'{"a": {"shape": [4]}, "a": {"shape": [2]}}', "duplicate key 'a'"),
        pytest.param(b'{"a":' + b"[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_bad_headers(tmp_path, header, cause):
    assert_refused(write_safetensors(tmp_path / "in.st", header, bytes(4)), "in.st", cause)


def test_no_tensors(tmp_path):
    save_file({}, tmp_path / "in.st")
    assert_refused(tmp_path / "in.st", "no tensors")


@pytest.mark.parametrize(("length", "cause"), [(99, "truncated"), (2**64 - 1, "over the limit")])
def test_header_length(tmp_path, length, cause):
    (tmp_path / "in.st").write_bytes(length.to_bytes(8, "little") + b'{"a": ')
    assert_refused(tmp_path / "in.st", cause)
