"""llama.cpp's importance matrices: the mean square of each input of each product."""

import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ...format.dtypes import F32, Array
from ...format.errors import FETCH_AGAIN, FormatError
from ...format.gguf import MAGIC
from ...format.inputs import InputFile
from ...format.lazy import needs_extra
from ...models.naming import base_name, plain_name
from ...models.roles import FUSED, Slot
from ..arrays.reader import Reader
from ..source import Source
from ..sources import gguf as gguf_reader
from ..tensors import Tensor

_MAX_BYTES = 8 << 30  # the largest mixtures' take about 1 GB
_SUMS, _COUNTS = ".in_sum2", ".counts"
_LAYER = re.compile(r"(?<=\.)[0-9]{1,6}(?=\.)")
_REMEDY = "make one for this model with llama-imatrix, or use --calibrate"


def read_imatrix(path: Path) -> dict[str, Array]:
    """Return f32 (experts, inputs) by GGUF name. The older format has all experts in one row."""
    file = InputFile.at(path)
    if not path.is_file() or file.size > _MAX_BYTES:
        raise file.error(f"not an importance matrix; {_REMEDY}")
    with path.open("rb") as stream:
        is_gguf = stream.read(len(MAGIC)) == MAGIC
    entries = dict(_gguf_entries(file) if is_gguf else _legacy_entries(file))
    for name, values in entries.items():
        if not (np.isfinite(values).all() and (values >= 0).all()):
            raise file.error(
                f"entry '{name:.200}' holds negative, NaN or infinite values; {_REMEDY}"
            )
    return entries


def _gguf_entries(file: InputFile) -> Iterator[tuple[str, Array]]:
    tensors = gguf_reader.read(file).tensors
    names = [name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)]
    if not names:
        raise file.error(f"this GGUF file is not an importance matrix; {_REMEDY}")

    def values(tensor: Tensor) -> Array:
        return tensor.array.read_flat(0, tensor.nbytes // F32.block_bytes, reader)

    with Reader() as reader:
        for name in names:
            sums, counts = tensors[name + _SUMS], tensors.get(name + _COUNTS)
            if not (counts and sums.dtype is counts.dtype is F32 and sums.shape and sums.nbytes):
                raise file.error(f"entry '{name:.200}' is incomplete; {FETCH_AGAIN}")
            # Only the ratios within an expert's row matter, so nothing is divided by its count.
            yield name, values(sums).reshape(-1, sums.shape[-1])


def _legacy_entries(file: InputFile) -> Iterator[tuple[str, Array]]:
    """The file has no magic number: a count, then a name, calls and values for each entry."""
    not_one = file.error(f"not an importance matrix, or one that is cut short; {_REMEDY}")
    with file.path.open("rb") as stream:

        def take(size: int) -> bytes:
            if not 0 < size <= file.size - stream.tell():
                raise not_one
            return stream.read(size)

        def number() -> int:
            return int(struct.unpack("<i", take(4))[0])

        count = number()
        if count < 1:
            raise not_one
        for _ in range(count):
            name = take(number()).decode(errors="replace")
            number()  # the calls, which multiply all of the entry's values alike
            yield name, np.frombuffer(take(number() * F32.block_bytes), "<f4")[None]


def match_imatrix(
    entries: Mapping[str, Array], source: Source, shapes: Mapping[str, tuple[int, ...]], path: Path
) -> dict[str, Array]:
    """Return (inputs,), or (experts, inputs) for a stack, for the tensors that have an entry.

    `shapes` are (…, outputs, inputs), for all of the source's matrices.
    """
    naming = source.naming
    places = {name: naming and naming.locate(name) for name in shapes}
    experts = 1 + max((slot.expert or 0 for slot in places.values() if slot), default=0)
    matched, layers = {}, set()
    for name, shape in shapes.items():
        slot = places[name]
        candidates = _names_for(slot) if slot else () if naming else _usual_names(name)
        entry = next((key for key in (name, *candidates) if key in entries), None)
        if entry is None:
            continue
        expert = slot.expert if slot and entry != name else None
        rows = experts if expert is not None else int(np.prod(shape[:-2]))
        values = entries[entry]
        if values.size != rows * shape[-1] or len(values) not in (1, rows):
            raise FormatError(
                f"{path}: it is for another model: tensor '{source.given_name(name)}' has "
                f"{_inputs(rows, shape[-1])}, but entry '{entry}' has "
                f"{_inputs(*values.shape)}; {_REMEDY}"
            )
        values = values.reshape(rows, shape[-1])
        matched[name] = values if len(shape) > 2 else values[expert or 0]
        layers.update(_LAYER.findall(entry)[:1])
    if not matched:
        raise FormatError(
            f"{path}: none of its entries, such as '{next(iter(entries)):.200}', is for a tensor "
            f"of {source.path}; {_REMEDY}, or convert from a GGUF file of the model"
        )
    for entry in entries:
        if not layers.issuperset(_LAYER.findall(entry)[:1]):
            raise FormatError(
                f"{path}: it is for another model: {source.path} has no layer for entry "
                f"'{entry:.200}'; {_REMEDY}"
            )
    return matched


def _inputs(experts: int, width: int) -> str:
    return f"{width} inputs" + (f" for each of {experts} experts" if experts > 1 else "")


def _names_for(slot: Slot) -> list[str]:
    """The parts of a fused matrix share their input, so an entry for any of them serves all."""
    groups = ((fused, *parts) for fused, parts in FUSED.items())
    roles = [slot.role, *(role for group in groups if slot.role in group for role in group)]
    block = "" if slot.layer is None else f"blk.{slot.layer}."
    return [f"{block}{role.value}.weight" for role in roles]


def _usual_names(name: str) -> list[str]:
    """For a family without a record, give what the gguf package would call a tensor."""
    with needs_extra("gguf"):
        from gguf import TENSOR_NAMES, TensorNameMap
    module = plain_name(name).removesuffix(".weight")
    templates = {_LAYER.sub("{bid}", form, count=1) for form in (module, base_name(module))}
    layer = next(iter(_LAYER.findall(module)), "")
    return [
        f"{TENSOR_NAMES[kind].format(bid=layer)}.weight"
        for kind, known in (TensorNameMap.mappings_cfg | TensorNameMap.block_mappings_cfg).items()
        if templates.intersection(known)
    ]
