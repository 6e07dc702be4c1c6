"""Folding the tensors of repeated layers and experts into one row."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...models.guessing import forward_order

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])|(?<=_l)[0-9]{1,9}(?=_)")  # and Marian's _l3_


def folded(tensors: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge the entries of `describe` that differ only in their names' numbers and their types."""
    groups = defaultdict(list)
    by_name = {tensor["name"]: tensor for tensor in tensors}
    for tensor in map(by_name.__getitem__, forward_order(by_name)):
        tie = tensor["tied_to"] is not None and tuple(_NUMBER.split(tensor["tied_to"]))
        groups[tuple(_NUMBER.split(tensor["name"])), tuple(tensor["shape"]), tie].append(tensor)
    return [
        group[0]
        | {
            "name": _with_ranges([tensor["name"] for tensor in group]),
            "dtype": ", ".join(dict.fromkeys(tensor["dtype"] for tensor in group)),
            "size": sum(tensor["size"] for tensor in group),
            "count": len(group),
        }
        for group in groups.values()
    ]


def _with_ranges(names: list[str]) -> str:
    """Give a name such as `layers.{0..29}.weight`."""
    columns = zip(*map(_NUMBER.findall, names), strict=True)
    spans = ((min(column, key=int), max(column, key=int)) for column in columns)
    ranges = (first if first == last else f"{{{first}..{last}}}" for first, last in spans)
    return _NUMBER.sub(lambda _: next(ranges), names[0])
