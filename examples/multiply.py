"""Load a converted model and multiply by one of its weights: `python multiply.py model.bin`."""

import sys
import time

import numpy as np

from llama_convert.loader import PackedTensor, load, matmul

start = time.perf_counter()
model = load(sys.argv[1])
milliseconds = 1000 * (time.perf_counter() - start)
print(f"Loaded {len(model)} tensors in the {model.layout} layout in {milliseconds:.1f} ms")

matrices = [name for name, w in model.items() if isinstance(w, PackedTensor) and len(w.shape) == 2]
if not matrices:
    sys.exit("The model has no quantised matrix; convert it with --dtype q8_0")
name = next((name for name in matrices if "up_proj" in name), matrices[0])
w = model[name]
x = np.random.default_rng(0).standard_normal((4, w.shape[1]), np.float32)

y = matmul(x, w)

exact = x @ w.dequantize().T
error = np.linalg.norm(y - exact) / np.linalg.norm(exact)
print(f"x {x.shape} @ {name!r}.T -> {y.shape}, within {error:.2%} of numpy's float32 product")
