import zipfile

import ml_dtypes
import numpy as np
import pytest

from support.source_files import assert_converts, assert_refused, npy_bytes, write_zip

VALUES = np.random.default_rng(0).normal(size=(3, 4, 5)) * 50


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_dtype_in_every_order(tmp_path, save):
    codes = ["b1", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", "S5", "U3", "m8[s]"]
    arrays = {
        f"{byte_order}{code}/{order}": abs(VALUES).astype(int).astype(byte_order + code, order)
        for code in codes
        for byte_order in "<>"
        for order in "CF"
    }
    arrays |= {"scalar": np.array(7), "empty": np.zeros((2, 0), order="F"), "a.npy": VALUES}
    save(tmp_path / "in.npz", **arrays)
    assert_converts(tmp_path / "in.npz", arrays)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_is_named_after_its_file(tmp_path, version):
    (tmp_path / "embedding.npy").write_bytes(npy_bytes(VALUES.T, version=version))
    assert_converts(tmp_path / "embedding.npy", {"embedding": VALUES.T})


def test_python_2_header(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy_bytes(VALUES).replace(b"(3, 4, 5), }", b"(3L,4L,5L),}"))
    assert_converts(tmp_path / "a.npy", {"a": VALUES})


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_members_larger_than_a_chunk(tmp_path, method):
    array = np.arange(300_000, dtype="f4") % 5000
    members = {"notes.txt": b"hello", "w.npy": npy_bytes(array)}
    path = write_zip(tmp_path / "in.npz", members, method)
    assert assert_converts(path, {"w": array}).left_out == ["notes.txt"]


@pytest.mark.parametrize("method", [0, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_damaged_member(tmp_path, method):
    array = np.random.default_rng(0).normal(size=2000)
    path = write_zip(tmp_path / "in.npz", {"w.npy": npy_bytes(array)}, method)
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 0x10
    path.write_bytes(content)
    assert_refused(path, "in.npz", "damaged")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy_bytes(np.array([{}])), "unsupported dtype |O"),
        (npy_bytes(np.zeros(2, "i4,f4")), "unsupported dtype"),
        (npy_bytes(np.zeros(2, ml_dtypes.bfloat16)), "bfloat16"),
        (npy_bytes(np.zeros(2, "M8[ms]")).replace(b"[ms]', ", b"[s/0]',"), "unsupported dtype"),
        (npy_bytes(VALUES)[:-1], "truncated: expected 608 bytes, found 607"),
        (npy_bytes(VALUES) * 2, "followed by other data"),
        (npy_bytes(VALUES)[:50], "header"),
        (npy_bytes(VALUES).replace(b"(3, 4", b"(3,-4"), "impossible shape"),
        (b"\x93NUMPY\1\0\xa0\x0f" + b"(" * 4000, "header"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays(tmp_path, content, cause):
    assert_refused(write_zip(tmp_path / "in.npz", {"w.npy": content}), "in.npz", "'w'", cause)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_two_members_of_one_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive:
        archive.writestr("w.npy", npy_bytes(VALUES))
        archive.writestr("w.npy", npy_bytes(-VALUES))
    assert_refused(tmp_path / "in.npz", "two members named w.npy")


@pytest.mark.parametrize(("field", "value", "cause"), [(8, 1, "encrypted"), (10, 9, "method 9")])
def test_unreadable_members(tmp_path, field, value, cause):
    path = write_zip(tmp_path / "in.npz", {"w.npy": npy_bytes(VALUES)})
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\1\2") + field] = value
    path.write_bytes(content)
    assert_refused(path, "w.npy", cause)


def test_no_arrays(tmp_path):
    np.savez(tmp_path / "in.npz")
    assert_refused(tmp_path / "in.npz", "no tensors")
