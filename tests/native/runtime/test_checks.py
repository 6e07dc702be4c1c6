"""The C checks every size itself, whatever the Python above it does."""

import math

import numpy as np
import pytest

from llama_convert.loader.multiply import kernel_matrix
from llama_convert.native import runtime as kernels
from llama_convert.native.runtime import (
    SPAN,
    Activation,
    Attention,
    Block,
    FeedForward,
    Linear,
    Mixture,
    Norm,
    Projection,
)

WIDTH, HEADS, HEAD_SIZE, EXPERTS, ROWS = 32, 2, 16, 4, 3
PAGE_SIZE = HEADS * 2 * SPAN * HEAD_SIZE


def ones(count):
    return np.ones(count, np.float32).tobytes()


def norm(width, bias=None):
    return Norm(ones(width), bias, 1e-5, False)


def linear(outputs, inputs=WIDTH, bias=None):
    return Linear(kernel_matrix(np.full((outputs, inputs), 0.01, np.float32)), bias)


def projection(outputs, inputs=WIDTH):
    return Projection((linear(outputs, inputs),))


def attention(**changes):
    whole = Attention(projection(3 * WIDTH), projection(WIDTH), HEADS, HEADS, HEAD_SIZE, 0, 0.25)
    return Block(attention=whole._replace(**changes))


def network(inner=8, width=WIDTH):
    return FeedForward(projection(2 * inner, width), projection(width, inner), Activation.SILU)


def feed_forward(**changes):
    return Block(feed_forward=network()._replace(**changes))


def mixture(**changes):
    return Block(mixture=Mixture(projection(EXPERTS), EXPERTS, 2, True)._replace(**changes))


def page(size=PAGE_SIZE):
    return np.zeros(size, np.float16)


def run(*blocks, hidden=None, sequences=((ROWS, 0, None),), kept=ROWS, fetch=None, tap=None):
    hidden = np.ones((ROWS, WIDTH), np.float32) if hidden is None else hidden
    checked = tuple(map(kernels.check_block, blocks))
    kernels.run_blocks(checked, hidden, sequences, kept, 2, tap, fetch)
    return hidden


def experts(*networks):
    return lambda tag, wanted: tuple(each and kernels.check_expert(each) for each in networks)


def last_wanted(tag, wanted):
    assert set(wanted) <= set(range(EXPERTS))
    return (*[None] * (len(wanted) - 1), kernels.check_expert(network()))


def test_the_sound_records_run():
    blocks = attention(), feed_forward(), mixture()
    hidden = run(*blocks, sequences=((ROWS, 0, (page(),)),), fetch=last_wanted)
    assert (hidden > 1).all()


BAD_BLOCKS = {
    "one transform": [Block(), attention()._replace(feed_forward=network())],
    "does not fit the block": [
        feed_forward()._replace(**{field: norm(WIDTH + 1)})
        for field in ("input_norm", "output_norm", "sum_norm")
    ],
    "weight and bias differ": [feed_forward()._replace(input_norm=norm(WIDTH, ones(3)))],
    "whole floats": [attention(frequencies=b"12345"), attention(frequencies=b"")],
    "bias has the wrong length": [feed_forward(first=Projection((linear(16, bias=ones(15)),)))],
    "one to three": [feed_forward(first=Projection((linear(4),) * count)) for count in (0, 4)],
    "differ in their inputs": [feed_forward(first=Projection((linear(8), linear(8, 31))))],
    "do not fit each other": [
        feed_forward(first=projection(17)),
        feed_forward(last=projection(WIDTH + 1, 8)),
    ],
    "no such activation": [feed_forward(activation=len(Activation))],
    "heads are too large": [attention(head_size=0), attention(head_size=513)],
    "equal groups": [attention(kv_heads=0), attention(kv_heads=3)],
    "do not fit the heads": [
        attention(kv_heads=1),
        attention(heads=0),
        attention(last=projection(WIDTH, 16)),
        attention(last=projection(16)),
    ],
    "norm does not fit the heads": [attention(query_norm=norm(8)), attention(key_norm=norm(48))],
    "RoPE turns more": [attention(frequencies=ones(9))],
    "count is too large": [attention(layer=1 << 31)],
    "top_k": [mixture(top_k=0), mixture(top_k=EXPERTS + 1)],
    "router does not fit": [mixture(experts=EXPERTS - 1), mixture(experts=EXPERTS + 1)],
    "shared expert": [mixture(shared=network(width=16))],
}


