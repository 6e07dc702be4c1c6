"""A model's tensors by their roles, as the records that the C forward pass reads."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import fields
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .. import native
from ..format.dtypes import Array
from ..format.errors import FormatError
from ..format.experts import role_name
from ..loader.experts.cache import ExpertCache
from ..loader.packed import Floats, PackedTensor, kernel_matrix
from ..models.binding import Binding
from ..models.moves import undoing
from ..models.ops import Block
from ..models.ops.mixture import Mixture
from ..models.roles import FUSED, Role, Slot
from ..models.rope import Rope
from ..models.values import UnsupportedModelError
from ..native.runtime import MAX_POSITIONS, CheckedExpert, Linear, Norm, Projection, check_expert

Record = dict[str, Any]
_HOLDERS = {part: (fused,) for fused, parts in FUSED.items() for part in parts}
Tensor = Array | PackedTensor
Tensors = Mapping[str, Tensor]

Found = tuple["CheckedExpert | None", ...]
# Gives some of a layer's wanted experts, valid until its next call, and None for the rest.
Fetch = Callable[[int, list[int]], Found]


class Inputs(NamedTuple):
    """The matrices that multiply one input."""

    slots: tuple[Slot, ...]  # as the binding has them
    expert: int | None
    width: int


def original_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape that the model's own code has, however the tensor is packed."""
    if isinstance(tensor, PackedTensor) and tensor.transposed:
        return (*tensor.shape[:-2], tensor.shape[-1], tensor.shape[-2])
    return tensor.shape


def as_floats(tensor: Tensor) -> Floats:
    """Return float32 weights in their original shape."""
    if not isinstance(tensor, PackedTensor):
        return np.asarray(tensor, np.float32)
    return tensor.dequantize().swapaxes(-1, -2) if tensor.transposed else tensor.dequantize()


def rows_of(table: Tensor, ids: Array) -> Floats:
    """Return a new float32 array of some of an embedding's rows."""
    if isinstance(table, PackedTensor) and not table.transposed:
        return table.rows(ids)
    rows = as_floats(table)[ids] if isinstance(table, PackedTensor) else table[ids]
    return np.ascontiguousarray(rows, np.float32)


