import contextlib

import numpy as np
import pytest

from llama_convert.convert.sources import open_source
from llama_convert.format import FormatError
from support.gguf_bytes import floats, ggml_bytes, imported, plain, written

pytestmark = pytest.mark.filterwarnings("ignore:.*(is truncated|f32 scales)")

KINDS = [("ggml", None), ("ggmf", 1), ("ggjt", 1), ("ggjt", 2), ("ggjt", 3)]
CODES = {"q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8}
ONE = [plain("w", np.ones(8, np.float32))]


def quantised(name, version, shape=(8, 128), seed=0):
    """Return random blocks as uint8 (rows, blocks, bytes), and the values that they stand for."""
    random, bits = np.random.default_rng(seed), int(name[1])
    half = "f2" if version == 3 or bits == 5 else "f4"
    scale, least = random.uniform(0.01, 1, (2, shape[0], shape[1] // 32, 1)).astype(half)
    quants = random.integers(0, 1 << bits, (*scale.shape[:2], 32), np.uint8)
    fields = [scale, least] if name.endswith("1") else [scale]
    if bits == 5:
        fields.append(np.packbits(quants >> 4, axis=-1, bitorder="little"))
    if bits == 8:
        fields.append(quants)
        values = quants.view(np.int8) * scale.astype("f4")
    else:
        low, high = np.s_[:16, 16:] if version in (2, 3) else np.s_[0::2, 1::2]
        fields.append(quants[..., low] & 15 | quants[..., high] << 4)
        centred = quants.astype("f4") - (0 if name.endswith("1") else 1 << bits - 1)
        values = centred * scale.astype("f4") + (least if name.endswith("1") else 0)
    return np.concatenate([field.view(np.uint8) for field in fields], -1), values.reshape(shape)


@pytest.mark.parametrize(("kind", "version"), KINDS)
@pytest.mark.parametrize("name", CODES)
def test_every_encoding_gives_exactly_its_values(tmp_path, kind, version, name):
    blocks, expected = quantised(name, version)
    tensors = [("w", CODES[name], expected.shape, blocks.tobytes()), plain("h", np.ones(3, "f2"))]
    with imported(
        written(tmp_path / "in", ggml_bytes(kind, version, tensors)), partial=True
    ) as model:
        np.testing.assert_array_equal(floats(model["w"]), expected)
        assert str(model["w"].dtype) == (name if version == 3 or "5" in name else "float32")
        assert model["h"].tolist() == [1, 1, 1]
        assert (model.metadata["ggml.n_head"], model.metadata["ggml.n_vocab"]) == (4, 2)
        assert model.metadata["ggml.tokens"] == ["a", "\udcff"]
        assert model.metadata.get("ggml.scores") == ([-1, -2] if version else None)


@pytest.mark.parametrize("name", ["q4_0", "q4_1"])
def test_the_first_files_with_scales_before_nibbles_are_refused(tmp_path, name):
    blocks, values = quantised(name, None)
    rows = np.hstack([blocks[..., :-16].reshape(8, -1), blocks[..., -16:].reshape(8, -1)])
    for content in (rows, np.zeros_like(rows)):
        tensors = [("w", CODES[name], values.shape, content.tobytes())]
        with pytest.raises(FormatError, match="withdrawn row layout"):
            open_source(written(tmp_path / "in", ggml_bytes("ggml", None, tensors)))


AXES = {
    "tok_embeddings.weight": 1,
    "layers.0.attention.wq.weight": 0,
    "layers.0.attention.wo.weight": 1,
    "layers.0.feed_forward.w2.weight": 1,
    "output.weight": 0,
}


def write_parts(path, norm=1.0):
    whole = {name: quantised("q4_0", 1, seed=seed) for seed, name in enumerate(AXES)}
    for number, suffix in enumerate(["", ".1"]):
        tensors = [plain("norm.weight", np.full(128, norm, "f4"))]
        for name, (blocks, _) in whole.items():
            part = np.split(blocks, 2, AXES[name])[number]
            tensors.append((name, 2, (len(part), part.shape[1] * 32), part.tobytes()))
        written(path.with_name(path.name + suffix), ggml_bytes("ggmf", 1, tensors, n_embd=128))
    return {name: values for name, (_, values) in whole.items()}


@pytest.mark.parametrize("given", ["m.bin", "m.bin.1"])
def test_parts_are_merged_on_their_axes(tmp_path, given):
    expected = write_parts(tmp_path / "m.bin") | {"norm.weight": np.ones(128)}
    with imported(tmp_path / given) as model:
        np.testing.assert_equal(dict(model), expected)


def test_a_missing_or_foreign_part_is_named(tmp_path):
    write_parts(tmp_path / "m.bin")
    write_parts(tmp_path / "other.bin", norm=2.0)
    (tmp_path / "other.bin.1").replace(tmp_path / "m.bin.1")
    with pytest.raises(FormatError, match=r"m\.bin\.1: it is not a part of the same model"):
        open_source(tmp_path / "m.bin")
    with pytest.raises(FormatError, match=r"other\.bin\.1 is missing"):
        open_source(tmp_path / "other.bin")


DAMAGED = {
    "no version 4 of ggjt": ggml_bytes("ggjt", 4, ONE),
    "q4_2.*withdrawn": ggml_bytes("ggjt", 1, [("w", 4, (32,), bytes(20))]),
    "q4_3.*withdrawn": ggml_bytes("ggjt", 1, [("w", 5, (32,), bytes(24))]),
    "has type 12": ggml_bytes("ggjt", 2, [("w", 12, (256,), bytes(144))]),
    "not LLaMA": ggml_bytes("ggml", None, ONE, ftype=384),
    "appears twice": ggml_bytes("ggmf", 1, ONE * 2),
    "before its first tensor": ggml_bytes("ggmf", 1, []),
    "truncated": ggml_bytes("ggjt", 3, [("w", 0, (2**20, 2**20), b"")]),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named(tmp_path, message):
    with pytest.raises(FormatError, match=message):
        open_source(written(tmp_path / "in", DAMAGED[message]))


def test_a_file_that_ends_between_tensors_is_refused(tmp_path):
    with pytest.raises(FormatError, match="1 of the 12 tensors"):
        imported(written(tmp_path / "in", ggml_bytes("ggjt", 3, ONE, n_layer=1))).close()


@pytest.mark.parametrize(("kind", "version"), KINDS[:3])
def test_no_cut_or_changed_byte_escapes_as_another_error(tmp_path, kind, version):
    blocks, values = quantised("q4_0", version, (2, 64))
    tensors = [("tok_embeddings.weight", 2, values.shape, blocks.tobytes())]
    content = ggml_bytes(kind, version, tensors)
    for at in range(len(content)):
        with pytest.raises(FormatError):
            open_source(written(tmp_path / f"{at}", content[:at]))
        for byte in (b"\0", b"\x01", b"\xff"):
            with contextlib.suppress(FormatError):
                changed = content[:at] + byte + content[at + 1 :]
                open_source(written(tmp_path / f"{at}-{byte.hex()}", changed))
