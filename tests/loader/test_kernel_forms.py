"""GGUF's blocks are multiplied from a copy in the cache, and still handed out as the file's."""

import pickle

import numpy as np
import pytest

from llama_convert.format import FormatError, validate
from llama_convert.loader import ExpertCache, load, matmul
from support import golden
from support.gguf_blocks import GGUF_DTYPES, Blocks
from support.packed_files import flip_byte, stored, write_model
from support.reference import assert_same_bits

STACK, EXPERT = "layers.0.mlp.experts.up_proj", "layers.1.mlp.experts.{}.up_proj.weight"
TENSORS = {
    "embed": ("q6_K", (5003, 512)),  # three pieces, and rows left over
    "plain": ("q8_0", (40, 64)),
    "up": ("q5_0", (35, 96)),
    "few rows": ("q4_K", (3, 256)),
    "heads": ("q4_1", (2, 32, 64)),
    "odd heads": ("q4_1", (2, 17, 64)),
    "carried": ("tq2_0", (32, 256)),
    STACK: ("q4_K", (3, 37, 256)),
    EXPERT.format(0): ("iq4_xs", (16, 256)),
    EXPERT.format(1): ("iq4_xs", (16, 256)),
    "head": "embed",
}
TILED = {"embed", "head", "up", "heads", STACK, EXPERT.format(0), EXPERT.format(1)}


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "model.bin", "avx2", TENSORS)


def tiled(model):
    return {name for name, w in model.items() if w._spec.tiling.rows > 1} - {"plain"}


def check_product(w, blocks):
    x = np.random.default_rng(0).standard_normal((2, w.shape[1]), np.float32)
    assert_same_bits(matmul(x, w), Blocks(w.dtype, blocks).matmul(x))


@pytest.mark.parametrize(
    "options", [{}, {"io": "read"}, {"reorder": "memory"}, {"verify": True}], ids=str
)
def test_every_way_of_loading_gives_the_same_blocks_and_products(path, options):
    plain, model = load(path, "portable", reorder="memory"), load(path, "avx2", **options)
    assert (tiled(plain), tiled(model)) == (set(), TILED)
    assert model.content_id == plain.content_id
    for name in TENSORS.keys() - {"plain", "carried"}:
        w, blocks = model[name], plain[name].data
        assert_same_bits(w.data, blocks)
        assert_same_bits(w.dequantize(), plain[name].dequantize())
        if len(w.shape) == 3:
            w, blocks = w[-1], blocks[-1]
            assert_same_bits(w.data, blocks)
        check_product(w, blocks)
        check_product(pickle.loads(pickle.dumps(w)), blocks)


def test_the_variant_holds_only_what_changes_and_is_built_once(path, cache_folder):
    model = load(path, "avx2")
    (variant,) = cache_folder.glob("*.variant")
    validate(variant)
    built = variant.stat()
    assert built.st_size < path.stat().st_size
    assert stored(load(path, "avx2")) == stored(model)
    assert variant.stat().st_ino == built.st_ino
    assert np.shares_memory(model["embed"].data, model._container.bytes)
    assert np.shares_memory(model["embed"]._bytes(), model["head"]._bytes())


def test_copies_in_other_layouts_have_a_variant_of_their_own(path, tmp_path, cache_folder):
    other = write_model(tmp_path / "other.bin", "portable", TENSORS)
    assert stored(load(other, "avx2")) == stored(load(path, "avx2"))
    assert len(list(cache_folder.glob("*.variant"))) == 2


@pytest.mark.parametrize("named", ["portable", "avx2", "avx512"])
def test_blocks_get_their_kernel_form_whatever_layout_the_header_names(tmp_path, named):
    path = write_model(tmp_path / "blocks.bin", named, {"up": ("q4_K", (32, 256))})
    model = load(path, "avx2")
    assert tiled(model) == {"up"}
    check_product(model["up"], model["up"].data)


def test_blocks_that_the_first_release_carried_are_multiplied(tmp_path):
    (path := tmp_path / "released.bin").write_bytes(golden.read("opaque"))
    model, blocks = load(path), golden.opaque_blocks()
    for dtype in GGUF_DTYPES:
        check_product(model[dtype], blocks[dtype])


def test_a_damaged_source_is_not_cached(path, cache_folder):
    flip_byte(path, 1_500_000)
    with pytest.raises(FormatError, match="'embed' is damaged"):
        load(path, "avx2")
    assert not list(cache_folder.glob("*.variant"))


def test_products_work_without_a_cache(path):
    with pytest.warns(RuntimeWarning, match="cannot use the cache"):
        model = load(path, "avx2", cache_dir=path / "below a file")
    check_product(model["up"], model["up"].data)


def test_products_see_writes_to_a_writable_model(path):
    w = load(path, "avx2", writable=True)["up"]
    w.data[:] = 0
    assert not matmul(np.ones(96), w).any()


@pytest.mark.parametrize("layout", ["portable", "avx512"])
def test_the_slots_of_an_expert_cache(path, layout):
    model = load(path, "portable", reorder="memory")
    wanted = [(0, n, model[STACK][n]) for n in (2, 0)] + [(1, 1, model[EXPERT.format(1)])]
    with ExpertCache(path, slots=1, layout=layout) as cache:
        for layer, expert, expected in wanted:
            with cache.acquire(layer, [expert]) as (slot,):
                (role,) = cache.weights(layer).values()
                assert role[slot]._spec.tiling.rows == (16 if layout == "avx512" else 1)
                assert_same_bits(role[slot].data, expected.data)
                check_product(role[slot], expected.data)
