"""The quantised blocks that llama.cpp wrote before GGUF's.

Generation 1 (ggml, ggmf and ggjt 1) keeps elements 2i and 2i+1 in byte i; later ones keep i and
i+16 there. Before generation 3, q4_0, q4_1 and q8_0 have f32 scales, which f16 would round.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ....format.boxes import Box
from ....format.dtypes import F32, Array, DType
from ...arrays.inputs import Reader
from ...arrays.lazy import Derived, LazyArray
from ...tensors import Tensor, element_dtype

_BLOCK = 32
_NIBBLE_BYTES = _BLOCK // 2
_WIDE_BLOCKS = {
    "q4_0": np.dtype([("scale", "<f4"), ("quants", "u1", _NIBBLE_BYTES)]),
    "q4_1": np.dtype([("scale", "<f4"), ("least", "<f4"), ("quants", "u1", _NIBBLE_BYTES)]),
    "q8_0": np.dtype([("scale", "<f4"), ("quants", "i1", _BLOCK)]),
}
_Q4_0_ZERO = 8
# Far wider than any model's scales, yet under a quarter of all f32 bit patterns.
_PLAUSIBLE_SCALES = (1e-12, 1e4)


def stored_element(dtype: DType, generation: int) -> np.dtype[Any]:
    if generation < 3 and dtype.name in _WIDE_BLOCKS:
        return np.dtype(f"V{_WIDE_BLOCKS[dtype.name].itemsize}")
    return element_dtype(dtype)


def modernised(dtype: DType, stored: LazyArray, generation: int) -> Tensor:
    """Give the same values in a type of today."""
    if generation < 3 and dtype.name in _WIDE_BLOCKS:
        return Tensor(F32, _Widened(stored, dtype.name, paired=generation == 1))
    if generation == 1 and dtype.name in ("q5_0", "q5_1"):
        return Tensor(dtype, _Regrouped(stored))
    return Tensor(dtype, stored)


def has_scales_in_blocks(dtype: DType, rows: Array) -> bool | None:
    """Tell whole rows of q4 blocks from the first files', where a row's scales all come first.

    Nibbles misread as floats have wild exponents. None means that the sample fits both.
    """
    block = _WIDE_BLOCKS[dtype.name]
    words = rows.view("<f4").reshape(*rows.shape, -1)
    scale_words = (block.itemsize - _NIBBLE_BYTES) // words.itemsize
    if not _plausible(words[..., :scale_words]):
        return False
    if rows.shape[1] * scale_words == 1:
        return True  # with one scale a row, the two are the same
    leading = words.reshape(len(rows), -1)[:, : rows.shape[1] * scale_words]
    return None if _plausible(leading) else True


def _plausible(scales: Array) -> bool:
    (least, most), sizes = _PLAUSIBLE_SCALES, np.abs(scales)
    with np.errstate(invalid="ignore"):
        return bool(((sizes == 0) | ((least < sizes) & (sizes < most))).all())


def _nibbles(quants: Array, *, paired: bool) -> Array:
    halves = np.stack([quants & 0xF, quants >> 4], axis=-1 if paired else -2)
    return halves.reshape(*quants.shape[:-1], _BLOCK)


@dataclass(frozen=True)
class _Widened(Derived):
    type_name: str
    paired: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.inner.shape[:-1], self.inner.shape[-1] * _BLOCK)

    @property
    def dtype(self) -> np.dtype[Any]:
        return F32.array_dtype

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        first, skipped = divmod(box[-1].start, _BLOCK)
        stored = self.inner.read((*box[:-1], slice(first, -(-box[-1].stop // _BLOCK))), reader)
        blocks = stored.view(_WIDE_BLOCKS[self.type_name])
        quants = blocks["quants"]
        if self.type_name != "q8_0":
            quants = _nibbles(quants, paired=self.paired)
        values = quants.astype(np.float32)
        if self.type_name == "q4_0":
            values -= _Q4_0_ZERO
        with np.errstate(all="ignore"):  # an infinite scale is the file's business
            values *= blocks["scale"][..., None]
            if self.type_name == "q4_1":
                values += blocks["least"][..., None]
        out[...] = values.reshape(*out.shape[:-1], -1)[..., skipped : skipped + out.shape[-1]]


@dataclass(frozen=True)
class _Regrouped(Derived):
    """q5 blocks in today's nibble order. Their fifth bits never moved."""

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        blocks = self.inner.read(box, reader)
        quants = blocks.view(np.uint8).reshape(-1, blocks.itemsize)[:, -_NIBBLE_BYTES:]
        nibbles = _nibbles(quants, paired=True)
        quants[...] = nibbles[:, :_NIBBLE_BYTES] | nibbles[:, _NIBBLE_BYTES:] << 4
        out[...] = blocks
