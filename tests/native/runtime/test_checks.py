"""The C checks every size itself, whatever the Python above it does."""

import math

import numpy as np
import pytest

from llama_convert.loader.packed import kernel_matrix
from llama_convert.models.ops.attention import Attention
from llama_convert.models.ops.mixture import Mixture
from llama_convert.native import runtime as kernels
from llama_convert.native.runtime import SPAN, Linear, Norm, Projection

WIDTH, HEADS, HEAD_SIZE, EXPERTS, ROWS = 32, 2, 16, 4, 3
PAGE_SIZE = HEADS * 2 * SPAN * HEAD_SIZE


def ones(count):
    return np.ones(count, np.float32).tobytes()


def norm(width, bias=None):
    return Norm(ones(width), bias, 1e-5, False)


def linear(outputs, inputs=WIDTH, bias=None):
    return Linear(kernel_matrix(np.full((outputs, inputs), 0.01, np.float32)), bias)


def projection(outputs, inputs=WIDTH):
    return Projection((linear(outputs, inputs),), "tag")


def block(kind, fields, changes):
    return (
        {"kind": kind, "layer": 0, "width": WIDTH, "residual_scale": 1.0, "sum_scale": 1.0}
        | fields
        | changes
    )


def attention(**changes):
    op = Attention(HEADS, HEADS, HEAD_SIZE, 0.25, None, None, None, True, False)
    fields = {"in": projection(3 * WIDTH), "out": projection(WIDTH), "reordered": False}
    return block("attention", vars(op) | fields | {"pool": 0, "offset": 0}, changes)


def network(inner=8, width=WIDTH, kind="expert_"):
    first, last = projection(2 * inner, width), projection(width, inner)
    return {f"{kind}in": first, f"{kind}out": last, "activation": "silu"}


def feed_forward(**changes):
    return block("feed_forward", network(kind="") | {"inner_width": 8, "gated": True}, changes)


def mixture(**changes):
    op = Mixture(EXPERTS, 2, True, 1.0, False, False, 1, 1, 8, 0, 0, False, True, "silu")
    return block("mixture", vars(op) | {"router": projection(EXPERTS)}, changes)


def convolution(**changes):
    fields = {"in": projection(3 * WIDTH), "out": projection(WIDTH), "taps": 3, "offset": 0}
    return block("short_convolution", fields | {"short_convolution": ones(3 * WIDTH)}, changes)


def text(rows=ROWS, start=0, *pages, kept=None, recurrent=None):
    return ((rows, start, rows if kept is None else kept, (pages,) if pages else (), recurrent),)


def page(size=PAGE_SIZE):
    return np.zeros(size, np.float16)


def run(*blocks, hidden=None, sequences=None, fetch=None, hook=None):
    hidden = np.ones((ROWS, WIDTH), np.float32) if hidden is None else hidden
    checked = tuple(map(kernels.check_block, blocks))
    kernels.run_blocks(
        checked, WIDTH, hidden, text() if sequences is None else sequences, 2, hook, fetch
    )
    return hidden


def experts(*networks):
    return lambda tag, wanted: tuple(each and kernels.check_expert(each) for each in networks)


def last_wanted(tag, wanted):
    assert set(wanted) <= set(range(EXPERTS))
    return (*[None] * (len(wanted) - 1), kernels.check_expert(network()))


def test_the_sound_records_run():
    blocks = attention(), feed_forward(), mixture(), convolution()
    hidden = run(*blocks, sequences=text(ROWS, 0, page()), fetch=last_wanted)
    assert (hidden > 1).all()


