"""Turning the objects of a torch pickle into lazy tensors."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....format.dtypes import DTYPES, F32, Array, DType
from ....format.errors import FETCH_AGAIN, FormatError
from ....format.inputs import LIFT, InputFile, Region
from ....format.pieces import Box
from ....format.specs import TensorSpec
from ...arrays.lazy import Constant, Derived, LazyArray
from ...arrays.reader import Reader
from ...arrays.strided import strided
from ...tensors import Tensor
from ..limits import MAX_NESTING, are_sizes, checked_shape, pickle_limit
from ..npy import described_dtype, swap_width
from .unpickling import Global, Object, Reference, plain_size

_STORAGE_TYPES = {
    "Double": "f64",
    "Float": "f32",
    "Half": "f16",
    "BFloat16": "bf16",
    "Long": "i64",
    "Int": "i32",
    "Short": "i16",
    "Char": "i8",
    "Byte": "u8",
    "Bool": "bool",
    "ComplexFloat": "c64",
    "ComplexDouble": "c128",
    "Untyped": "u8",
    "_Untyped": "u8",
    "QInt8": "i8",
    "QUInt8": "u8",
    "QInt32": "i32",
    "QUInt4x2": "u8",
    "QUInt2x4": "u8",
}
_STORAGE_CLASS = re.compile(r"torch\.(?:\w+\.)?(\w+)Storage")
_MAX_KEY_LENGTH = 256
_SUB_BYTE_STORAGES = ("QUInt4x2", "QUInt2x4")
# torch.float8_e5m2 is f8_e5m2, torch.uint16 is u16, and so on.
_DTYPE_WORDS = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
_DTYPE = re.compile(rf"torch\.({'|'.join(_DTYPE_WORDS)})(\w+)")

_TENSOR_MAKER = re.compile(
    r"torch\..*(\._rebuild_\w+|\.Uninitialized\w+)|torch\.(\w+\.)*(\w*Tensor|Parameter)"
    r"|torch\.storage\._load_from_bytes"
    r"|numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)"
)
# These add nothing to the values of their first argument.
_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter")
_FROM_DEVICE = (
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
    "_rebuild_xla_tensor",
)
_NO_DATA = "has no data ({}); load the weights into the model and save it again"
_UNRECOVERABLE = {
    "_rebuild_sparse_tensor": "is sparse; save it again after .to_dense()",
    "_rebuild_sparse_csr_tensor": "is sparse; save it again after .to_dense()",
    "_rebuild_nested_tensor": "is a nested tensor; save its parts, from .unbind()",
    "_rebuild_meta_tensor_no_storage": _NO_DATA.format("it was on the meta device"),
    "UninitializedParameter": _NO_DATA.format("its lazy module never ran"),
    "UninitializedBuffer": _NO_DATA.format("its lazy module never ran"),
}


def is_tensor(value: Any) -> bool:
    """Whether this stands for a tensor, recoverable or not."""
    if not isinstance(value, Object):  # of references, only classes are not storages
        return isinstance(value, Reference) and not _is_class(value)
    if makes_tensor(value.maker):
        return True
    # What an unknown function makes of a tensor must not be passed off as that tensor.
    first = value.args[0] if value.args and not value.is_instance else None
    return isinstance(first, Object) and makes_tensor(first.maker)


def stand_in_tensor(shape: tuple[int, ...]) -> Object:
    """Make a tensor's object without data, for a state dict that is described elsewhere."""
    return Object("torch._utils._rebuild_tensor_v2", (None, 0, shape))


def _is_class(reference: Reference) -> bool:
    return isinstance(reference.id, tuple) and reference.id[:1] == ("module",)


@functools.lru_cache(maxsize=256)
def makes_tensor(maker: str) -> bool:
    return bool(_TENSOR_MAKER.fullmatch(maker))


@dataclass(frozen=True)
class StorageId:
    kind: str  # "Float" for torch.FloatStorage
    key: str
    count: int  # elements
    view: Any  # before torch 0.4.1: (key, first element, elements), or None

    @property
    def dtype(self) -> DType | None:
        return DTYPES.get(_STORAGE_TYPES.get(self.kind, ""))