class Weights:
    """Each tensor is taken from `tensors` when it is asked for, and none is kept here.

    `fma` lets float matrices use fused multiply-add, whose results depend on the CPU.
    """

    def __init__(self, binding: Binding, tensors: Tensors, label: str, *, fma: bool) -> None:
        self.binding, self.tensors, self.label, self.fma = binding, tensors, label, fma

    def tensor(self, role: Role) -> Tensor | None:
        name = self.binding.name(role)
        return None if name is None else self.tensors[name]

    def block(self, layer: int, block: Block, *, long: bool) -> Record:
        """Describe a block, but for its experts and where its state lies.

        `long` asks for LongRoPE's frequencies for texts beyond the original context.
        """
        op, width = block.op, self.binding.spec.width
        record: Record = {"kind": op.KIND, "layer": layer, "width": width}
        record["residual_scale"] = block.residual_scale
        record["sum_scale"] = (
            float(self._floats(Slot(block.sum_scale, layer))[0]) if block.sum_scale else 1.0
        )
        for place in ("input_norm", "output_norm", "sum_norm"):
            record[place] = getattr(block, place) and self.norm(getattr(block, place), layer)
        if block.output_epsilon:
            record["output_norm"] = record["output_norm"]._replace(epsilon=block.output_epsilon)
        for field in fields(op):  # type: ignore[arg-type]
            value = record[field.name] = getattr(op, field.name)
            if isinstance(value, Rope):
                record[field.name] = _frequencies(value, long)
                record[f"{field.name}_magnitude"] = value.magnitude
        if record.get("window"):
            record["window"] = min(record["window"], MAX_POSITIONS)
        inputs = defaultdict(list)
        for role, weight in op.tensors(width).items():
            if weight.other_order:
                record["reordered"] = isinstance(op, self.binding.naming.reorders)
            if weight.kind == "norm":
                record[role.name.lower()] = self.norm(role, layer)
            elif weight.kind != "matrix":  # a kernel goes to the C tap by tap
                record[role.name.lower()] = self._floats(Slot(role, layer)).T.tobytes()
                if bias := self._bias(Slot(role, layer)):
                    record[f"{role.name.lower()}_bias"] = bias
            elif weight.heads:
                record[weight.input] = self._by_head(Slot(role, layer))
            elif not weight.experts:
                inputs[weight.input].append(role)
        return record | {name: self.projection(roles, layer) for name, roles in inputs.items()}

    def expert(self, layer: int, op: Mixture, number: int) -> Record:
        inputs = self.expert_inputs(op).items()
        projections = {name: self.projection(roles, layer, number) for name, roles in inputs}
        return {"activation": op.activation, **projections}

    def expert_inputs(self, op: Mixture) -> dict[str, list[Role]]:
        inputs = defaultdict(list)
        for role, weight in op.tensors(self.binding.spec.width).items():
            if weight.experts:
                inputs[weight.input].append(role)
        return inputs

    def norm(self, role: Role, layer: int | None = None) -> Norm | None:
        slot, spec = Slot(role, layer), self.binding.spec
        if slot in self.binding.names:
            weight = self._floats(slot).tobytes()
        elif role in spec.family.unweighted_norms:
            shape = spec.width if layer is None else spec.weight(slot).shape
            weight = np.ones(shape, np.float32).tobytes()
        else:
            return None
        return Norm(weight, self._bias(slot), spec.epsilon, spec.family.layer_norm)

    def projection(
        self, roles: list[Role], layer: int | None = None, expert: int | None = None
    ) -> Projection:
        """Join matrices that share their input."""
        spec, naming = self.binding.spec, self.binding.naming
        parts, orders, stored = [], list[Array](), self.stored(roles, layer, expert)
        for slot, name in stored.items():
            tensor = self.tensors[name]
            if expert is not None and len(tensor.shape) == 3:  # a stack
                tensor = tensor[expert]
            elif len(tensor.shape) == 1:  # how GGUF stores a single row
                tensor = as_floats(tensor)[np.newaxis]
            parts.append(Linear(self._matrix(name, tensor, slot), self._bias(slot, expert)))
            orders.append(np.arange(spec.weight(slot).shape[0]) + sum(map(len, orders)))
            if slot.role in naming.own_moves:  # the matrix's parts are interleaved
                for move in undoing(naming.moves(spec, slot._replace(bias=True))):
                    orders[-1] = move.apply(orders[-1])
        is_moved = any(slot.role in naming.own_moves for slot in stored)
        order = np.concatenate(orders).astype(np.uint32).tobytes() if is_moved else None
        width = spec.weights(layer)[roles[0]].shape[1]
        return Projection(tuple(parts), Inputs(tuple(stored), expert, width), order)

    def _by_head(self, slot: Slot) -> tuple[Projection, ...]:
        """Return a projection for each head. GGUF stores them so; otherwise they are copied."""
        weight, (held, name) = (
            self.binding.spec.weight(slot),
            *self.stored([slot.role], slot.layer, None).items(),
        )
        stack = tensor = self.tensors[name]
        if held != slot or (isinstance(tensor, PackedTensor) and tensor.transposed):
            stack = as_floats(tensor)
        if held != slot:
            earlier = FUSED[held.role][: FUSED[held.role].index(slot.role)]
            start = sum(self.binding.spec.weights(slot.layer)[role].shape[0] for role in earlier)
            stack = self._floats(held)[start : start + weight.shape[0]]
            for move in weight.gguf:
                stack = move.apply(stack)
            stack = np.ascontiguousarray(
                stack, np.float16 if isinstance(tensor, PackedTensor) else tensor.dtype
            )
        return tuple(
            Projection((Linear(self._matrix(name, stack[n], slot)),)) for n in range(weight.heads)
        )

    def stored(self, roles: list[Role], layer: int | None, expert: int | None) -> dict[Slot, str]:
        """Find the tensors that hold these matrices. They may be fused, or in a stack."""
        found = {}
        for role in roles:
            for holder in (role, *_HOLDERS.get(role, ())):
                for number in {expert, None}:
                    if name := self.binding.name(holder, layer, number):
                        found[Slot(holder, layer, number)] = name
        return found

    def _floats(self, slot: Slot) -> Floats:
        """Return a small tensor's values as the op uses them."""
        values, spec = as_floats(self.tensors[self.binding.names[slot]]), self.binding.spec
        for move in undoing(self.binding.naming.moves(spec, slot)):
            values = move.apply(values)
        return values

    def _bias(self, slot: Slot, expert: int | None = None) -> bytes | None:
        """It is added before a projection's outputs are put in order, so it stays as stored."""
        name = self.binding.names.get(slot._replace(bias=True))
        if name is None:
            return None
        values = self.tensors[name]
        return as_floats(
            values[expert] if expert is not None and values.shape[1:] else values
        ).tobytes()

    def _matrix(self, name: str, tensor: Tensor, slot: Slot) -> native.Matrix:
        transposed = self.binding.naming.is_transposed(slot)
        if isinstance(tensor, PackedTensor) and tensor.transposed != transposed:
            tensor = as_floats(tensor)  # its blocks run across the outputs, which no kernel takes
        if not isinstance(tensor, PackedTensor):
            if tensor.dtype.kind in "biuc":
                raise self._unusable(name, tensor)
            tensor = tensor.T if transposed else tensor
        try:
            return kernel_matrix(tensor, fused=self.fma)
        except TypeError:
            raise self._unusable(name, tensor) from None

    def _unusable(self, name: str, tensor: Tensor) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self.label}: '{name}' is {tensor.dtype}, which the runtime cannot multiply; "
            "convert the model with --dtype q8_0"
        )


