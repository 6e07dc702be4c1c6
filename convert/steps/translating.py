"""Giving a model's tensors the names and the arrangement of another format, lazily."""

from dataclasses import replace

from ...format.dtypes import F32
from ...models.moves import Interleave, Move, Reshape, Transpose
from ...models.naming import Naming
from ...models.translation import Part, Recipe, translate
from ..arrays.lazy import Concatenated, Transposed
from ..arrays.views import Interleaved, Mapped, Member, Reshaped, Rows, Stacked
from ..retyping import as_floats, cast, computed, is_computed
from ..source import Source
from ..tensors import Tensor


def translated(source: Source, target: Naming) -> Source:
    """Quantised tensors keep their blocks wherever only whole blocks move.

    Parts of one result that differ in type become f32, which holds each of them exactly.
    """
    recipes = translate(source.binding, target)
    tensors = {name: _follow(recipe, source.tensors) for name, recipe in recipes.items()}
    names = {recipe.slot: name for name, recipe in recipes.items()}
    bound = replace(source.binding, naming=target, names=names, left_out=())
    origins = {name: recipe.origins for name, recipe in recipes.items()}
    return replace(source, tensors=tensors, bound=bound, origins=origins)


def _follow(recipe: Recipe, tensors: dict[str, Tensor]) -> Tensor:
    members = [[_part(part, tensors[part.name]) for part in parts] for parts in recipe.parts]
    pieces = [piece for parts in members for piece in parts]
    is_alike = len({(piece.dtype, piece.multiplier, piece.transposed) for piece in pieces}) == 1
    in_f32 = pieces[1:] and (not is_alike or any(map(is_computed, pieces)) or pieces[0].transposed)
    if in_f32:
        members = [[cast(piece, F32) for piece in parts] for parts in members]
    axis = len(pieces[0].shape) + recipe.parts[0][0].axis
    arrays = [
        Concatenated(tuple(piece.array for piece in parts), axis) if parts[1:] else parts[0].array
        for parts in members
    ]
    tensor = replace(
        members[0][0], array=Stacked(arrays[0], tuple(arrays)) if arrays[1:] else arrays[0]
    )
    tensor = computed(tensor.array, pieces[0].dtype) if in_f32 and is_alike else tensor
    for move in recipe.moves:
        tensor = _moved(tensor, move)
    # A mixture may have one expert, and GGUF stores a matrix of one row as a vector.
    if len(tensor.shape) < len(recipe.shape):
        return replace(tensor, array=Stacked(tensor.array, (tensor.array,)))
    return tensor


def _part(part: Part, tensor: Tensor) -> Tensor:
    if is_computed(tensor):
        return computed(_part(part, as_floats(tensor)).array, tensor.dtype)
    if part.expert is not None:
        tensor = replace(tensor, array=Member(tensor.array, part.expert))
    for move in part.before:
        tensor = _moved(tensor, move)
    if part.rows is not None:
        if tensor.transposed or part.axis == -1:  # its blocks run across the outputs
            tensor = as_floats(tensor)
        tensor = replace(tensor, array=Rows(tensor.array, part.rows, len(tensor.shape) + part.axis))
    for move in part.after:
        tensor = _moved(tensor, move)
    return tensor


def _moved(tensor: Tensor, move: Move) -> Tensor:
    if is_computed(tensor):
        return computed(_moved(as_floats(tensor), move).array, tensor.dtype)
    array, block = tensor.array, tensor.dtype.block_elements
    match move:
        case Transpose() if tensor.dtype.is_quantized:
            return replace(tensor, transposed=not tensor.transposed)
        case Transpose():
            return replace(
                tensor, array=array.inner if isinstance(array, Transposed) else Transposed(array)
            )
        case Interleave() | Reshape() if tensor.transposed:
            pass
        case Interleave(axis=-1):
            if not any(
                n % block for n in (move.start, *(size // move.groups for size in move.sizes))
            ):
                sizes = tuple(size // block for size in move.sizes)
                move = replace(move, sizes=sizes, start=move.start // block)
                return replace(tensor, array=Interleaved(array, move))
        case Interleave():
            return replace(tensor, array=Interleaved(array, move))
        case Reshape(old, new):
            if block == 1 or old[-1] == new[-1]:
                return replace(tensor, array=Reshaped(array, (*new[:-1], new[-1] // block)))
        case _:
            return computed(Mapped(cast(tensor, F32).array, move), tensor.dtype)
    return _moved(as_floats(tensor), move)  # its blocks cannot stay whole
