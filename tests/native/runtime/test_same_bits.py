"""A model's logits have the same bits on each ISA, thread count and split of the tokens."""

import struct
from itertools import pairwise

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from llama_convert import native
from llama_convert.convert import convert
from llama_convert.format.dtypes import DTYPES
from llama_convert.loader import PackedTensor, load
from llama_convert.runtime import Decoder
from support.random_models import MIXTURE, SHAPE, random_model, random_tokens, save_model
from support.reference import assert_same_bits
from support.tiny_models import FAMILY_ROWS

TOKENS = random_tokens(270)  # more than a page of the cache, and than a step
# Between them, these use every kernel. The digests are of their logits on x86-64 Linux, which
# every other platform must match, or saved contexts would not carry over.
MODELS = {
    "llama": ({"head_dim": 24, "num_key_value_heads": 1}, "b705361084293e19"),
    "mixture": (MIXTURE, "102caa55ea65effb"),
    "gemma2": ({"model_type": "gemma2", "sliding_window": 40, "head_dim": 64}, "b3856910e47f2878"),
    "gpt2": ({"model_type": "gpt2", "activation_function": "gelu"}, "fb6da72764e694b9"),
}
# And these every other op, and its options. Fewer tokens reach all of their code.
OTHER_OPS = {
    "qwen3_5_moe_text": "bdb7cf84c01db216",
    "gemma4_text": "aecf3ca1901308ce",
    "lfm3": "47436b8131ca9ad5",
    "gpt_oss": "fd0baf45c532dfb7",
    "deepseek_v3": "3aa05397804c546d",
    "nemotron_h": "40f7ee06966af78b",
}
BLOCK_TYPES = [name for name, t in DTYPES.items() if t.producible and t.block_elements > 1]


def logits(path, splits=(), tokens=TOKENS, **options):
    context, edges = Decoder(path, **options).context(), [0, *splits, len(tokens)]
    return np.vstack([context.feed(tokens[a:b], all_logits=True) for a, b in pairwise(edges)])


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    settings, digest = MODELS[request.param]
    path = random_model(tmp_path_factory.mktemp("model") / "model.bin", **settings)
    return path, logits(path, threads=1, layout="portable"), digest


def test_on_every_platform(model):
    _, wanted, digest = model
    assert xxh3_64_hexdigest(wanted.tobytes()) == digest


@pytest.mark.parametrize("model_type", OTHER_OPS)
def test_the_other_ops_on_every_platform(model_type, tmp_path):
    path = random_model(tmp_path / "m.bin", model_type=model_type, **FAMILY_ROWS[model_type][1])
    found = logits(path, [1, 20], TOKENS[:24])
    assert xxh3_64_hexdigest(found.tobytes()) == OTHER_OPS[model_type]


def test_on_each_isa(model, isa):
    path, wanted, _ = model
    assert_same_bits(logits(path, [266, 267, 269]), wanted)


@pytest.mark.parametrize("threads", [2, 5])
def test_at_each_thread_count(model, threads):
    path, wanted, _ = model
    assert_same_bits(logits(path, [266, 267, 269], threads=threads), wanted)


def test_for_each_split(model):
    path, wanted, _ = model
    assert_same_bits(logits(path, [1, 2, 5, 31, 33, 100, *range(253, 259), 262]), wanted)


def test_when_only_the_last_logits_are_wanted(model):
    path, wanted, _ = model
    context = Decoder(path).context()
    for start, end in pairwise([0, 3, 268, 269]):
        assert_same_bits(context.feed(TOKENS[start:end]), wanted[end - 1])


def test_a_context_that_another_isa_saved(model, isa):
    path, wanted, _ = model
    with native.using_isa(native.supported_isas()[-1]):
        context = Decoder(path).context()
        context.feed(TOKENS[:261])
        context.save(state := bytearray(context.state_size()))
    assert_same_bits(Decoder(path).context(state).feed(TOKENS[261:], all_logits=True), wanted[261:])


def even_imatrix(path, width):
    """Write one for a layer, in the legacy form: each entry's name, calls and values."""
    modules = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    names = [f"blk.0.{module}.weight".encode() for module in modules]
    values = struct.pack(f"<ii{width}f", 1, width, *[1] * width)
    entries = (struct.pack("<i", len(name)) + name + values for name in names)
    path.write_bytes(struct.pack("<i", len(names)) + b"".join(entries))
    return path


@pytest.mark.filterwarnings("ignore:.*not a Marian model")
@pytest.mark.parametrize("dtype", [*BLOCK_TYPES, "intgemm8", "intgemm16", "f16", "bf16"])
def test_each_type_matches_its_own_weights_in_f32(dtype, tmp_path):
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    config = {"model_type": "llama"} | SHAPE | wide
    random_model(tmp_path / "f32.bin", "f32", **wide)
    options = {"tensor_types": {"*_proj.*": dtype}}
    if DTYPES[dtype].needs_importance:  # without this it would calibrate, which takes long
        options["imatrix"] = even_imatrix(tmp_path / "imatrix.dat", 256)
    convert(tmp_path / "f32.bin", path := tmp_path / "model.bin", **options)
    stored = dict(load(path))
    assert stored["model.layers.0.mlp.up_proj.weight"].dtype != np.float32
    floats = {n: w.dequantize() if isinstance(w, PackedTensor) else w for n, w in stored.items()}
    exact = logits(save_model(tmp_path / "floats.bin", config, floats), tokens=TOKENS[:9])

    found = logits(path, tokens=TOKENS[:9])

    assert np.linalg.norm(found - exact) < 0.1 * np.linalg.norm(exact)  # activations are rounded
    for isa in native.supported_isas():
        with native.using_isa(isa):
            assert_same_bits(logits(path, [1, 3], TOKENS[:9], threads=3), found)
