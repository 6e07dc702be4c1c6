"""Writing Marian's .bin files, for upstream and for the Bergamot fork."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ... import native
from ...format.dtypes import DTYPES
from ...format.errors import FormatError
from ...format.index import MAX_NAME_BYTES
from ...format.pieces import Sink
from ...format.specs import PIECE_BYTES, ROW_MAJOR, Tiling, round_up, tiling_for
from .. import marian_format as marian
from ..alphas import alpha_tensor
from ..arrays.lazy import Constant
from ..arrays.reader import Reader
from ..marian_format import ITEM_ALIGNMENT, ItemType
from ..running.tasks import Copy, Task
from ..source import Source
from ..tensors import Tensor
from .output_plan import (
    OutputPlan,
    PlannedFile,
    Request,
    encode_name,
    storable_tensors,
    tell_omissions,
    write_bytes,
)

# Where two codes mean the same, the first.
_CODES = {item_type: code for code, item_type in reversed(marian.ITEM_TYPES.items())}
_MAX_AXIS = np.iinfo(np.int32).max


@dataclass(frozen=True)
class _Dialect:
    fork: bool
    layout: str

    def item_type(self, tensor: Tensor) -> ItemType:
        if not tensor.dtype.has_multiplier:
            return ItemType(tensor.dtype)
        # Shifting is an option of Marian's decoder; the file is the same.
        dtype = marian.INTGEMM16 if tensor.dtype is marian.INTGEMM16 else marian.INTGEMM8
        return ItemType(dtype, self.layout, self.fork)

    def holds(self, name: str, tensor: Tensor) -> bool:
        if not tensor.dtype.has_multiplier:
            return ItemType(tensor.dtype) in _CODES
        if self.fork and marian.is_embedding(name):  # it is dequantised on loading, never tiled
            return len(tensor.shape) == 2 and not tensor.transposed
        run = tiling_for(tensor.dtype, self.layout).run
        return tensor.transposed and marian.fits_tiles(tensor.dtype, tensor.shape, run)

    def data_length(self, name: str, tensor: Tensor) -> int:
        size = tensor.nbytes + (marian.MULTIPLIER.size if tensor.dtype.in_planes else 0)
        return size if self.fork and name == marian.CONFIG else round_up(size, ITEM_ALIGNMENT)


def plan_upstream(source: Source, request: Request) -> OutputPlan:
    return _plan(source, request, _Dialect(fork=False, layout=request.layout))


def plan_fork(source: Source, request: Request) -> OutputPlan:
    return _plan(source, request, _Dialect(fork=True, layout="portable"))


def config_item(source: Source, alignment: int = 1) -> dict[str, Tensor]:
    """Return the model's settings, if it has any, as Marian stores them: int8 ending in NUL."""
    if marian.CONFIG not in source.assets or marian.CONFIG in source.tensors:
        return {}
    text = source.assets[marian.CONFIG]
    content = text.ljust(round_up(len(text) + 1, alignment), b"\0")
    return {marian.CONFIG: Tensor(DTYPES["i8"], Constant.of(np.frombuffer(content, np.int8)))}


def _plan(source: Source, request: Request, dialect: _Dialect) -> OutputPlan:
    tensors = storable_tensors(source, "Marian", dialect.holds)
    for name, tensor in source.tensors.items():
        if tensor.dtype.has_alpha:
            for item in marian.alpha_names(name):
                tensors.setdefault(item, alpha_tensor(item, tensor.activation_multiplier))
    tensors = {
        name: replace(tensor, dtype=dialect.item_type(tensor).dtype)
        for name, tensor in sorted(tensors.items())
    }
    items = tensors | config_item(source, 1 if dialect.fork else ITEM_ALIGNMENT)

    header = _header(source, items, dialect)
    small_writes = {0: header}
    tasks: list[Task] = []
    offset = len(header)
    for name, tensor in items.items():
        tiling = tiling_for(tensor.dtype, dialect.layout)
        if tiling == ROW_MAJOR:
            tasks.append(Copy(name, tensor.array, offset))
        else:
            tasks.append(_Tile(name, tensor.array, offset, tiling))
        if tensor.dtype.in_planes:
            small_writes[offset + tensor.nbytes] = marian.MULTIPLIER.pack(tensor.multiplier)
        offset += dialect.data_length(name, tensor)

    _tell_usage(source, request, items)
    file = PlannedFile(offset, tasks, partial(write_bytes, small_writes))
    return OutputPlan(tensors, [file])


def _header(source: Source, items: dict[str, Tensor], dialect: _Dialect) -> bytes:
    headers, names, shapes = [], [], []
    for name, tensor in items.items():
        shape = tensor.model_shape
        if max(shape, default=0) > _MAX_AXIS:
            raise FormatError(
                f"{source.path}: tensor '{name}' has shape {shape}, and Marian allows axes of up "
                f"to {_MAX_AXIS}; choose another output format"
            )
        names.append(encode_name(source, name, "Marian", MAX_NAME_BYTES) + b"\0")
        shapes.append(struct.pack(f"<{len(shape)}i", *shape))
        code, length = _CODES[dialect.item_type(tensor)], dialect.data_length(name, tensor)
        headers.append(marian.ITEM_HEADER.pack(len(names[-1]), code, len(shape), length))
    table = b"".join([marian.PREAMBLE.pack(marian.VERSION, len(items)), *headers, *names, *shapes])
    padding = marian.padding_after(len(table))
    return table + marian.PADDING_LENGTH.pack(padding) + bytes(padding)


def _tell_usage(source: Source, request: Request, items: dict[str, Tensor]) -> None:
    others = [name for name in source.assets if name != marian.CONFIG]
    tell_omissions(source, "Marian", others, metadata=bool(source.metadata))
    if marian.CONFIG not in items:
        source.notices.tell(
            f"the model has no {marian.CONFIG}, so Marian must be given its settings"
        )
    if not request.label.endswith(".bin"):
        source.notices.tell("Marian opens this file only if its name ends in .bin")
    if request.layout != "portable" and not any(item.dtype.in_planes for item in items.values()):
        source.notices.tell("the layout changed nothing, since no tensor has an intgemm type")


@dataclass(frozen=True)
class _Tile(Task):
    """Write a matrix as intgemm's PrepareB does. A step is the elements of whole tiles of rows."""

    offset: int
    tiling: Tiling

    def steps(self) -> Iterator[range]:
        rows, columns = self.array.shape
        wanted = self.array.gather_elements or PIECE_BYTES // self.array.dtype.itemsize
        length, total = round_up(wanted, self.tiling.rows * columns), rows * columns
        return (range(start, min(start + length, total)) for start in range(0, total, length))

    def run(self, step: range, reader: Reader, sink: Sink) -> None:
        itemsize = self.array.dtype.itemsize
        data = self.array.read_flat(step.start, step.stop, reader).view(np.uint8)
        native.reorder(data, data, self.array.shape[1] * itemsize, ROW_MAJOR, self.tiling)
        sink.write(self.offset + step.start * itemsize, data)
