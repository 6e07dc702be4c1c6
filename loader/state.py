"""Saving and resuming run-time state, such as a KV cache, in the models' own container."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..format.atomic import PUBLIC
from ..format.container import Container, StrPath, plain_view
from ..format.dtypes import Array
from ..format.errors import FormatError, printable
from ..format.header import HEADER_BYTES, NO_ID, STATE, Header, decode_header
from ..format.placement import FilePlan
from ..format.validation import check_records
from ..format.writer import describe_arrays, write_to_buffer, write_to_file
from ..native import system
from .file_bytes import MappedFile, lend_buffer
from .model import Model

if TYPE_CHECKING:
    from multiprocessing.shared_memory import SharedMemory

Place: TypeAlias = "StrPath | system.Buffer | SharedMemory"
_BUFFER = "<buffer>"


class State(Mapping[str, Array]):
    """Saved arrays by name, and their `metadata`. Writes to them stay in this process."""

    def __init__(self, container: Container) -> None:
        self.metadata: dict[str, Any] = container.metadata()
        self._container = container

    def __getitem__(self, name: str) -> Array:
        index = self._container.index
        number = index.tensors[name]
        return plain_view(index.spec(number), self._container.bytes, index.offset(number))

    def __iter__(self) -> Iterator[str]:
        return iter(self._container.index.tensors)

    def __len__(self) -> int:
        return len(self._container.index.tensors)

    # Mapping would compare the arrays, which has no single answer.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<State {self._container.label!r}: {len(self)} arrays>"


def state_size(arrays: Mapping[str, Any], *, metadata: Mapping[str, Any] | None = None) -> int:
    """Return the exact number of bytes that `save_state` will write, without reading any array."""
    return _plan("<state>", arrays, metadata, NO_ID)[0].size


def save_state(
    arrays: Mapping[str, Any],
    target: Place,
    *,
    model: Model | str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> int:
    """Write arrays to the front of a buffer, or atomically to a path; return the bytes written.

    `model`, a Model or its `content_id`, binds the state to those weights in any layout. With a
    Model, a file is also as private as the model's.
    `metadata` is anything JSON can hold. An unsuitable buffer raises ValueError, untouched.
    """
    parent_id = NO_ID if model is None else _content_id(model)
    if isinstance(target, str | os.PathLike):
        plan, sources = _plan(os.fsdecode(target), arrays, metadata, parent_id)
        limit = PUBLIC
        if origin := getattr(model, "_path", None):
            limit = limit.as_private_as(origin, os.path.dirname(target) or os.curdir)
        write_to_file(plan, sources, target, limit=limit)
    else:
        plan, sources = _plan(_BUFFER, arrays, metadata, parent_id)
        write_to_buffer(plan, sources, _destination(_bytes_of(target), plan.size, sources))
    return plan.size


def load_state(source: Place, *, model: Model | str | None = None, verify: bool = True) -> State:
    """Open saved state as writable arrays. A file is mapped copy-on-write; a buffer is copied.

    With `model`, a Model or its `content_id`, state that was not saved for it raises FormatError.
    `verify=False` skips the arrays' checksums, so that a file is read only as it is used.
    """
    wanted = None if model is None else _content_id(model)
    if isinstance(source, str | os.PathLike):
        with closing(MappedFile(source, "mmap", writable=True)) as file:
            _check_identity(file.container.header, wanted, file.container.label)
            file.fill(file.spans())
        container = file.container
    else:
        view = _bytes_of(source)
        header = decode_header(bytes(view[:HEADER_BYTES]), len(view), _BUFFER)
        _check_identity(header, wanted, _BUFFER)
        container = lend_buffer(view[: header.file_size], writable=True).container
        if container.header != header:
            raise FormatError(f"{_BUFFER}: it changed while being read; let its writer finish")
    _check_arrays(container)
    if verify:
        check_records(container, container.index.owners.tolist())
    return State(container)


def _plan(
    label: str, arrays: Mapping[str, Any], metadata: Mapping[str, Any] | None, parent_id: bytes
) -> tuple[FilePlan, dict[str, Array]]:
    # Nothing is tied or marked as an expert, so the size does not depend on where arrays lie.
    sources, entries = describe_arrays(arrays, label)
    return FilePlan(label, entries, kind=STATE, parent_id=parent_id, metadata=metadata), sources


def _content_id(model: Model | str) -> bytes:
    text = getattr(model, "content_id", model)
    if not isinstance(text, str):
        raise TypeError(f"model must be a Model or its content_id, not {type(model).__name__}")
    if not re.fullmatch("[0-9a-fA-F]{32}", text) or bytes.fromhex(text) == NO_ID:
        raise ValueError(f"{text!r} is not a content id; give load(path) or its content_id")
    return bytes.fromhex(text)


def _bytes_of(place: Any) -> memoryview:
    try:
        return system.byte_view(getattr(place, "buf", place))
    except TypeError:
        raise TypeError(
            f"state needs a path or a contiguous buffer, which this {type(place).__name__} is not"
        ) from None


def _destination(view: memoryview, size: int, sources: Mapping[str, Array]) -> Array:
    if len(view) < size:
        raise FormatError(
            f"the buffer is too small: the state needs {size} bytes and it has {len(view)}; "
            "size it with state_size"
        )
    if view.readonly:
        raise ValueError("the buffer is read-only; give a writable one, such as a bytearray")
    buffer = np.frombuffer(view, np.uint8, size)
    for name, array in sources.items():
        if np.may_share_memory(buffer, array):
            raise ValueError(f"the buffer overlaps '{printable(name)}'; save to another buffer")
    return buffer


def _check_identity(header: Header, wanted: bytes | None, label: str) -> None:
    if header.kind != STATE:
        raise FormatError(f"{label}: this is a model, not saved state; open it with load")
    if wanted is None or wanted == header.parent_id:
        return
    if header.parent_id == NO_ID:
        raise FormatError(
            f"{label}: the state was saved without a model, so it cannot be checked against this "
            "one; save it with model=, or load it without"
        )
    raise FormatError(
        f"{label}: the state belongs to another model (content id {header.parent_id.hex()}, "
        f"not {wanted.hex()}); load that model, or compute the state again"
    )


def _check_arrays(container: Container) -> None:
    for spec in container.index.specs:
        if spec.dtype.is_quantized:
            raise FormatError(f"{container.label}: state cannot hold {spec.dtype}; save it again")
