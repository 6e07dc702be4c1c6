"""Writing arrays that are in memory."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .atomic import publishing
from .boxes import box_targets
from .container import StrPath
from .dtypes import Array, dtype_of
from .errors import FormatError
from .experts import mark_experts
from .forms import Form, Piece
from .parallel import batched, run_jobs
from .pieces import Digests, Planes
from .placement import FilePlan
from .records import Entry
from .sinks import BufferSink, FileSink, Sink, job_sink, write_piece

_Step = tuple[Array, Form, int, Piece]  # an array, its form, its offset and one of its pieces


def save(
    tensors: Mapping[str, Any],
    path: StrPath,
    *,
    metadata: Mapping[str, Any] | None = None,
    assets: Mapping[str, bytes] | None = None,
) -> None:
    """Write arrays, exactly as they are, to a file that atomically replaces `path`.

    Names that view the same memory are stored once. `metadata` is anything JSON can hold, and
    `assets` maps names such as "config.json" to bytes.
    """
    label = os.fsdecode(path)
    arrays, entries = describe_arrays(tensors, label)
    owners: dict[object, str] = {}
    for number, (name, array) in enumerate(arrays.items()):
        memory = (array.ctypes.data, array.dtype, array.shape, array.strides)
        if array.size and owners.setdefault(memory, name) != name:
            entries[number] = entries[number]._replace(tied_to=owners[memory])
    plan = FilePlan(label, mark_experts(entries), metadata=metadata, assets=assets)
    write_to_file(plan, arrays, path)


def describe_arrays(tensors: Mapping[str, Any], label: str) -> tuple[dict[str, Array], list[Entry]]:
    """Give the values as arrays, and an entry for each, without touching their data."""
    arrays, entries = {}, []
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise FormatError(f"{label}: the name {name!r} is not a string; rename it")
        array = arrays[name] = np.asarray(value) if _is_array_like(value) else np.empty(0, object)
        dtype = dtype_of(array.dtype)
        if not dtype:
            raise FormatError(
                f"{label}: cannot store '{name}' ({type(value).__name__} of {array.dtype}): it "
                "has no portable fixed-size elements; give a numeric array"
            )
        entries.append(Entry(name, Form(dtype, array.shape)))
    return arrays, entries


def write_to_file(plan: FilePlan, arrays: Mapping[str, Array], path: StrPath) -> None:
    with publishing(path, plan.size) as partial:
        _write_arrays(plan, arrays, lambda: job_sink(partial.fd))
        plan.finish(FileSink(partial.fd))


def write_to_buffer(plan: FilePlan, arrays: Mapping[str, Array], buffer: Array) -> None:
    sink = BufferSink(buffer)
    _write_arrays(plan, arrays, lambda: nullcontext(sink))
    plan.finish(sink)


def _is_array_like(value: object) -> bool:
    return hasattr(value, "__array__") or isinstance(value, int | float | complex | list | tuple)


def _write_arrays(
    plan: FilePlan,
    arrays: Mapping[str, Array],
    open_sink: Callable[[], AbstractContextManager[Sink]],
) -> None:
    def write(job: list[_Step]) -> list[Digests]:
        with open_sink() as sink:
            return [_write_step(sink, *step) for step in job]

    steps = (
        (arrays[entry.name], entry.form, offset, piece)
        for entry, offset in plan.owners()
        for piece in entry.form.pieces()
    )
    run_jobs(write, batched(steps, lambda step: step[3].units * step[1].unit_bytes), plan.note)


def _write_step(sink: Sink, array: Array, form: Form, offset: int, piece: Piece) -> Digests:
    # Hashing the copy rather than the array keeps the file sound even if the array is changing.
    data = sink.staging(offset + piece.data.start, piece.units * form.unit_bytes)
    first = piece.slab * form.units + piece.first
    for box, target in box_targets(array.shape, first, data.view(form.dtype.array_dtype)):
        target[...] = array[(*box, ...)]
    return write_piece(sink, form, offset, piece, Planes(data, data[:0]))
