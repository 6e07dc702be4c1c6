"""Packed tensors that lie tiled in a file, read back in row-major order."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import native
from ...format.boxes import Box, box_shape
from ...format.dtypes import Array, DType
from ...format.layouts import ROW_MAJOR, Tiling
from ...format.pieces import block_fields
from ...format.specs import round_up
from ..tensors import element_dtype
from .inputs import Reader
from .lazy import Derived, LazyArray, Shaped

_BAND_BYTES = 1 << 20  # untiled at once, however few of the columns are wanted


@dataclass(frozen=True)
class Untiled(Shaped, Derived):
    """`inner` is a plane of bytes (…, padded rows, row bytes); this is what its tiles hold."""

    tiling: Tiling
    element: np.dtype[Any]
    lengths: tuple[int, ...]  # padding left out

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        if len(box) == 1:  # a vector is stored as a matrix of one row
            box, out = (slice(0, 1), *box), out[np.newaxis]
        *stack, rows, columns = box
        group, row_bytes = self.tiling.rows, self.inner.shape[-1]
        band_rows = max(1, _BAND_BYTES // (group * row_bytes)) * group
        for matrix in np.ndindex(box_shape(tuple(stack))):
            place = [
                slice(a.start + i, a.start + i + 1) for a, i in zip(stack, matrix, strict=True)
            ]
            for top in range(rows.start // group * group, rows.stop, band_rows):
                start, stop = max(top, rows.start), min(top + band_rows, rows.stop)
                band_box = (*place, slice(top, round_up(stop, group)), slice(0, row_bytes))
                band = self.inner.read(band_box, reader).reshape(-1, row_bytes)
                native.reorder(band, band, row_bytes, self.tiling, ROW_MAJOR)
                values = band.view(self.element)[start - top : stop - top, columns]
                out[matrix][start - rows.start : stop - rows.start] = values


@dataclass(frozen=True)
class JoinedBlocks(Derived):
    """q8_0 or q4_0 blocks from their integers (`inner`, one element a block) and their scales."""

    scales: LazyArray
    block_type: DType

    @property
    def dtype(self) -> np.dtype[Any]:
        return element_dtype(self.block_type)

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        scales, integers = block_fields(out)
        self.scales.read_into(box, scales, reader)
        self.inner.read_into(box, integers, reader)
