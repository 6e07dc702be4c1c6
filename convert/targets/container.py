"""Writing our own format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...format.errors import some_tensors
from ...format.experts import mark_experts
from ...format.index import PROVENANCE_ASSET, Entry
from ...format.pieces import Digests, Sink, as_planes, write_piece
from ...format.placement import FilePlan
from ...format.specs import TensorSpec
from ...models.guessing import forward_order
from ..arrays.reader import Reader
from ..marian_format import ALPHA_SUFFIX
from ..running.tasks import Task
from ..source import Source
from ..steps.editing import with_edits
from ..steps.provenance import encode_provenance
from ..tensors import Tensor
from .output_plan import OutputPlan, PlannedFile, Request


def plan(source: Source, request: Request) -> OutputPlan:
    tensors = {name: source.tensors[name] for name in forward_order(source.tensors)}
    entries = []
    owners: dict[Tensor, str] = {}
    specs: dict[TensorSpec, TensorSpec] = {}  # shared, so that geometry is worked out once
    for name, tensor in tensors.items():
        spec = TensorSpec(tensor.dtype, tensor.shape, transposed=tensor.transposed)
        spec = specs.setdefault(spec, spec.in_layout(request.layout))
        owner = owners.setdefault(tensor, name)
        multipliers = tensor.multiplier, tensor.activation_multiplier
        entries.append(Entry(name, spec, *multipliers, tied_to=None if owner == name else owner))
    assets = dict(source.assets)
    if request.provenance:
        assets[PROVENANCE_ASSET] = encode_provenance(request.provenance).encode()
    file = FilePlan(
        request.label,
        mark_experts(entries),
        layout=request.layout,
        dtype=request.dtype or source.dtype,
        metadata=with_edits(source.metadata, request.metadata),
        assets=assets,
    )
    tasks = [_Store(e.name, tensors[e.name].array, e.spec, offset) for e, offset in file.owners()]
    planned = PlannedFile(file.size, tasks, file.finish, lambda _, digests: file.note(digests))
    source.notices.tell(*padding_notices(tensors))
    return OutputPlan(tensors, [planned])


@dataclass(frozen=True)
class _Store(Task):
    """A step is a range of one slab's pieces."""

    spec: TensorSpec
    offset: int

    @property
    def nbytes(self) -> int:
        return self.spec.slabs * self.spec.slab_bytes

    @property
    def _unit_elements(self) -> int:
        return self.array.shape[-1] if self.spec.dtype.in_planes else 1

    def steps(self) -> Iterator[range]:
        spec = self.spec
        length = max(1, self.array.gather_elements // (spec.piece_units * self._unit_elements))
        for slab in range(spec.slabs):
            end = (slab + 1) * spec.slab_pieces
            for start in range(slab * spec.slab_pieces, end, length):
                yield range(start, min(start + length, end))

    def step_bytes(self, step: range) -> int:
        spec = self.spec
        first = step.start % spec.slab_pieces * spec.piece_units
        units = min(len(step) * spec.piece_units, spec.units - first)
        return units * (spec.unit_bytes + spec.side_unit_bytes)

    def run(self, step: range, reader: Reader, sink: Sink) -> list[Digests]:
        spec, width = self.spec, self._unit_elements
        pieces = [spec.piece(number) for number in step]
        slab_units = spec.outputs if spec.dtype.in_planes else spec.units  # padding left out
        start, stop = pieces[0].first, min(pieces[-1].first + pieces[-1].units, slab_units)
        before = pieces[0].slab * slab_units
        elements = self.array.read_flat((before + start) * width, (before + stop) * width, reader)
        units = elements.reshape(-1, width)
        return [
            write_piece(sink, spec, self.offset, p, as_planes(spec, p, units[p.first - start :]))
            for p in pieces
        ]


def padding_notices(tensors: Mapping[str, Tensor]) -> list[str]:
    """Report the matrices whose `data`, which users hand to intgemm, is wider or taller."""
    padded = {}
    for name, tensor in tensors.items():
        if tensor.dtype.has_multiplier and not name.endswith(ALPHA_SUFFIX):
            spec = TensorSpec(tensor.dtype, tensor.shape)
            stored = (spec.units, spec.unit_bytes // tensor.dtype.block_bytes)
            if stored != tensor.shape[-2:]:
                padded[name] = f"from {tensor.shape[-2:]} to {stored}"
    if not padded:
        return []
    example = next(iter(padded.values()))
    return [f"padded with zeros to fill intgemm's tiles: {some_tensors(padded)}, {example}"]
