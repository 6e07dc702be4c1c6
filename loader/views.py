"""Making a model's tensors, cheaply enough to make every one on each load."""

import sys
from typing import NamedTuple

import numpy as np

from ..format.container import Container, plain_view
from ..format.dtypes import Array, Family
from ..format.specs import ALIGNMENT
from .packed import PackedTensor

_PLAIN, _INTGEMM = Family.PLAIN, Family.INTGEMM  # an enum's attributes are slow to look up


class VariantTensors(NamedTuple):
    """The source's records `numbers` are served by the variant's records `matches`."""

    variant: Container
    numbers: Array
    matches: Array


class Views:
    """Holds the records as lists, which Python indexes far faster than arrays."""

    def __init__(self, source: Container, moved: VariantTensors | None) -> None:
        self.source = source
        records = source.index.records
        specs, offsets, holders = records["spec"], records["offset"], [source]
        if moved:
            found = moved.variant.index.records
            specs, offsets = specs.copy(), offsets.copy()
            specs[moved.numbers] = found["spec"][moved.matches] + len(source.index.specs)
            offsets[moved.numbers] = found["offset"][moved.matches]
            offsets = offsets[records["owner"]]  # tied names share memory in any variant
            holders.append(moved.variant)
        self._kinds = [
            (spec, spec.dtype.family, holder.header.layout, holder.bytes)
            for holder in holders
            for spec in holder.index.specs
        ]
        self._numbers = source.index.tensors
        self._kind_numbers: list[int] = specs.tolist()
        self._offsets: list[int] = offsets.tolist()
        self._windows: dict[int, Array] = {}

    def make(self, name: str) -> Array | PackedTensor:
        number = self._numbers[name]
        kind, offset = self._kind_numbers[number], self._offsets[number]
        if (windows := self._windows.get(kind)) is not None:
            return windows[offset // ALIGNMENT, ...]
        spec, family, layout, buffer = self._kinds[kind]
        if family is _PLAIN:
            view = plain_view(spec, buffer, offset)
            self._keep_windows(kind, view, buffer, spec.size)
            return view
        if family is not _INTGEMM:
            return PackedTensor(spec, layout, buffer, offset)
        entry = self.source.index.entry(number)
        multipliers = entry.multiplier, entry.activation_multiplier
        return PackedTensor(spec, layout, buffer, offset, *multipliers)

    def _keep_windows(self, kind: int, view: Array, buffer: Array, size: int) -> None:
        """Stack a view like this one for every aligned offset of the file.

        Indexing that stack is five times as fast as constructing an array.
        """
        count = (len(buffer) - size) // ALIGNMENT + 1
        if 0 < count * size <= sys.maxsize:  # numpy's limit on an array's nominal size
            shape, strides = (count, *view.shape), (ALIGNMENT, *view.strides)
            self._windows[kind] = np.ndarray(shape, view.dtype, buffer, 0, strides)