def storage_id(value: Any) -> StorageId | None:
    match value:
        case Reference(("storage", Global(name), str(key), _, count, *_) as fields):
            if are_sizes([count]) and len(key) <= _MAX_KEY_LENGTH:
                kind = _STORAGE_CLASS.fullmatch(name)
                view = fields[5] if len(fields) > 5 else None
                return StorageId(kind[1] if kind else name, key, count, view)
    return None


def torch_dtype(value: Any) -> DType | None:
    name = value.name if isinstance(value, Global) else ""
    if words := _DTYPE.fullmatch(name):
        return DTYPES.get(_DTYPE_WORDS[words[1]] + words[2])
    return DTYPES["bool"] if name == "torch.bool" else None


class Rebuilder:
    """Turns objects for which `is_tensor` holds into lazy tensors."""

    def __init__(
        self, file: InputFile, find_storage: Callable[[str], Region | None], *, big_endian: bool
    ) -> None:
        self._file, self._find_storage, self._big_endian = file, find_storage, big_endian
        self._name = ""  # of the tensor in hand
        self._built: dict[int, Tensor] = {}
        self._arrays = PickledArrays(file)
        self.dequantized: list[str] = []

    def tensor(self, name: str, value: Any) -> Tensor:
        self._name = name
        if id(value) not in self._built:
            self._built[id(value)] = self._rebuild(value, 0)
        return self._built[id(value)]

    def _error(self, problem: str) -> FormatError:
        return self._file.error(f"tensor '{self._name}' {problem}")

    def _malformed(self) -> FormatError:
        return self._error(f"is malformed in the pickle; {FETCH_AGAIN}")

    def _rebuild(self, value: Any, depth: int) -> Tensor:
        if storage := storage_id(value):
            return self._view((value, 0, (storage.count,), (1,)))
        if not isinstance(value, Object) or not is_tensor(value) or depth > MAX_NESTING:
            raise self._malformed()
        if value.maker.startswith("numpy."):
            return self._arrays.tensor(self._name, value)
        function, args = value.maker.rpartition(".")[2], value.args[:9]
        if not makes_tensor(value.maker):
            function = ""
        if function in _UNRECOVERABLE:
            raise self._error(_UNRECOVERABLE[function])
        match function, args:
            case "_rebuild_tensor", (_, _, _, _):
                return self._view(args)
            case "_rebuild_tensor_v2", (_, _, _, _, _, _, *flags):
                return self._with_flags(self._view(args), flags)
            case "_rebuild_tensor_v3", (_, _, _, _, _, _, Global(name) as named, *flags):
                if not (dtype := torch_dtype(named)):
                    raise self._error(f"has the unsupported dtype {name}; save it as another")
                return self._with_flags(self._view(args, dtype), flags)
            case "_rebuild_qtensor", (_, _, _, _, tuple(scheme), *_):
                return self._quantized(args, scheme[:5], depth)
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (Global(maker), _, tuple(a), _):
                return self._rebuild(Object(maker, a), depth + 1)
            case "_rebuild_wrapper_subclass", (Global(name), *_):
                raise self._error(
                    f"is a {name}, whose values only its own code can compute; "
                    "save it again as a plain tensor"
                )
            case _, (inner, *_) if function in _WRAPPERS:
                return self._rebuild(inner, depth + 1)
            case _, (inner, named, *_) if function in _FROM_DEVICE:
                return self._as_on_device(self._rebuild(inner, depth + 1), torch_dtype(named))
        raise self._error(
            f"is made by {value.maker} in a way that is not supported; "
            "save it again as a plain tensor"
        )

    def _view(self, args: tuple[Any, ...], dtype: DType | None = None) -> Tensor:
        storage, offset, strides = storage_id(args[0]), args[1], args[3]
        shape = checked_shape(self._file, self._name, plain_size(args[2]))
        if not (storage and are_sizes([offset]) and are_sizes(strides, len(shape))):
            raise self._malformed()
        if not storage.dtype or storage.kind in _SUB_BYTE_STORAGES:
            raise self._error(f"has the unsupported storage type {storage.kind}; save it as floats")
        region = self._find_storage(storage.key)
        if region is None:
            raise self._error(f"has no data: storage {storage.key:.80} is missing; {FETCH_AGAIN}")
        if region.size != (size := storage.count * storage.dtype.block_bytes):
            raise self._error(
                f"has a truncated or mismatched storage: expected {size} bytes, "
                f"found {region.size}; {FETCH_AGAIN}"
            )
        if storage.view is not None:
            if not isinstance(storage.view, tuple) or not are_sizes(storage.view[1:4], 2):
                raise self._malformed()
            offset += storage.view[1]
        dtype = dtype or storage.dtype
        array = strided(
            self._name,
            region,
            dtype.array_dtype,
            shape,
            offset=offset * dtype.block_bytes,
            strides=[stride * dtype.block_bytes for stride in strides],
            swap_width=swap_width(dtype) if self._big_endian else 0,
        )
        return Tensor(dtype, array)

    def _with_flags(self, tensor: Tensor, metadata: list[Any]) -> Tensor:
        """Apply torch's lazy conjugation and negation flags."""
        match metadata:
            case [] | [None]:
                return tensor
            case [Object(entries=entries)] if len(entries) <= 2:
                flags = [flag for flag, _ in entries]  # torch heeds the keys alone
            case _:
                raise self._malformed()
        if not all(flag in ("conj", "neg") for flag in flags):
            raise self._error("carries an unknown mark; save it again after .clone()")
        negated, name = "neg" in flags, tensor.dtype.name
        flips = (negated, negated != ("conj" in flags)) if name[0] == "c" else (negated,)
        if not any(flips):
            return tensor
        if name.startswith(("bool", "f8", "f4")):  # torch cannot negate them either
            raise self._malformed()
        return replace(tensor, array=SignFlipped(tensor.array, flips))

    def _quantized(self, args: tuple[Any, ...], scheme: tuple[Any, ...], depth: int) -> Tensor:
        integers = self._view(args).array
        match scheme:
            case Global("torch.per_tensor_affine"), float(scale), int(zero) if abs(zero) < 1 << 63:
                with np.errstate(over="ignore"):
                    scales: LazyArray = Constant.of(np.array(scale, np.float32))
                array = Dequantized(integers, scales, Constant.of(np.array(zero, np.int64)), None)
            case Global(name), Object() as scale, Object() as zero, int(axis) if name.startswith(
                "torch.per_channel_affine"
            ) and 0 <= axis < len(integers.shape):
                scales, zeros = (self._channels(v, depth) for v in (scale, zero))
                if not scales.shape == zeros.shape == (integers.shape[axis],):
                    raise self._malformed()
                array = Dequantized(integers, scales, zeros, axis)
            case _:
                raise self._error("has an unsupported quantisation; save it after .dequantize()")
        if integers.dtype.kind not in "iu":
            raise self._malformed()
        self.dequantized.append(self._name)
        return Tensor(F32, array)

    def _channels(self, value: Object, depth: int) -> LazyArray:
        # Quantised parameters of quantised tensors would multiply the work at each level.
        tensor = self._rebuild(value, depth + 1) if value.maker.endswith("_tensor_v2") else None
        if not tensor or tensor.dtype.name not in ("f64", "f32", "i64", "i32"):
            raise self._malformed()
        return tensor.array

    def _as_on_device(self, tensor: Tensor, dtype: DType | None) -> Tensor:
        """XLA and its kin save a copy from the CPU, with bfloat16 widened if numpy held it."""
        if dtype == tensor.dtype:
            return tensor
        if tensor.dtype != F32 or not dtype or dtype.name not in ("bf16", "f16"):
            raise self._malformed()
        return Tensor(dtype, Cast(tensor.array, dtype.array_dtype))


