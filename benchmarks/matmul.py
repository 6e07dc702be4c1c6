"""matmul beside the memory's read speed, ONNX Runtime and torch. One thread, unless it says two.

Large products write into arrays that they already have, ours and the peers' alike.
"""

import functools
import itertools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnxruntime import OrtValue

from llama_convert import native
from llama_convert.format.dtypes import DTYPES
from llama_convert.loader.packed import matmul

from .harness import Result, interleave, timed
from .memory import BEYOND_CACHE, fastest_reader
from .packed import activations, matrices, noise

SIDE = 4096
SMALL = 576
BITS = {"q8_0": 8, "q4_0": 4}
ROUNDS = 15
IN_A_ROW = 20  # calls, as the layers of a model make them
ONNX = "ONNX Runtime with IOBinding"


def ours(weights, rows, threads=1):
    """Return a function that multiplies by each matrix in turn."""
    x = activations(rows, weights[0].shape[1])
    out = np.empty_like(x)

    def each():
        for w in weights:
            matmul(x, w, out=out, threads=threads)

    return each


def onnx_runtime(bits, count, rows):
    """The same for MatMulNBits, with blocks of 32 and int8 activations."""
    blocks = SIDE // 32
    nodes, tensors = [], []
    for n in range(count):
        data = noise(SIDE * SIDE * bits // 8).reshape(SIDE, blocks, -1) + np.uint8(n)
        scales = np.full(SIDE * blocks, 0.01 + n, np.float32)
        tensors += [
            numpy_helper.from_array(data, f"w{n}"),
            numpy_helper.from_array(scales, f"s{n}"),
        ]
        options = {"K": SIDE, "N": SIDE, "bits": bits, "block_size": 32, "accuracy_level": 4}
        inputs = ["x", f"w{n}", f"s{n}"]
        nodes.append(
            helper.make_node("MatMulNBits", inputs, [f"y{n}"], domain="com.microsoft", **options)
        )
    x, *ys = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [rows, SIDE])
        for name in ["x", *(node.output[0] for node in nodes)]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "products", [x], ys, tensors), opset_imports=opsets, ir_version=10
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(activations(rows, SIDE)))
    for y in ys:
        room = OrtValue.ortvalue_from_shape_and_type([rows, SIDE], np.float32)
        binding.bind_ortvalue_output(y.name, room)
    return functools.partial(session.run_with_iobinding, binding)


def race(calls=1, **functions):
    for function in functions.values():
        function()
    return interleave({name: timed(f, calls) for name, f in functions.items()}, ROUNDS)


def gops(rows, seconds):
    return 2 * rows * SIDE * SIDE / seconds / 1e9


def beyond_cache(dtype):
    """Count the matrices that together overflow the caches."""
    stored = DTYPES[dtype]
    return BEYOND_CACHE // (SIDE * SIDE // stored.block_elements * stored.block_bytes)


def one_row(dtype):
    count = beyond_cache(dtype)
    weights = matrices(dtype, SIDE, count)
    data = weights[0]._buffer  # of them all
    peers = {"onnx": onnx_runtime(BITS[dtype], count, 1)} if dtype in BITS else {}
    times = race(ours=ours(weights, 1), read=fastest_reader(data), **peers)
    speed = {name: data.size / seconds / 1e9 for name, seconds in times.items()}
    work = f"matmul {dtype}, 1 row, weights beyond cache"
    beside = "the memory's read speed", speed["ours"], speed["read"], "GB/s"
    yield Result(work, *beside, at_least=0.85, headline=not peers)
    if peers:
        ms = (times[name] / count * 1e3 for name in ("ours", "onnx"))
        yield Result(work, ONNX, *ms, "ms", inverse=True, at_least=1.3)


