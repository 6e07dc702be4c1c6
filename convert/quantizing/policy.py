"""Choosing each tensor's type."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...format.dtypes import BF16, DTYPES, F16, F32, DType
from ...format.errors import FormatError, counted
from ...format.lazy import cached_property
from ...format.specs import TensorSpec
from ...models.naming import gguf_naming
from ...models.roles import EXPERTS
from ...models.translation import translate
from ..arrays.lazy import swap_last_two
from ..running.zip_members import pieces
from ..source import Source
from ..tensors import Tensor, cast, keeps_integers
from .mixes import MIXES, MixedTypes
from .options import KEEP, TYPE_NAMES, checked_name

DOES_NOT_FIT = "shape does not fit"

_MXFP4 = DTYPES["mxfp4"]  # experts in this type were trained in it, so any other loses more

# The largest gain over the median one: 14 in GPT-2, and under 3 in SmolLM2 and Granite.
_FRAGILE_RATIO = 8


class Conventions:
    """Those of PyTorch, Hugging Face and GGUF."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def is_head(self, name: str) -> bool:
        """Whether this matrix gives the logits."""
        return name in self._source.roles.heads

    def type_for(self, name: str, dtype: DType) -> DType:
        """Return the type that stands in for the model's `dtype` in this tensor."""
        return F32 if dtype.is_plain and name in self._staying_f32 else dtype

    def reason_to_keep(self, name: str, shape: tuple[int, ...], dtype: DType) -> str | None:
        """Say why a tensor is not quantised by default, unless it is."""
        return self._source.roles.reason_to_keep(name)

    def is_transposed(self, name: str) -> bool:
        """Whether the model has this matrix as (inputs, outputs)."""
        return self._source.roles.is_transposed(name)

    @cached_property
    def _staying_f32(self) -> set[str]:
        """A router is kept too in a model that has such tensors, or that is otherwise narrower."""
        tensors, names = self._source.tensors, self._source.roles.staying_f32
        if names or any(t.dtype.is_float and t.dtype.block_bytes == 2 for t in tensors.values()):
            names = names | self._source.roles.routers
        return {name for name in names if tensors[name].dtype is F32}


class Choice(NamedTuple):
    dtype: DType
    transpose: bool = False  # the tensor is (…, inputs, outputs) and is packed the other way round


@dataclass
class Choices:
    changes: dict[str, Choice] = field(default_factory=dict)
    unquantized: dict[str, str] = field(default_factory=dict)  # name: reason
    pinned: set[str] = field(default_factory=set)  # names whose type a pattern gave


def choose_types(
    source: Source,
    conventions: Conventions,
    dtype: str | None,
    patterns: Mapping[str, str],
    *,
    has_importance: bool = False,
) -> Choices:
    """Tied names get one type, so that they stay tied, unless patterns tell them apart.

    `dtype` names a type or a mix. Some mixes spend their bits differently if `has_importance`,
    which says that the rounding will be calibrated.
    """
    choices = Choices()
    defaults = _Defaults(source, conventions, dtype, has_importance, choices) if dtype else None
    overrides = _match_patterns(source, conventions, patterns)
    ties: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in source.tensors.items() if defaults or overrides else ():
        ties[tensor].append(name)

    for tensor, names in ties.items():
        shared = next((overrides[name] for name in names if name in overrides), None)
        if source.fixed.issuperset(names):
            choices.pinned.update(names)
            if defaults and not shared:
                defaults.explain(names, tensor)
            continue
        if shared:
            choices.pinned.update(names)
        elif defaults:
            shared = defaults.choose(names, tensor)
        for name in names:
            choice = overrides.get(name, shared)
            if choice and choice.dtype != tensor.dtype:
                choices.changes[name] = choice

    if not has_importance:
        _refuse_without_importance(dtype, choices)
    if defaults:
        defaults.tell_of_fallbacks()
    return choices


def _refuse_without_importance(dtype: str | None, choices: Choices) -> None:
    needy = [new.name for new, _ in choices.changes.values() if new.needs_importance]
    if dtype in MIXES and MIXES[dtype].needs_importance:
        needy.insert(0, dtype)
    if needy:
        raise ValueError(
            f"{needy[0]} is too coarse to round without calibration; add --calibrate or --imatrix"
        )


