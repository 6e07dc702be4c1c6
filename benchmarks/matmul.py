"""matmul beside memory bandwidth, ONNX Runtime and torch. One thread, unless it says two."""

import functools

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from llama_convert import native
from llama_convert.loader.multiply import matmul

from .harness import Result, interleave, timed
from .packed import activations, matrices, noise

SIDE = 4096
SMALL = 576
BITS = {"q8_0": 8, "q4_0": 4}
BEYOND_CACHE = 256 << 20  # bytes of weights that one pass reads
ROUNDS = 15
IN_A_ROW = 20  # calls, as the layers of a model make them
ONNX = "ONNX Runtime"


def ours(weights, rows, threads=1):
    """Give a function that multiplies by each matrix in turn."""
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
    return functools.partial(session.run, None, {"x": activations(rows, SIDE)})


def race(calls=1, **functions):
    for function in functions.values():
        function()
    return interleave({name: timed(f, calls) for name, f in functions.items()}, ROUNDS)


def gops(rows, seconds):
    return 2 * rows * SIDE * SIDE / seconds / 1e9


def one_row(dtype):
    count = BEYOND_CACHE * 8 // (SIDE * SIDE * BITS[dtype])
    weights = matrices(dtype, SIDE, count)
    planes = [plane.view(np.uint8) for w in weights for plane in (w.data, w.scales)]
    times = race(
        ours=ours(weights, 1),
        onnx=onnx_runtime(BITS[dtype], count, 1),
        read=lambda: [plane.max() for plane in planes],  # numpy's SIMD loop waits only for memory
    )
    ms = {name: seconds / count * 1e3 for name, seconds in times.items()}
    work = f"matmul {dtype}, 1 row, weights beyond cache"
    floor = 0.85 if dtype == "q8_0" else None
    yield Result(work, "reading the same bytes", ms["ours"], ms["read"], "ms", True, floor)
    yield Result(
        work, ONNX, ms["ours"], ms["onnx"], "ms", True, 1.3, chart=f"matmul {dtype}, 1 row"
    )


def many_rows(dtype, rows):
    times = race(ours=ours(matrices(dtype, SIDE), rows), onnx=onnx_runtime(BITS[dtype], 1, rows))
    work = f"matmul {dtype}, {rows} rows"
    rates = gops(rows, times["ours"]), gops(rows, times["onnx"])
    yield Result(work, ONNX, *rates, "GOP/s", at_least=2, chart=work if rows == 128 else None)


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
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.inference_mode():
        times = race(
            500,
            one=lambda: matmul(x, w, threads=1),
            two=lambda: matmul(x, w, threads=2),
            torch=lambda: linear(tensor),
        )
    torch.set_num_threads(torch_threads)
    us = {name: seconds * 1e6 for name, seconds in times.items()}
    work = f"matmul q8_0, {SMALL} by {SMALL}, 1 row"
    yield Result(work, "torch's float32 Linear", us["one"], us["torch"], "µs", True, 3)
    # The margin is for timing noise.
    yield Result(f"{work}, two threads", "one thread", us["two"], us["one"], "µs", at_most=1.05)


def run():
    for dtype in BITS:
        yield from one_row(dtype)
        for rows in (8, 128):
            yield from many_rows(dtype, rows)
    yield from beside_q8_0()
    yield from small()
