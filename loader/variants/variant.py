"""A variant: a file of our format that holds a model's packed tensors in another layout."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import compress, repeat

import numpy as np

from ...format.atomic import publishing
from ...format.container import Container, StrPath
from ...format.dtypes import Array
from ...format.errors import FormatError
from ...format.header import VARIANT
from ...format.layouts import LAYOUT_VERSION, ROW_MAJOR
from ...format.parallel import batched, run_jobs
from ...format.pieces import Digests, Planes, retile
from ...format.placement import FilePlan
from ...format.sinks import BufferSink, FileSink, Sink, job_sink, write_piece
from ...format.specs import PAGE, Piece, TensorSpec, round_up
from ...native import system
from ..memory.file_bytes import FileBytes
from ..views import VariantTensors

_Step = tuple[int, TensorSpec, int, int]  # a source record, its new spec and offset, a piece


class Variant:
    """The recipe for one: the records of `source` flagged in `moved`, put into `layout`."""

    def __init__(self, source: FileBytes, moved: Array, layout: str, *, partial: bool) -> None:
        self._source, self.moved, self._layout = source, moved, layout
        self._parent_id = source.container.header.content_id
        # The source's own layout is no part of this: every layout of a model shares the variant.
        scope = "-dense" if partial else ""  # one without the experts
        self.key = f"{self._parent_id.hex()}-{layout}-v{LAYOUT_VERSION}{scope}"
        self.label = source.container.label

    def locate(self, candidate: Container) -> VariantTensors:
        """Find each moved tensor in a file; raise FormatError if that is not this variant."""
        header, ours, theirs = candidate.header, self._source.container.index, candidate.index
        names = compress(ours.names, self.moved.tolist())
        matches = np.fromiter(map(theirs.tensors.get, names, repeat(-1)), np.intp)
        numbers, found = self.moved.nonzero()[0], theirs.records["spec"][matches]
        pairs = set(zip(ours.records["spec"][numbers].tolist(), found.tolist(), strict=True))
        # Equal tensors may be tied in one copy of a model and apart in another. Apart, a write
        # to one must not reach the other.
        owned = theirs.records["owner"][matches[ours.records["owner"][numbers] == numbers]]
        if (
            (header.kind, header.layout) != (VARIANT, self._layout)
            or header.parent_id != self._parent_id
            or np.count_nonzero(matches < 0)
            or any(_untiled(ours.specs[a]) != _untiled(theirs.specs[b]) for a, b in pairs)
            or len(set(owned.tolist())) < len(owned)
        ):
            raise FormatError(f"{candidate.label}: not a variant of {self.label}")
        return VariantTensors(candidate, numbers, matches)

    def plan(self) -> FilePlan:
        index = self._source.container.index
        specs = {spec: spec.in_layout(self._layout) for spec in index.specs}
        entries = map(index.entry, self.moved.nonzero()[0].tolist())
        return FilePlan(
            self.label,
            [entry._replace(spec=specs[entry.spec]) for entry in entries],
            layout=self._layout,
            kind=VARIANT,
            parent_id=self._parent_id,
            metadata={"source": self.label},  # for `cache list`
        )

    def write(self, plan: FilePlan, path: StrPath) -> None:
        with publishing(path, plan.size) as partial:
            self._reorder(plan, lambda: job_sink(partial.fd))
            plan.finish(FileSink(partial.fd))

    def build_in_memory(self, *, writable: bool) -> tuple[FileBytes, VariantTensors]:
        plan = self.plan()
        memory = memoryview(system.allocate(plan.size))
        sink = BufferSink(np.frombuffer(memory, np.uint8))
        self._reorder(plan, lambda: nullcontext(sink))
        plan.finish(sink)
        container = Container(memory if writable else memory.toreadonly(), self.label)
        return FileBytes(container), self.locate(container)

    def _reorder(
        self, plan: FilePlan, open_sink: Callable[[], AbstractContextManager[Sink]]
    ) -> None:
        def work(job: list[_Step]) -> list[Digests]:
            room = round_up(max(map(_piece_bytes, job)), PAGE) + 2 * PAGE
            # Not malloc's, which would keep the memory in this worker for good.
            scratch = np.frombuffer(system.allocate(2 * room), np.uint8)
            halves = Planes(scratch[:room], scratch[room:])
            digests = []
            with open_sink() as sink:
                for number, spec, offset, piece_number in job:
                    piece = spec.piece(piece_number)
                    planes = self._read_row_major(number, piece_number, piece, halves)
                    digests.append(write_piece(sink, spec, offset, piece, planes))
            return digests

        numbers = self._source.container.index.tensors
        steps = (
            (numbers[entry.name], entry.spec, offset, piece_number)
            for entry, offset in plan.owners()
            for piece_number in range(entry.spec.piece_count)
        )
        run_jobs(work, batched(steps, _piece_bytes), plan.note)

    def _read_row_major(
        self, number: int, piece_number: int, piece: Piece, scratch: Planes
    ) -> Planes:
        source, container = self._source, self._source.container
        spec, offset = container.index.spec(number), container.index.offset(number)
        planes = Planes(
            source.copy_out(offset + piece.data.start, offset + piece.data.stop, scratch.data),
            source.copy_out(offset + piece.side.start, offset + piece.side.stop, scratch.side),
        )
        container.check_piece(number, piece_number, planes)
        if spec.tiling != ROW_MAJOR:
            retile(spec, planes, planes, spec.tiling, ROW_MAJOR)
        return planes


def _untiled(spec: TensorSpec) -> tuple[object, ...]:
    return spec.dtype.name, spec.shape, spec.transposed, spec.stacked


def _piece_bytes(step: _Step) -> int:
    """Give the size of a full piece's larger plane."""
    spec = step[1]
    return min(spec.units, spec.piece_units) * spec.unit_bytes
