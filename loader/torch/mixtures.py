"""Matching a file's experts with the stacked parameters that transformers keeps them in."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...format.container import StrPath
from ...format.errors import FormatError
from ...format.experts import role_name
from ...format.index import UNSET
from ...models.naming import plain_name
from ...models.roles import EXPERTS
from ...models.translation import Recipe
from ..experts.cache import ExpertCache
from ..experts.store import refuse_unmarked_experts
from ..model import Model
from .experts import Experts, ExpertStack, Piece, as_shape
from .lazy import LazyWeight
from .settings import untested_transformers

_PROJECTIONS = frozenset(
    f"{matrix}_proj{suffix}" for matrix in ("gate_up", "up", "down") for suffix in ("", "_bias")
)
# What `Experts` uses of transformers' common module of experts, besides `has_gate`.
_INTERFACE = ("num_experts", "has_bias", "is_transposed", "has_post_expert_norm", "_apply_gate")


class _Role(NamedTuple):
    """A matrix or a bias that every expert of a layer has."""

    layer: int  # UNSET if the file does not mark these tensors as experts, so they cannot be paged
    names: list[str]  # a tensor for each expert, in order, or one stack of all
    is_stack: bool


class MappedExperts:
    """transformers would stack per-expert tensors into private memory; these stay where they are.

    `recipes` are given for a file that does not have Hugging Face's names. `names` holds the
    file's tensors that are dealt with here. Experts in any other arrangement are left to
    transformers.
    """

    def __init__(self, file: Model, skeleton: Any, recipes: Mapping[str, Recipe] | None) -> None:
        self._file = file
        self._roles = _roles(file)
        self._stacks: dict[str, ExpertStack] = {}  # by parameter
        self._layers: dict[str, int] = {}  # by module
        self.names: set[str] = set()
        matches = self._by_recipe(recipes) if recipes else self._by_transformers(skeleton)
        modules: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for target, roles in matches.items():
            path, _, parameter = target.rpartition(".")
            modules[path][parameter] = roles
        for path, parameters in modules.items():
            self._adopt(skeleton, path, parameters)

    def weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        return {name: LazyWeight(stack, dtype) for name, stack in self._stacks.items()}

    def open_cache(self, path: StrPath, budget: int | str, layout: str) -> ExpertCache:
        file, label = self._file, self._file._label
        paged = [role.names[0] for role in self._roles.values() if role.layer != UNSET]
        if not paged:
            refuse_unmarked_experts(file._container)
            raise FormatError(
                f"{label}: it has no experts that the cache can read; leave the expert budget out"
            )
        for name in paged:
            if name not in self.names:
                raise FormatError(
                    f"{label}: '{name}' does not fit a module of experts that the cache can "
                    "run; leave the expert budget out"
                )
        cache = ExpertCache(path, budget=budget, layout=layout)
        if cache.content_id != file.content_id:
            cache.close()
            raise FormatError(f"{label}: the file was replaced while being loaded; load it again")
        return cache

    def install(self, model: torch.nn.Module, cache: ExpertCache | None) -> None:
        for path, layer in self._layers.items():
            experts = Experts(model.get_submodule(path), layer, None if layer == UNSET else cache)
            model.set_submodule(path, experts)

    def _by_recipe(self, recipes: Mapping[str, Recipe]) -> dict[str, list[str]]:
        """Return the roles that make each parameter, in the order of its rows."""
        matches: dict[str, list[str]] = defaultdict(list)
        moved = {r.slot.layer for r in recipes.values() if r.slot.role in EXPERTS and r.moves}
        for target, recipe in recipes.items():
            # Experts that must be rearranged, as gpt-oss's, are left to transformers.
            if recipe.slot.role in EXPERTS and recipe.slot.layer not in moved:
                for parts in zip(*recipe.parts, strict=True):
                    names, role = [part.name for part in parts], parts[0].name
                    is_stack = len(self._file[role].shape) == len(recipe.shape)
                    self._roles.setdefault(role, _Role(UNSET, names, is_stack))
                    matches[target].append(role)
        return matches

    def _by_transformers(self, skeleton: Any) -> dict[str, list[str]]:
        if not self._roles:
            return {}
        from .stacking import roles_by_parameter

        firsts = {key: (plain_name(r.names[0]), r.is_stack) for key, r in self._roles.items()}
        return roles_by_parameter(skeleton, firsts)

    def _adopt(self, skeleton: Any, path: str, parameters: dict[str, list[str]]) -> None:
        module = _submodule(skeleton, path)
        own = dict(module.named_parameters(recurse=False)) if module else {}
        roles = [self._roles[role] for roles in parameters.values() for role in roles]
        layers = {role.layer for role in roles}
        # `has_gate` marks the modules that keep to transformers' common interface for experts.
        known = hasattr(module, "has_gate") and own.keys() <= _PROJECTIONS
        if not known or own.keys() != parameters.keys() or len(layers) != 1:
            return
        if lacking := [name for name in _INTERFACE if not hasattr(module, name)]:
            raise untested_transformers(f"{type(module).__name__} has no {lacking[0]}")
        path = next(name for name, other in skeleton.named_modules() if other is module)
        for parameter, own_roles in parameters.items():
            pieces = list(map(self._piece, own_roles))
            shapes = {as_shape(piece.experts[0]) for piece in pieces}
            if () in shapes or len({shape[1:] for shape in shapes}) > 1:
                raise FormatError(
                    f"{self._file._label}: the shapes of '{pieces[0].role}' do not fit '{path}'; "
                    "convert the whole model, with its own config.json"
                )
            self._stacks[f"{path}.{parameter}"] = ExpertStack(f"{path}.{parameter}", pieces)
        self._layers[path] = layers.pop()
        self.names.update(name for role in roles for name in role.names)

    def _piece(self, role: str) -> Piece:
        if not self._roles[role].is_stack:
            return Piece(role, [self._file[name] for name in self._roles[role].names])
        stack = self._file[role]
        return Piece(role, [stack[number] for number in range(len(stack))])


def _submodule(skeleton: Any, path: str) -> Any:
    """A class without a head has no prefix before its modules' names."""
    if skeleton.base_model is skeleton:
        path = path.removeprefix(f"{skeleton.base_model_prefix}.")
    try:
        return skeleton.get_submodule(path)
    except AttributeError:
        return None


def _roles(file: Model) -> dict[str, _Role]:
    """Find the tensors that the file marks as experts, and any other packed stacks."""
    index = file._container.index
    layers, experts = (index.records[field].tolist() for field in ("expert_layer", "expert_number"))
    roles: dict[str, _Role] = {}
    for name, number in sorted(index.tensors.items(), key=lambda item: experts[item[1]]):
        spec, role = index.spec(number), role_name(name)
        if layers[number] != UNSET or (spec.dtype.multipliable and len(spec.shape) == 3):
            roles.setdefault(role, _Role(layers[number], [], role == name)).names.append(name)
    return roles