@pytest.mark.parametrize("message", BAD_BLOCKS)
def test_blocks_whose_sizes_disagree(message):
    for block in BAD_BLOCKS[message]:
        with pytest.raises(ValueError, match=message):
            kernels.check_block(block)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("whole, aligned rows", {"hidden": np.ones(WIDTH + 1, np.float32)}),
        ("whole, aligned rows", {"hidden": np.ones(4 * ROWS * WIDTH + 1, np.uint8)[1:]}),
        ("differ in rows", {"sequences": ((ROWS + 1, 0, None),)}),
        ("differ in rows", {"sequences": ()}),
        ("out of range", {"sequences": ((ROWS, 1, None),)}),
        ("out of range", {"sequences": ((ROWS, -1, (page(),)),)}),
        ("out of range", {"sequences": ((ROWS, kernels.MAX_POSITIONS, (page(),)),)}),
        ("too few pages", {"sequences": ((ROWS, SPAN - 1, (page(),)),)}),
        ("page is too small", {"sequences": ((ROWS, 0, (page(PAGE_SIZE - 1),)),)}),
        ("drop rows", {"kept": 1}),
        ("drop rows", {"kept": ROWS + 1, "sequences": ((ROWS, 0, (page(),)),)}),
    ],
)
def test_steps_whose_sizes_disagree(message, arguments):
    with pytest.raises(ValueError, match=message):
        run(attention(), **arguments)


def test_blocks_that_do_not_go_together():
    with pytest.raises(ValueError, match="no blocks"):
        run()
    with pytest.raises(ValueError, match="differ in width"):
        run(feed_forward(), Block(feed_forward=network(width=16)))
    with pytest.raises(ValueError, match="page is too small"):
        run(attention(layer=1), sequences=((ROWS, 0, (page(),)),))


@pytest.mark.parametrize(
    ("message", "networks"),
    [
        ("entry for each", [network()]),
        ("entry for each", [network()] * 3),
        ("at least one", [None, None]),
        ("wrong shape", [None, network(width=16)]),
        ("wrong shape", [network(), network(inner=9)]),
    ],
)
def test_experts_that_do_not_fit(message, networks):
    with pytest.raises(ValueError, match=message):
        run(mixture(), fetch=experts(*networks))


def test_an_exception_from_a_callback_comes_through():
    with pytest.raises(ZeroDivisionError):
        run(feed_forward(), tap=lambda *_: 1 / 0)


def test_single_operations_check_their_rows():
    x = np.ones((ROWS, WIDTH), np.float32)
    with pytest.raises(ValueError, match="differ in rows"):
        kernels.project_rows(projection(8), x, np.empty((ROWS + 1, 8), np.float32), 1)
    with pytest.raises(ValueError, match="whole, aligned rows"):
        kernels.normalize_rows(norm(WIDTH - 1), x, 1)
    with pytest.raises(ValueError, match="expected a norm"):
        kernels.normalize_rows(None, x, 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e9])
def test_keys_that_f16_cannot_hold(value, isa):
    with pytest.raises(FloatingPointError):
        run(attention(), hidden=np.full((ROWS, WIDTH), value, np.float32))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_router_that_is_not_finite_still_chooses_experts_that_exist(value, isa):
    hidden = run(mixture(), hidden=np.full((ROWS, WIDTH), value, np.float32), fetch=last_wanted)
    assert not np.isfinite(hidden).any()


EXACT = {
    Activation.SILU: lambda x: x / 2 * (1 + math.tanh(x / 2)),
    Activation.GELU_ERF: lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    Activation.GELU_TANH: lambda x: (
        x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    ),
}


@pytest.mark.parametrize("activation", Activation)
def test_activations_match_libm(activation, isa):
    x = np.float32([*np.linspace(-12, 12, 62), -1e4, 1e4]).reshape(-1, WIDTH)
    same = Projection((Linear(kernel_matrix(np.eye(WIDTH, dtype=np.float32))),))
    block = Block(feed_forward=FeedForward(same, same, activation))
    found = run(block, hidden=x.copy(), sequences=((2, 0, None),), kept=2)
    wanted = [value + EXACT[activation](value) for value in x.ravel().tolist()]
    np.testing.assert_allclose(found.ravel(), wanted, rtol=5e-7, atol=5e-7)
