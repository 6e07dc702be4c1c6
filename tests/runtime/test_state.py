"""A state gives the same bits however its text is split, batched, saved, rewound or forked."""

import copy

import numpy as np
import pytest

from llama_convert.native.runtime import SPAN
from llama_convert.runtime import Decoder
from llama_convert.runtime.network import Feed
from llama_convert.runtime.saving import digest
from llama_convert.runtime.state import State
from support.random_models import MIXTURE, VOCABULARY, random_model, random_tokens
from support.reference import assert_same_bits

WINDOW = 40
MODELS = {
    "pages": {},
    "windows": {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "num_hidden_layers": 3,
    },
    "convolutions": {"model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1]},
    "the delta rule": {
        "model_type": "qwen3_5_text",
        "head_dim": 16,
        "full_attention_interval": 2,
        "num_hidden_layers": 3,
        **{f"linear_{part}_head_dim": 24 for part in ("key", "value")},
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "shared caches": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": WINDOW,
        "head_dim": 16,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "latent attention": {
        "model_type": "deepseek_v3",
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"), 32),
        **dict.fromkeys(("qk_rope_head_dim", "v_head_dim"), 8),
    },
    "dense layers among experts": MIXTURE | {"mlp_only_layers": [1]},
}
IDS = np.array(random_tokens(600))


@pytest.fixture(scope="module", params=MODELS)
def decoder(request, tmp_path_factory):
    return Decoder(
        random_model(tmp_path_factory.mktemp("state") / "m.bin", **MODELS[request.param])
    )


@pytest.fixture(scope="module")
def wanted(decoder):
    return decoder.context().feed(IDS, all_logits=True)


def read(decoder, state, end, wanted=1):
    return decoder._network.step([Feed(state, IDS[state.length : end], wanted)])[0]


def new_state(decoder):
    return State(decoder._network.layout)


def test_any_split(decoder, wanted):
    context, start = decoder.context(), 0
    for end in (1, 2, 3, 7, 255, 256, 257, 520, 521, 600):
        assert_same_bits(context.feed(IDS[start:end]), wanted[end - 1])
        start = end


def test_several_states_in_one_step(decoder, wanted):
    spans = [(0, 300, 2), (250, 251, 1), (5, 9, 0), (290, 590, 280), (0, 1, 1)]
    states = [new_state(decoder) for _ in spans]
    for state, (start, _, _) in zip(states, spans, strict=True):
        read(decoder, state, start, 0)
    feeds = [Feed(s, IDS[a:b], rows) for s, (a, b, rows) in zip(states, spans, strict=True)]
    for found, state, (_, end, rows) in zip(
        decoder._network.step(feeds), states, spans, strict=True
    ):
        assert_same_bits(found, wanted[end - rows : end])
        assert_same_bits(read(decoder, state, end + 1)[0], wanted[end])


@pytest.mark.parametrize("length", [0, 3, 256, 300, 550])
def test_a_mark_can_be_returned_to_again_and_again(decoder, wanted, length):
    state = new_state(decoder)
    read(decoder, state, length, 0)
    state.mark()
    before = {name: array.copy() for name, array in state.arrays().items()}
    for _ in range(2):
        decoder._network.step([Feed(state, IDS[: 600 - length], 0)])
        state.rewind(length)
        assert state.length == length
        np.testing.assert_equal(state.arrays(), before)
    assert_same_bits(read(decoder, state, 600)[0], wanted[-1])


@pytest.mark.parametrize("length", [100, 590])
def test_without_a_mark_it_goes_back_as_far_as_it_must(decoder, wanted, length):
    state = new_state(decoder)
    read(decoder, state, 600)
    state.rewind(length)
    is_lost = state.layout.floats or (state.layout.forgets and length < 2 * SPAN)
    assert state.length == (0 if is_lost else length)
    assert_same_bits(read(decoder, state, length + 1)[0], wanted[length])


def test_forks_do_not_disturb_each_other(decoder, wanted):
    first = decoder.context()
    first.feed(IDS[:300])
    second = copy.copy(first)
    first.feed(IDS[:100])
    assert_same_bits(second.feed(IDS[300:310]), wanted[309])
    first._state.rewind(10)
    first.feed(IDS[:50])
    assert_same_bits(second.feed(IDS[310:]), wanted[-1])


@pytest.mark.parametrize("length", [1, 256, 599])
def test_saved_and_resumed(decoder, wanted, length):
    context = decoder.context()
    context.feed(IDS[:length])
    context.save(saved := bytearray(context.state_size()))
    assert_same_bits(decoder.context(saved).feed(IDS[length:]), wanted[-1])


def test_a_step_that_fails_midway_leaves_no_trace(decoder, wanted, monkeypatch):
    context = decoder.context()
    context.feed(IDS[:300])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(State, "advance", lambda state, rows: 1 / 0)
        context.feed(IDS[:20])
    assert_same_bits(context.feed(IDS[300:]), wanted[-1])


def test_windowed_layers_keep_only_their_window(tmp_path):
    settings = MODELS["windows"] | {"max_position_embeddings": 8192}
    context = Decoder(random_model(tmp_path / "m.bin", **settings)).context()
    context.feed(random_tokens(8192))
    held = [sum(page is not None for page in pages) for pages in context._state.pages]
    assert held == [1, 8192 // SPAN]
    one_layer = 2 * 2 * 16 * 2  # bytes a position
    assert context.state_size() < 1.1 * (8192 + 2 * SPAN) * one_layer


DIGESTS = {
    "pages": "28040f8fd98bc2970771d399f620f2c7",
    "windows": "daa6ad90a283026848dad5d1ef6b1a0e",
    "convolutions": "d66d9c805cdb5b9cb4eeb43fb7bc237d",
    "the delta rule": "bca8e9b51705b0881c0bafe8fa5fe416",
    "shared caches": "d8bf61f955787499f3757cb7bc62012d",
    "latent attention": "4d7889df19f30224590c651d3b288bcd",
    "dense layers among experts": "7cc3d064543c623327e9ad3d2ccbe791",
}


def test_the_digest_that_saved_contexts_have_stays(decoder, request):
    assert digest(decoder._network.spec) == DIGESTS[request.node.callspec.params["decoder"]]
