"""Static activation multipliers, which Marian calls alphas."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..format.dtypes import F32
from ..format.errors import FormatError
from ..format.pieces import Sink
from ..models.values import parse_json_object
from .arrays.lazy import Constant
from .arrays.reader import Reader
from .marian_format import ALPHA_SUFFIX, SHORTLIST_ALPHA, alpha_names
from .running.pipeline import Pipeline
from .running.tasks import Task
from .source import Source
from .tensors import Tensor, as_floats

Alphas = dict[str, float]  # by the name of the item, which ends in ALPHA_SUFFIX

_MAX_JSON_BYTES = 1 << 26
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def as_alpha(value: object) -> float | None:
    """Round to f32, if this is a number that can serve as a multiplier."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(np.float32(value)) if _SMALLEST <= value <= _LARGEST else None


def holds_alpha(tensor: Tensor) -> bool:
    is_real = tensor.dtype.is_float or tensor.dtype.has_multiplier
    return is_real and all(length == 1 for length in tensor.shape)


@dataclass(frozen=True)
class _Untied(Constant):
    name: str  # alphas that happen to be equal are still separate tensors


def alpha_tensor(name: str, alpha: float) -> Tensor:
    return Tensor(F32, _Untied(np.float32(alpha).tobytes(), F32.array_dtype, (1, 1), name))


def alphas_in_json(path: Path) -> Alphas:
    """Read an object whose keys name weights, with or without ALPHA_SUFFIX."""
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise FormatError(f"{path}: alphas in JSON are limited to {_MAX_JSON_BYTES} bytes")
    alphas: Alphas = {}
    for name, value in parse_json_object(path.read_bytes(), path, "the file of alphas").items():
        item = name.removesuffix(ALPHA_SUFFIX) + ALPHA_SUFFIX
        alpha = _checked(path, name, value)
        if alphas.setdefault(item, alpha) != alpha:
            raise FormatError(f"{path}: '{name}' is given two different alphas; remove one")
    return alphas


def alphas_in_tensors(source: Source, near: Path, items: set[str] | None = None) -> Alphas:
    """Read some or all of a model's alphas. A compressed input is unpacked beside `near`."""
    tasks = []
    for name, tensor in source.tensors.items():
        if name.endswith(ALPHA_SUFFIX) and (items is None or name in items):
            if not holds_alpha(tensor):
                raise _unusable(source.path, name, f"{tensor.dtype} of shape {tensor.shape}")
            tasks.append(_ReadNumber(name, as_floats(tensor).array))
    values: dict[str, float] = {}
    if tasks:
        with Pipeline([source], near, threads=1) as pipeline:
            pipeline.run("reading alphas", tasks, values.__setitem__)
            pipeline.check_inputs()
    return {name: _checked(source.path, name, value) for name, value in values.items()}


@dataclass(frozen=True)
class _ReadNumber(Task):
    def run(self, step: range, reader: Reader, sink: Sink) -> float:
        with np.errstate(over="ignore"):
            return float(self.array.read_flat(0, 1, reader)[0])


def _checked(path: Path, name: str, value: object) -> float:
    alpha = as_alpha(value)
    if alpha is None:
        raise _unusable(path, name, f"{value!r:.40}")
    return alpha


def _unusable(path: Path, name: str, found: str) -> FormatError:
    return FormatError(
        f"{path}: the alpha '{name}' must be one positive float, not {found}; calibrate it again"
    )


def with_alpha_items(source: Source, alphas: Alphas, *, add: bool) -> Source:
    """Bring the model's own alpha tensors up to date and, with `add`, make those it lacks."""
    if not alphas:
        return source
    items = {
        item: alphas.get(item, found)
        for weight in source.tensors
        if (found := _find(weight, alphas))
        for item in alpha_names(weight)
    }
    if SHORTLIST_ALPHA in alphas:
        items[SHORTLIST_ALPHA] = alphas[SHORTLIST_ALPHA]
    kept = [name for name in items if add or name in source.tensors]
    tensors = {name: alpha_tensor(name, items[name]) for name in kept}
    return replace(source, tensors=source.tensors | tensors)


def _find(weight: str, alphas: Mapping[str, float]) -> float | None:
    return next((alphas[item] for item in alpha_names(weight) if item in alphas), None)


def activation_multipliers(
    source: Source, weights: list[str], given: Alphas, near: Path
) -> dict[str, float]:
    """Find each weight's alpha: in those given, the weight, the model's items, or a tied name."""
    found = {
        name: _find(name, given) or source.tensors[name].activation_multiplier for name in weights
    }
    items = {item for name, alpha in found.items() if not alpha for item in alpha_names(name)}
    # The conversion itself verifies the model, and once is enough.
    own = alphas_in_tensors(replace(source, verify=lambda: None), near, items)
    found = {name: alpha or _find(name, own) or 0.0 for name, alpha in found.items()}
    of_ties = {source.tensors[name]: alpha for name, alpha in found.items() if alpha}
    found = {name: alpha or of_ties.get(source.tensors[name], 0.0) for name, alpha in found.items()}
    if missing := [name for name, alpha in found.items() if not alpha]:
        raise FormatError(
            f"{source.path}: intgemm8shiftedAlpha needs alphas, and {len(missing)} of "
            f"{len(weights)} matrices have none: '{missing[0]}{ALPHA_SUFFIX}' is missing, for one. "
            "Give them with --alphas FILE, or use intgemm8shifted, which needs none"
        )
    return found
