import json
import struct

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from support import marian_files as marian

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
float8_e8m0fnu float4_e2m1fn_x2"""


def test_every_shared_dtype_and_the_metadata_come_back_aligned(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), "größe": torch.ones(1)}
    for name in DTYPES.split():
        dtype = getattr(torch, name)
        limit, shape = 2 if name == "bool" else 256, (3, 5 * dtype.itemsize)
        tensors[name] = torch.randint(limit, shape, generator=generator).byte().view(dtype)
    metadata = {"format": "pt", "json": '{"a": 1}', "ünï": "\n"}
    safetensors.torch.save_file(tensors, tmp_path / "in.safetensors", metadata)
    convert(tmp_path / "in.safetensors", tmp_path / "ours.bin")
    summary = convert(tmp_path / "ours.bin", tmp_path / "out.safetensors")

    before, after = ((tmp_path / f"{name}.safetensors").read_bytes() for name in ("in", "out"))
    assert dict(safetensors.deserialize(after)) == dict(safetensors.deserialize(before))
    assert safetensors.safe_open(tmp_path / "out.safetensors", "pt").metadata() == metadata
    assert (summary.size, summary.notices) == (len(after), [])
    start = 8 + struct.unpack_from("<Q", after)[0]
    header = json.loads(after[8:start])
    assert start % 64 == 0
    assert all(header[name]["data_offsets"][0] % t.itemsize == 0 for name, t in tensors.items())


def test_tied_and_strided_tensors_are_written_whole(tmp_path):
    weight = torch.arange(12.0).reshape(3, 4)
    tensors = {"embed": weight, "head": weight, "turned": weight.T}
    torch.save(tensors, tmp_path / "in.pth")
    convert(tmp_path / "in.pth", tmp_path / "out.safetensors", dtype="bf16")
    expected = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    found = safetensors.torch.load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", "intgemm8", "intgemm16"])
def test_packed_tensors_are_dequantised_in_the_models_orientation(tmp_path, dtype):
    source = marian.write(tmp_path / "in.bin", marian.toy_items())
    convert(source, tmp_path / "ours.bin", dtype=dtype, layout="avx2")
    summary = convert(tmp_path / "ours.bin", tmp_path / "out.safetensors")
    found = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert found["encoder_l1_ffn_W1"].shape == (64, 128)
    for name, expected in marian.values(tmp_path / "ours.bin").items():
        np.testing.assert_array_equal(found[name].numpy(), expected, strict=True)
    assert any(f"dequantised from {dtype}" in notice for notice in summary.notices)
    assert any(marian.CONFIG in notice for notice in summary.notices)


def test_other_metadata_becomes_json(tmp_path):
    save({"w": np.ones(1)}, tmp_path / "in.bin", metadata={"step": 3, "tags": ["a"], "name": "b"})
    convert(tmp_path / "in.bin", tmp_path / "out.safetensors")
    found = safetensors.safe_open(tmp_path / "out.safetensors", "pt").metadata()
    assert found == {"step": "3", "tags": '["a"]', "name": "b"}


@pytest.mark.parametrize(
    "tensors, metadata, message",
    [
        ({"z": np.ones(2, np.complex128)}, None, "'z' is c128, which safetensors cannot hold"),
        ({"text": np.array(["a"])}, None, "'text' is U1"),
        ({"__metadata__": np.ones(1)}, None, "named '__metadata__'"),
        ({"w": np.ones(1)}, {"note": "\ud800"}, "not valid Unicode"),
    ],
)
def test_what_it_cannot_hold_is_refused_by_name(tmp_path, tensors, metadata, message):
    save(tensors, tmp_path / "in.bin", metadata=metadata)
    with pytest.raises(FormatError, match=message):
        convert(tmp_path / "in.bin", tmp_path / "out.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["in.bin"]


@pytest.mark.parametrize("to", ["safetensors", "npz", "hf", "gguf", "bergamot"])
@pytest.mark.parametrize("layout", ["avx2", "native"])
def test_a_layout_is_an_error_where_there_are_none(tmp_path, to, layout):
    save({"w": np.ones(1)}, tmp_path / "in.bin")
    with pytest.raises(ValueError, match=f"{to} output has no layouts"):
        convert(tmp_path / "in.bin", tmp_path / "out", to=to, layout=layout)
