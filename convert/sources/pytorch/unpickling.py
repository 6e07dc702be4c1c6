"""Loading a pickle as inert data: nothing that it names is imported, called or hashed.

This builds on the standard library's Python unpickler, because the C one offers no hook where a
few bytes can do harm: it sizes its memo by any index it is given, and hashes any key, which for a
nested tuple overflows the stack or takes exponential time.
"""

import pickle
import struct
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ....format.errors import FETCH_AGAIN, FormatError
from ...arrays.inputs import InputFile
from ..limits import MAX_PICKLE_BYTES

# A tensor takes about 35 steps, and more than twice as many bytes.
_FREE_STEPS = 1 << 18
_MAX_STEPS = 1 << 23
_MAX_LINE_BYTES = 1024
_MALFORMED = (
    pickle.UnpicklingError,
    struct.error,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
)


@dataclass(frozen=True, slots=True, eq=False)
class Global:
    """A class, function or constant that the pickle names."""

    name: str  # with its module


@dataclass(frozen=True, slots=True, eq=False)
class Reference:
    """A persistent id: something stored outside the pickle."""

    id: Any


@dataclass(slots=True, eq=False)
class Object:
    """A dict, or what calling `maker` would have made."""

    maker: str = ""
    args: tuple[Any, ...] = ()
    is_instance: bool = False  # `maker` is surely a class, and `args` are its content
    state: Any = None
    entries: list[tuple[Any, Any]] = field(default_factory=list)  # appended items have no key

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries.append((key, value))

    def append(self, value: Any) -> None:
        self.entries.append((APPENDED, value))

    def extend(self, values: Iterable[Any]) -> None:
        self.entries.extend((APPENDED, value) for value in values)

    add = append


APPENDED = object()


class _Input:
    """A stream that is never asked for more than it has."""

    def __init__(self, stream: BinaryIO, file: InputFile, size: int) -> None:
        self._stream, self._file, self._size = stream, file, size
        self._left = min(size, MAX_PICKLE_BYTES)

    def read(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0:
            if self._size > MAX_PICKLE_BYTES:
                raise self._file.error(f"its pickle is over the limit of {MAX_PICKLE_BYTES} bytes")
            raise EOFError
        return self._stream.read(count)

    def readline(self) -> bytes:
        line = self._stream.readline(_MAX_LINE_BYTES)
        self._left -= len(line)
        if not line.endswith(b"\n"):
            raise EOFError
        return line


class _Memo(dict[int, Any]):
    def __setitem__(self, index: int, value: Any) -> None:
        if index > len(self) + 1:  # picklers count up from 0 or 1; chosen indices could collide
            raise pickle.UnpicklingError("a memo index is out of order")
        super().__setitem__(index, value)


class _Steps:
    """The table of opcodes, which counts its uses."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._limit = min(_MAX_STEPS, _FREE_STEPS + file.size // 2)
        self.taken = 0

    def __getitem__(self, opcode: int) -> Callable[[Any], None]:
        self.taken += 1
        if self.taken > self._limit:
            raise self._file.error(f"its pickle is over the limit of {self._limit} steps")
        return _HANDLERS[opcode]


class _InertUnpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, stream: _Input, file: InputFile) -> None:
        # Python 2's strings are names or array data; this decoding can be undone.
        super().__init__(stream, encoding="utf-8", errors="surrogateescape")
        self.steps = _Steps(file)
        vars(self).update(dispatch=self.steps, memo=_Memo())
        self.references: list[Reference] = []

    def find_class(self, module: str, name: str) -> Global:
        return Global(f"{module:.200}.{name:.200}")

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses the extension registry")

    def persistent_load(self, pid: Any) -> Reference:
        self.references.append(Reference(pid))
        return self.references[-1]

    def _instantiate(self, maker: Any, args: Any) -> None:
        if not isinstance(maker, Global | Object | Reference) or not isinstance(args, tuple | list):
            raise pickle.UnpicklingError("a call is malformed")
        # A legacy checkpoint gives a module's class as a reference, with its source code.
        name = maker.name if isinstance(maker, Global) else "a computed function"
        self.stack.append(Object(name, args if isinstance(args, tuple) else tuple(args)))

    def _call(self) -> None:
        args = self.stack.pop()
        self._instantiate(self.stack.pop(), args if isinstance(args, tuple) else None)

    def _new(self) -> None:
        self._call()
        self.stack[-1].is_instance = True

    def _new_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self._new()
        self.stack[-1].state = keywords

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Object):
            raise pickle.UnpicklingError("state is given to what is not an object")
        self.stack[-1].state = state

    def _dict(self) -> None:
        items = self.pop_mark()
        self.stack.append(Object(entries=list(zip(items[::2], items[1::2], strict=True))))

    def _bytearray(self) -> None:
        size = int.from_bytes(self.read(8), "little")
        self.stack.append(self.read(size))


_STANDARD: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch
_HANDLERS = _STANDARD | {
    pickle.REDUCE[0]: _InertUnpickler._call,
    pickle.NEWOBJ[0]: _InertUnpickler._new,
    pickle.NEWOBJ_EX[0]: _InertUnpickler._new_with_keywords,
    pickle.BUILD[0]: _InertUnpickler._build,
    pickle.DICT[0]: _InertUnpickler._dict,
    pickle.EMPTY_DICT[0]: lambda self: self.stack.append(Object()),
    pickle.EMPTY_SET[0]: lambda self: self.stack.append(Object("builtins.set")),
    pickle.FROZENSET[0]: _STANDARD[pickle.TUPLE[0]],
    pickle.BYTEARRAY8[0]: _InertUnpickler._bytearray,
}


@dataclass(frozen=True)
class Loaded:
    value: Any
    references: list[Reference]
    steps: int


def load(stream: BinaryIO, file: InputFile, size: int) -> Loaded:
    """Load the pickle that lies in the next `size` bytes of `stream`, which stops at its end."""
    unpickler = _InertUnpickler(_Input(stream, file, size), file)
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in protocol 0's strings
            value = unpickler.load()
    except FormatError:
        raise
    except EOFError:
        raise file.error(
            f"truncated or damaged: its pickle runs past the end of its data; {FETCH_AGAIN}"
        ) from None
    except _MALFORMED as error:
        raise file.error(f"its pickle is damaged ({error!s:.200}); {FETCH_AGAIN}") from None
    return Loaded(value, unpickler.references, unpickler.steps.taken)
