"""Small files with packed tensors, made from random bytes without the converter."""

import numpy as np

from llama_convert.format.atomic import publishing
from llama_convert.format.dtypes import DTYPES
from llama_convert.format.experts import mark_experts
from llama_convert.format.index import Entry
from llama_convert.format.pieces import FileSink, Planes, write_piece
from llama_convert.format.placement import FilePlan
from llama_convert.format.specs import TensorSpec
from llama_convert.loader import PackedTensor

TENSORS = {
    "embed": ("q8_0", (40, 64)),
    "norm": ("f32", (64,)),
    "up": ("q4_0", (96, 64)),
    "large": ("q8_0", (1100, 1024)),  # more than one piece
    "marian": ("intgemm8shiftedAlpha", (24, 100)),
    "stack": ("q8_0", (3, 16, 32)),
    "bias": ("bf16", (7,)),
    "head": "embed",
}
METADATA = {"note": "random"}
ASSETS = {"config.json": b"{}"}


def write_model(path, layout="portable", tensors=TENSORS, seed=0):
    """Each value is (dtype, shape) or an earlier name to tie to. Equal shapes get equal values."""
    entries = {}
    for name, wanted in tensors.items():
        if isinstance(wanted, str):
            entries[name] = entries[wanted]._replace(name=name, tied_to=wanted)
        else:
            dtype = DTYPES[wanted[0]]
            multipliers = 3.0 * (dtype.has_multiplier), 5.0 * dtype.has_alpha
            entries[name] = Entry(
                name, TensorSpec(dtype, wanted[1]).in_layout(layout), *multipliers
            )
    marked = mark_experts(list(entries.values()))
    plan = FilePlan(str(path), marked, layout=layout, metadata=METADATA, assets=ASSETS)
    with publishing(path, plan.size) as partial:
        sink = FileSink(partial.fd)
        for entry, offset in plan.owners():
            spec, rng = entry.spec, np.random.default_rng([seed, *entry.spec.shape])
            for piece in spec.pieces():
                # Below 64, no byte makes a float that is not finite.
                sizes = piece.units * spec.unit_bytes, piece.units * spec.side_unit_bytes
                planes = Planes(*(rng.integers(64, size=size, dtype=np.uint8) for size in sizes))
                plan.note([write_piece(sink, spec, offset, piece, planes)])
        plan.finish(sink)
    return path


def stored(model):
    """Return every tensor's bytes, in the order that they have in memory."""

    def planes(tensor):
        arrays = (tensor.data, tensor.scales) if isinstance(tensor, PackedTensor) else (tensor,)
        return [array.tobytes() for array in arrays if array is not None]

    return {name: planes(tensor) for name, tensor in model.items()}


def flip_byte(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