@dataclass(frozen=True)
class SignFlipped(Derived):
    """A negated or conjugated view: an element is `len(flips)` numbers, some of them negated."""

    flips: tuple[bool, ...]

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        values = self.inner.read(box, reader)
        width = self.dtype.itemsize // len(self.flips)
        numbers = values.reshape(-1).view(f"u{width}").reshape(-1, len(self.flips))
        if self.dtype.kind in "iu":
            np.negative(numbers, out=numbers)
        else:
            numbers ^= np.array([flip << (8 * width - 1) for flip in self.flips], numbers.dtype)
        out[...] = values


@dataclass(frozen=True)
class Dequantized(Derived):
    """(integer - zero point) * scale, with one pair for each index of `axis` or one for all."""

    scales: LazyArray
    zero_points: LazyArray
    axis: int | None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    def regions(self) -> Iterator[Region]:
        for array in (self.inner, self.scales, self.zero_points):
            yield from array.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        channels = () if self.axis is None else (box[self.axis],)
        shape = [-1 if axis == self.axis else 1 for axis in range(len(box))]
        scales = self.scales.read(channels, reader).reshape(shape)
        zero_points = self.zero_points.read(channels, reader).reshape(shape)
        with np.errstate(all="ignore"):
            integers = self.inner.read(box, reader).astype(np.float32)
            out[...] = (integers - zero_points.astype(np.float32)) * scales


