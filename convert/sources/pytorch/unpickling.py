"""Loading a pickle as inert data: nothing that it names is imported, called or hashed.

This builds on the standard library's Python unpickler, because the C one offers no hook where a
few bytes can do harm: it sizes its memo by any index it is given, and hashes any key, which for a
nested tuple overflows the stack or takes exponential time.
"""

import os
import pickle
import re
import struct
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ....format.errors import FETCH_AGAIN, FormatError
from ....format.inputs import LIFT, InputFile, allowed
from ..limits import MAX_PICKLE_BYTES, are_sizes

# A tensor takes about 35 steps and 3 objects, so both limits allow about 240,000.
_MAX_STEPS = 1 << 23
_MAX_OBJECTS = 3 << 18
# A step takes a byte or more, so only a compressed pickle can reach this lower limit.
_FREE_STEPS, _STEPS_A_BYTE = 1 << 20, 2
_DESCRIBED_BYTES_AN_OBJECT = 1 << 10
_MAKES_OBJECT = frozenset(
    (
        *(pickle.EMPTY_DICT, pickle.EMPTY_LIST, pickle.EMPTY_SET, pickle.DICT, pickle.LIST),
        *(pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.INST, pickle.OBJ),
    )
)
# Picklers append a list's items 1,000 at a time. These are a float, integers of 1, 2 and 4 bytes,
# None, True and False, and then APPENDS.
_BATCH = 1000
_BATCH_OF_NUMBERS = re.compile(rb"(?:G.{8}|K.|M..|J....|[N\x88\x89]){%d}+e" % _BATCH, re.DOTALL)
_LONGEST_BATCH_BYTES = 9 * _BATCH + 1
_POINTER_BYTES = 8
_SHORT_READ_BYTES = 32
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


class _Memo(list[Any]):
    """Picklers count up from 0 or 1, so a list serves, at a tenth of a dict's size."""

    def __setitem__(self, index: Any, value: Any) -> None:
        if 0 <= index < len(self):
            super().__setitem__(index, value)
        elif 0 <= index <= len(self) + 1:
            self.extend([None] * (index - len(self)))
            self.append(value)
        else:
            raise pickle.UnpicklingError("a memo index is out of order")