def warn_of_requantizing(source: Source, choices: Choices) -> None:
    again = [
        name
        for name, (new, _) in choices.changes.items()
        if new.is_quantized
        and source.tensors[name].dtype.is_quantized
        and not keeps_integers(source.tensors[name].dtype, new)
    ]
    if again:
        some = "1 tensor was" if len(again) == 1 else f"{len(again)} tensors were"
        source.notices.caution(f"{some} quantised already; starting from floats would lose less")


class _Defaults:
    """What `--dtype` makes of each tensor that no pattern matches. Reasons go to `choices`."""

    def __init__(
        self,
        source: Source,
        conventions: Conventions,
        dtype: str,
        has_importance: bool,
        choices: Choices,
    ) -> None:
        self._source, self._conventions, self._choices = source, conventions, choices
        mix = MIXES.get(dtype)
        self._dtype = DTYPES[mix.base if mix else dtype]
        self._mixed = MixedTypes(mix, source, has_importance=has_importance) if mix else None
        self._fallbacks: dict[str, DType] = {}  # what rows that do not fit the mix's blocks get

    def choose(self, names: list[str], tensor: Tensor) -> Choice | None:
        if self._mixed and tensor.dtype is _MXFP4 and self._is_expert(names[0], tensor):
            self._choices.unquantized |= dict.fromkeys(names, "experts that came as mxfp4")
            return None
        dtype = self._type_for(names, tensor)
        choice = _fit(names[0], tensor, dtype, self._conventions)
        if self._dtype.is_plain and dtype is not self._dtype:
            self._choices.unquantized |= dict.fromkeys(names, f"the model needs it in {dtype}")
        if self._dtype.is_plain or keeps_integers(tensor.dtype, dtype):
            return None if isinstance(choice, str) else choice
        reason = self._reason_to_keep(names[0], tensor, dtype)
        if reason or isinstance(choice, str):
            self._choices.unquantized |= dict.fromkeys(names, reason or str(choice))
            return None
        is_head = any(map(self._conventions.is_head, names))
        if is_head and dtype.has_blocks and has_fragile_head(self._source):
            return self._for_fragile_head(names[0], tensor)
        return choice

    def explain(self, names: list[str], tensor: Tensor) -> None:
        """Return the reason for a tensor whose type the target fixes."""
        if self._dtype.is_quantized:
            reason = self._reason_to_keep(names[0], tensor, self._dtype)
            self._choices.unquantized |= dict.fromkeys(names, reason or "llama.cpp needs it in f32")

    def tell_of_fallbacks(self) -> None:
        changes = self._choices.changes
        counts = Counter(
            dtype.name
            for name, dtype in self._fallbacks.items()
            if name in changes and changes[name].dtype is dtype
        )
        if counts:
            self._source.notices.tell(
                f"{counted(counts.total(), 'tensor')} with rows that do not divide into the mix's "
                f"blocks fell back: {', '.join(f'{n} to {name}' for name, n in counts.items())}"
            )

    def _is_expert(self, name: str, tensor: Tensor) -> bool:
        slot = self._source.roles.slots.get(name)
        return len(tensor.shape) > 2 or bool(slot and slot.role in EXPERTS)

    def _type_for(self, names: list[str], tensor: Tensor) -> DType:
        dtype, conventions = self._dtype, self._conventions
        is_done = tensor.dtype is dtype and not (self._mixed and self._mixed.mix.is_llamas)
        if is_done:
            return dtype
        if self._mixed and len(tensor.shape) >= 2:
            is_transposed = not tensor.transposed and conventions.is_transposed(names[0])
            inputs = tensor.shape[-2 if is_transposed else -1]
            is_head = any(map(conventions.is_head, names))
            dtype, is_fallback = self._mixed.type_for(names[0], inputs, is_head=is_head)
            if is_fallback:
                self._fallbacks[names[0]] = dtype
            return dtype
        stand_ins = (conventions.type_for(name, dtype) for name in names)
        return next((other for other in stand_ins if other is not dtype), dtype)

    def _reason_to_keep(self, name: str, tensor: Tensor, dtype: DType) -> str | None:
        if tensor.dtype.is_float and tensor.dtype.block_bytes == 1:
            return "float8"  # no smaller when quantised, and it has scales of its own
        if reason := self._conventions.reason_to_keep(name, tensor.model_shape, dtype):
            return reason
        if self._mixed and (reason := self._mixed.reason_to_keep(name)):
            return reason
        # A mix falls back to f16 for rows that fit no block, which gains nothing over bf16.
        return DOES_NOT_FIT if dtype.is_plain and tensor.dtype is BF16 else None

    def _for_fragile_head(self, name: str, tensor: Tensor) -> Choice | None:
        if tensor.dtype.is_quantized:  # the damage is done, and rounding again would add to it
            self._choices.unquantized[name] = "fragile head"
            return None
        given = self._source.given_name(name)
        cause = f"'{given}' gives the logits, and this model's final norm magnifies its errors"
        self._source.notices.tell(f"{cause}, so it stays in 16-bit floats")
        return None if tensor.dtype is BF16 else Choice(F16)


