"""Reordering beside a memory copy, for the slowest of the twelve pairs of layouts."""

import functools
import itertools

import numpy as np

from llama_convert import native
from llama_convert.format.dtypes import DTYPES
from llama_convert.format.specs import LAYOUTS, ROW_MAJOR, SCALE_BYTES, TensorSpec

from .harness import Result, interleave, timed
from .packed import noise

SHAPE = (32768, 4096)  # far beyond cache


def reorder(source, target, spec, layout):
    old, new = spec.tiling, spec.in_layout(layout).tiling
    split = spec.side_offset
    native.reorder(source[:split], target[:split], spec.unit_bytes, old, new)
    if spec.dtype.has_scale_plane:
        old, new = (t if t == ROW_MAJOR else (t.rows, SCALE_BYTES) for t in (old, new))
        native.reorder(source[split:], target[split:], spec.side_unit_bytes, old, new)


def run():
    for dtype in ("q8_0", "q4_0", "intgemm8"):
        spec = TensorSpec(DTYPES[dtype], SHAPE)
        source, target = noise(spec.size), noise(spec.size)
        copy = timed(functools.partial(np.copyto, target, source))
        results = []
        for old, new in itertools.permutations(LAYOUTS, 2):
            ours = timed(functools.partial(reorder, source, target, spec.in_layout(old), new))
            times = interleave({"ours": ours, "copy": copy}, 7)
            rates = (spec.size / times[name] / 1e9 for name in ("ours", "copy"))
            work = f"reorder {dtype}, slowest pair ({old} to {new})"
            results.append(Result(work, "a memory copy", *rates, "GB/s", at_least=0.7))
        yield min(results, key=lambda result: result.ratio)