class _InertUnpickler(pickle._Unpickler):
    pop_mark: Callable[[], list[Any]]

    def __init__(self, stream: BinaryIO, file: InputFile, size: int, describes_bytes: int) -> None:
        # Python 2's strings are names or array data; this decoding can be undone.
        super().__init__(stream, encoding="utf-8", errors="surrogateescape")
        self._stream, self._file = stream, file
        self._end, self._bytes_left = stream.tell() + size, allowed(MAX_PICKLE_BYTES)
        extra_objects = describes_bytes // _DESCRIBED_BYTES_AN_OBJECT
        self._most_objects = allowed(_MAX_OBJECTS + extra_objects)
        steps = min(_MAX_STEPS, _FREE_STEPS + _STEPS_A_BYTE * file.size)
        self._most_steps = allowed(steps + extra_objects * (_MAX_STEPS // _MAX_OBJECTS))
        self.stack: list[Any] = []
        self._memo = _Memo()
        vars(self).update(memo=self._memo, metastack=[], append=self.stack.append, proto=0)
        self.references: list[Reference] = []
        self.globals: set[str] = set()
        self._skipped_numbers = 0

    def run(self, keep_numbers: bool) -> "Loaded":
        """Replace the standard loop with one that counts, and that reads through frames."""
        read, objects = self._stream.read, 0
        handlers = _HANDLERS if keep_numbers else _HANDLERS_SKIPPING_NUMBERS
        for step in range(self._most_steps):
            opcode = read(1)
            if opcode in _MAKES_OBJECT:
                objects += 1
                if objects > self._most_objects:
                    raise self._over_limit(f"{self._most_objects} lists, dicts and objects")
            elif opcode == pickle.STOP:
                steps = step + self._skipped_numbers
                return Loaded(self.stack.pop(), self.references, self.globals, steps)
            handlers[opcode](self)
        raise self._over_limit(f"{self._most_steps} steps")

    def _over_limit(self, limit: str) -> FormatError:
        return self._file.error(f"its pickle is over the limit of {limit}; {LIFT}")

    def _check_room(self, count: int) -> None:
        if self._stream.tell() + count > self._end:
            raise EOFError

    def _spend_bytes(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise self._over_limit(f"{MAX_PICKLE_BYTES} bytes")

    def read(self, count: int) -> bytes:
        if count > _SHORT_READ_BYTES:  # the stream would allocate it before finding its end
            self._check_room(count)
            self._spend_bytes(count)
        content = self._stream.read(count)
        if len(content) < count:
            raise EOFError
        return content

    def readline(self) -> bytes:
        line = self._stream.readline(_MAX_LINE_BYTES)
        self._spend_bytes(len(line))
        if not line.endswith(b"\n"):
            raise EOFError
        return line

    def _end_of_data(self) -> None:
        raise EOFError

    def _frame(self) -> None:
        self._check_room(int.from_bytes(self.read(8), "little"))

    def _put(self) -> None:
        index = int.from_bytes(self.read(4), "little")
        if index == len(self._memo):
            self._memo.append(self.stack[-1])
        else:
            self._memo[index] = self.stack[-1]

    def _mark(self) -> None:
        """Pass over a full batch of a list's numbers at once; only their count is kept."""
        if self.stack and type(self.stack[-1]) is list:
            ahead = self._stream.read(_LONGEST_BATCH_BYTES)
            batch = _BATCH_OF_NUMBERS.match(ahead)
            self._stream.seek((batch.end() if batch else 0) - len(ahead), os.SEEK_CUR)
            if batch:
                self._spend_bytes(_BATCH * _POINTER_BYTES)
                self._skipped_numbers += _BATCH
                self.stack[-1] += [None] * _BATCH
                return
        _STANDARD[pickle.MARK](self)

    def find_class(self, module: str, name: str) -> Global:
        self.globals.add(name := f"{module:.200}.{name:.200}")
        return Global(name)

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


_STANDARD: dict[bytes, Callable[[Any], None]] = {
    bytes([opcode]): handler for opcode, handler in pickle._Unpickler.dispatch.items()
}
_HANDLERS = _STANDARD | {
    b"": _InertUnpickler._end_of_data,
    pickle.FRAME: _InertUnpickler._frame,
    pickle.LONG_BINPUT: _InertUnpickler._put,
    pickle.MEMOIZE: lambda self: self._memo.append(self.stack[-1]),
    pickle.REDUCE: _InertUnpickler._call,
    pickle.NEWOBJ: _InertUnpickler._new,
    pickle.NEWOBJ_EX: _InertUnpickler._new_with_keywords,
    pickle.BUILD: _InertUnpickler._build,
    pickle.DICT: _InertUnpickler._dict,
    pickle.EMPTY_DICT: lambda self: self.stack.append(Object()),
    pickle.EMPTY_SET: lambda self: self.stack.append(Object("builtins.set")),
    pickle.FROZENSET: _STANDARD[pickle.TUPLE],
    pickle.BYTEARRAY8: _InertUnpickler._bytearray,
}
_HANDLERS_SKIPPING_NUMBERS = _HANDLERS | {pickle.MARK: _InertUnpickler._mark}


@dataclass(frozen=True)
class Loaded:
    value: Any
    references: list[Reference]
    globals: set[str]  # the names of all the classes and functions in it
    steps: int


def load(
    stream: BinaryIO,
    file: InputFile,
    size: int,
    *,
    describes_bytes: int = 0,
    keep_numbers: bool = False,
) -> Loaded:
    """Load the pickle that starts the last `size` bytes of `stream`, which stops at its end.

    The limits grow with `describes_bytes`, the size of other files that the pickle is an index of.
    Unless `keep_numbers` is set, the numbers in a long list may read as None.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in protocol 0's strings
            return _InertUnpickler(stream, file, size, describes_bytes).run(keep_numbers)
    except FormatError:
        raise
    except EOFError:
        raise file.error(
            f"truncated or damaged: its pickle runs past the end of its data; {FETCH_AGAIN}"
        ) from None
    except _MALFORMED as error:
        raise file.error(f"its pickle is damaged ({error!s:.200}); {FETCH_AGAIN}") from None


class Fields:
    """`what` names the value, for the error if it is of another kind."""

    def __init__(self, file: InputFile) -> None:
        self.file = file

    def malformed(self, what: str) -> FormatError:
        return self.file.error(f"its {what:.200} is missing or malformed; {FETCH_AGAIN}")

    def pairs(self, value: Any, what: str) -> list[tuple[Any, Any]]:
        if not isinstance(value, Object):
            raise self.malformed(what)
        return value.entries

    def table(self, value: Any, what: str) -> dict[str, Any]:
        """Return a dict's entries that have text for keys, or an instance's attributes."""
        if isinstance(value, Object) and value.is_instance and not value.entries:
            value = value.state
        return {key: part for key, part in self.pairs(value, what) if isinstance(key, str)}

    def items(self, value: Any, what: str) -> list[Any]:
        if not isinstance(value, list | tuple):
            raise self.malformed(what)
        return list(value)

    def sizes(self, value: Any, what: str, count: int | None = None) -> tuple[int, ...]:
        """Return a shape, or else `count` lengths or offsets."""
        if not are_sizes(value := plain_size(value), count):
            raise self.malformed(what)
        return tuple(value)


def plain_size(shape: Any) -> Any:
    is_size = isinstance(shape, Object) and shape.maker == "torch.Size" and shape.args
    return shape.args[0] if is_size else shape
