"""Asking transformers which of a checkpoint's tensors it stacks into each parameter of experts.

It has no public interface for that, so this module is imported only for a mixture.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from .settings import untested_transformers

try:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        Concatenate,
        MergeModulelist,
        WeightConverter,
        WeightRenaming,
        rename_source_key,
    )
except ImportError as error:
    raise untested_transformers(error) from error


def roles_by_parameter(
    skeleton: Any, first_names: Mapping[str, tuple[str, bool]]
) -> dict[str, list[str]]:
    """Return the roles that make each parameter, in the order of its rows.

    `first_names` has, for each role, its first tensor's name and whether that holds all experts.
    """
    try:
        return _match(skeleton, first_names)
    except (AttributeError, TypeError) as error:
        raise untested_transformers(error) from error


def _match(skeleton: Any, first_names: Mapping[str, tuple[str, bool]]) -> dict[str, list[str]]:
    rules = get_model_conversion_mapping(skeleton)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    positions: dict[str | None, int] = {
        pattern: position
        for converter in filter(_only_stacks, converters)
        for position, pattern in enumerate(converter.source_patterns)
    }
    parameters = skeleton.state_dict()
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for role, (name, is_stack) in first_names.items():
        target, pattern = rename_source_key(
            name, renamings, converters, skeleton.base_model_prefix, parameters
        )
        if target in parameters and (pattern is None if is_stack else pattern in positions):
            found[target][positions.get(pattern, 0)] = role
    return {target: [roles[at] for at in sorted(roles)] for target, roles in found.items()}


def _only_stacks(converter: Any) -> bool:
    """Whether it stacks the experts and, at most, puts one role's rows after another's."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
