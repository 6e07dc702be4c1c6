"""A variant: a file of our format that holds a model's quantised tensors in a CPU's order."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np

from ...format.atomic import publishing
from ...format.container import Container, StrPath
from ...format.dtypes import U8, Array
from ...format.errors import FormatError
from ...format.header import VARIANT
from ...format.parallel import batched, run_jobs
from ...format.pieces import (
    BufferSink,
    Digests,
    FileSink,
    Planes,
    Sink,
    job_sink,
    retile,
    retile_blocks,
    write_piece,
)
from ...format.placement import FilePlan
from ...format.specs import (
    BLOCK_TILING_VERSION,
    LAYOUT_VERSION,
    PAGE,
    PIECE_BYTES,
    ROW_GROUP,
    ROW_MAJOR,
    TensorSpec,
    round_up,
)
from ...native import system
from ..file_bytes import FileBytes
from ..model import VariantTensors


class _Step(NamedTuple):
    """Some pieces of one tensor: a single one, or for GGUF's blocks those of a whole slab."""

    number: int  # of the source's record
    spec: TensorSpec  # in the variant
    offset: int
    pieces: range

    def piece_bytes(self) -> int:
        """Return the size of a full piece's larger plane."""
        return min(self.spec.units, self.spec.piece_units) * self.spec.unit_bytes

    def size(self) -> int:
        return len(self.pieces) * self.piece_bytes()


class Variant:
    """The recipe for one: the records of `source` flagged in `reordered`, put into `layout`."""

    def __init__(self, source: FileBytes, reordered: Array, layout: str, *, partial: bool) -> None:
        self._source, self.reordered, self._layout = source, reordered, layout
        self._parent_id = source.container.header.content_id
        # The key names the contents, so copies of a model in different layouts share a variant.
        index = source.container.index
        specs = [index.specs[number] for number in set(index.records["spec"][reordered].tolist())]
        self.key = f"{self._parent_id.hex()}-{layout}-v{LAYOUT_VERSION}"
        if any(spec.has_kernel_form for spec in specs):
            scope = "all" if any(spec.dtype.in_planes for spec in specs) else "blocks"
            self.key += f"-{scope}{BLOCK_TILING_VERSION}"
        if partial:  # it lacks the experts
            self.key += "-dense"
        self.access_in = source.access_for_copy
        self.label = source.container.label

    def locate(self, candidate: Container) -> VariantTensors:
        """Find each reordered tensor in a file; raise FormatError if that is not this variant."""
        header, ours, theirs = candidate.header, self._source.container.index, candidate.index
        names = list(compress(ours.names, self.reordered.tolist()))
        if names == theirs.names[: header.tensor_count]:  # as usual, which spares the lookups
            matches = np.arange(len(names))
        else:
            matches = np.fromiter(map(theirs.tensors.get, names, repeat(-1)), np.intp)
        numbers, found = self.reordered.nonzero()[0], theirs.records["spec"][matches]
        pairs = set(zip(ours.records["spec"][numbers].tolist(), found.tolist(), strict=True))
        # Equal tensors may be tied in one copy of a model and apart in another. Apart, a write
        # to one must not reach the other.
        owned = theirs.records["owner"][matches[ours.records["owner"][numbers] == numbers]]
        if (
            (header.kind, header.layout) != (VARIANT, self._layout)
            or header.parent_id != self._parent_id
            or np.count_nonzero(matches < 0)
            or any(
                spec_in_variant(ours.specs[a], self._layout) != theirs.specs[b] for a, b in pairs
            )
            or len(set(owned.tolist())) < len(owned)
        ):
            raise FormatError(f"{candidate.label}: not a variant of {self.label}")
        return VariantTensors(candidate, numbers, matches)

    def built(self, found: Container) -> bool:
        """Return whether a variant was built from this file, and not from another copy of it."""
        return found.metadata().get("source") == self.label

    def plan(self) -> FilePlan:
        index = self._source.container.index
        specs = {spec: spec_in_variant(spec, self._layout) for spec in index.specs}
        entries = map(index.entry, self.reordered.nonzero()[0].tolist())
        return FilePlan(
            self.label,
            [entry._replace(spec=specs[entry.spec]) for entry in entries],
            layout=self._layout,
            kind=VARIANT,
            parent_id=self._parent_id,
            metadata={"source": self.label},  # for `cache list`
        )

    def write(self, plan: FilePlan, path: StrPath) -> None:
        folder = os.path.dirname(path)
        access = self.access_in(folder)
        with publishing(path, plan.size, access=access, record_in=folder) as partial:
            self._reorder(plan, lambda: job_sink(partial.fd))
            self._source.check_id()  # under a wrong one, it would be served to another model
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
            room = round_up(max(step.piece_bytes() for step in job), PAGE) + 2 * PAGE
            # Not malloc's, which would keep the memory in this worker for good.
            scratch = np.frombuffer(system.allocate(2 * room), np.uint8)
            halves = Planes(scratch[:room], scratch[room:])
            with open_sink() as sink:
                return [
                    write_piece(sink, step.spec, step.offset, step.spec.piece(number), planes)
                    for step in job
                    for number, planes in zip(step.pieces, self._read(step, halves), strict=True)
                ]

        run_jobs(work, batched(self._steps(plan), _Step.size), plan.note)

    def _steps(self, plan: FilePlan) -> Iterator[_Step]:
        index = self._source.container.index
        for entry, offset in plan.owners():
            number, spec = index.tensors[entry.name], entry.spec
            count = spec.slab_pieces if index.spec(number).has_kernel_form else 1
            for first in range(0, spec.piece_count, count):
                yield _Step(number, spec, offset, range(first, first + count))

    def _read(self, step: _Step, scratch: Planes) -> Iterator[Planes]:
        """Return what `write_piece` takes for each of a step's pieces."""
        spec = self._source.container.index.spec(step.number)
        if not spec.has_kernel_form:
            return (self._read_row_major(step.number, piece, scratch) for piece in step.pieces)
        first = step.pieces.start // step.spec.slab_pieces * spec.slab_pieces
        pieces = range(first, first + spec.slab_pieces)
        blocks = (self._read_row_major(step.number, piece, scratch).data for piece in pieces)
        return (Planes(data, data[:0]) for data in _tiled_pieces(spec, self._layout, blocks))

    def _read_row_major(self, number: int, piece_number: int, scratch: Planes) -> Planes:
        source, container = self._source, self._source.container
        spec, offset = container.index.spec(number), container.index.offset(number)
        piece = spec.piece(piece_number)
        planes = Planes(
            source.copy_out(offset + piece.data.start, offset + piece.data.stop, scratch.data),
            source.copy_out(offset + piece.side.start, offset + piece.side.stop, scratch.side),
        )
        container.check_piece(number, piece_number, planes)
        if spec.tiling != ROW_MAJOR:
            retile(spec, planes, planes, spec.tiling, ROW_MAJOR)
        if source.checks:
            source.checks.note(number, piece_number, planes)
        return planes