BAD_BLOCKS = {
    "no such kind": [feed_forward(kind="other")],
    "lacks 'layer'": [{"kind": "attention"}],
    "nothing reads the record's 'sinks'": [feed_forward(sinks=ones(2))],
    "kernel does not fit": [convolution(taps=2), convolution(short_convolution_bias=ones(1))],
    "do not fit the convolution": [convolution(out=projection(8))],
    "order does not fit": [
        feed_forward(out=projection(WIDTH, 8)._replace(order=np.uint32(order).tobytes()))
        for order in (range(WIDTH - 1), range(1, WIDTH + 1))
    ],
    "'sinks' does not have 2": [
        attention(has_sinks=True),
        attention(has_sinks=True, sinks=ones(3)),
    ],
    "experts do not form": [mixture(groups=0), mixture(groups=3)],
    "too many pools": [attention(pool=8)],
    "does not fit the block": [
        feed_forward(**{field: norm(WIDTH + 1)})
        for field in ("input_norm", "output_norm", "sum_norm")
    ],
    "weight and bias differ": [feed_forward(input_norm=norm(WIDTH, ones(3)))],
    "whole floats": [attention(rope=b"12345"), attention(rope=b"")],
    "bias has the wrong length": [feed_forward(**{"in": Projection((linear(16, bias=ones(15)),))})],
    "one to four": [feed_forward(**{"in": Projection((linear(4),) * count)}) for count in (0, 5)],
    "differ in their inputs": [feed_forward(**{"in": Projection((linear(8), linear(8, 31)))})],
    "do not fit each other": [
        feed_forward(**{"in": projection(17)}),
        feed_forward(out=projection(WIDTH + 1, 8)),
    ],
    "no such activation": [feed_forward(activation="relu9")],
    "heads are too large": [attention(head_width=0), attention(head_width=577)],
    "equal groups": [attention(kv_heads=0), attention(kv_heads=3)],
    "do not fit the heads": [
        attention(kv_heads=1),
        attention(heads=0),
        attention(out=projection(WIDTH, 16)),
        attention(out=projection(16)),
    ],
    "norm does not fit the heads": [attention(query_norm=norm(8)), attention(key_norm=norm(48))],
    "RoPE turns more": [attention(rope=ones(9), rope_magnitude=1.0)],
    "count is too large": [attention(layer=1 << 31)],
    "experts_used": [mixture(experts_used=0), mixture(experts_used=EXPERTS + 1)],
    "router does not fit": [mixture(experts=EXPERTS - 1), mixture(experts=EXPERTS + 1)],
    "shared expert": [mixture(shared_width=8, **network(width=16, kind="shared_"))],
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
        ("differ in rows", {"sequences": text(ROWS + 1)}),
        ("differ in rows", {"sequences": ()}),
        ("without its state", {"sequences": text(ROWS, 1)}),
        ("out of range", {"sequences": text(ROWS, -1, page())}),
        ("out of range", {"sequences": text(ROWS, kernels.MAX_POSITIONS, page())}),
        ("out of range", {"sequences": text(ROWS, 0, page(), kept=ROWS + 1)}),
        ("too few pages", {"sequences": text(ROWS, SPAN - 1, page())}),
        ("too small", {"sequences": text(ROWS, 0, page(PAGE_SIZE - 1))}),
    ],
)
def test_steps_whose_sizes_disagree(message, arguments):
    with pytest.raises(ValueError, match=message):
        run(attention(), **arguments)


def test_blocks_that_do_not_go_together():
    with pytest.raises(ValueError, match="no blocks"):
        run()
    with pytest.raises(ValueError, match="too narrow"):
        run(attention(lends=True, carried_at=0))
    with pytest.raises(ValueError, match="differ in width"):
        run(feed_forward(), feed_forward(width=16, **network(width=16, kind="")))
    with pytest.raises(ValueError, match="too small"):
        run(attention(offset=1), sequences=text(ROWS, 0, page()))
    with pytest.raises(ValueError, match="too small"):
        run(convolution(), sequences=text(recurrent=np.zeros(2 * WIDTH - 1, np.float32)))
    for kind, size in ((attention, PAGE_SIZE), (convolution, 2 * WIDTH)):
        with pytest.raises(ValueError, match="overlap"):
            run(kind(), kind(offset=size - 1))


def test_only_pages_before_the_window_may_be_missing():
    sequences = text(ROWS, SPAN + 3, None, page())
    assert (run(attention(window=4), sequences=sequences) > 1).all()
    with pytest.raises(TypeError):
        run(attention(window=5), sequences=sequences)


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
        run(feed_forward(), hook=lambda *_: 1 / 0)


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
    "relu2": lambda x: max(x, 0) ** 2,
    "silu": lambda x: x / 2 * (1 + math.tanh(x / 2)),
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize("activation", EXACT)
def test_activations_match_libm(activation, isa):
    x = np.float32([*np.linspace(-12, 12, 62), -1e4, 1e4]).reshape(-1, WIDTH)
    same = Projection((Linear(kernel_matrix(np.eye(WIDTH, dtype=np.float32))),))
    plain = {"in": same, "out": same, "inner_width": WIDTH, "gated": False}
    found = run(feed_forward(activation=activation, **plain), hidden=x.copy(), sequences=text(2))
    wanted = [value + EXACT[activation](value) for value in x.ravel().tolist()]
    np.testing.assert_allclose(found.ravel(), wanted, rtol=5e-7, atol=5e-7)
