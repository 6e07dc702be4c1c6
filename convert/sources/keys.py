"""`--key` for formats whose tensors have flat names: it keeps, and strips, one dotted prefix."""

from collections import Counter
from dataclasses import replace

from ...format.errors import FormatError
from ...format.wording import listed, with_count
from ..tensors import Source

EVERYTHING = "."


def within_key(source: Source, key: str | None) -> Source:
    if not key or key == EVERYTHING:
        return source
    prefix = key.removesuffix(".") + "."
    tensors = source.tensors
    kept = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    others = Counter(name.partition(".")[0] for name in tensors if not name.startswith(prefix))
    left_out = [with_count(name, count) for name, count in others.items()]
    if not kept:
        raise FormatError(
            f"{source.path}: no tensors lie under --key {key}; it holds {listed(left_out)}"
        )
    return replace(source, tensors=kept, left_out=source.left_out + left_out)
