"""The numpy code that defines what every kernel must answer, bit for bit."""

from dataclasses import dataclass

import numpy as np

from llama_convert.format.dtypes import DTYPES
from llama_convert.format.specs import TensorSpec
from llama_convert.loader.packed import PackedTensor

BLOCK = 32
PACKED_DTYPES = [name for name, dtype in DTYPES.items() if dtype.in_planes]
f32 = np.float32


def tile(plane, tiling):
    """Return the bytes of a (rows, row bytes) plane in a tiling's order."""
    rows, run = tiling
    plane = np.ascontiguousarray(plane).view(np.uint8)
    if rows == 1:
        return plane.ravel()
    return plane.reshape(len(plane) // rows, rows, -1, run).transpose(0, 2, 1, 3).ravel()


def quantize_integers(values, multiplier, dtype):
    lowest, highest = (-127, 127) if dtype == np.int8 else (-32768, 32767)
    with np.errstate(all="ignore"):
        rounded = np.rint(values.astype(f32) * f32(multiplier))
    return np.clip(np.nan_to_num(rounded, nan=lowest), lowest, highest).astype(dtype)


@dataclass
class Weights:
    """A matrix as plain numbers."""

    dtype: str
    integers: np.ndarray  # (outputs, inputs), signed
    scales: np.ndarray | None = None  # q8_0 and q4_0: float16 (outputs, blocks)
    multiplier: float = 0.0
    activation_multiplier: float = 0.0

    def dequantize(self):
        if self.scales is None:
            return self.integers.astype(f32) / f32(self.multiplier)
        return self.integers.astype(f32) * self.scales.astype(f32).repeat(BLOCK, axis=1)

    def slab(self, spec, padding=0):
        """Return its stored bytes, with every byte of padding set to `padding`."""
        data = self.integers.astype(spec.dtype.array_dtype)
        if self.dtype == "q4_0":
            halves = (self.integers + 8).astype(np.uint8).reshape(len(data), -1, 2, BLOCK // 2)
            data = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(data), -1)

        def padded(plane, row_bytes):
            plane = np.ascontiguousarray(plane).view(np.uint8)
            extra = (0, spec.units - plane.shape[0]), (0, row_bytes - plane.shape[1])
            return np.pad(plane, extra, constant_values=padding)

        planes = [tile(padded(data, spec.unit_bytes), spec.tiling)]
        if self.scales is not None:
            planes.append(tile(padded(self.scales, spec.side_unit_bytes), (spec.tiling.rows, 2)))
        if spec.dtype.shifted:
            planes.append(padded(self.integers.sum(1, np.int32, keepdims=True), 4).ravel())
        planes.append(np.full(spec.stride - spec.slab_bytes, padding, np.uint8))
        return np.concatenate(planes)

    def packed(self, layout, padding=0):
        spec = TensorSpec(DTYPES[self.dtype], self.integers.shape).in_layout(layout)
        slab = self.slab(spec, padding)
        return PackedTensor(spec, layout, slab, 0, self.multiplier, self.activation_multiplier)


def random_weights(dtype, outputs, inputs, seed=0):
    """Return weights that use the whole range of their integers, the lowest included."""
    rng = np.random.default_rng(seed)
    limit = {"q4_0": 8, "intgemm16": 32768}.get(dtype, 128)
    integers = rng.integers(-limit, limit, (outputs, inputs), np.int16)
    if DTYPES[dtype].has_scale_plane:
        scales = rng.normal(0, 0.01, (outputs, inputs // BLOCK)).astype(np.float16)
        return Weights(dtype, integers, scales)
    return Weights(dtype, integers, None, 93.7, 51.3 if DTYPES[dtype].has_alpha else 0.0)


def quantize_activations(x):
    """Return integers (rows, blocks, BLOCK) and scales (rows, blocks)."""
    x = x.reshape(len(x), -1, BLOCK)
    peak = np.abs(x).max(axis=2)
    multiplier = f32(127) / peak
    multiplier[~np.isfinite(multiplier)] = 0
    return np.nan_to_num(np.rint(x * multiplier[..., None])).astype(np.int32), peak / f32(127)


def _block_product(x, w):
    integers, x_scales = quantize_activations(x)
    weights = w.integers.reshape(len(w.integers), -1, BLOCK).astype(np.int32)
    sums = np.einsum("rbk,obk->bro", integers, weights).astype(f32)
    w_scales = w.scales.astype(f32)
    total = np.zeros(sums.shape[1:], f32)
    for block, block_sums in enumerate(sums):
        total += block_sums * (w_scales[:, block] * x_scales[:, block, None])
    return total


def _intgemm_product(x, w):
    peak = np.abs(x).max(axis=1, keepdims=True)
    if w.dtype == "intgemm16":
        multiplier = np.minimum(f32(1024), f32(32767) / peak)
    elif w.activation_multiplier:
        multiplier = f32(w.activation_multiplier)
    else:
        fraction, exponent = np.frexp(np.minimum(f32(127) / peak, f32(2.0**120)))
        multiplier = np.ldexp(np.floor(fraction * 64) / 64, exponent)  # 6 significant bits
    integers = quantize_integers(x, multiplier, DTYPES[w.dtype].array_dtype)
    sums = integers.astype(np.int64) @ w.integers.astype(np.int64).T
    return sums.astype(f32) * ((1 / f32(w.multiplier)) * (1 / multiplier))


def matmul(x, w, bias=None):
    """Multiply float32 (rows, inputs) by Weights."""
    with np.errstate(all="ignore"):
        y = _intgemm_product(x, w) if w.scales is None else _block_product(x, w)
    return finish_product(x, y, bias)


def finish_product(x, y, bias):
    if bias is not None:
        y += bias
    y[np.isnan(y) | ~np.isfinite(x).all(axis=1, keepdims=True)] = np.nan
    return y


def float_matmul(x, w, bias=None):
    """Multiply float32 (rows, inputs) by floats (outputs, inputs), without FMA."""
    lanes = 16 if w.flags.c_contiguous else 1
    sums = np.zeros((len(x), len(w), lanes), f32)
    for first in range(0, x.shape[1], lanes):
        terms = x[:, None, first : first + lanes] * w[:, first : first + lanes].astype(f32)
        sums[..., : terms.shape[2]] += terms
    while lanes := lanes // 2:
        sums = sums[..., :lanes] + sums[..., lanes:]
    return sums[..., 0] if bias is None else sums[..., 0] + bias


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        unsigned = f"u{actual.itemsize}"
        np.testing.assert_array_equal(actual.view(unsigned), expected.view(unsigned))
