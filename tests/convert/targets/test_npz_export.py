import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.convert.targets import npz
from llama_convert.format import FormatError, save
from support import marian_files as marian


def exported(folder, arrays, **options):
    save(arrays, folder / "in.bin")
    summary = convert(folder / "in.bin", folder / "out.npz", **options)
    assert summary.size == (folder / "out.npz").stat().st_size
    with np.load(folder / "out.npz") as archive:  # which checks each CRC
        return dict(archive), summary


@pytest.mark.parametrize("zip64_from", [0, npz._ZIP64_FROM])
def test_numpy_reads_every_array_back(tmp_path, monkeypatch, zip64_from):
    monkeypatch.setattr(npz, "_ZIP64_FROM", zip64_from)
    codes = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", "S3", "U2", "M8[s]"]
    arrays = {code: np.arange(6).reshape(2, 3).astype(code) for code in codes}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 3)), "a/größe.npy": np.ones(1)}
    arrays["many steps"] = np.random.default_rng(0).random(1_500_001)
    found, summary = exported(tmp_path, arrays, threads=3)
    assert (found.keys(), summary.notices) == (arrays.keys(), [])
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
    convert(tmp_path / "out.npz", tmp_path / "again.npz", threads=1)
    assert (tmp_path / "again.npz").read_bytes() == (tmp_path / "out.npz").read_bytes()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_floats_that_numpy_lacks_are_widened_exactly(tmp_path, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    every_value = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    found, summary = exported(tmp_path, {"w": every_value})
    np.testing.assert_array_equal(found["w"], every_value.astype(np.float32), strict=True)
    assert "widened" in summary.notices[0]


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"w": np.zeros(2, [("pair", np.uint8)])}, "'w' is f4_e2m1fn_x2"),
        ({"w": np.ones(1), "w.npy": np.zeros(1)}, r"named 'w\.npy'"),
    ],
)
def test_what_numpy_would_misread_is_refused(tmp_path, arrays, message):
    with pytest.raises(FormatError, match=message):
        exported(tmp_path, arrays)


def test_marian_finds_its_settings_and_sizes(tmp_path):
    convert(marian.write(tmp_path / "in.bin", marian.toy_items()), tmp_path / "out.npz")
    config = np.load(tmp_path / "out.npz")[marian.CONFIG]
    assert (config.dtype, config.tobytes()) == (np.int8, marian.YAML + b"\0")
    content = (tmp_path / "out.npz").read_bytes()
    for info in zipfile.ZipFile(tmp_path / "out.npz").infolist():
        local = struct.unpack_from("<3I", content, info.header_offset + 14)
        assert local == (info.CRC, info.file_size, info.file_size)


@pytest.mark.slow
def test_members_and_offsets_past_4_gib(tmp_path):
    large = np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.uint8, ((1 << 32) + 5,))
    large[-1] = 7
    save({"large": large, "small": np.arange(3)}, tmp_path / "in.bin")
    convert(tmp_path / "in.bin", tmp_path / "out.npz")
    with zipfile.ZipFile(tmp_path / "out.npz") as archive:
        assert archive.getinfo("small.npy").header_offset > 1 << 32
        assert archive.testzip() is None
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["small"], np.arange(3))
