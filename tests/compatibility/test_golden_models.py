"""Whole models that release 1.0 wrote still run, and give the logits that they gave then."""

import hashlib

import numpy as np
import pytest

from llama_convert.convert import convert
from llama_convert.format import FormatError, validate
from llama_convert.loader import ExpertCache, load, load_state, matmul
from llama_convert.runtime import Decoder
from support import golden
from support.gguf_blocks import Blocks
from support.golden_models import K_QUANTS, MIXTURES, SAVED_TOKENS, TOKENS, k_quant_blocks, unpack
from support.reference import assert_same_bits

# Name: the start of the file's SHA-256.
PINNED = {
    "context-logits": "16d290873c754644",
    "gemma3": "bb34618fed853985",
    "gemma3-context": "e419331651818175",
    "k-quants-context": "0c4f2a9d0b685c56",
    "mixtral-context": "84aa6e06c38eb34c",
    "generation": "b347e97e0e330599",
    "granite": "2da2c14ed52a763e",
    "k-quants": "1016da9f5034dc25",
    "logits": "8e69c119a195edda",
    "mixtral": "3caee4de0d20e15e",
}
K_QUANTS_ID = "bcbe1a0ca865dd45bc52df0bc59e1744"
# Activations are rounded to 8 bits, so a last bit that differs can grow to this.
TOLERANCE = 0.02


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def adapter():
    pytest.importorskip("transformers")
    return pytest.importorskip("llama_convert.loader.torch")


@pytest.fixture
def released_logits(tmp_path):
    return load_state(unpack("logits", tmp_path))


def assert_near(found, wanted):
    assert np.linalg.norm(np.asarray(found) - wanted) < TOLERANCE * np.linalg.norm(wanted)


def decoded(path, **options):
    return Decoder(path, **options).context().feed(TOKENS, all_logits=True)


@pytest.mark.parametrize("name", PINNED)
def test_it_is_unchanged_and_valid(name, tmp_path):
    path = unpack(name, tmp_path)
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == PINNED[name]
    validate(path)


@pytest.mark.parametrize("layout", golden.LAYOUTS)
def test_k_quants_keep_their_blocks_and_are_multiplied(layout, tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 256), np.float32)
    with load(unpack("k-quants", tmp_path), layout, verify=True) as model:
        assert model.content_id == K_QUANTS_ID
        for name, (dtype, _) in K_QUANTS.items():
            blocks = k_quant_blocks(name)
            assert (model[name].dtype, model[name].data.tobytes()) == (dtype, blocks.tobytes())
            assert_same_bits(matmul(x, model[name]), Blocks(dtype, blocks).matmul(x))


def test_k_quants_get_a_kernel_form_even_in_the_layout_that_they_name(tmp_path, cache_folder):
    load(unpack("k-quants", tmp_path), "avx2").close()
    assert len(list(cache_folder.glob("*.variant"))) == 1


def test_k_quants_run_alike_in_torch_and_in_the_runtime(adapter, torch, tmp_path):
    path = unpack("k-quants", tmp_path)
    assert_near(adapter.load_model(path)(torch.tensor([TOKENS])).logits[0], decoded(path))


@pytest.mark.parametrize("name", MIXTURES)
def test_mixtures_in_the_runtime(name, released_logits, tmp_path):
    assert_near(decoded(unpack(name, tmp_path)), released_logits[name])


@pytest.mark.parametrize(
    ("name", "budget"), [("mixtral", None), ("mixtral", "1M"), ("granite", None)]
)
def test_mixtures_in_torch(name, budget, adapter, torch, released_logits, tmp_path):
    model = adapter.load_model(unpack(name, tmp_path), expert_budget=budget)
    assert_near(model(torch.tensor([TOKENS])).logits[0], released_logits[name])


def test_granite_takes_an_expert_budget_once_it_is_converted_again(released_logits, tmp_path):
    path = unpack("granite", tmp_path)
    with pytest.raises(FormatError, match=r"convert .* again"):
        Decoder(path, expert_budget="1M")
    with pytest.raises(FormatError, match="convert the model again"):
        ExpertCache(path, slots=1)
    convert(path, tmp_path / "again.bin")
    assert_near(decoded(tmp_path / "again.bin", expert_budget="1M"), released_logits["granite"])


def test_a_saved_generation_goes_on(adapter, torch, released_logits, tmp_path):
    model = adapter.load_model(unpack("mixtral", tmp_path))
    tokens, cache = adapter.load_generation(model, unpack("generation", tmp_path))
    assert (tokens.tolist(), cache.get_seq_length()) == ([TOKENS], SAVED_TOKENS)
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
    logits = model(tokens[:, SAVED_TOKENS:], cache=cache).logits[0]
    assert_near(logits, released_logits["mixtral"][SAVED_TOKENS:])