def one_row_of_bfloats():
    count = beyond_cache("bf16")
    first = activations(SIDE, SIDE).astype(ml_dtypes.bfloat16)
    weights = [first.copy() for _ in range(count)]
    tensors = [torch.from_numpy(w.view(np.int16)).view(torch.bfloat16) for w in weights]
    x = torch.from_numpy(activations(1, SIDE)).bfloat16()
    out = torch.empty_like(x)
    times = race(
        ours=ours(weights, 1),
        matrix=lambda: [torch.mm(x, w.T, out=out) for w in tensors],
        vector=lambda: [torch.mv(w, x[0], out=out[0]) for w in tensors],
    )
    ms = (seconds / count * 1e3 for seconds in (times.pop("ours"), min(times.values())))
    work, peer = "matmul bf16, 1 row, weights beyond cache", "torch, the faster of mm and mv"
    yield Result(work, peer, *ms, "ms", inverse=True, at_least=1, headline=True)


def many_rows(dtype, rows):
    times = race(ours=ours(matrices(dtype, SIDE), rows), onnx=onnx_runtime(BITS[dtype], 1, rows))
    rates = gops(rows, times["ours"]), gops(rows, times["onnx"])
    work = f"matmul {dtype}, {rows} rows"
    yield Result(work, ONNX, *rates, "GOP/s", at_least=2, headline=(dtype, rows) == ("q8_0", 8))


def beside_q4_0():
    times = race(**{dtype: ours(matrices(dtype, SIDE), 128) for dtype in ("q4_0", "q4_K", "q6_K")})
    rate = {dtype: gops(128, seconds) for dtype, seconds in times.items()}
    q4_k, q6_k = (("our q4_0", rate[dtype], rate["q4_0"], "GOP/s") for dtype in ("q4_K", "q6_K"))
    yield Result("matmul q4_K, 128 rows", *q4_k, at_least=0.85, headline=True)
    yield Result("matmul q6_K, 128 rows", *q6_k)


def beside_q8_0():
    q8_0 = matrices("q8_0", SIDE)
    one, two = ours(q8_0, 128), ours(q8_0, 128, 2)
    times = race(IN_A_ROW, q8_0=one, intgemm8=ours(matrices("intgemm8", SIDE), 128), two=two)
    rate = {name: gops(128, seconds) for name, seconds in times.items()}
    yield Result(
        "matmul intgemm8, 128 rows",
        "our q8_0",
        rate["intgemm8"],
        rate["q8_0"],
        "GOP/s",
        at_least=0.9,
    )
    if native.usable_cores() > 1:
        work = "matmul q8_0, 128 rows, two threads"
        yield Result(work, "one thread", rate["two"], rate["q8_0"], "GOP/s", at_least=1.8)
        rates = (gops(128, seconds) for seconds in race(two=two, one=one).values())
        yield Result(f"{work}, one call with the second core asleep", "one thread", *rates, "GOP/s")


def small():
    [w], x = matrices("q8_0", SMALL), activations(1, SMALL)
    linear, tensor = torch.nn.Linear(SMALL, SMALL, bias=False), torch.from_numpy(x)
    with torch.inference_mode():
        times = race(
            500,
            one=lambda: matmul(x, w, threads=1),
            two=lambda: matmul(x, w, threads=2),
            torch=lambda: linear(tensor),
        )
    us = {name: seconds * 1e6 for name, seconds in times.items()}
    work = f"matmul q8_0, {SMALL} by {SMALL}, 1 row"
    yield Result(work, "torch's float32 Linear", us["one"], us["torch"], "µs", True, 3)
    # The margin is for timing noise.
    yield Result(f"{work}, two threads", "one thread", us["two"], us["one"], "µs", at_most=1.05)


def run():
    torch.set_num_threads(1)
    for dtype in (*BITS, "q4_K", "q6_K"):
        yield from one_row(dtype)
    yield from one_row_of_bfloats()
    for dtype, rows in itertools.product(BITS, (8, 128)):
        yield from many_rows(dtype, rows)
    yield from beside_q4_0()
    yield from beside_q8_0()
    yield from small()