def _fit(name: str, tensor: Tensor, dtype: DType, conventions: Conventions) -> Choice | str:
    """Return the choice that makes `tensor` a `dtype`, or why there is none."""
    if tensor.dtype.is_plain and not tensor.dtype.is_float:
        return "not floating point"
    if not dtype.is_quantized or keeps_integers(tensor.dtype, dtype):
        return Choice(dtype)
    if len(tensor.shape) < 2:
        return "not a matrix"
    transpose = not tensor.transposed and conventions.is_transposed(name)
    shape = swap_last_two(tensor.shape) if transpose else tensor.shape
    return DOES_NOT_FIT if TensorSpec(dtype, shape).defect() else Choice(dtype, transpose)


def _match_patterns(
    source: Source, conventions: Conventions, patterns: Mapping[str, str]
) -> dict[str, Choice]:
    """A pattern applies to the matching tensors that can take its type; later patterns win."""
    overrides: dict[str, Choice] = {}
    for pattern, type_name in patterns.items():
        dtype = DTYPES.get(checked_name(type_name, (*TYPE_NAMES, KEEP)))
        tensors = {name: source.tensors[name] for name in _matching(pattern, source)}
        fits = {
            name: _fit(name, tensor, dtype, conventions) if dtype else Choice(tensor.dtype)
            for name, tensor in tensors.items()
        }
        if not fits:
            raise FormatError(
                f"{source.path}: no tensor matches '{pattern}'; `llama-convert inspect` lists them"
            )
        possible = {name: fit for name, fit in fits.items() if isinstance(fit, Choice)}
        if not possible:
            name, reason = next(iter(fits.items()))
            raise FormatError(
                f"{source.path}: tensor '{name}' {source.tensors[name].shape} cannot be "
                f"{type_name} ({reason}); choose another type or pattern"
            )
        overrides |= possible
    return overrides


def _matching(pattern: str, source: Source) -> list[str]:
    """Go by the input's names or, if none of those match, by the output's or by GGUF's."""

    def matches(name: str) -> bool:
        return name == pattern or fnmatch.fnmatchcase(name, pattern)

    found = []
    for name in source.tensors:
        origins = source.origins.get(name, [name])
        if hits := list(filter(matches, origins)):
            if others := [origin for origin in origins if not matches(origin)]:
                raise FormatError(
                    f"{source.path}: '{pattern}' matches '{hits[0]}' but not '{others[0]}', and "
                    "the output holds them in one tensor; give all the experts of a layer one type"
                )
            found.append(name)
    if found := found or list(filter(matches, source.tensors)):
        return found
    with suppress(FormatError):
        recipes = translate(source.binding, gguf_naming(source.binding.spec.family))
        found = [origin for name in filter(matches, recipes) for origin in recipes[name].origins]
    return found


def has_fragile_head(source: Source) -> bool:
    """Read the gains of a final LayerNorm. An RMS norm, which has no bias, is not suspected."""
    norms = (source.tensors[name] for name in source.roles.final_layer_norms)
    vectors = (n for n in norms if n.dtype.is_float and len(n.shape) == 1 and n.nbytes)
    gains = (np.abs(np.concatenate(list(pieces(cast(norm, F32).array)))) for norm in vectors)
    return any(each.max() > _FRAGILE_RATIO * np.median(each) for each in gains)
