"""Marian's part in choosing types: its conventions, its alphas and its warnings."""

from collections.abc import Mapping
from pathlib import Path

from ...format.dtypes import DType
from ...format.errors import FormatError
from .. import marian_format as marian
from ..alphas import (
    Alphas,
    activation_multipliers,
    alphas_in_json,
    alphas_in_tensors,
    with_alpha_items,
)
from ..marian_format import ALPHA_SUFFIX, is_marian
from ..source import Source
from ..sources import open_source
from .policy import DOES_NOT_FIT, Choice, Conventions

_MARIAN_OUTPUT_LAYERS = (
    "decoder_ff_logit_out_W",
    "decoder_ff_logit_out_Wt",
    "decoder_Wemb",
    "Wemb",
)
_MARIAN_TARGETS = ("marian", "bergamot")


class MarianConventions(Conventions):
    """Those of marian-conv. `target` names the output's format."""

    def __init__(self, source: Source, target: str) -> None:
        self._for_fork = target == "bergamot"
        self._for_marian = target in _MARIAN_TARGETS
        tensors = source.tensors
        output = next(filter(None, map(tensors.get, _MARIAN_OUTPUT_LAYERS)), None)
        self._output_names = {name for name, tensor in tensors.items() if tensor == output}

    def is_head(self, name: str) -> bool:
        return name in self._output_names

    def type_for(self, name: str, dtype: DType) -> DType:
        if self.is_head(name):
            return dtype
        # Neither an alpha nor a table that is only looked up is multiplied by activations.
        is_operand = not (marian.is_embedding(name) or name.endswith(marian.ALPHA_SUFFIX))
        return dtype if is_operand or not dtype.shifted else marian.INTGEMM8

    def reason_to_keep(self, name: str, shape: tuple[int, ...], dtype: DType) -> str | None:
        if len(shape) != 2:
            return "not a matrix"
        if name.endswith(marian.ALPHA_SUFFIX):
            # The fork's rule for embeddings catches theirs. 8 bits hold it as 127 / multiplier.
            caught = self._for_fork and marian.is_embedding(name) and dtype is marian.INTGEMM8
            return None if caught else "alpha"
        if not (marian.is_weight(name) or marian.is_embedding(name)):
            return "not one of Marian's weights"
        if not dtype.has_multiplier:
            return None
        if marian.is_embedding(name):
            return None if self._for_fork else "embedding"
        if marian.has_row_per_word(name):
            return "transposed output layer"  # Marian's integer product cannot transpose
        fits = not self._for_marian or marian.fits_tiles(dtype, shape[::-1])
        return None if fits else DOES_NOT_FIT

    def is_transposed(self, name: str) -> bool:
        return not marian.has_row_per_word(name)


def conventions_of(source: Source, target: str) -> Conventions:
    if is_marian(source) or target in _MARIAN_TARGETS:
        return MarianConventions(source, target)
    return Conventions(source)


def add_alphas(source: Source, path: Path | None, near: Path) -> tuple[Source, Alphas]:
    """Return the source with the alphas of `--alphas` in it, and those alphas."""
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
    """Return the activation multiplier of each weight whose type has one."""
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
