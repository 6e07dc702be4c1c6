"""Finding what each of an adapter's tensors belongs to, and making the merged model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from .... import native
from ....format.dtypes import F32, Array
from ....format.errors import A_FEW, FormatError, counted, listed
from ....format.inputs import Region
from ....format.pieces import Box
from ....models.binding import has_gguf_names
from ....models.config import CONFIG
from ....models.naming import base_name, plain_name
from ...arrays.lazy import Derived, LazyArray, Transposed
from ...arrays.reader import Reader
from ...source import Source
from ...tensors import Tensor, cast, computed
from ..editing import json_asset, with_json_asset
from .reading import Adapter, Update
from .vocabulary import Vocabulary, take_tokenizer

_SLAB_ELEMENTS = 1 << 19  # summed at once, however large the box
_REMEMBERED_MATRICES = 16


def merge_adapter(source: Source, adapter: Adapter) -> Source:
    """Return the model that computes what the base does with the adapter attached."""
    config = json_asset(source, CONFIG)
    vocabulary = Vocabulary(source, config)
    tensors = source.tensors | vocabulary.absent_head()
    names = _base_names(source, adapter, list(tensors), str(config.get("model_type")))

    for name, tensor in adapter.replacements.items():
        old = tensors[names[name]]
        _check_replacement(adapter, name, tensor, old, names[name] in vocabulary.per_token)
        new = _in_type_of(old, tensor)
        if not adapter.settings.saves_a_copy_of(name.rpartition(".")[0]):
            # PEFT loads it into the base's own parameter, under whatever names that has.
            tensors |= {alias: new for alias in tensors if tensors[alias] == old}
        tensors[names[name]] = new
    for name, update in adapter.updates.items():
        transposed = update.is_embedding or _is_transposed(source, adapter, names[name])
        tensors[names[name]] = _updated(adapter, name, tensors[names[name]], update, transposed)

    changed = set(names.values())
    tell = source.notices.tell
    tell(f"merged {adapter.name} into {counted(len(changed), 'tensor')}")
    if any(source.tensors[name].dtype.is_quantized for name in changed & source.tensors.keys()):
        tell("quantised tensors that were merged are f32 now, unless --dtype is given")
    trained_on = adapter.settings.base
    if trained_on and source.hub_name and trained_on != source.hub_name:
        tell(f"the adapter was trained on {trained_on:.200}, not on {source.hub_name}")
    tensors, new_config, more = vocabulary.settle(tensors, adapter)
    tell(*more)
    merged = _joined(source, adapter.source, tensors)
    if new_config != config:
        merged = with_json_asset(merged, CONFIG, new_config)
    return take_tokenizer(merged, adapter.source, vocabulary.size(source.tensors), vocabulary)


def _base_names(source: Source, adapter: Adapter, base: list[str], family: str) -> dict[str, str]:
    """Match names, though one side may have been saved from the model without its head."""

    def short(name: str) -> str:
        return base_name(name).removeprefix(f"{family}.")

    exact, by_short = {plain_name(name): name for name in base}, defaultdict(list)
    for name in base:
        by_short[short(name)].append(name)
    unique = {key: names[0] for key, names in by_short.items() if len(names) == 1}
    wanted = dict.fromkeys([*adapter.replacements, *adapter.updates])
    found = {name: exact.get(name) or unique.get(short(name), "") for name in wanted}
    if strays := [name for name in wanted if not found[name]]:
        remedy = f"give the model that it was trained on ({adapter.settings.base or 'unnamed'})"
        if has_gguf_names(base, source.metadata):
            remedy = "convert the GGUF model to a folder first, with --to hf"
        raise FormatError(
            f"{adapter.source.path}: nothing in {source.path} matches the adapter's "
            f"{listed(strays, A_FEW)}; {remedy:.300}"
        )
    return found


def _check_replacement(
    adapter: Adapter, name: str, new: Tensor, old: Tensor, per_token: bool
) -> None:
    free = int(per_token)  # the vocabulary may have grown
    if len(new.shape) != len(old.shape) or new.model_shape[free:] != old.model_shape[free:]:
        raise _misfit(adapter, name, new.model_shape, old.model_shape)
    if new.dtype != old.dtype and not (_holds_weights(new) and _holds_weights(old)):
        raise FormatError(
            f"{adapter.source.path}: '{name}' is {new.dtype} in the adapter but {old.dtype} in the "
            "base; save the adapter from the model in floats"
        )


def _holds_weights(tensor: Tensor) -> bool:
    """Integers and float8 are another tool's codes, which mean nothing without their scales."""
    return tensor.dtype.is_quantized or (tensor.dtype.is_float and tensor.dtype.block_bytes > 1)


def _in_type_of(old: Tensor, new: Tensor) -> Tensor:
    return new if new.dtype == old.dtype else computed(_floats(new), old.dtype)


def _floats(tensor: Tensor) -> LazyArray:
    return cast(tensor, F32).array


def _is_transposed(source: Source, adapter: Adapter, name: str) -> bool:
    """PEFT goes by each layer's class, and saves the flag of whichever layer came last."""
    naming = source.naming
    if naming and (slot := naming.locate(name)):
        return naming.is_transposed(slot)
    return adapter.settings.fan_in_fan_out


