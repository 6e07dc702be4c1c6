"""Moving another tool's codes into GGUF's blocks, where they fit without being rounded again."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...format.dtypes import DTYPES, Q4_0, Q8_0, Array, DType
from ...format.errors import A_FEW, counted, listed
from ...format.pieces import Box
from ...models.moves import Interleave
from ..arrays.lazy import Concatenated, Derived, LazyArray, Transposed, element_dtype
from ..arrays.reader import Reader
from ..arrays.views import Interleaved, Member, Rows, Stacked
from ..running.zip_members import pieces
from ..source import Source
from ..steps.prequantized.arrays import Scaled
from ..steps.prequantized.guard import packed_names
from ..steps.prequantized.layouts import E2M1, E8M0
from ..tensors import Tensor, UnrepresentableError, as_floats
from .policy import Choice, Choices

_BLOCK, _HALF = 32, 16
_Q5_0, _MXFP4 = DTYPES["q5_0"], DTYPES["mxfp4"]
_E8M0_SHIFT = 23  # the exponent field of an f32 is the same byte
_REASON = "packed by another tool"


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
    """Return the block types that have all of a weight's levels, smallest first."""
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


def _expanded(tensor: Tensor) -> tuple[LazyArray, list[Scaled], bool] | None:
    """Find the codes and scales behind a tensor that is made of whole rows of them.

    Return its floats as (…, outputs, inputs), those, and whether the model has it transposed.
    """
    array = as_floats(tensor).array
    rows, found = array.inner if isinstance(array, Transposed) else array, list[Scaled]()

    def note(weight: Scaled) -> LazyArray:
        found.append(weight)
        return weight

    try:
        _rebuilt(rows, note)
    except LookupError:
        return None
    return rows, found, rows is not array


def _rebuilt(array: LazyArray, change: Callable[[Scaled], LazyArray]) -> LazyArray:
    """Make the same arrangement of rows from other arrays. Raise LookupError if it is none."""
    last = len(array.shape) - 1
    match array:
        case Scaled():
            return change(array)
        case Stacked():
            members = tuple(_rebuilt(member, change) for member in array.members)
            return Stacked(members[0], members)
        case Concatenated(parts, axis) if axis < last:
            return Concatenated(tuple(_rebuilt(part, change) for part in parts), axis)
        case Rows(inner, _, axis) if axis < last:
            return replace(array, inner=_rebuilt(inner, change))
        case Member(inner) | Interleaved(inner, Interleave(axis=-2)):
            return replace(array, inner=_rebuilt(inner, change))
    raise LookupError


def repack_weights(source: Source, choices: Choices, *, choose_type: bool) -> Source:
    """Fulfil each choice that can keep a weight's codes, and take it off the list.

    With `choose_type`, weights with no choice get the smallest type that holds them all exactly.
    """
    if not choose_type and not any(new.dtype.has_blocks for new in choices.changes.values()):
        return source
    weights = {name: coded for name, t in source.tensors.items() if (coded := _expanded(t))}
    each = {weight for _, found, _ in weights.values() for weight in found}
    holding = {weight: _types_that_hold(weight) for weight in each}
    is_exact = {weight for weight in each if holding[weight] and _has_exact_scales(weight)}
    holders = {
        name: [dtype for dtype in holding[found[0]] if all(dtype in holding[w] for w in found)]
        for name, (_, found, _) in weights.items()
    }
    exact = {name for name, (_, found, _) in weights.items() if is_exact.issuperset(found)}
    # One type for all, since a layer's experts are stacked into one tensor.
    shared = [t for t in next(iter(holders.values()), []) if all(t in h for h in holders.values())]
    smallest = shared[0] if shared and len(exact) == len(weights) else None

    tensors, done = dict(source.tensors), defaultdict[tuple[DType, bool], set[Scaled]](set)
    for name, (rows, found, transposed) in weights.items():
        unasked = Choice(smallest, transposed) if choose_type and smallest else None
        choice = choices.changes.get(name, unasked)
        # A model that was trained in MXFP4 gains nothing from more bits, and loses by other codes.
        is_free = choice and choice.dtype.has_blocks and name not in choices.pinned
        if is_free and holders[name] == [_MXFP4]:
            choice = Choice(_MXFP4, transposed)
        if choice and choice.dtype in holders[name] and choice.transpose == transposed:
            blocks = _rebuilt(rows, partial(_Repacked, target=choice.dtype))
            tensors[name] = Tensor(choice.dtype, blocks, transposed)
            choices.changes.pop(name, None)
            done[choice.dtype, name in exact].update(found)
    for (dtype, exactly), repacked in done.items():
        how = "exactly" if exactly else "with the same codes, and scales rounded to f16"
        source.notices.tell(f"repacked {counted(len(repacked), 'weight')} as {dtype} {how}")
    if again := [
        n for n in weights if n in choices.changes and choices.changes[n].dtype.has_blocks
    ]:
        better = f"; {smallest} would hold them exactly" if smallest else ""
        source.notices.tell(f"quantised {counted(len(again), 'weight')} a second time{better}")
    return replace(source, tensors=tensors)


def keep_packed_weights(source: Source, choices: Choices) -> None:
    """Take back the changes of type that were chosen for another tool's packed weights."""
    packed = packed_names(source.tensors) if choices.changes else ()
    if kept := [name for name in packed if choices.changes.pop(name, None)]:
        choices.unquantized |= dict.fromkeys(kept, _REASON)
        source.notices.tell(
            f"kept as they are, since they belong to weights that another tool quantised: "
            f"{listed(kept, A_FEW)}"
        )
