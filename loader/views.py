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
    source_is_readable: bool = True  # not so where only the bytes that are needed were read


class Views:
    """Holds the records as lists, which Python indexes far faster than arrays."""

    def __init__(self, source: Container, reordered: VariantTensors | None) -> None:
        self.source = source
        records = source.index.records
        specs, offsets = records["spec"], records["offset"]
        self._kinds = [
            (spec, spec.dtype.is_plain, source.header.layout, source.bytes)
            for spec in source.index.specs
        ]
        self._source_is_readable = bool(reordered and reordered.source_is_readable)
        if reordered:
            specs, offsets = specs.copy(), offsets.copy()
            specs[reordered.numbers] += len(self._kinds)
            offsets[reordered.numbers] = reordered.variant.index.records["offset"][
                reordered.matches
            ]
            offsets = offsets[records["owner"]]  # tied names share memory in any variant
            layout = reordered.variant.header.layout
            self._kinds += [
                (spec.for_kernels(layout), False, layout, reordered.variant.bytes)
                for spec in source.index.specs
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
        if spec.has_kernel_form and self._source_is_readable:
            blocks = self.source.bytes[self.source.index.offset(number) :]
            return PackedTensor(spec, layout, buffer, offset, blocks=blocks)
        if not spec.dtype.has_multiplier:
            return PackedTensor(spec, layout, buffer, offset)
        entry = self.source.index.entry(number)
        multipliers = entry.multiplier, entry.activation_multiplier
        return PackedTensor(spec, layout, buffer, offset, *multipliers)
