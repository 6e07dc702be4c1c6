"""GGUF's block types in numpy: what their bytes mean, and what a product with them must answer.

The layouts are written out type by type, apart from the kernels' table, which they check. The
grids are the gguf package's.
"""

from dataclasses import dataclass

import numpy as np
import pytest

from llama_convert.format.dtypes import DTYPES
from llama_convert.format.pieces import retile_blocks
from llama_convert.format.specs import ROW_MAJOR, TensorSpec
from llama_convert.loader.packed import PackedTensor
from support.reference import BLOCK, finish_product

f32 = np.float32
GGUF_DTYPES = [name for name, t in DTYPES.items() if t.stored_as_gguf and t.multipliable]
IQ4 = np.int32([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
FP4 = np.int32([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
# Where a block's f16s lie, if not in its first two bytes alone.
HALVES_AT = {"q2_K": [80, 82], "q3_K": [108], "q6_K": [208], "mxfp4": []}
HALVES_AT |= dict.fromkeys(["q4_1", "q5_1", "q4_K", "q5_K"], [0, 2])  # noqa: RUF024
CENTRES = {"q5_1": 16, "q5_K": 16}  # what a product moves from the values into the offsets
GRID_DTYPES = ["iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
ACTIVATION_LIMITS = dict.fromkeys(GRID_DTYPES[:3], 95)


def fields(blocks, start, stop, bits, span):
    """Split bytes into small integers: the lowest bits of `span` bytes, then the next higher."""
    spans = blocks[:, start:stop].reshape(len(blocks), -1, 1, span).astype(np.int32)
    return (spans >> np.arange(0, 8, bits)[:, None] & (1 << bits) - 1).reshape(len(blocks), -1)


def six_bit_pairs(b):
    low, top = fields(b, 12, 16, 4, 4), b[:, 4:12] >> 6 << 4
    first, last = b[:, 4:12] & 63, low | top
    return np.hstack([first[:, :4], last[:, :4]]), np.hstack([first[:, 4:], last[:, 4:]])


def grid_of(dtype):
    """Return the magnitudes of each point, as (points, 4 or 8)."""
    described = getattr(pytest.importorskip("gguf").quants, dtype.upper())
    described.init_grid()
    return described.grid.reshape(described.grid_shape).astype(np.int32)


def decode_grid(dtype, b):
    """Return the values, and each group's multiple of the block's scale."""

    def words(columns, size):
        return np.ascontiguousarray(columns).view(f"<u{size}").astype(np.int64)

    def even_signs(sevens):
        bits = sevens[..., None] >> np.arange(7) & 1
        return np.concatenate([bits, bits.sum(-1, keepdims=True) % 2], -1)

    match dtype:
        case "iq2_xxs":
            pairs = b[:, 2:].reshape(-1, 8, 2, 4)
            indices, last = pairs[:, :, 0], words(pairs[:, :, 1], 4)
        case "iq2_xs":
            both, multiples = words(b[:, 2:66], 2), fields(b, 66, 74, 4, 1)
            indices, signs = both % 512, even_signs(both // 512)
        case "iq2_s":
            indices = b[:, 2:34] + 256 * fields(b, 66, 74, 2, 1)
            signs, multiples = fields(b, 34, 66, 1, 1), fields(b, 74, 82, 4, 1)
        case "iq3_xxs":
            indices, last = b[:, 2:66], words(b[:, 66:], 4)[..., None]
        case "iq3_s":
            indices = b[:, 2:66] + 256 * fields(b, 66, 74, 1, 1)
            signs, multiples = fields(b, 74, 106, 1, 1), fields(b, 106, 110, 4, 1)
    if dtype.endswith("xxs"):  # products take each 32 weights as two groups
        signs, multiples = even_signs(last >> 7 * np.arange(4)), (last[..., 0] >> 28).repeat(2, 1)
    values = grid_of(dtype)[indices].reshape(len(b), -1) * (1 - 2 * signs.reshape(len(b), -1))
    if dtype == "iq3_xxs":
        return values // 2, multiples + 0.5
    return values, (multiples + 0.5) * (2 if dtype == "iq3_s" else 0.25)


def decode(dtype, b):
    """Return the values of (blocks, bytes), and their groups' scales and offsets (or None)."""
    halves = [b[:, at : at + 2].copy().view("<f2").astype(f32) for at in HALVES_AT.get(dtype, [0])]
    d, m = [*halves, None, None][:2]
    match dtype:
        case "q4_1":
            return fields(b, 4, 20, 4, 16), d, m
        case "q5_0":
            return fields(b, 6, 22, 4, 16) + 16 * fields(b, 2, 6, 1, 1) - 16, d, None
        case "q5_1":
            return fields(b, 8, 24, 4, 16) + 16 * fields(b, 4, 8, 1, 1), d, m
        case "iq4_nl":
            return IQ4[fields(b, 2, 18, 4, 16)], d, None
        case "mxfp4":
            return FP4[fields(b, 1, 17, 4, 16)], (2.0 ** (b[:, :1] - 128.0)).astype(f32), None
        case "q2_K":
            values, scales, offsets = fields(b, 16, 80, 2, 32), b[:, :16] & 15, b[:, :16] >> 4
        case "q3_K":
            values = fields(b, 32, 96, 2, 32) + 4 * fields(b, 0, 32, 1, 32) - 4
            scales = fields(b, 96, 104, 4, 8) + 16 * fields(b, 104, 108, 2, 4) - 32
        case "q4_K":
            values, (scales, offsets) = fields(b, 16, 144, 4, 32), six_bit_pairs(b)
        case "q5_K":
            values = fields(b, 48, 176, 4, 32) + 16 * fields(b, 16, 48, 1, 32)
            scales, offsets = six_bit_pairs(b)
        case "q6_K":
            values = fields(b, 0, 128, 4, 64) + 16 * fields(b, 128, 192, 2, 32) - 32
            scales = b[:, 192:208].view(np.int8)
        case "iq4_xs":
            values = IQ4[fields(b, 8, 136, 4, 16)]
            scales = fields(b, 4, 8, 4, 1) + 16 * fields(b, 2, 4, 2, 1) - 32
        case _:
            values, scales = decode_grid(dtype, b)
    return values, d * scales.astype(f32), None if m is None else -m * offsets.astype(f32)


def quantize_activations(x, limit):
    """Return integers (rows, blocks, BLOCK) and scales (rows, blocks)."""
    x = x.reshape(len(x), -1, BLOCK)
    peak = np.abs(x).max(axis=2)
    multiplier = np.nan_to_num(f32(limit) / peak, posinf=0)
    return np.nan_to_num(np.rint(x * multiplier[..., None])).astype(np.int32), peak / f32(limit)


def short_float(values):
    """Round to 12 significant bits, halves away from zero."""
    return (values.view(np.uint32) + np.uint32(0x800) & np.uint32(0xFFFFF000)).view(f32)


@dataclass
class Blocks:
    """A matrix of GGUF's blocks."""

    dtype: str
    data: np.ndarray  # uint8 (outputs, row bytes)

    def groups(self):
        """Return values (outputs, groups, group), and scales and offsets (outputs, groups)."""
        with np.errstate(all="ignore"):
            blocks = self.data.reshape(-1, DTYPES[self.dtype].block_bytes)
            values, scales, offsets = decode(self.dtype, blocks)
        scales = scales.reshape(len(self.data), -1)
        offsets = None if offsets is None else offsets.reshape(scales.shape)
        return values.reshape(*scales.shape, -1), scales, offsets

    def dequantize(self):
        values, scales, offsets = self.groups()
        with np.errstate(all="ignore"):
            weights = scales[..., None] * values.astype(f32)
            if offsets is not None:
                weights += offsets[..., None]
        return weights.reshape(len(self.data), -1)

    def matmul(self, x, bias=None):
        values, scales, offsets = self.groups()
        centre, size = CENTRES.get(self.dtype, 0), values.shape[2]
        total = np.zeros((len(x), len(values)), f32)
        with np.errstate(all="ignore"):
            integers, x_scales = quantize_activations(x, ACTIVATION_LIMITS.get(self.dtype, 127))
            integers, x_scales = (
                integers.reshape(len(x), -1, size),
                x_scales.repeat(BLOCK // size, 1),
            )
            dots = np.einsum("rgk,ogk->gro", integers, values - centre).astype(f32)
            if offsets is not None:
                offsets = short_float(offsets + scales * f32(centre) if centre else offsets)
                sums = x_scales * integers.sum(2).astype(f32)
                limits = [np.abs(sums) < 2.0**-100, np.abs(sums) > 2.0**100]
                sums = np.select(limits, [f32(0), sums * f32(np.inf)], short_float(sums))
            for group, dot in enumerate(dots):
                total += dot * (scales[:, group] * x_scales[:, group, None])
                if offsets is not None:
                    total += offsets[:, group] * sums[:, group, None]
        return finish_product(x, total, bias)

    def packed(self, layout):
        dtype, data = DTYPES[self.dtype], self.data.flatten()
        inputs = self.data.shape[1] // dtype.block_bytes * dtype.block_elements
        spec = TensorSpec(dtype, (len(self.data), inputs)).for_kernels(layout)
        retile_blocks(spec, data, ROW_MAJOR, spec.tiling)
        return PackedTensor(spec, layout, data, 0)


def random_blocks(dtype, outputs, inputs, seed=0):
    """Return random bytes, but with scales of an ordinary size."""
    rng, stored = np.random.default_rng(seed), DTYPES[dtype]
    count = outputs * inputs // stored.block_elements
    blocks = rng.integers(256, size=(count, stored.block_bytes), dtype=np.uint8)
    for at in HALVES_AT.get(dtype, [0]):
        blocks[:, at : at + 2] = rng.normal(0, 0.01, (count, 1)).astype("<f2").view(np.uint8)
    if dtype == "mxfp4":
        blocks[:, 0] = rng.integers(118, 124, count)
    return Blocks(dtype, blocks.reshape(outputs, -1))
