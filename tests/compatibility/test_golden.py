"""Files that format version 1's first writer wrote open, with the right values, for ever."""

import hashlib

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, save, validate
from llama_convert.loader import ExpertCache, PackedTensor, load, load_state
from support import golden
from support.spec_reader import OPAQUE_BLOCKS, SpecFile

# Name: the content id, and the start of the file's SHA-256.
PINNED = {
    "plain": ("b02bcf59fc7134eabd042752623462a7", "48472497ec4146e8"),
    "packed-portable": ("340def216f0f31d86456dbbddca6d25b", "964957012b83e7d7"),
    "packed-ssse3": ("340def216f0f31d86456dbbddca6d25b", "28b2bc53b67a542a"),
    "packed-avx2": ("340def216f0f31d86456dbbddca6d25b", "f6521bb14ebed980"),
    "packed-avx512": ("340def216f0f31d86456dbbddca6d25b", "816af331915d5586"),
    "experts": ("790c69242059c4722e8bfa5f83d75981", "8b682bffbef863c7"),
    "opaque": ("4a2e30ae3daf55b89dea223ad7659185", "48c6b957600ff34a"),
    "variant": ("2d4183ed7e9eb6f74be817a27526b242", "15fc973901a8a277"),
    "state": ("30c163f6e14e53042e2a330fd731b474", "98d4e35e18ec571f"),
    "pieces": ("1e599c4eb776215ab1fa61d0eae3c116", "a8cb47247516a019"),
}
PACKED_ID = PINNED["packed-portable"][0]


@pytest.fixture
def copy_of(tmp_path):
    def copy(name):
        path = tmp_path / f"{name}.bin"
        path.write_bytes(golden.read(name))
        return path

    return copy


def check_values(found, expected):
    assert set(found) == set(expected)
    for name, array in expected.items():
        tensor = found[name]
        values = tensor.dequantize() if isinstance(tensor, PackedTensor) else tensor
        np.testing.assert_array_equal(values, array, name, strict=True)


def packed_types(model):
    return {name: t.dtype for name, t in model.items() if isinstance(t, PackedTensor)}


@pytest.mark.parametrize("name", golden.FILES)
def test_it_is_unchanged_and_valid(name, copy_of):
    data = golden.read(name)
    content_id = SpecFile(data).verify().content_id().hex()
    assert (content_id, hashlib.sha256(data).hexdigest()[:16]) == PINNED[name]
    validate(copy_of(name))


def test_plain_types(copy_of):
    with load(copy_of("plain")) as model:
        check_values(model, golden.plain_tensors())
        assert np.shares_memory(model["alias"], model["f32"])
        assert (model.metadata, dict(model.assets)) == (golden.METADATA, golden.ASSETS)
        assert model.content_id == PINNED["plain"][0]


@pytest.mark.parametrize("wanted", golden.LAYOUTS)
@pytest.mark.parametrize("stored", golden.LAYOUTS)
def test_packed_types(stored, wanted, copy_of):
    with load(copy_of(f"packed-{stored}"), wanted, reorder="memory") as model:
        assert (model.layout, model.content_id) == (wanted, PACKED_ID)
        check_values(model, golden.packed_tensors())
        assert packed_types(model) == golden.PACKED_TYPES
        assert [name for name in packed_types(model) if model[name].transposed] == [
            golden.TRANSPOSED
        ]
        assert np.shares_memory(model["alias"].data, model["q8_0"].data)
        assert {name: model[name].multiplier for name in golden.MULTIPLIERS} == golden.MULTIPLIERS
        alpha = model["intgemm8shiftedAlpha"]
        assert alpha.activation_multiplier == golden.ALPHA
        sums = golden.packed_tensors()["intgemm8shiftedAlpha"].sum(axis=1) * alpha.multiplier
        assert alpha.row_sums[: len(sums)].tolist() == sums.tolist()
        assert dict(model.assets) == golden.ASSETS
        assert golden.METADATA.items() <= model.metadata.items()


def test_several_pieces(copy_of):
    with load(copy_of("pieces"), verify=True) as model:
        check_values(model, golden.piece_tensors())
        assert packed_types(model) == {"q4_0": "q4_0", "intgemm8shifted": "intgemm8shifted"}


def test_experts_through_load(copy_of):
    with load(copy_of("experts")) as model:
        check_values(model, golden.expert_tensors())
        assert list(packed_types(model).values()) == ["q8_0"] * 3


def test_experts_through_the_cache(copy_of):
    expected = golden.expert_tensors()
    with ExpertCache(copy_of("experts"), slots=1) as cache:
        assert {layer: cache.expert_count(layer) for layer in cache.layers} == {0: 2, 1: 3}
        for expert in range(2):
            with cache.acquire(0, [expert]) as (slot,):
                roles = cache.weights(0)
                found = {n.replace(".up", f".{expert}.up"): roles[n][slot] for n in roles}
                check_values(found, {n: a for n, a in expected.items() if f".{expert}.up" in n})
        for expert in range(3):
            with cache.acquire(1, [expert]) as (slot,):
                found = {name: role[slot] for name, role in cache.weights(1).items()}
                check_values(found, {n: a[expert] for n, a in expected.items() if "up_proj" in n})


def test_opaque_types(copy_of):
    with load(copy_of("opaque")) as model:
        assert packed_types(model) == {name: name for name in OPAQUE_BLOCKS}
        for name, blocks in golden.opaque_blocks().items():
            assert model[name].shape == (2, OPAQUE_BLOCKS[name][0])
            assert model[name].data.tobytes() == blocks.tobytes()


def test_a_cached_variant_is_still_used(copy_of, cache_folder):
    source = copy_of("packed-ssse3")
    load(source, "avx2").close()
    (cached,) = cache_folder.glob("*.variant")
    cached.unlink()
    cached.write_bytes(golden.read("variant"))
    with load(source, "avx2", verify=True) as model:
        check_values(model, golden.packed_tensors())
    assert cached.read_bytes() == golden.read("variant")  # a rebuilt one names another source


def test_state(copy_of):
    path = copy_of("state")
    state = load_state(path, model=PACKED_ID)
    check_values(state, golden.state_arrays())
    assert state.metadata == {"tokens": [5, 7]}
    with pytest.raises(FormatError):
        load_state(path, model=PINNED["plain"][0])


def test_the_same_tensors_still_get_the_same_content_id(copy_of, tmp_path):
    """Saved state is bound to that id, so it must outlive a new conversion."""
    save(golden.plain_tensors(), tmp_path / "saved.bin")
    assert load(tmp_path / "saved.bin").content_id == PINNED["plain"][0]
    for name in "packed-avx512", "experts", "opaque", "pieces":
        convert(copy_of(name), tmp_path / f"new-{name}.bin", layout="ssse3")
        assert load(tmp_path / f"new-{name}.bin", "ssse3").content_id == PINNED[name][0]
