"""Writing our own format."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...format.dtypes import Array, Family
from ...format.experts import mark_experts
from ...format.pieces import Digests, Planes
from ...format.placement import FilePlan
from ...format.records import Entry
from ...format.sinks import Sink, write_piece
from ...format.specs import Form, Piece
from ..arrays.inputs import Reader
from ..arrays.tiled import block_fields
from ..running.tasks import Task
from ..tensors import Source, Tensor
from .blueprint import Blueprint, Request
from .ordering import forward_order


def plan(source: Source, request: Request) -> Blueprint:
    tensors = {name: source.tensors[name] for name in forward_order(source.tensors)}
    entries = []
    owners: dict[Tensor, str] = {}
    forms: dict[Form, Form] = {}  # one object a form, so that its geometry is worked out once
    for name, tensor in tensors.items():
        form = Form(tensor.dtype, tensor.shape, transposed=tensor.transposed)
        form = forms.setdefault(form, form.in_layout(request.layout))
        owner = owners.setdefault(tensor, name)
        multipliers = tensor.multiplier, tensor.activation_multiplier
        entries.append(Entry(name, form, *multipliers, tied_to=None if owner == name else owner))
    file = FilePlan(
        request.label,
        mark_experts(entries),
        layout=request.layout,
        dtype=request.dtype or source.dtype,
        metadata=source.metadata,
        assets=source.assets,
    )
    tasks = [_Store(e.name, tensors[e.name].array, e.form, offset) for e, offset in file.owners()]
    return Blueprint(file.size, tensors, tasks, file.finish, lambda _, digests: file.note(digests))


@dataclass(frozen=True)
class _Store(Task):
    """A step is a range of one slab's pieces."""

    form: Form
    offset: int

    @property
    def nbytes(self) -> int:
        return self.form.slabs * self.form.slab_bytes

    @property
    def _unit_elements(self) -> int:
        return self.array.shape[-1] if self.form.dtype.packed else 1

    def steps(self) -> Iterator[range]:
        form = self.form
        length = max(1, self.array.gather_elements // (form.piece_units * self._unit_elements))
        for slab in range(form.slabs):
            end = (slab + 1) * form.slab_pieces
            for start in range(slab * form.slab_pieces, end, length):
                yield range(start, min(start + length, end))

    def step_bytes(self, step: range) -> int:
        form = self.form
        first = step.start % form.slab_pieces * form.piece_units
        units = min(len(step) * form.piece_units, form.units - first)
        return units * (form.unit_bytes + form.side_unit_bytes)

    def run(self, step: range, reader: Reader, sink: Sink) -> list[Digests]:
        form, width = self.form, self._unit_elements
        pieces = [form.piece(number) for number in step]
        slab_units = form.outputs if form.dtype.packed else form.units  # padding left out
        start, stop = pieces[0].first, min(pieces[-1].first + pieces[-1].units, slab_units)
        before = pieces[0].slab * slab_units
        elements = self.array.read_flat((before + start) * width, (before + stop) * width, reader)
        units = elements.reshape(-1, width)
        return [
            write_piece(sink, form, self.offset, p, self._planes(p, units[p.first - start :]))
            for p in pieces
        ]

    def _planes(self, piece: Piece, units: Array) -> Planes:
        form, units = self.form, units[: piece.units]
        if not form.dtype.packed:
            data = units.reshape(-1).view(np.uint8)
            return Planes(data, data[:0])
        rows, row_elements = units.shape
        data = np.empty((piece.units, form.unit_bytes), np.uint8)
        side = np.empty((piece.units, form.side_unit_bytes), np.uint8)
        data[rows:] = side[rows:] = 0
        if form.dtype.family is Family.BLOCK:
            scales, integers = block_fields(units)
            side.view(scales.dtype)[:rows] = scales
            data.view(integers.dtype)[:rows] = integers
        else:
            data.view(units.dtype)[:rows, :row_elements] = units
            data.view(units.dtype)[:rows, row_elements:] = 0
            if form.dtype.shifted:
                side.view(np.int32)[:rows, 0] = units.sum(axis=1, dtype=np.int32)
        return Planes(data.reshape(-1), side.reshape(-1))
