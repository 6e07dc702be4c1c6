"""Fragmentation, counted the same way on every system."""

from collections.abc import Iterable


def count_fragments(extents: Iterable[tuple[int, int]]) -> int:
    """Count (start on disk, length) extents, taking those that adjoin as one."""
    count, end = 0, None
    for start, length in extents:
        count += start != end
        end = start + length
    return count
