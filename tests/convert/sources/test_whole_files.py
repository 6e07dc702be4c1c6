"""Every byte of a file is carried, listed or refused."""

import io
import zipfile

import numpy as np
import pytest
import torch

from support.gguf_bytes import gguf_bytes, plain
from support.source_files import assert_converts, assert_refused, write_zip, zip_members

WEIGHTS = {"w": np.arange(8, dtype="f4")}


def saved(save):
    stream = io.BytesIO()
    save(stream)
    return stream.getvalue()


TENSORS = {"w": torch.from_numpy(WEIGHTS["w"])}
SAVES = {
    "zip": saved(lambda f: torch.save(TENSORS, f)),
    "legacy": saved(lambda f: torch.save(TENSORS, f, _use_new_zipfile_serialization=False)),
    "npz": saved(lambda f: np.savez(f, **WEIGHTS)),
    "gguf": gguf_bytes([plain("w", WEIGHTS["w"])]),
}


@pytest.mark.parametrize("first", SAVES)
@pytest.mark.parametrize("second", SAVES)
def test_two_saves_in_one_file_are_refused(tmp_path, first, second):
    (tmp_path / "in").write_bytes(SAVES[first] + SAVES[second])
    assert_refused(tmp_path / "in", "several saves")


def test_two_saves_through_one_open_file(tmp_path):
    with (tmp_path / "in").open("wb") as stream:  # the second's offsets count from the file's start
        np.savez(stream, a=np.ones(2))
        np.savez(stream, b=np.ones(2))
    assert_refused(tmp_path / "in", "several saves")


@pytest.mark.parametrize("kind", SAVES)
def test_bytes_after_the_model_are_listed(tmp_path, kind):
    (tmp_path / "in").write_bytes(SAVES[kind])
    assert assert_converts(tmp_path / "in", WEIGHTS).left_out == []
    (tmp_path / "in").write_bytes(SAVES[kind] + b"x" * 100)
    assert assert_converts(tmp_path / "in", WEIGHTS).left_out == [
        f"100 bytes of in outside the model (from byte {len(SAVES[kind])})"
    ]


def test_bytes_between_members_are_listed(tmp_path):
    members = zip_members(io.BytesIO(SAVES["zip"]))
    with (tmp_path / "in").open("wb") as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
            archive.start_dir += stream.write(b"x" * 50)
    [note] = assert_converts(tmp_path / "in", WEIGHTS).left_out
    assert note.startswith(f"{50 * len(members)} bytes")


def test_bytes_between_gguf_tensors_are_listed(tmp_path):
    both = gguf_bytes([plain("unlisted", np.ones(64, "f4")), plain("w", WEIGHTS["w"])])
    shrunk = both.replace((64).to_bytes(8, "little"), (8).to_bytes(8, "little"))
    (tmp_path / "in").write_bytes(shrunk)
    result = assert_converts(tmp_path / "in", WEIGHTS | {"unlisted": np.ones(8, "f4")})
    assert result.left_out[0].startswith("224 bytes")


def test_members_that_the_pickle_does_not_use(tmp_path):
    members = zip_members(io.BytesIO(SAVES["zip"]))
    write_zip(tmp_path / "in", members | {"archive/data/7": b"1234", "notes.txt": b""})
    assert assert_converts(tmp_path / "in", WEIGHTS).left_out == ["archive/data/7, notes.txt in in"]
    write_zip(tmp_path / "in", members | {"archive/data.pkl": members["archive/data.pkl"] * 2})
    assert_refused(tmp_path / "in", "after the end of its pickle")


def test_plain_values_at_any_depth_are_listed(tmp_path):
    torch.save({"a": {"b": {"w": TENSORS["w"], "scale": 2.0}}}, tmp_path / "in")
    assert assert_converts(tmp_path / "in", {"a.b.w": WEIGHTS["w"]}).left_out == ["a.b.scale"]


@pytest.mark.parametrize("crcs", [True, False])
def test_storages_that_were_skipped_and_perhaps_filled_in_later(tmp_path, crcs, request):
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(crcs)
    with torch.serialization.skip_data():
        torch.save(TENSORS, tmp_path / "in.pth")
    assert_refused(tmp_path / "in.pth", "skip_data", dry_run=True)
    offset = torch._C.PyTorchFileReader(str(tmp_path / "in.pth")).get_record_offset("data/0")
    with (tmp_path / "in.pth").open("r+b") as stream:
        stream.seek(offset)
        stream.write(WEIGHTS["w"].tobytes())
    assert_converts(tmp_path / "in.pth", torch.load(tmp_path / "in.pth"))


def test_zeros_with_their_crcs_are_a_model(tmp_path):
    torch.save({"w": torch.zeros(9)}, tmp_path / "in.pth")
    assert_converts(tmp_path / "in.pth", {"w": np.zeros(9, "f4")})


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_an_array_with_permuted_axes(tmp_path, protocol):
    arrays = {"a": np.arange(24, dtype="f4").reshape(2, 3, 4).transpose(1, 2, 0)}
    torch.save(arrays, tmp_path / "in.pth", pickle_protocol=protocol)
    assert_converts(tmp_path / "in.pth", arrays)


def test_a_tensor_that_cannot_be_read_outside_the_model_suggests_a_key(tmp_path):
    sparse = torch.eye(2).to_sparse()
    torch.save({"run": {"policy": {"l.w": TENSORS["w"]}, "graph": sparse}}, tmp_path / "in.pth")
    assert_refused(tmp_path / "in.pth", "sparse", "--key run.policy")
    torch.save({"policy": {"l.w": TENSORS["w"]}, "graph": sparse}, tmp_path / "in.pth")
    assert_refused(tmp_path / "in.pth", "sparse", "--key policy")
    assert_converts(tmp_path / "in.pth", {"l.w": WEIGHTS["w"]}, key="policy")
