"""The memory of one layer's slots, and reading experts into it."""

import weakref
from collections.abc import Mapping
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from ...format.container import StrPath, plain_view
from ...format.dtypes import Array
from ...format.pieces import Planes, retile, retile_blocks
from ..memory.file_bytes import MappedFile
from ..packed import PackedTensor
from .table import ExpertLayer

Weights = Mapping[str, Array | tuple[PackedTensor, ...]]  # each is indexed by slot

# Past this, saving a call is worth less than reading one tensor while another is reordered.
_MAX_MERGED_BYTES = 4 << 20
# Two reads of this size fill a disk's queue. Reads in flight tend to end together, so more would
# only leave more to reorder after the last.
_LARGE_READ_BYTES, _LARGE_READERS = 2 << 20, 2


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
        """Give the reads that fill a slot, which may run in any order or at once."""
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
