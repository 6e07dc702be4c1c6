"""Helpers for every system's module: the addresses and pages of buffers, and counting extents."""

import mmap
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Buffer: TypeAlias = bytes | bytearray | memoryview | mmap.mmap | npt.NDArray[Any]


def byte_view(buffer: Buffer) -> memoryview:
    view = memoryview(buffer.data if isinstance(buffer, np.ndarray) else buffer)
    # Python refuses to cast an empty view of several axes.
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def address_of(view: memoryview) -> int:
    # ctypes gives the address of writable buffers only.
    return np.frombuffer(view, np.uint8).ctypes.data


def whole_pages(view: memoryview) -> tuple[int, int]:
    """Return the address and size of the pages that `view` touches."""
    address = address_of(view)
    lead = address % mmap.PAGESIZE
    return address - lead, lead + view.nbytes


def count_fragments(extents: Iterable[tuple[int, int]]) -> int:
    """Count (start on disk, length) extents, taking those that adjoin as one."""
    count, end = 0, None
    for start, length in extents:
        count += start != end
        end = start + length
    return count
