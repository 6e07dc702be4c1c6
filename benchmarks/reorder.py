"""Reordering beside a memory copy, for the slowest of the twelve pairs of layouts."""

import functools
import itertools

import numpy as np

from llama_convert import native
from llama_convert.format.dtypes import DTYPES, Family
from llama_convert.format.layouts import LAYOUTS, ROW_MAJOR
from llama_convert.format.specs import SCALE_BYTES, Form

from .harness import Result, interleave, timed
from .packed import noise

SHAPE = (32768, 4096)  # far beyond cache


def reorder(source, target, form, layout):
    old, new = form.tiling, form.in_layout(layout).tiling
    split = form.side_offset
    native.reorder(source[:split], target[:split], form.unit_bytes, old, new)
    if form.dtype.family is Family.BLOCK:
        old, new = (t if t == ROW_MAJOR else (t.rows, SCALE_BYTES) for t in (old, new))
        native.reorder(source[split:], target[split:], form.side_unit_bytes, old, new)


def run():
    for dtype in ("q8_0", "q4_0", "intgemm8"):
        form = Form(DTYPES[dtype], SHAPE)
        source, target = noise(form.size), noise(form.size)
        copy = timed(functools.partial(np.copyto, target, source))
        results = []
        for old, new in itertools.permutations(LAYOUTS, 2):
            ours = timed(functools.partial(reorder, source, target, form.in_layout(old), new))
            times = interleave({"ours": ours, "copy": copy}, 7)
            rates = (form.size / times[name] / 1e9 for name in ("ours", "copy"))
            work = f"reorder {dtype}, slowest pair ({old} to {new})"
            results.append(Result(work, "a memory copy", *rates, "GB/s", at_least=0.7))
        yield min(results, key=lambda result: result.ratio)
