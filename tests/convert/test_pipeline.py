"""Whole conversions: determinism, re-layout, order, dry runs and executors."""

import itertools
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, save
from llama_convert.loader import load
from support.packed_files import flip_byte, write_model

LAYOUTS = ["portable", "ssse3", "avx2", "avx512"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("source") / "in.bin", np.random.default_rng(0)
    weights = {f"layers.{i}.weight": rng.random((1500 + i, 1024), np.float32) for i in range(6)}
    save(weights | {"norm": np.ones(7)}, path, metadata={"a": [1]}, assets={"notes.txt": b"hi"})
    return path


@pytest.mark.parametrize("dtype", [None, "q4_0"])
def test_bytes_do_not_depend_on_who_runs_the_jobs(source, tmp_path, dtype):
    def output(**options):
        convert(source, tmp_path / "out.bin", dtype=dtype, layout="avx2", **options)
        return (tmp_path / "out.bin").read_bytes()

    expected = output(threads=1)
    assert output(threads=5) == expected
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        assert output(executor=executor) == expected


def test_every_layout_turns_into_every_other(tmp_path):
    first = tmp_path / "first.bin"
    convert(write_model(tmp_path / "random.bin"), first)  # which zeroes the padding rows
    direct = {layout: tmp_path / f"{layout}.bin" for layout in LAYOUTS}
    for layout, path in direct.items():
        convert(first, path, layout=layout)
        assert load(path, layout=layout).content_id == load(first).content_id
    assert len({path.read_bytes()[4096:] for path in direct.values()}) == len(LAYOUTS)
    for old, new in itertools.product(LAYOUTS, repeat=2):
        convert(direct[old], tmp_path / "again.bin", layout=new)
        assert (tmp_path / "again.bin").read_bytes() == direct[new].read_bytes()


def test_the_header_shows_dtype_and_layout_and_the_rest_travels_along(source, tmp_path):
    convert(source, tmp_path / "out.bin", dtype="q8_0", layout="avx2")
    head = (tmp_path / "out.bin").read_bytes()[:64]
    assert b"q8_0\0" in head and b"avx2\0" in head
    model = load(tmp_path / "out.bin")
    assert (model.metadata, dict(model.assets)) == ({"a": [1]}, {"notes.txt": b"hi"})


def test_damage_in_the_source_is_not_copied(tmp_path):
    path = write_model(tmp_path / "in.bin")
    flip_byte(path, path.stat().st_size // 2)
    with pytest.raises(FormatError, match="tensor 'large' is damaged"):
        convert(path, tmp_path / "out.bin", layout="avx2")
    assert list(tmp_path.iterdir()) == [path]


def test_tensors_are_stored_in_the_order_of_a_forward_pass(tmp_path):
    parts = ["input_layernorm", *(f"self_attn.{p}_proj" for p in "qkvo")]
    parts += ["post_attention_layernorm", "mlp.gate"]
    parts += [f"mlp.experts.{e}.{p}_proj" for e in range(11) for p in ("gate", "up", "down")]
    layers = [f"model.layers.{i}.{part}.weight" for i in range(12) for part in parts]
    names = ["model.embed_tokens.weight", *layers, "model.norm.weight", "lm_head.weight"]
    shuffled = random.Random(0).sample(names, len(names))
    save({name: np.ones((2, 2)) for name in shuffled}, tmp_path / "in.bin")
    convert(tmp_path / "in.bin", tmp_path / "out.bin")
    model = load(tmp_path / "out.bin")
    assert list(model) == names
    assert sorted(names, key=lambda name: model[name].ctypes.data) == names


@pytest.mark.filterwarnings("ignore:.*Marian")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("out.bin", dtype) for dtype in (None, "q8_0", "intgemm8")]
    + [(name, dtype) for name in ("out.safetensors", "out.npz") for dtype in (None, "f16")],
)
def test_a_dry_run_gives_the_exact_size_and_reads_no_tensor(
    source, tmp_path, monkeypatch, name, dtype
):
    with monkeypatch.context() as patch:
        patch.delattr("llama_convert.convert.arrays.reader.Reader._opened")
        planned = convert(source, tmp_path / name, dtype=dtype, dry_run=True)
    assert not list(tmp_path.iterdir())
    done = convert(source, tmp_path / name, dtype=dtype)
    assert (planned.size, planned.tensors) == ((tmp_path / name).stat().st_size, done.tensors)


@pytest.mark.parametrize(
    "options", [{"dtype": "q9"}, {"layout": "mmx"}, {"to": "onnx"}, {"threads": 0}], ids=str
)
def test_bad_options_are_named(source, tmp_path, options):
    with pytest.raises(ValueError, match=str(*options.values())):
        convert(source, tmp_path / "out.bin", **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.safetensors", {"dtype": "q4_k_m"}),
        ("out.safetensors", {"tensor_types": {"*": "Q8_0"}}),
        ("out", {"to": "hf", "size": "1M"}),
        ("out.npz", {"dtype": "bf16"}),
        ("out.gguf", {"dtype": "intgemm8"}),
        ("out.bin", {"to": "marian", "dtype": "q8_0"}),
    ],
)
def test_a_type_that_the_target_cannot_hold_is_refused(source, tmp_path, name, options):
    with pytest.raises(ValueError, match="output cannot hold"):
        convert(source, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
