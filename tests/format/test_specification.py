"""docs/format.md, the reader written from it and the package all say the same."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import save
from llama_convert.format.dtypes import DTYPES
from llama_convert.loader import PackedTensor, load
from support import golden, spec_reader
from support.defects import DEFECTS
from support.spec_reader import SpecError, SpecFile

SPECIFICATION = (Path(__file__).parents[2] / "docs" / "format.md").read_text(encoding="utf-8")


def hex_example():
    data = bytearray(int(re.search(r"writes these (\d+) bytes", SPECIFICATION)[1]))
    for line in re.search(r"```hex\n(.*?)```", SPECIFICATION, re.DOTALL)[1].splitlines():
        offset, shown = line.split("|")[0].split(maxsplit=1)
        start, content = int(offset, 16), bytes.fromhex(shown)
        data[start : start + len(content)] = content
    return bytes(data)


def test_the_example_is_what_save_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", SPECIFICATION, re.DOTALL)[1], {})
    assert Path("example.bin").read_bytes() == hex_example()


def test_the_second_reader_reads_the_example():
    file = SpecFile(hex_example()).verify()
    assert (file.dtype, file.layout, file.kind) == ("f32", "portable", "model")
    assert (list(file.tensors), file.assets, file.metadata) == (["w"], {}, {"a": 1})
    assert (file.tensors["w"].dtype, file.tensors["w"].shape) == ("f32", (1, 3))
    assert np.frombuffer(file.tensors["w"].tobytes(), "<f4").tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["header", "index", "side plane", "padding between slabs"])
def test_the_second_reader_notices_damage(name):
    with pytest.raises(SpecError):
        SpecFile(DEFECTS[name].tobytes()).verify()


def test_every_type_is_specified():
    known = {*spec_reader.PLAIN_BYTES, *spec_reader.EVERY_OPAQUE_BLOCK, *spec_reader.PACKED}
    assert set(DTYPES) == known
    assert [name for name in DTYPES if f"`{name}`" not in SPECIFICATION] == []
    for name, (elements, size) in spec_reader.EVERY_OPAQUE_BLOCK.items():
        assert (DTYPES[name].block_elements, DTYPES[name].block_bytes) == (elements, size)
        assert re.search(rf"`{name}` {size}\b.*\| {elements} elements", SPECIFICATION)


def check_readers_agree(data):
    file = SpecFile(data).verify()
    model = load(data, layout=file.layout)
    assert (model.dtype, model.layout) == (file.dtype, file.layout)
    assert model.content_id == file.content_id().hex()
    assets = {name: a for name, a in file.assets.items() if name != "llama-convert/provenance.json"}
    assert (model.metadata, dict(model.assets)) == (file.metadata, assets)
    assert list(model) == list(file.tensors)
    for name, entry in file.tensors.items():
        tensor = model[name]
        assert tensor.shape == entry.shape
        if isinstance(tensor, PackedTensor):
            assert (tensor.dtype, tensor.transposed) == (entry.dtype, entry.transposed)
        if entry.dtype in spec_reader.PACKED:
            assert tensor.dequantize().tobytes() == entry.dequantize().tobytes()
        else:
            stored = tensor.data if entry.dtype in spec_reader.EVERY_OPAQUE_BLOCK else tensor
            assert stored.tobytes() == entry.tobytes()
    return file


@pytest.mark.parametrize(
    "name", [name for name in golden.FILES if name not in ("variant", "state")]
)
def test_the_readers_agree_on_golden_files(name):
    check_readers_agree(golden.read(name))


@pytest.mark.filterwarnings("ignore:.*not a Marian model")
@pytest.mark.parametrize("dtype", spec_reader.PACKED)
def test_the_readers_agree_in_every_layout(dtype, tmp_path):
    odd = 0 if dtype in spec_reader.SCALED else 5
    shapes = {
        "row": (1, 32 + odd),
        "pieces": (1030 if odd else 2070, 1024 + odd),
        "slabs": (2, 3, 17, 64 + odd),
        "experts.stack": (3, 33, 96 + odd),
        "0.experts.0.w": (16, 32),
        "0.experts.1.w": (16, 32),
    }
    random = np.random.default_rng(0)
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    floats, packed, alphas = tmp_path / "floats.bin", tmp_path / "packed.bin", None
    save(tensors, floats)
    if dtype.endswith("Alpha"):
        alphas = tmp_path / "alphas.json"
        alphas.write_text(json.dumps(dict.fromkeys(shapes, 0.3)))

    content_ids = set()
    for layout in golden.LAYOUTS:
        convert(floats, packed, layout=layout, tensor_types={"*": dtype}, alphas=alphas)
        file = check_readers_agree(packed.read_bytes())
        assert file.layout == layout
        assert {entry.dtype for entry in file.tensors.values()} == {dtype}
        assert len(file.tensors["pieces"].digests()) > 1
        assert file.tensors["experts.stack"].stacked
        content_ids.add(file.content_id())
    assert len(content_ids) == 1


def test_the_readers_agree_on_a_plain_stack_of_several_pieces(tmp_path):
    stack = np.random.default_rng(0).standard_normal((2, 515, 513), np.float32)
    save({"experts.stack": stack}, tmp_path / "stack.bin")
    entry = check_readers_agree((tmp_path / "stack.bin").read_bytes()).tensors["experts.stack"]
    assert (entry.stacked, len(entry.digests())) == (True, 4)
    assert entry.tobytes() == stack.tobytes()
