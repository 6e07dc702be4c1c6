"""Feeding, saving and resuming, and what is refused."""

import _thread
import copy
import multiprocessing
import signal
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_convert.format import FormatError
from llama_convert.loader import load_state, save_state
from llama_convert.runtime import Decoder, UnsupportedModelError
from support.forking import skip_unless_children_can_thread
from support.random_models import (
    SHAPE,
    VOCABULARY,
    random_model,
    random_tensors,
    random_tokens,
    save_model,
)
from support.reference import assert_same_bits

CONFIG = {"model_type": "llama"} | SHAPE
TOKENS = random_tokens(300)
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def decoder(llama):
    return Decoder(llama)


def after(decoder, tokens):
    context = decoder.context()
    if tokens:
        context.feed(tokens)
    return context


def saved(context):
    state = bytearray(context.state_size())
    assert context.save(state) == len(state)
    return state


def test_what_feed_gives_belongs_to_the_caller(decoder):
    context = decoder.context()
    first = context.feed(np.array(TOKENS[:5], np.uint8))
    kept = first.copy()
    every = context.feed(tuple(TOKENS[5:8]), all_logits=True)
    context.tokens.clear()
    assert (first.shape, every.shape, every.dtype) == ((VOCABULARY,), (3, VOCABULARY), np.float32)
    assert_same_bits(first, kept)
    assert context.tokens == TOKENS[:8]


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([], ValueError, "no tokens"),
        ([1, VOCABULARY], ValueError, f"id {VOCABULARY} is out of range"),
        ([-1], ValueError, "id -1 is out of range"),
        ([1, 1 << 70], ValueError, "out of range"),
        ([1] * 636, ValueError, "context length of 640"),
        ([[1, 2]], ValueError, "sequence of token ids"),
        ("text", ValueError, "sequence of token ids"),
        ([1.0], TypeError, "integers"),
        ([True], TypeError, "integers"),
    ],
)
def test_a_refused_feed_changes_nothing(decoder, ids, error, message):
    context = after(decoder, TOKENS[:5])
    before = saved(context)
    with pytest.raises(error, match=message):
        context.feed(ids)
    assert saved(context) == before


def test_the_whole_context_can_be_used(decoder):
    context = after(decoder, [1] * 639)
    assert np.isfinite(context.feed([2])).all()


def test_a_feed_that_fails_half_way_changes_nothing(tmp_path):
    tensors = random_tensors(CONFIG)
    tensors["model.embed_tokens.weight"][7] = np.nan
    decoder = Decoder(save_model(tmp_path / "model.bin", CONFIG, tensors))
    context = after(decoder, [1, 2, 3])
    before = saved(context)
    with pytest.raises(FormatError, match="not finite"):
        context.feed([4] * 400 + [7])
    assert saved(context) == before
    context.feed([5] * 40)
    assert saved(context) == saved(after(decoder, [1, 2, 3] + [5] * 40))


def test_ctrl_c_stops_a_long_prompt(tmp_path, request):
    # A shell starts background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    length = 1 << 17  # a minute of work
    path = random_model(tmp_path / "model.bin", max_position_embeddings=length)
    context = after(Decoder(path), TOKENS[:5])
    before = saved(context)

    def interrupt():
        while context._state.length <= 5:
            time.sleep(0.001)
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        context.feed(np.ones(length - 5, int))
    assert saved(context) == before


@pytest.mark.parametrize("length", [0, 1, 33, 256, 257])
def test_a_resumed_context_continues_with_the_same_bits(decoder, llama, length, tmp_path):
    context = after(decoder, TOKENS[:length])
    state, path = saved(context), tmp_path / "state.bin"
    context.save(path)
    assert path.read_bytes() == state
    wanted = context.feed(TOKENS[length:], all_logits=True)
    for source in (path, bytes(state) + b"spare room"):
        resumed = Decoder(llama, layout="portable").context(source)
        assert resumed.tokens == TOKENS[:length]
        assert_same_bits(resumed.feed(TOKENS[length:], all_logits=True), wanted)
    assert path.read_bytes() == state


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way(decoder, duplicate):
    original = after(decoder, TOKENS[:9])
    branch = duplicate(original)

    branch.feed([1, 2])

    assert_same_bits(original.feed([3]), decoder.context().feed([*TOKENS[:9], 3]))
    assert_same_bits(branch.feed([4]), decoder.context().feed([*TOKENS[:9], 1, 2, 4]))


