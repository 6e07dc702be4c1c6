"""NumPy arrays inside a pickle, which holds their data itself."""

import math
from typing import Any

import numpy as np

from ....format.errors import FETCH_AGAIN
from ....format.inputs import LIFT, InputFile
from ....format.specs import TensorSpec
from ...arrays.lazy import Constant
from ...tensors import Tensor
from ..limits import are_sizes, checked_shape, pickle_limit
from ..numpy.npy import described_dtype
from .unpickling import Object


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
