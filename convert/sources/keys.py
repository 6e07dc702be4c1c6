"""`--key` for formats whose tensors have flat names: it keeps, and strips, one dotted prefix."""

import os
import shlex
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from ...format.errors import A_FEW, FETCH_AGAIN, FormatError, listed, with_count
from ..source import Source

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


def with_key_advice(error: FormatError, name: str, names: Collection[str], key: str) -> FormatError:
    """Add to the refusal of tensor `name` the keys that would take other parts and not it.

    The names lie under `key`. Damage gets no such advice, since it may not end at that tensor.
    """
    common = os.path.commonprefix(list(names))  # noqa: RUF071 (these are not paths)
    shared = "".join(common.rpartition(".")[:2])
    paths = (other.removeprefix(shared).partition(".") for other in names)
    parts = Counter(shared + part for part, dot, _ in paths if dot)
    parts.pop(shared + name.removeprefix(shared).partition(".")[0], None)
    if not parts or FETCH_AGAIN in str(error):
        return error
    keys = [shlex.quote(f"{key}.{part}" if key else part) for part, _ in parts.most_common(A_FEW)]
    return FormatError(
        f"{error}; or, if it is not part of the model, choose that with --key {' or '.join(keys)}"
    )