def test_sizing_and_saving_hold_no_second_copy(tmp_path):
    context = after(Decoder(random_model(tmp_path / "model.bin", head_dim=512)), TOKENS)
    state = saved(context)
    tracemalloc.start()
    context.state_size()
    context.save(state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(state) / 10


def test_state_of_other_weights_or_settings_is_refused(tmp_path):
    def decoder(name, seed=0, **changes):
        return Decoder(save_model(tmp_path / name, CONFIG | changes, random_tensors(CONFIG, seed)))

    state = saved(after(decoder("first"), TOKENS[:5]))
    assert decoder("copy").context(state).tokens == TOKENS[:5]
    with pytest.raises(FormatError, match="another model"):
        decoder("weights", seed=1).context(state)
    with pytest.raises(FormatError, match=r"another model|other settings"):
        decoder("settings", rope_theta=500.0).context(state)


@pytest.mark.parametrize(
    ("arrays", "metadata", "message"),
    [
        ({}, {"llama_convert.context": 3}, "later release"),
        ({}, {"settings": "0"}, "other settings"),
        ({}, {"cached": 6}, "do not fit"),
        ({}, {"cached": "5"}, "do not fit"),
        ({"tokens": np.full(5, VOCABULARY, np.int32)}, {}, "do not fit"),
        ({"keys.0.0": np.zeros(1 << 16, np.float16)}, {}, "do not fit"),
    ],
)
def test_state_that_was_edited_is_refused(decoder, arrays, metadata, message, tmp_path):
    state, path = load_state(saved(after(decoder, TOKENS[:5]))), tmp_path / "state.bin"
    save_state(dict(state) | arrays, path, model=decoder._model, metadata=state.metadata | metadata)
    with pytest.raises(FormatError, match=message):
        decoder.context(path)


def test_state_that_is_damaged_or_no_context_is_refused(decoder, tmp_path):
    state = saved(after(decoder, TOKENS))
    state[len(state) // 2] ^= 1
    with pytest.raises(FormatError, match="checksum"):
        decoder.context(state)
    save_state({"x": np.ones(3)}, tmp_path / "state.bin", model=decoder._model)
    with pytest.raises(FormatError, match="not a saved context"):
        decoder.context(tmp_path / "state.bin")


def continuation(decoder, seed):
    context = after(decoder, random_tokens(60, seed))
    return np.array([context.feed([token]) for token in TOKENS[:8]])


def test_one_decoder_serves_many_threads(llama):
    decoder = Decoder(llama)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(continuation, [decoder] * 12, range(12)))
    for seed, logits in enumerate(found):
        assert_same_bits(logits, continuation(decoder, seed))


def test_forked_workers_use_their_parents_decoder_and_context(decoder):
    skip_unless_children_can_thread()
    context, wanted = after(decoder, TOKENS[:100]), after(decoder, TOKENS[:100]).feed(TOKENS[100:])
    before = saved(context)
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same_bits(context.feed(TOKENS[100:]), wanted), daemon=True
    )
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
    assert saved(context) == before


@pytest.mark.parametrize(
    ("config", "tensors", "error", "message"),
    [
        ({}, {UP: None}, FormatError, f"missing .'{UP}'"),
        ({}, {UP: np.ones((96, 32), np.float32)}, FormatError, f"'{UP}' has shape"),
        ({}, {UP: np.ones((96, 64), np.int8)}, UnsupportedModelError, f"'{UP}' is int8"),
        ({"model_type": "mamba"}, {}, UnsupportedModelError, "mamba"),
        ({"hidden_act": "mish"}, {}, UnsupportedModelError, "mish"),
        ({"rope_scaling": {"rope_type": "axial"}}, {}, UnsupportedModelError, "axial"),
        ({"is_causal": False}, {}, UnsupportedModelError, "is_causal"),
    ],
)
def test_models_that_are_refused(config, tensors, error, message, tmp_path):
    present = {n: w for n, w in (random_tensors(CONFIG) | tensors).items() if w is not None}
    with pytest.raises(error, match=f"model.bin: .*{message}"):
        Decoder(save_model(tmp_path / "model.bin", CONFIG | config, present))


def test_arguments_that_are_refused(llama):
    with pytest.raises(ValueError, match="threads must be at least 1"):
        Decoder(llama, threads=0)
    with pytest.raises(FormatError, match="has no experts"):
        Decoder(llama, expert_budget="1G")
