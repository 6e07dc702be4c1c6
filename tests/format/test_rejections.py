"""Damaged files, and files from a later release."""

import os
import re
import tracemalloc

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, save, validate
from llama_convert.loader import load
from support import golden
from support.defects import DEFECTS, INDEX_DEFECTS
from support.editing import Editor
from support.spec_reader import SpecFile


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.bin"


def refusal(path):
    """Return validate's message without keeping the error, whose frames hold the file's mapping."""
    try:
        validate(path)
    except FormatError as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", DEFECTS)
def test_validate_names_the_defect_and_the_remedy(name, path):
    defect = DEFECTS[name]
    path.write_bytes(defect.tobytes())
    with pytest.raises(FormatError) as caught:
        validate(path)
    file, _, message = str(caught.value).partition(": ")
    assert file == str(path)
    assert re.search(defect.message, message)
    assert ("upgrade llama-convert" in message) == defect.status.startswith("UPGRADE")
    assert "; " in message


@pytest.mark.parametrize("name", INDEX_DEFECTS)
def test_load_checks_the_whole_index_in_little_memory(name, path):
    path.write_bytes(DEFECTS[name].tobytes())
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=f"model.bin: .*{DEFECTS[name].message}"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_editing_alone_damages_nothing(path):
    editor = Editor(golden.read("plain")).rename("f32", b"n" * 4096).add_form("f16")
    editor.set_metadata(b'{"a": NaN}').with_its_content_id()
    with load(editor.write(path), verify=True) as model:
        assert model["n" * 4096].tolist() == [[1, 2, 4], [8, 2, 1]]
        assert np.isnan(model.metadata["a"])


def test_reserved_bytes_are_ignored(path):
    editor = Editor(golden.read("plain")).set_header(reserved=b"\xff" * 80)
    editor.set_record("f32", reserved=b"\xff" * 16).set_form("f32", reserved=b"\xff" * 4)
    with load(editor.write(path), verify=True) as model:
        assert model["alias"].tolist() == [[1, 2, 4], [8, 2, 1]]


def test_metadata_over_the_limit():
    size = (1 << 27) + 1
    editor = Editor(golden.read("plain"))
    editor.set_form("metadata", shape=(size,)).set_record("metadata", size=size)
    for _ in range(size >> 20):
        editor.add_digest()
    editor.set_header(file_size=editor.record("metadata").offset + size)
    front = np.frombuffer(editor.tobytes(), np.uint8)
    buffer = np.zeros(editor.header.file_size, np.uint8)  # never touched beyond the front
    buffer[: len(front)] = front
    with pytest.raises(FormatError, match="metadata is over the limit"):
        load(buffer)


@pytest.fixture
def small_file(path, tmp_path):
    """Few bytes, but with a tie, two planes, padding, an asset and metadata."""
    norm = np.arange(3, dtype=np.float16)
    tensors = {"up": golden.weights("q4_0", (3, 32)), "norm": norm, "tied": norm}
    save(tensors, tmp_path / "floats.bin", metadata={"a": 1}, assets={"notes": b"text"})
    convert(tmp_path / "floats.bin", path, layout="avx2", tensor_types={"up": "q4_0"})
    assert refusal(path) is None
    return path


def unnoticed_flips(path, offsets):
    data, unnoticed = path.read_bytes(), []
    with open(path, "r+b", buffering=0) as file:
        for offset in offsets:
            file.seek(offset)
            file.write(bytes([data[offset] ^ 1 << offset % 8]))
            if refusal(path) is None:
                unnoticed.append(offset)
            file.seek(offset)
            file.write(data[offset : offset + 1])
    assert refusal(path) is None
    return unnoticed


def test_any_flipped_byte_is_noticed(small_file):
    assert unnoticed_flips(small_file, range(small_file.stat().st_size)) == []


@pytest.mark.parametrize("name", ["experts", "packed-avx512", "pieces"])
def test_flips_at_the_edges_of_every_plane_are_noticed(name, path):
    data = golden.read(name)
    path.write_bytes(data)
    edges = set()
    for entry in SpecFile(data).entries:
        slabs, stride, units, unit, side = entry.geometry
        for slab in range(slabs):
            start = entry.record.offset + slab * stride
            edges |= {start, start + units * unit, start + units * (unit + side)}
    offsets = {offset for edge in edges for offset in (edge - 1, edge) if offset < len(data)}
    assert unnoticed_flips(path, sorted(offsets)) == []


def test_any_truncation_is_noticed(small_file):
    for size in reversed(range(small_file.stat().st_size)):
        os.truncate(small_file, size)
        assert ("truncated" if size else "empty") in refusal(small_file).split(": ", 1)[1]


CONTROL_CODES = "a\x1b[2J\r\n\x07\x7f\x9b\u202ez"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda e: e.set_record("f16", size=1),
        lambda e: e.set_form("f16", dtype=b"q3_new"),
        lambda e: e.set_form("f16", shape=(2, 2)).set_record("f16", size=8),
        lambda e: e.rename("f64", CONTROL_CODES.encode()),
    ],
    ids=["index", "upgrade", "data", "duplicate"],
)
def test_control_codes_in_a_name_never_reach_a_message(spoil, path):
    spoil(Editor(golden.read("plain")).rename("f16", CONTROL_CODES.encode())).write(path)
    message = refusal(path)
    assert message.isprintable()
    assert r"a\x1b[2J\r\n\x07\x7f\x9b\u202ez" in message
