"""Running experts one by one, from the mapping or through an ExpertCache."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...format.dtypes import Array
from ..experts.cache import ExpertCache
from ..experts.store import Weights
from ..packed import PackedTensor
from .lazy import Source, dense, linear
from .tensors import as_tensor

Stored = Array | PackedTensor
Fetch = Callable[[str], list[Tensor]]  # a parameter's name: one expert's pieces of it


class Piece(NamedTuple):
    role: str  # its name in ExpertCache.weights
    experts: Sequence[Stored]


class ExpertStack(Source):
    """A parameter (experts, rows, …) whose rows are those of its pieces, such as gate then up."""

    def __init__(self, name: str, pieces: list[Piece]) -> None:
        self.name, self.pieces = name, pieces
        shapes = [as_shape(piece.experts[0]) for piece in pieces]
        self.shape = (len(pieces[0].experts), sum(shape[0] for shape in shapes), *shapes[0][1:])
        firsts = (piece.experts[0] for piece in pieces)
        self.packed_types = frozenset(w.dtype for w in firsts if isinstance(w, PackedTensor))

    def expert(self, number: int) -> list[Tensor]:
        return [as_tensor(piece.experts[number], piece.role) for piece in self.pieces]

    def dense(self) -> Tensor:
        experts = map(self.expert, range(self.shape[0]))
        return torch.stack([torch.cat([dense(piece) for piece in pieces]) for pieces in experts])


def as_shape(stored: Stored) -> tuple[int, ...]:
    """Return the shape in the model's own orientation."""
    transposed = isinstance(stored, PackedTensor) and stored.transposed
    return stored.shape[::-1] if transposed else stored.shape


class Experts(torch.nn.Module):
    """Stands in for a transformers module of stacked experts, and shares its parameters."""

    def __init__(self, original: Any, layer: int, cache: ExpertCache | None) -> None:
        super().__init__()
        self._parameters, self._modules = original._parameters, original._modules
        self._buffers = original._buffers
        vars(self)["original"] = original  # not a child, or its parameters would be listed twice
        self.original: Any
        self.layer, self.cache = layer, cache
        self.train(original.training)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "original":
                raise
            return getattr(self.original, name)

    def __getstate__(self) -> dict[str, Any]:
        if self.cache is not None:
            raise TypeError(
                "a model with an expert_budget cannot be pickled or copied; call load_model in "
                "each process"
            )
        return vars(self)

    def extra_repr(self) -> str:
        return type(self.original).__name__ + (f", {self.cache!r}" if self.cache else "")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        stacks = {
            name: source
            for name, weight in self._parameters.items()
            if isinstance(source := getattr(weight, "source", None), ExpertStack)
        }
        if len(stacks) < len(self._parameters):  # moved to another device, or replaced
            return self.original(hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
        tokens, top_k = top_k_index.shape
        choices: dict[int, list[int]] = {}  # expert: its places among tokens * top_k
        for place, expert in enumerate(top_k_index.flatten().tolist()):
            choices.setdefault(expert, []).append(place)
        choices.pop(self.original.num_experts, None)  # transformers' mark for no expert
        outputs = hidden_states.new_zeros(tokens * top_k, hidden_states.shape[-1])
        with closing(self._visit(list(choices), stacks)) as visits:
            for expert, fetch in visits:
                places = torch.tensor(choices[expert])
                outputs[places] = self._run(hidden_states[places // top_k], expert, fetch)
        # Summed by rank afterwards, so that the order in which experts ran leaves no trace.
        weighted: Tensor = outputs.unflatten(0, (tokens, top_k)) * top_k_weights.unsqueeze(-1)
        return weighted.sum(dim=1).to(hidden_states.dtype)

    def _visit(
        self, experts: list[int], stacks: dict[str, ExpertStack]
    ) -> Generator[tuple[int, Fetch], None, None]:
        """Take each expert once, however long the prompt. It is pinned until the next is taken."""
        cache = self.cache
        if cache is None:
            for expert in experts:
                yield expert, partial(_from_mapping, stacks, expert)
            return
        # When they do not all fit, half the slots are read into while the other half are used.
        step = cache.slots if len(experts) <= cache.slots else -(-cache.slots // 2)
        held = cache.weights(self.layer)
        for start in range(0, len(experts), step):
            group = experts[start : start + step]
            with cache.acquire(self.layer, group) as slots:
                if ahead := experts[start + step : start + 2 * step]:
                    cache.prefetch(self.layer, ahead)
                for expert, slot in zip(group, slots.tolist(), strict=True):
                    yield expert, partial(_from_slot, stacks, held, slot)

    def _run(self, x: Tensor, expert: int, fetch: Fetch) -> Tensor:
        original = self.original
        if self.cache is not None and x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "gradients cannot pass through an expert cache, whose slots are reused; use "
                "torch.no_grad(), or load the model without expert_budget"
            )
        if original.has_gate:
            x = original._apply_gate(self._project(x, "gate_up_proj", fetch))
        else:
            x = original.act_fn(self._project(x, "up_proj", fetch))
        x = self._project(x, "down_proj", fetch)
        if original.has_post_expert_norm:
            x = original._apply_post_expert_norm(x, torch.full((len(x),), expert))
        return x

    def _project(self, x: Tensor, name: str, fetch: Fetch) -> Tensor:
        matrices = [matrix.to(x.dtype) for matrix in fetch(name)]
        if self.original.is_transposed:
            product = x @ (matrices[0] if len(matrices) == 1 else torch.cat(matrices))
        else:
            product = torch.cat([linear(x, matrix) for matrix in matrices], dim=-1)
        if self.original.has_bias:
            product = product + torch.cat(fetch(f"{name}_bias")).to(x.dtype)
        return product


def _from_mapping(stacks: dict[str, ExpertStack], expert: int, name: str) -> list[Tensor]:
    return stacks[name].expert(expert)


def _from_slot(stacks: dict[str, ExpertStack], held: Weights, slot: int, name: str) -> list[Tensor]:
    tensors = []
    for piece in stacks[name].pieces:
        stored = held[piece.role][slot]
        if not isinstance(stored, PackedTensor):
            stored = _unprotected(stored)
        tensors.append(as_tensor(stored, piece.role))
    return tensors


def _unprotected(slot: Array) -> Array:
    """View a slot as torch requires, which spares a copy. It is only ever read."""
    interface = slot.view(np.uint8).__array_interface__ | {"data": (slot.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, slot=slot)).view(slot.dtype)
