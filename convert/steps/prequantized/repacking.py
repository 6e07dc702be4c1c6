"""Moving another tool's codes into GGUF's blocks, where they fit without being rounded again."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....format.boxes import Box
from ....format.dtypes import DTYPES, Q4_0, Q8_0, Array, DType
from ....format.wording import counted
from ...arrays.inputs import Reader
from ...arrays.lazy import Derived, Transposed
from ...quantizing.policy import Choice, Choices
from ...quantizing.retyping import UnrepresentableError, as_floats
from ...tensors import Source, Tensor, element_dtype
from ..peeking import pieces
from .arrays import Scaled
from .layouts import E2M1
from .parts import E8M0

_BLOCK, _HALF = 32, 16
_Q5_0, _MXFP4 = DTYPES["q5_0"], DTYPES["mxfp4"]
_E8M0_SHIFT = 23  # the exponent field of an f32 is the same byte


def _nibbles(codes: Array) -> Array:
    return np.asarray(codes[..., :_HALF] & 15 | codes[..., _HALF:] << 4)


def _five_bits(codes: Array) -> Array:
    return np.concatenate(
        [np.packbits(codes >> 4, axis=-1, bitorder="little"), _nibbles(codes)], -1
    )


# Smallest first. type: its least level, and what follows the scale, given levels less that one.
_INTEGER_BLOCKS: dict[DType, tuple[int, Callable[[Array], Array]]] = {
    Q4_0: (-8, _nibbles),
    _Q5_0: (-16, _five_bits),
    Q8_0: (-128, lambda codes: codes ^ 128),
}


@dataclass(frozen=True)
class _Repacked(Derived):
    inner: Scaled
    target: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.inner.shape[:-1], self.inner.shape[-1] // _BLOCK)

    @property
    def dtype(self) -> np.dtype[Any]:
        return element_dtype(self.target)

    @property
    def gather_elements(self) -> int:
        return self.inner.gather_elements // _BLOCK

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        box = (*box[:-1], slice(box[-1].start * _BLOCK, box[-1].stop * _BLOCK))
        scales = np.broadcast_to(self.inner.scales.spread(box, reader, _BLOCK), out.shape)[
            ..., None
        ]
        if self.target == _MXFP4:
            head = (scales.view(np.uint32) >> _E8M0_SHIFT).astype(np.uint8)
            body = _nibbles(self.inner.inner.read(box, reader).reshape(*out.shape, _BLOCK))
        else:
            least, pack = _INTEGER_BLOCKS[self.target]
            levels, halves = self.inner.levels(box, reader), _as_f16(scales)
            if not (least <= levels.min() and levels.max() < -least and np.isfinite(halves).all()):
                raise UnrepresentableError(f"has codes or scales beyond {self.target}'s", "f32")
            levels -= least
            head = np.ascontiguousarray(halves).view(np.uint8)
            body = pack(levels.astype(np.uint8).reshape(*out.shape, _BLOCK))
        blocks = np.ascontiguousarray(np.concatenate([head, body], -1))
        out[...] = blocks.view(self.dtype)[..., 0]


def _as_f16(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float16)


def _types_that_hold(weight: Scaled) -> list[DType]:
    """Give the block types that have all of a weight's levels, smallest first."""
    grid, width = weight.scales, weight.shape[-1]
    if width % _BLOCK or grid.groups or (grid.tile[-1] % _BLOCK and grid.tile[-1] < width):
        return []
    if weight.table == E2M1 and grid.values.dtype == E8M0:
        return [_MXFP4]
    if not weight.span or (weight.zeros and weight.zeros.values.dtype.kind not in "iu"):
        return []
    zeros = (
        [(int(p.min()), int(p.max())) for p in pieces(weight.zeros.values)] if weight.zeros else []
    )
    low = weight.span[0] - weight.offset - max((most for _, most in zeros), default=0)
    high = weight.span[1] - weight.offset - min((least for least, _ in zeros), default=0)
    return [dtype for dtype, (least, _) in _INTEGER_BLOCKS.items() if least <= low <= high < -least]


def _has_exact_scales(weight: Scaled) -> bool:
    scales = weight.scales.values
    if scales.dtype == np.float16 or weight.table == E2M1:
        return True
    floats = (piece.astype(np.float32) for piece in pieces(scales))
    return all(np.array_equal(_as_f16(piece), piece) for piece in floats)


def _expanded(tensor: Tensor) -> tuple[Scaled, bool] | None:
    """Give the codes and scales behind a tensor, and whether the model has them transposed."""
    array = as_floats(tensor).array
    inner = array.inner if isinstance(array, Transposed) else array
    return (inner, inner is not array) if isinstance(inner, Scaled) else None


def repack_weights(source: Source, choices: Choices, *, choose_type: bool) -> Source:
    """Fulfil each choice that can keep a weight's codes, and take it off the list.

    With `choose_type`, weights with no choice get the smallest type that holds them all exactly.
    """
    if not choose_type and not any(new.dtype.has_blocks for new in choices.changes.values()):
        return source
    weights = {name: found for name, t in source.tensors.items() if (found := _expanded(t))}
    holders = {name: _types_that_hold(weight) for name, (weight, _) in weights.items()}
    exact = {name for name in weights if holders[name] and _has_exact_scales(weights[name][0])}
    # One type for all, since a layer's experts are stacked into one tensor.
    shared = [t for t in next(iter(holders.values()), []) if all(t in h for h in holders.values())]
    smallest = shared[0] if shared and len(exact) == len(weights) else None

    tensors, done = dict(source.tensors), Counter[tuple[DType, bool]]()
    for name, (weight, transposed) in weights.items():
        unasked = Choice(smallest, transposed) if choose_type and smallest else None
        choice = choices.changes.get(name, unasked)
        if choice and choice.dtype in holders[name] and choice.transpose == transposed:
            tensors[name] = Tensor(choice.dtype, _Repacked(weight, choice.dtype), transposed)
            choices.changes.pop(name, None)
            done[choice.dtype, name in exact] += 1
    choices.notices += (
        f"repacked {counted(count, 'weight')} as {dtype} "
        + ("exactly" if is_exact else "with the same codes, and scales rounded to f16")
        for (dtype, is_exact), count in done.items()
    )
    if again := [
        n for n in weights if n in choices.changes and choices.changes[n].dtype.has_blocks
    ]:
        better = f"; {smallest} would hold them exactly" if smallest else ""
        choices.notices.append(f"quantised {counted(len(again), 'weight')} a second time{better}")
    return replace(source, tensors=tensors)
