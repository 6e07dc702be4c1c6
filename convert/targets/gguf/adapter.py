"""Exporting a LoRA adapter alone, for llama.cpp to apply to a GGUF file of its base."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from ....format.dtypes import F32
from ....format.errors import FormatError
from ....models.binding import slots, stored_shape
from ....models.config import CONFIG, spec_for_shapes, supported_family
from ....models.gguf_metadata import ARCHITECTURE_KEY
from ....models.moves import Interleave, Moves, Transpose
from ....models.naming import gguf_naming
from ....models.roles import Role, Slot
from ....models.spec import ModelSpec
from ....models.translation import Part, Recipe, translate
from ...arrays.lazy import LazyArray, Transposed
from ...arrays.views import Interleaved, Rows, Stacked
from ...source import Source
from ...steps.adapters.arrays import Patches
from ...steps.adapters.reading import Adapter, Change, Replacement, Update, read_adapter
from ...steps.adapters.slots import adapters_naming, binding_in, check_experts, slot_of
from ...tensors import Tensor
from .file import Fields, RefusalError, json_asset, type_fields

_MERGE = "merge it instead: give its base as IN, and the adapter with --adapter"
_ENDS = (Slot(Role.EMBEDDING), Slot(Role.HEAD))
# The matrices that llama.cpp multiplies by without looking for an adapter, though it loads one.
_NOT_ADAPTED = {
    "deepseek2": (
        "attn_q",
        "attn_q_a",
        "attn_q_b",
        "attn_kv_a_mqa",
        "attn_k_b",
        "attn_v_b",
        "output",
    ),
    "gemma4": ("per_layer_model_proj",),
    "nemotron_h_moe": ("ffn_latent_down", "ffn_latent_up"),
}
_LAST_PRODUCT = re.compile(r"\.(attn_output|ffn_down|ffn_down_shexp)\.")


class _Factors(NamedTuple):
    """scale · left · right"""

    left: LazyArray  # (rows, rank)
    right: LazyArray  # (rank, columns)
    scale: float


def export_adapter(source: Source) -> tuple[Source, Fields]:
    """llama.cpp scales every product by one alpha over its rank, so B takes any other factor."""
    adapter, config = read_adapter(source, source.path), json_asset(source, CONFIG)
    try:
        supported_family(config)
        spec = spec_for_shapes(config)
    except FormatError as error:
        raise type(error)(f"{source.path}: its base: {error}") from None
    updates = _updates(adapter, spec)
    naming = adapters_naming(spec)
    base = binding_in(naming, spec, slots(spec, naming, numbered=True, present=updates))
    factors = {}
    for slot, update in updates.items():
        if slot not in base.names:
            raise _stray(adapter, update)
        shape = stored_shape(spec, naming, slot)
        left, right = update.factors(update.is_transposed(shape, naming.is_transposed(slot)))
        if (ours := (left.shape[0], right.shape[1])) != shape:
            raise adapter.misfit(update.name, ours, shape)
        factors[base.names[slot]] = _Factors(left, right, update.scale)

    alpha, architecture = adapter.settings.alpha.usual or 1, spec.family.gguf.name
    tensors: dict[str, Tensor] = {}
    heights = {name: spec.weight(slot).shape[0] for slot, name in base.names.items()}
    for name, recipe in translate(base, gguf_naming(spec.family)).items():
        if factors.keys().isdisjoint(recipe.origins):
            continue
        is_table = spec.weight(recipe.slot).kind != "matrix" and recipe.slot not in _ENDS
        if is_table or name.split(".")[-2] in _NOT_ADAPTED.get(architecture, ()):
            raise RefusalError(f"llama.cpp would ignore its change to {name}; {_MERGE}")
        lefts, rights, _ = zip(*_assembled(recipe, factors, heights, alpha), strict=True)
        is_stack = len(recipe.shape) > 2
        b, a = (Stacked(each[0], each) if is_stack else each[0] for each in (lefts, rights))
        if recipe.slot.role is Role.EMBEDDING:  # its A has a row for each token
            a, b = b, Transposed(a)
        tensors |= {f"{name}.lora_a": Tensor(F32, a), f"{name}.lora_b": Tensor(F32, b)}
    if not tensors:
        raise RefusalError(f"it changes none of the language model's matrices; {_MERGE}")
    if architecture.startswith("glm4") and any(map(_LAST_PRODUCT.search, tensors)):
        source.notices.caution("builds before llama.cpp 1.0 abort on this adapter of a GLM")
    fields: Fields = {
        ARCHITECTURE_KEY: (architecture, "string"),
        "general.type": ("adapter", "string"),
        "adapter.type": ("lora", "string"),
        "adapter.lora.alpha": (float(alpha), "f32"),
    }
    return replace(source, tensors=tensors, assets={}), fields | type_fields(tensors.values())


def _updates(adapter: Adapter, spec: ModelSpec) -> dict[Slot, Update]:
    """Refuse every change that is not a plain low-rank update."""
    placed = [(slot_of(change, spec), change) for change in adapter.changes]
    changes_ends = any(slot in _ENDS and isinstance(change, Update) for slot, change in placed)
    updates: dict[Slot, Update] = {}
    for slot, change in placed:
        if isinstance(change, Update):
            if change.magnitudes:
                raise RefusalError(f"an adapter's file cannot hold DoRA's magnitudes; {_MERGE}")
            if not slot:
                raise _stray(adapter, change)
            updates[slot] = change
        elif changes_ends and slot in _ENDS and _is_frozen_copy(adapter, change, spec):
            adapter.source.notices.tell(f"left out PEFT's copy of the base's {change.name}")
        else:
            what = "the saved" if isinstance(change, Replacement) else "trained values of"
            raise RefusalError(f"an adapter's file cannot hold {what} '{change.name}'; {_MERGE}")
    if changes_ends and spec.tied_head and spec.family.gguf.head != "required":
        raise RefusalError(
            "it changes the embedding or the head, which llama.cpp holds as one tensor in this "
            f"model; {_MERGE}"
        )
    check_experts(adapter, spec, list(updates.items()))
    return updates


def _is_frozen_copy(adapter: Adapter, change: Change, spec: ModelSpec) -> bool:
    """PEFT saves the embedding and the head whole, though untrained, once either has a LoRA."""
    return (
        isinstance(change, Replacement)
        and change.tensor.shape == (spec.vocabulary, spec.width)
        and not adapter.settings.saves_a_copy_of(change.name.rpartition(".")[0])
    )


def _stray(adapter: Adapter, change: Change) -> RefusalError:
    return RefusalError(
        f"nothing in the model of its {CONFIG} matches '{change.name}'; give --config the model "
        f"that it was trained on ({adapter.settings.base or 'unnamed':.200})"
    )


def _assembled(
    recipe: Recipe, factors: dict[str, _Factors], heights: dict[str, int], alpha: float
) -> list[_Factors]:
    """Return the factors of one of GGUF's matrices, or those of each expert in a stack.

    A matrix that joins several has their ranks side by side, and all experts have the highest
    one's rank. Zeros fill whatever the adapter leaves alone.
    """
    members = [list(_pieces(parts, factors, heights)) for parts in recipe.parts]
    rank = max(sum(piece.left.shape[1] for _, piece in member) for member in members)
    height, width = recipe.shape[-2:]
    if recipe.moves.count(Transpose()) % 2:
        height, width = width, height
    assembled = []
    for member in members:
        starts = accumulate((piece.left.shape[1] for _, piece in member), initial=0)
        placed = [(row, start, piece) for (row, piece), start in zip(member, starts, strict=False)]
        lefts = tuple((row, start, p.left, p.scale * rank / alpha) for row, start, p in placed)
        rights = tuple((start, 0, piece.right, 1.0) for _, start, piece in placed)
        left = Patches(F32.array_dtype, (height, rank), lefts)
        right = Patches(F32.array_dtype, (rank, width), rights)
        assembled.append(_moved(_Factors(left, right, alpha / rank), recipe.moves))
    return assembled


def _pieces(
    parts: tuple[Part, ...], factors: dict[str, _Factors], heights: dict[str, int]
) -> Iterator[tuple[int, _Factors]]:
    """Yield the factors of each part that has some, with the part's first row."""
    row = 0
    for part in parts:
        if piece := factors.get(part.name):
            piece = _moved(piece, part.before)
            if part.rows is not None:
                piece = piece._replace(left=Rows(piece.left, part.rows, 0))
            yield row, _moved(piece, part.after)
        row += heights[part.name] if part.rows is None else len(part.rows)


def _moved(factors: _Factors, moves: Moves) -> _Factors:
    """Moves of a matrix's rows apply to its left factor, and moves of its columns to the right."""
    left, right, scale = factors
    for move in moves:
        match move:
            case Transpose():
                left, right = Transposed(right), Transposed(left)
            case Interleave(axis=-2):
                left = Interleaved(left, move)
            case Interleave(axis=-1):
                right = Interleaved(right, move)
            case _:
                raise RefusalError(f"GGUF reshapes one of the matrices that it changes; {_MERGE}")
    return _Factors(left, right, scale)
