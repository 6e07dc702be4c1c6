"""Which experts a file holds and where, and the memory of the slots that they are read into."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from ...format.container import Container, StrPath, plain_view
from ...format.dtypes import Array
from ...format.errors import FETCH_AGAIN, FormatError
from ...format.experts import find_experts, number_in_name, role_name
from ...format.header import MODEL
from ...format.index import UNSET
from ...format.pieces import Planes, retile, retile_blocks
from ...format.specs import PAGE, TensorSpec, round_up
from ..file_bytes import MappedFile
from ..packed import PackedTensor

Weights = Mapping[str, Array | tuple[PackedTensor, ...]]  # each is indexed by slot

# Past this, saving a call is worth less than reading one tensor while another is reordered.
_MAX_MERGED_BYTES = 4 << 20
# Two reads of this size fill a disk's queue. Reads in flight tend to end together, so more would
# only leave more to reorder after the last.
_LARGE_READ_BYTES, _LARGE_READERS = 2 << 20, 2


class ExpertTensor(NamedTuple):
    """A tensor that every expert of a layer has."""

    name: str
    spec: TensorSpec  # of one expert's tensor, as it is stored
    records: Sequence[int]  # one an expert, or only the stack's
    offsets: Sequence[int]  # in the file, one an expert
    stacked: bool

    @property
    def room(self) -> int:
        return round_up(self.spec.size, PAGE)

    def locate(self, expert: int) -> tuple[int, int]:
        """Return the record that holds an expert, and the number there of its first piece."""
        if self.stacked:
            return self.records[0], expert * self.spec.piece_count
        return self.records[expert], 0


class ExpertLayer(NamedTuple):
    roles: Sequence[ExpertTensor]  # in the file's order, which is also their order in a slot
    experts: int

    @property
    def slot_bytes(self) -> int:
        return sum(role.room for role in self.roles)


def unmarked_experts(label: str) -> FormatError:
    return FormatError(
        f"{label}: its experts are not marked as such, so they cannot be read on demand; "
        "convert the model again, or leave the expert budget out"
    )


def refuse_unmarked_experts(container: Container) -> None:
    """Raise if a file that marks no experts has tensors that a conversion would mark."""
    index = container.index
    shapes = {name: index.spec(number).shape for name, number in index.tensors.items()}
    if container.header.kind == MODEL and find_experts(shapes):
        raise unmarked_experts(container.label)


def expert_layers(container: Container) -> dict[int, ExpertLayer]:
    """Describe each layer that has experts, in ascending order."""
    index = container.index
    layer_of = index.records["expert_layer"]
    marked = (layer_of != UNSET).nonzero()[0]
    if container.header.kind != MODEL or not len(marked):
        refuse_unmarked_experts(container)
        raise FormatError(f"{container.label}: not a model with experts; open it with load")
    members: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for record, layer in zip(marked.tolist(), layer_of[marked].tolist(), strict=True):
        name = index.names[record]
        members[layer][name if index.spec(record).stacked else role_name(name)].append(record)
    layers = {}
    for layer in sorted(members):
        roles = [_role(container, name, records) for name, records in members[layer].items()]
        experts = len(roles[0].offsets)
        for role in roles:
            if len(role.offsets) != experts:
                problem = f"it has {len(role.offsets)} experts and '{roles[0].name}' has {experts}"
                raise _irregular(container, role.name, problem)
        layers[layer] = ExpertLayer(roles, experts)
    return layers


def _role(container: Container, name: str, records: list[int]) -> ExpertTensor:
    index = container.index
    spec = index.spec(records[0])
    if spec.stacked and len(records) == 1:
        start = index.offset(records[0])
        one = replace(spec, shape=spec.shape[1:], stacked=False)
        return ExpertTensor(name, one, records, range(start, start + spec.size, spec.stride), True)

    numbers = index.records["expert_number"][records].tolist()
    ordered = sorted(zip(numbers, records, strict=True))
    for expected, (number, record) in enumerate(ordered):
        tensor, found = index.names[record], index.spec(record)
        if number != expected:
            raise _irregular(container, name, f"expert {expected} is missing, or one is repeated")
        if number_in_name(tensor) != number:
            raise _irregular(container, name, f"'{tensor}' is recorded as expert {number}")
        if found is not spec and found != spec:
            raise FormatError(
                f"{container.label}: '{tensor}' is {found.dtype} {found.shape} but "
                f"'{index.names[records[0]]}' is {spec.dtype} {spec.shape}, so they cannot share "
                "slots; convert the model with one type for all the experts of a layer"
            )
    if not spec.size:
        raise _irregular(container, name, "its tensors are empty")
    records = [record for _, record in ordered]
    return ExpertTensor(name, spec, records, index.records["offset"][records].tolist(), False)


def _irregular(container: Container, role: str, problem: str) -> FormatError:
    return FormatError(
        f"{container.label}: the experts of '{role}' are irregular: {problem}; {FETCH_AGAIN}"
    )


class ExpertFile:
    """The file as it was when opened, whatever its path names later."""

    def __init__(self, path: StrPath) -> None:
        self.mapped = _UncachedFile(path)
        # Reads in flight hold this object, so dropping a cache cannot close the file under them.
        self.close = weakref.finalize(self, self.mapped.close)
        self.close.atexit = False


class _UncachedFile(MappedFile):
    """Only the index is read through the mapping. `copy_out` bypasses the page cache."""

    def __init__(self, path: StrPath) -> None:
        super().__init__(path, "mmap", writable=False)
        self._open_uncached(path)


class Read(NamedTuple):
    """Tensors of one expert that lie together in the file."""

    expert: int
    slot: int
    roles: range
    size: int  # bytes, in whole pages


class SlotStore:
    """A slot holds one expert's tensors in the file's order, each on whole pages."""

    def __init__(
        self, file: ExpertFile, layer: ExpertLayer, memory: Array, layout: str, *, verify: bool
    ) -> None:
        self._file, self._layout, self._verify = file, layout, verify
        self._roles = layer.roles
        self._specs = [role.spec.for_kernels(layout) for role in layer.roles]
        self._starts = [0, *accumulate(role.room for role in layer.roles)]
        self._memory = memory.reshape(-1, layer.slot_bytes)
        self.experts, self.slots = layer.experts, len(self._memory)
        self.readers = file.mapped.count_readers()
        if max(role.room for role in layer.roles) >= _LARGE_READ_BYTES:
            self.readers = min(self.readers, _LARGE_READERS)
        self.weights: Weights = MappingProxyType(
            {role.name: self._views(number) for number, role in enumerate(layer.roles)}
        )

    def plan(self, expert: int, slot: int) -> list[Read]:
        """Return the reads that fill a slot, which may run in any order or at once."""
        roles, starts = self._roles, self._starts
        reads, first = [], 0
        for number in range(1, len(roles) + 1):
            if (
                number == len(roles)
                or roles[number].offsets[expert] - roles[first].offsets[expert]
                != starts[number] - starts[first]
                or starts[number + 1] - starts[first] > _MAX_MERGED_BYTES
            ):
                size = starts[number] - starts[first]
                reads.append(Read(expert, slot, range(first, number), size))
                first = number
        return reads

    def fetch(self, read: Read) -> None:
        first, last = self._roles[read.roles[0]], self._roles[read.roles[-1]]
        start, stop = first.offsets[read.expert], last.offsets[read.expert] + last.spec.size
        target = self._memory[read.slot, self._starts[read.roles[0]] :]
        self._file.mapped.copy_out(start, stop, target)

    def finish(self, read: Read) -> None:
        """Check what was fetched, and reorder it in place."""
        for number in read.roles:
            self._finish_role(number, read.expert, read.slot)

    def _finish_role(self, number: int, expert: int, slot: int) -> None:
        role, tiling = self._roles[number], self._specs[number].tiling
        spec, container = role.spec, self._file.mapped.container
        record, first_piece = role.locate(expert)
        tensor = self._memory[slot, self._starts[number] :]
        for piece_number, piece in enumerate(spec.pieces(), first_piece):
            planes = Planes(tensor[piece.data], tensor[piece.side])
            if self._verify:
                container.check_piece(record, piece_number, planes)
            if tiling != spec.tiling and spec.dtype.in_planes:
                retile(spec, planes, planes, spec.tiling, tiling)
        if tiling != spec.tiling and spec.has_kernel_form:
            retile_blocks(spec, tensor[: spec.size], spec.tiling, tiling)
        if spec.dtype.has_multiplier:  # each expert has multipliers of its own
            entry, packed = container.index.entry(record), self.weights[role.name][slot]
            packed._multiplier = entry.multiplier
            packed._activation_multiplier = entry.activation_multiplier
            packed._matrix = None

    def _views(self, number: int) -> Array | tuple[PackedTensor, ...]:
        spec, start = self._specs[number], self._starts[number]
        slot_bytes = self._starts[-1]
        memory = np.frombuffer(self._memory.data.toreadonly(), np.uint8)
        if spec.dtype.is_plain:
            strides = (slot_bytes, *plain_view(spec, memory, start).strides)
            shape = (self.slots, *spec.shape)
            return np.ndarray(shape, spec.dtype.array_dtype, memory, start, strides)
        offsets = range(start, memory.size, slot_bytes)
        return tuple(PackedTensor(spec, self._layout, memory, offset) for offset in offsets)
