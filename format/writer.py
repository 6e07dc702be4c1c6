"""Writing arrays that are in memory."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from .. import native
from .atomic import PUBLIC, Access, publishing
from .checked import cache_folder
from .container import StrPath
from .dtypes import Array, dtype_of
from .errors import FormatError
from .experts import mark_experts
from .header import HEADER_BYTES
from .index import Entry
from .parallel import JOB_BYTES, batched, run_jobs, workers_for
from .pieces import BufferSink, Digests, FileSink, Sink, box_targets, job_sink
from .placement import FilePlan
from .specs import PIECE_BYTES, TensorSpec

_UNCACHED_COPY_BYTES = 64 << 10  # a shorter copy does not repay the Python around it
_RUN_PARTS = 64  # bounds the objects that a job of tiny arrays holds


class _Part(NamedTuple):
    """A piece of an array: its elements from `first` on fill the file from `start` to `stop`."""

    array: Array
    dtype: np.dtype[Any]  # as stored, so little-endian
    first: int
    start: int
    stop: int


_Run = list[_Part]  # neighbours in the file, assembled together and stored in one write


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
    write_to_file(plan, arrays, path, record_in=cache_folder())


def describe_arrays(tensors: Mapping[str, Any], label: str) -> tuple[dict[str, Array], list[Entry]]:
    """Return the values as arrays, and an entry for each, without touching their data."""
    arrays, entries = {}, []
    specs: dict[object, TensorSpec] = {}  # shared, so that geometry is worked out once
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise FormatError(f"{label}: the name {name!r} is not a string; rename it")
        array = arrays[name] = _as_array(value)
        spec = specs.get((array.dtype, array.shape))
        if spec is None:
            dtype = dtype_of(array.dtype)
            if not dtype:
                raise FormatError(
                    f"{label}: cannot store '{name}' ({type(value).__name__} of {array.dtype}): "
                    "it has no portable fixed-size elements; give a plain numeric array"
                )
            spec = specs[array.dtype, array.shape] = TensorSpec(dtype, array.shape)
        entries.append(Entry(name, spec))
    return arrays, entries


def write_to_file(
    plan: FilePlan,
    arrays: Mapping[str, Array],
    path: StrPath,
    *,
    limit: Access = PUBLIC,
    record_in: str | None = None,
) -> None:
    with publishing(path, plan.size, limit=limit, record_in=record_in) as partial:
        _write_arrays(plan, arrays, lambda: job_sink(partial.fd))
        plan.finish(FileSink(partial.fd))


def write_to_buffer(plan: FilePlan, arrays: Mapping[str, Array], buffer: Array) -> None:
    buffer[:HEADER_BYTES] = 0  # so that an interrupted write cannot pass for what was there
    sink = BufferSink(buffer)
    _write_arrays(plan, arrays, lambda: nullcontext(sink), bypass_cache=plan.size > JOB_BYTES)
    plan.finish(sink)


def _as_array(value: Any) -> Array:
    """Return an object array, which is refused later, for a value that numpy would alter."""
    is_array = hasattr(value, "__array__") and not hasattr(value, "hardmask")  # a MaskedArray
    if is_array or isinstance(value, int | float | complex | list | tuple):
        with suppress(ValueError):  # a ragged list
            return np.asarray(value)
    return np.empty(0, object)


def _write_arrays(
    plan: FilePlan,
    arrays: Mapping[str, Array],
    open_sink: Callable[[], AbstractContextManager[Sink]],
    bypass_cache: bool = False,
) -> None:
    def write(job: list[_Run]) -> list[Digests]:
        with open_sink() as sink:
            return [digests for run in job for digests in _write_run(sink, run, bypass_cache)]

    jobs = batched(_runs(plan, arrays), lambda run: run[-1].stop - run[0].start)
    run_jobs(write, jobs, plan.note, workers=workers_for(plan.size, len(arrays)))


def _runs(plan: FilePlan, arrays: Mapping[str, Array]) -> Iterator[_Run]:
    run: _Run = []
    for entry, offset in plan.owners():
        spec = entry.spec
        for piece in spec.pieces():
            start, stop = offset + piece.data.start, offset + piece.data.stop
            if run and (stop - run[0].start > PIECE_BYTES or len(run) == _RUN_PARTS):
                yield run
                run = []
            first = piece.slab * spec.units + piece.first
            run.append(_Part(arrays[entry.name], spec.dtype.array_dtype, first, start, stop))
    if run:
        yield run


def _write_run(sink: Sink, run: _Run, bypass_cache: bool) -> list[Digests]:
    base = end = run[0].start
    staged = sink.staging(base, run[-1].stop - base)
    digests = []
    for array, dtype, first, start, stop in run:
        if start > end:
            staged[end - base : start - base] = 0
        data, end = staged[start - base : stop - base], stop
        state = xxh3_128()
        if data.size == array.nbytes:
            _copy(array, np.ndarray(array.shape, dtype, data), state, bypass_cache)
        else:
            for box, target in box_targets(array.shape, first, data.view(dtype)):
                _copy(array[box], target, state, bypass_cache)
        digest = state.digest()
        digests.append(Digests(digest, digest))
    sink.write(base, staged)
    return digests


def _copy(source: Array, target: Array, state: xxh3_128, bypass_cache: bool) -> None:
    """Fill contiguous `target`, and hash whichever side that leaves in the CPU's cache."""
    if bypass_cache and source.dtype == target.dtype and source.nbytes >= _UNCACHED_COPY_BYTES:
        if source.flags.c_contiguous:
            native.copy_uncached(_bytes(source), _bytes(target))
            state.update(_bytes(source))
            return
        if source.ndim > 1 and source[0].nbytes >= _UNCACHED_COPY_BYTES:
            for part, its_target in zip(source, target, strict=True):
                _copy(part, its_target, state, bypass_cache)
            return
    target[...] = source
    state.update(_bytes(target))


def _bytes(contiguous: Array) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data