def _updated(adapter: Adapter, name: str, old: Tensor, update: Update, transposed: bool) -> Tensor:
    """`transposed` says that the weight is stored as (inputs, outputs)."""
    a, b = _floats(update.a), _floats(update.b)
    left, right = (Transposed(a), Transposed(b)) if transposed else (b, a)
    if old.model_shape != (shape := (left.shape[0], right.shape[1])):
        raise _misfit(adapter, name, shape, old.model_shape)
    if not _holds_weights(old):
        raise FormatError(
            f"{adapter.source.path}: the base's '{name}' is {old.dtype}, quantised in a way that "
            "is not known; merge into the model's floating-point release"
        )
    array: LazyArray = LowRankSum(_floats(old), left, right, update.scale)
    if update.magnitudes:
        array = Rescaled(array, _floats(update.magnitudes), outputs_are_columns=transposed)
    return computed(array, old.dtype)


def _misfit(adapter: Adapter, name: str, ours: Any, theirs: Any) -> FormatError:
    return FormatError(
        f"{adapter.source.path}: '{name}' has shape {ours} in the adapter but {theirs} in the "
        "base; give the model that it was trained on or, if the vocabulary grew, save the adapter "
        "with save_embedding_layers=True"
    )


def _joined(base: Source, adapter: Source, tensors: dict[str, Tensor]) -> Source:
    def verify() -> None:
        base.verify()
        adapter.verify()

    base.notices.warn(*adapter.notices.warnings)
    beside = base.adapter_beside
    is_the_one_beside = beside and beside.samefile(adapter.files[0].path.parent)
    return replace(
        base,
        tensors=tensors,
        files=base.files + adapter.files,
        left_out=base.left_out + [f"the adapter's {what}" for what in adapter.left_out],
        adapter_beside=None if is_the_one_beside else base.adapter_beside,
        verify=verify,
    )


def _slabs(rows: slice, width: int) -> Iterator[tuple[slice, slice]]:
    """Cut a range of rows into a few at a time. Give each part, and its place in the range."""
    height = max(_SLAB_ELEMENTS // width, 1)
    for start in range(rows.start, rows.stop, height):
        stop = min(start + height, rows.stop)
        yield slice(start, stop), slice(start - rows.start, stop - rows.start)


@dataclass(frozen=True)
class LowRankSum(Derived):
    """inner + scale · left · right, all of f32."""

    left: LazyArray  # (rows, rank)
    right: LazyArray  # (rank, columns)
    scale: float

    def regions(self) -> Iterator[Region]:
        for array in (self.inner, self.left, self.right):
            yield from array.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(box, out, reader)
        rank, width = slice(0, self.right.shape[0]), out.shape[1]
        # Unlike BLAS, the kernel for column-major matrices adds in one order, without fusing.
        # A single column would pass for row-major, so it is doubled.
        columns = self.right.read((rank, box[1]), reader)
        columns = columns.repeat(2, axis=1) if width == 1 else columns
        right = native.float_matrix(columns.T, fused=False)
        for rows, place in _slabs(box[0], width):
            left = self.left.read((rows, rank), reader)
            product = np.empty((len(left), columns.shape[1]), np.float32)
            native.matmul(left, right, None, product, 1)
            with np.errstate(over="ignore", invalid="ignore"):
                product *= np.float32(self.scale)
                out[place] += product[:, :width]


@dataclass(frozen=True)
class Rescaled(Derived):
    """DoRA: each output's weights are scaled to the length that `magnitudes` gives it."""

    magnitudes: LazyArray
    outputs_are_columns: bool

    def regions(self) -> Iterator[Region]:
        yield from self.inner.regions()
        yield from self.magnitudes.regions()

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        self.inner.read_into(box, out, reader)
        outputs = box[self.outputs_are_columns]
        if not self.outputs_are_columns and out.shape[1] == self.shape[1]:
            squares = _row_squares(out)
        elif self.outputs_are_columns or len(out) > 1:
            squares = self._all_squares(reader)[outputs]
        else:  # the part of a row with which a step starts or ends
            squares = _row_squares(self.inner.read((outputs, slice(0, self.shape[1])), reader))
        lengths = np.sqrt(squares).astype(np.float32)
        with np.errstate(all="ignore"):
            # Weights that are all zero have no direction, and stay zero.
            factors = np.where(lengths == 0, 0, self.magnitudes.read((outputs,), reader) / lengths)
            out *= factors if self.outputs_are_columns else factors[:, None]

    def _all_squares(self, reader: Reader) -> Array:
        """Return every output's sum of squares. That takes a pass, which a process makes once."""
        memo = _memo(self)
        if not memo:
            height, width = self.shape
            sums = np.zeros(self.magnitudes.shape, np.float64)
            for rows, _ in _slabs(slice(0, height), width):
                slab = self.inner.read((rows, slice(0, width)), reader)
                if self.outputs_are_columns:
                    sums += np.square(slab, dtype=np.float64).sum(axis=0)
                else:
                    sums[rows] = _row_squares(slab)
            memo.append(sums)
        return memo[0]


def _row_squares(values: Array) -> Array:
    return np.asarray(np.square(values, dtype=np.float64, order="C").sum(axis=1))


@lru_cache(maxsize=_REMEMBERED_MATRICES)
def _memo(array: Rescaled) -> list[Array]:
    """Return a list that all equal arrays share, such as the copies that a cluster's jobs hold."""
    return []
