"""Marian's part in a conversion: gathering alphas, and warning when its types are misapplied."""

from collections.abc import Mapping
from pathlib import Path

from ...format.errors import FormatError
from ..quantizing.conventions import is_marian
from ..quantizing.policy import Choice
from ..source import Source
from ..sources import open_source
from .alphas import (
    Alphas,
    activation_multipliers,
    alphas_in_json,
    alphas_in_tensors,
    with_alpha_items,
)
from .layout import ALPHA_SUFFIX


def add_alphas(source: Source, path: Path | None, near: Path) -> tuple[Source, Alphas]:
    """Give the source with the alphas of `--alphas` in it, and those alphas."""
    given: Alphas = {}
    if path is not None:
        is_json = path.suffix.lower() == ".json"
        given = alphas_in_json(path) if is_json else alphas_in_tensors(open_source(path), near)
        if not given:
            raise FormatError(f"{path}: it holds no alphas; their names end in {ALPHA_SUFFIX}")
    # Marian looks for alphas among the tensors; other models' code would reject them there.
    return with_alpha_items(source, given, add=is_marian(source)), given


def choose_alphas(
    source: Source, changes: Mapping[str, Choice], given: Alphas, near: Path
) -> dict[str, float]:
    """Give the activation multiplier of each weight whose type has one."""
    dtypes = {name: tensor.dtype for name, tensor in source.tensors.items()}
    dtypes |= {name: choice.dtype for name, choice in changes.items()}
    weights = [name for name, dtype in dtypes.items() if dtype.has_alpha]
    if given and not weights and given.keys().isdisjoint(source.tensors):
        raise FormatError(
            f"{source.path}: no tensor would use the alphas; check their names, "
            "and add --dtype intgemm8shiftedAlpha"
        )
    return activation_multipliers(source, weights, given, near)


def warn_of_accuracy(source: Source, changes: Mapping[str, Choice]) -> None:
    if any(choice.dtype.has_multiplier for choice in changes.values()) and not is_marian(source):
        source.notices.warn(
            f"{source.path} is not a Marian model, and intgemm's types, with one multiplier for a "
            "whole matrix, can ruin other models' accuracy; use q8_0"
        )