@dataclass(frozen=True)
class Cast(Derived):
    """Floats as another float type."""

    element: np.dtype[Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        with np.errstate(all="ignore"):
            out[...] = self.inner.read(box, reader)


class PickledArrays:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._bytes_left = pickle_limit(file)  # many arrays can name the same data

    def tensor(self, name: str, value: Object) -> Tensor:
        file = self._file
        malformed = file.error(f"array '{name}' is malformed in the pickle; {FETCH_AGAIN}")
        axes: Any = None
        match value.args, value.state:
            case _, (_, lengths, Object() as element, fortran, data):
                order: Any = "F" if fortran else "C"
            case (data, Object() as element, lengths, "C" | "F" as order), _:  # protocol 5
                pass
            case (data, Object() as element, lengths, "K", tuple(axes)), _:
                order = "C"  # the shape and the data are in memory's order, and `axes` undoes it
            case _:
                raise malformed
        described = described_dtype(_description(element))
        if not described:
            raise file.error(f"array '{name}' does not hold plain numbers; choose with --key")
        (dtype, swap), shape = described, checked_shape(file, name, lengths)
        content = _bytes_of(data)
        if axes is not None and not (are_sizes(axes) and sorted(axes) == list(range(len(shape)))):
            raise malformed
        if content is None or len(content) != math.prod(shape) * dtype.block_bytes:
            raise malformed
        self._bytes_left -= len(content)
        if self._bytes_left < 0:
            raise file.error(
                f"its pickled arrays are over the limit of {pickle_limit(file)} bytes; {LIFT}"
            )
        if defect := TensorSpec(dtype, shape).defect():
            raise file.error(f"array '{name}': {defect}")
        if swap > 1:
            content = np.frombuffer(content, f"u{swap}").byteswap().tobytes()
        array = np.frombuffer(content, dtype.array_dtype).reshape(shape, order=order)
        return Tensor(dtype, Constant.of(array.transpose(axes) if axes else array))


def _description(element: Object) -> str | None:
    match element.maker, element.args[:1], element.state:
        case "numpy.dtype", (str(code),), (_, str(byte_order), _, _, _, _, _, _):  # dates have 9
            return f"{byte_order:.1}{code:.16}"
    return None


def _bytes_of(data: Any) -> bytes | None:
    try:
        match data:
            case bytes():
                return data
            case str():  # from Python 2
                return data.encode(errors="surrogateescape")
            case Object(maker="_codecs.encode", args=(str(text), "latin1")):  # protocol 2
                return text.encode("latin1")
            case Object(maker="__builtin__.bytes" | "builtins.bytes", args=()):
                return b""
    except UnicodeError:
        pass
    return None
