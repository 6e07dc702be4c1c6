"""Reading values while planning, for the few choices that depend on them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from ...format.dtypes import Array
from ...format.errors import FETCH_AGAIN
from ..arrays.inputs import Reader
from ..arrays.lazy import LazyArray
from ..running.inflating import inflate

_PIECE_ELEMENTS = 1 << 20


def pieces(array: LazyArray) -> Iterator[Array]:
    """Yield the elements in row-major order, a bounded number at a time."""
    with ExitStack() as stack:
        inflated = None
        if compressed := {region for region in array.regions() if region.compressed}:
            folder = stack.enter_context(TemporaryDirectory())
            inflated = inflate(compressed, Path(folder, "inflated"))
        reader, total = stack.enter_context(Reader(inflated)), math.prod(array.shape)
        for start in range(0, total, _PIECE_ELEMENTS):
            yield array.read_flat(start, min(start + _PIECE_ELEMENTS, total), reader)
        for region, start, stop, crc32 in reader.spans:  # the pipeline may never read these
            if (start, stop) == (0, region.size) and crc32 != region.crc32:
                raise region.file.error(f"'{region.member}' fails its CRC check; {FETCH_AGAIN}")


def hold_same_bytes(first: LazyArray, second: LazyArray) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    pairs = zip(pieces(first), pieces(second), strict=True)
    return first == second or all(one.tobytes() == other.tobytes() for one, other in pairs)
