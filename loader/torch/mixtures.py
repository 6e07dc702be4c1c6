"""Matching a file's experts with the stacked parameters that transformers keeps them in."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from ...format.container import StrPath
from ...format.errors import FormatError
from ...format.experts import role_name
from ...format.records import UNSET
from ..experts.cache import ExpertCache
from ..model import Model
from .experts import Experts, ExpertStack, Piece, as_shape
from .lazy import LazyWeight

_PROJECTIONS = frozenset(
    f"{matrix}_proj{suffix}" for matrix in ("gate_up", "up", "down") for suffix in ("", "_bias")
)


class MappedExperts:
    """transformers would stack per-expert tensors into private memory; these stay where they are.

    `names` holds the file's tensors that are dealt with here. Experts in any other arrangement
    are left to transformers.
    """

    def __init__(self, file: Model, skeleton: Any) -> None:
        self._file = file
        self._roles = _roles(file)
        self._stacks: dict[str, ExpertStack] = {}  # by parameter
        self._layers: dict[str, int] = {}  # by module
        self.names: set[str] = set()
        for path, parameters in self._match(skeleton).items() if self._roles else ():
            self._adopt(skeleton, path, parameters)

    def weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        return {name: LazyWeight(stack, dtype) for name, stack in self._stacks.items()}

    def open_cache(self, path: StrPath, budget: int | str, layout: str) -> ExpertCache:
        label = self._file._label
        paged = [names[0] for layer, names in self._roles.values() if layer != UNSET]
        if not paged:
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
        if cache.content_id != self._file.content_id:
            cache.close()
            raise FormatError(f"{label}: the file was replaced while being loaded; load it again")
        return cache

    def install(self, model: torch.nn.Module, cache: ExpertCache | None) -> None:
        for path, layer in self._layers.items():
            experts = Experts(model.get_submodule(path), layer, None if layer == UNSET else cache)
            model.set_submodule(path, experts)

    def _match(self, skeleton: Any) -> dict[str, dict[str, dict[int, str]]]:
        """Give, by module and parameter, the role at each position among the parameter's rows."""
        rules = get_model_conversion_mapping(skeleton)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        positions: dict[str | None, int] = {
            pattern: position
            for converter in filter(_only_stacks, converters)
            for position, pattern in enumerate(converter.source_patterns)
        }
        parameters = skeleton.state_dict()
        modules: dict[str, dict[str, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
        for role, (_, names) in self._roles.items():
            target, pattern = rename_source_key(
                names[0], renamings, converters, skeleton.base_model_prefix, parameters
            )
            is_stack = names[0] == role
            if target in parameters and (pattern is None if is_stack else pattern in positions):
                path, _, parameter = target.rpartition(".")
                modules[path][parameter][positions.get(pattern, 0)] = role
        return modules

    def _adopt(self, skeleton: Any, path: str, parameters: dict[str, dict[int, str]]) -> None:
        module = skeleton.get_submodule(path)
        own = dict(module.named_parameters(recurse=False))
        roles = [role for pieces in parameters.values() for role in pieces.values()]
        layers = {self._roles[role][0] for role in roles}
        # `has_gate` marks the modules that keep to transformers' common interface for experts.
        known = hasattr(module, "has_gate") and own.keys() <= _PROJECTIONS
        if not known or own.keys() != parameters.keys() or len(layers) != 1:
            return
        for parameter, roles_by_position in parameters.items():
            pieces = [self._piece(role) for _, role in sorted(roles_by_position.items())]
            shapes = {as_shape(piece.experts[0]) for piece in pieces}
            if () in shapes or len({shape[1:] for shape in shapes}) > 1:
                raise FormatError(
                    f"{self._file._label}: the shapes of '{pieces[0].role}' do not fit '{path}'; "
                    "convert the whole model, with its own config.json"
                )
            self._stacks[f"{path}.{parameter}"] = ExpertStack(f"{path}.{parameter}", pieces)
        self._layers[path] = layers.pop()
        self.names.update(name for role in roles for name in self._roles[role][1])

    def _piece(self, role: str) -> Piece:
        names = self._roles[role][1]
        if names != [role]:
            return Piece(role, [self._file[name] for name in names])
        stack = self._file[role]
        return Piece(role, [stack[number] for number in range(len(stack))])


def _roles(file: Model) -> dict[str, tuple[int, list[str]]]:
    """Give each role's layer and its tensors, in the experts' order. A stack is one tensor.

    A packed stack whose name the converter did not recognise has no layer, and is never paged.
    """
    index = file._container.index
    layers, experts = (index.records[field].tolist() for field in ("expert_layer", "expert_number"))
    roles: dict[str, tuple[int, list[str]]] = {}
    for name, number in sorted(index.tensors.items(), key=lambda item: experts[item[1]]):
        spec = index.spec(number)
        if layers[number] != UNSET or (spec.dtype.multipliable and len(spec.shape) == 3):
            roles.setdefault(role_name(name), (layers[number], []))[1].append(name)
    return roles


def _only_stacks(converter: Any) -> bool:
    """Whether it stacks the experts and, at most, puts one role's rows after another's."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
