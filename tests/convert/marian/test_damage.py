"""A Marian file gives its tensors or a FormatError, and other files are not taken for one."""

import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_convert.convert import convert
from llama_convert.convert.sources import marian as reader
from llama_convert.format import FormatError
from llama_convert.format.inputs import InputFile
from support import marian_files as marian
from support.marian_files import CONFIG, Item, encode, packed

SMALL = encode(
    {
        "a_W": packed(marian.UPSTREAM[8]["ssse3"], (16, 8), bytes(range(128)), 2.0),
        "a_W_QuantMultA": marian.floats(np.ones((1, 1))),
        "Wemb": packed(marian.FORK[16], (2, 3), bytes(12), 1024.0),
        CONFIG: marian.config("bergamot"),
    }
)


def plan(folder, content):
    (folder / "in.bin").write_bytes(content)
    return convert(folder / "in.bin", folder / "out.bin", dry_run=True)


def patched(offset, value):
    return SMALL[:offset] + struct.pack("<Q", value) + SMALL[offset + 8 :]


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    for size in [*range(8, 270), *range(270, len(SMALL), 37), len(SMALL) - 1]:
        with pytest.raises(FormatError, match=r"in\.bin: truncated"):
            plan(tmp_path, SMALL[:size])


DEFECTS = {
    "FBGEMM type packed8avx2": encode({"a_W": Item(0x1801, (1, 1), bytes(256))}),
    "unknown Marian type 0x20001": encode({"a_W": Item(0x20001, (1, 1), bytes(256))}),
    "encrypted": struct.pack("<2Q", 2, 100) + b"x" * 100 + struct.pack("<Q", 132) + bytes(132),
    "limit is 100000": patched(8, 1 << 31),
    "name of 1099511627776 bytes": patched(48, 1 << 40),
    "99 axes": patched(64, 99),
    "truncated": patched(40, 1 << 63),
    "items end at byte": SMALL + b"\0",
    "name disagrees": SMALL.replace(b"Wemb\0", b"We\0b\0"),
    "not UTF-8": SMALL.replace(b"Wemb\0", b"We\xffb\0"),
    "two items": encode(dict.fromkeys("ab", marian.config())).replace(b"a\0b\0", b"a\0a\0"),
    "does not end in padding": SMALL[:255] + b"x" + SMALL[256:],
    "impossible shape": encode({"a": Item(0x404, (-1, -1), bytes(256))}),
    "needs 260 bytes and has 256": encode({"a_W": Item(0x10001, (16, 16), bytes(256))}),
    "2\\^42": encode({"a": Item(0x404, (0, 1 << 30, 1 << 30, 1 << 30), b"")}),
    r"shape \(16, 8\), which": encode({"a_W": packed(0x11001, (16, 8), bytes(128), 1)}),
    r"shape \(0, 8\), which": encode({"a_W": packed(0x18001, (0, 8), b"", 1)}),
    r"shape \(8,\), which": encode({"a_W": packed(0x10001, (8,), bytes(8), 1)}),
    "multiplier 0.0": encode({"a_W": packed(0x10001, (1, 1), b"x", 0)}),
    "multiplier nan": encode({"a_W": packed(0x10001, (1, 1), b"x", np.nan)}),
    "is not text": encode({CONFIG: marian.floats(np.ones(4))}),
}


@pytest.mark.parametrize("message", DEFECTS)
def test_each_defect_is_named(tmp_path, message):
    with pytest.raises(FormatError, match=message):
        plan(tmp_path, DEFECTS[message])


def test_marians_own_matrix_of_zeros_is_read_as_zeros(tmp_path):
    items = {"a_W": packed(0x10001, (64, 8), b"\x81" * 512, np.inf)}
    convert(marian.write(tmp_path / "in.bin", items), tmp_path / "out.bin")
    np.testing.assert_array_equal(marian.values(tmp_path / "out.bin")["a_W"], np.zeros((64, 8)))


@pytest.mark.parametrize(
    "content",
    [
        np.arange(1, 600).tobytes(),
        np.arange(2, 600).tobytes(),
        np.ones(600, np.int64).tobytes(),
        np.eye(1, 600, dtype=np.int64).tobytes(),
        struct.pack("<Q", 2) + b"{}",  # an empty safetensors file
        b"\1",
    ],
    ids=range(6),
)
def test_other_files_are_not_claimed(tmp_path, content):
    (tmp_path / "in.bin").write_bytes(content)
    assert not reader.recognises(InputFile.at(tmp_path / "in.bin"), content[:4096])


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=300)
@given(st.dictionaries(st.integers(0, 255), st.integers(0, 255), min_size=1, max_size=3))
def test_a_mangled_header_gives_no_other_error(tmp_path, changes):
    content = bytes(changes.get(offset, byte) for offset, byte in enumerate(SMALL))
    with contextlib.suppress(FormatError):
        assert len(plan(tmp_path, content).tensors) <= 4
