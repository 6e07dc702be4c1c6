"""Making a model's tensors, cheaply enough to make every one on each load."""

from typing import NamedTuple

from ..format.container import Container, plain_view
from ..format.dtypes import Array
from .packed import PackedTensor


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
            (spec, spec.dtype.is_plain, holder.header.layout, holder.bytes)
            for holder in holders
            for spec in holder.index.specs
        ]
        self._numbers = source.index.tensors
        self._kind_numbers: list[int] = specs.tolist()
        self._offsets: list[int] = offsets.tolist()

    def make(self, name: str) -> Array | PackedTensor:
        number = self._numbers[name]
        kind, offset = self._kind_numbers[number], self._offsets[number]
        spec, is_plain, layout, buffer = self._kinds[kind]
        if is_plain:
            return plain_view(spec, buffer, offset)
        if not spec.dtype.has_multiplier:
            return PackedTensor(spec, layout, buffer, offset)
        entry = self.source.index.entry(number)
        multipliers = entry.multiplier, entry.activation_multiplier
        return PackedTensor(spec, layout, buffer, offset, *multipliers)