def spec_in_variant(spec: TensorSpec, layout: str) -> TensorSpec:
    """Describe a tensor of the model as the variant for `layout` stores it."""
    if not spec.has_kernel_form:
        return spec.in_layout(layout)
    return TensorSpec(U8, (*spec.shape[:-1], spec.block_row_bytes), stacked=spec.stacked)


def _tiled_pieces(spec: TensorSpec, layout: str, blocks: Iterable[Array]) -> Iterator[Array]:
    """Turn the pieces of a slab of blocks into pieces of tiles, each valid until the next.

    The pieces of neither end where a group of rows does, so what is left over waits for more.
    """
    tiling, group = spec.for_kernels(layout).tiling, ROW_GROUP * spec.block_row_bytes
    room = min(spec.slab_bytes, 2 * PIECE_BYTES + group)
    # Not malloc's, which would keep the memory in this worker for good.
    pending = np.frombuffer(system.allocate(room), np.uint8)
    tiled = filled = 0  # bytes of `pending`
    for piece in blocks:
        pending[filled : filled + piece.size] = piece
        filled += piece.size
        retile_blocks(spec, pending[tiled : filled - (filled - tiled) % group], ROW_MAJOR, tiling)
        tiled = filled - (filled - tiled) % group
        sent = tiled - tiled % PIECE_BYTES
        for start in range(0, sent, PIECE_BYTES):
            yield pending[start : start + PIECE_BYTES]
        pending[: filled - sent] = pending[sent:filled]
        tiled, filled = tiled - sent, filled - sent
    for start in range(0, filled, PIECE_BYTES):
        yield pending[start : min(start + PIECE_BYTES, filled)]