# The C works out the angles once for all the layers that have the very same bytes object.
@lru_cache(maxsize=16)
def _frequencies(rope: Rope, long: bool) -> bytes:
    return np.array(rope.frequencies(long=long), np.float32).tobytes()


class MappedExperts:
    """Each is looked up when it is first chosen, since a large model has tens of thousands."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._ops = weights, weights.binding.spec.ops(Mixture)
        self._checked: dict[tuple[int, int], CheckedExpert] = {}

    def fetching(self) -> AbstractContextManager[Fetch]:
        return nullcontext(self._fetch)

    def _fetch(self, layer: int, wanted: list[int]) -> Found:
        return tuple([self._checked.get((layer, n)) or self._check(layer, n) for n in wanted])

    def _check(self, layer: int, expert: int) -> CheckedExpert:
        checked = check_expert(self._weights.expert(layer, self._ops[layer], expert))
        return self._checked.setdefault((layer, expert), checked)


class PagedExperts:
    def __init__(self, weights: Weights, cache: ExpertCache) -> None:
        self._weights, self._cache = weights, cache
        self._in_slots: dict[tuple[int, int], tuple[int, CheckedExpert]] = {}
        self._ops = weights.binding.spec.ops(Mixture)
        for layer in self._ops:
            for name in self._names(layer, 0):
                if layer not in cache.layers or role_name(name) not in cache.weights(layer):
                    raise unmarked_experts(weights.label)

    @contextmanager
    def fetching(self) -> Iterator[Fetch]:
        with ExitStack() as pins:
            yield partial(self._fetch, pins)

    def _fetch(self, pins: ExitStack, layer: int, wanted: list[int]) -> Found:
        pins.close()
        count = self._cache.slots
        order = wanted
        if len(wanted) > count:
            # Those that were in slots last time go first, before the others can evict them.
            held = {self._in_slots.get((layer, slot), (None,))[0] for slot in range(count)}
            order = sorted(wanted, key=lambda expert: expert not in held)
            count = max(count // 2, 1)  # the other slots are filled while these experts work
        slots = pins.enter_context(self._cache.acquire(layer, order[:count])).tolist()
        if later := order[count : self._cache.slots]:
            self._cache.prefetch(layer, later)
        found = {n: self._in_slot(layer, slot, n) for slot, n in zip(slots, order, strict=False)}
        return tuple(map(found.get, wanted))

    def _names(self, layer: int, expert: int) -> list[str]:
        roles = list(chain(*self._weights.expert_inputs(self._ops[layer]).values()))
        stored, names = self._weights.stored(roles, layer, expert), self._weights.binding.names
        biases = (names.get(slot._replace(bias=True)) for slot in stored)
        return [*stored.values(), *filter(None, biases)]

    def _in_slot(self, layer: int, slot: int, expert: int) -> CheckedExpert:
        known = self._in_slots.get((layer, slot))
        if not known or known[0] != expert:
            weights, held = self._weights, self._cache.weights(layer)
            names = self._names(layer, expert)
            tensors = {name: held[role_name(name)][slot] for name in names}
            own = Weights(weights.binding, tensors, weights.label, fma=weights.fma)
            known = expert, check_expert(own.expert(layer, self._ops[layer], expert))
            self._in_slots[layer, slot] = known
        return known[1]


def unmarked_experts(label: str) -> FormatError:
    return FormatError(
        f"{label}: its experts are not laid out for paging; convert the model again, or run it "
        "without an expert budget"
    )
