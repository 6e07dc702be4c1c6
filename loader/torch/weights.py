"""A file's tensors under the names, and in the orientation, that transformers expects."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...format.errors import FormatError
from ...models.moves import Interleave, Move, Reshape, Transpose
from ...models.naming import plain_name
from ...models.translation import Part, Recipe
from ..model import Model
from .lazy import LazyWeight, dense
from .settings import foreign_quantization
from .sources import HalfFloats, JoinedRows, SelectedColumns, SelectedRows
from .tensors import as_array

# What other libraries call the factors of a quantised weight, after the name of its module.
_SCALES = re.compile(r"(weight_scale\w*|scale_weight|scales?|weight\.absmax|SCB)$")


def unwrapped(tensors: Mapping[str, Tensor], skeleton: Any, label: str) -> dict[str, Tensor]:
    """Take out of each name what a wrapper such as DataParallel or torch.compile put in."""
    own, weights = skeleton.state_dict(), dict[str, Tensor]()
    for name, tensor in tensors.items():
        plain = name if name in own else plain_name(name)
        if weights.setdefault(plain, tensor) is not tensor:
            raise FormatError(
                f"{label}: it holds '{plain}' twice, under different wrappers; "
                "convert the model that you want with --key"
            )
    return weights


def refuse_unapplied_scales(file: Model, skeleton: Any) -> None:
    """transformers would leave them aside, and run the weights unscaled."""
    own = {name.rpartition(".")[2] for name in skeleton.state_dict()}
    for name in file:
        if (scales := _SCALES.search(name)) and scales[0] not in own:
            weight = f"{name[: scales.start()]}weight"
            if weight in file and len(file[weight].shape) > 1:
                raise foreign_quantization(file._label, f"'{weight}' has scales in '{name}'")


def translated(
    tensors: Mapping[str, Tensor], recipes: Mapping[str, Recipe], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Follow each recipe whose tensors are given. Matrices stay where they are."""
    return {
        name: _follow(recipe, tensors, dtype)
        for name, recipe in recipes.items()
        if recipe.parts[0][0].name in tensors
    }


def _follow(recipe: Recipe, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    name, members = recipe.parts[0][0].name, []
    for parts in recipe.parts:
        pieces = [_part(part, tensors[part.name], dtype, recipe.is_matrix) for part in parts]
        if len(pieces) == 1:
            members += pieces
        elif pieces[0].ndim == len(recipe.shape) == 2 and recipe.is_matrix:
            members.append(
                LazyWeight(JoinedRows(name, [piece.to(dtype) for piece in pieces]), dtype)
            )
        else:
            members.append(torch.cat(list(map(dense, pieces)), dim=-1 if recipe.slot.bias else -2))
    # Stacks are for experts in a module that only transformers can run.
    weight = torch.stack(list(map(dense, members))) if members[1:] else members[0]
    for move in recipe.moves:
        weight = _moved(name, weight, move, dtype, recipe.is_matrix)
    weight = dense(weight) if len(recipe.shape) == 3 else weight
    # GGUF stores a matrix of one row as a vector, and a mixture may have one expert.
    return weight[None] if weight.ndim < len(recipe.shape) else weight


def _part(part: Part, tensor: Tensor, dtype: torch.dtype, is_matrix: bool) -> Tensor:
    tensor = tensor if part.expert is None else dense(tensor)[part.expert]
    for move in part.before:
        tensor = _moved(part.name, tensor, move, dtype, is_matrix)
    if part.rows is not None and isinstance(tensor, LazyWeight) and tensor.ndim == 2:
        rows = torch.arange(part.rows.start, part.rows.stop)
        tensor = LazyWeight(SelectedRows(part.name, tensor.to(dtype), rows), dtype)
    elif part.rows is not None:
        tensor = dense(tensor).narrow(part.axis, part.rows.start, len(part.rows))
    for move in part.after:
        tensor = _moved(part.name, tensor, move, dtype, is_matrix)
    return tensor


def _moved(name: str, tensor: Tensor, move: Move, dtype: torch.dtype, is_matrix: bool) -> Tensor:
    match move:
        case Interleave(axis=axis):
            order = torch.from_numpy(move.order(tensor.shape[axis]))
            if tensor.ndim == 2 and is_matrix:
                kind = SelectedRows if axis == -2 else SelectedColumns
                return LazyWeight(kind(name, tensor.to(dtype), order), dtype)
            return dense(tensor).index_select(axis, order)
        case Transpose():
            return tensor.t() if tensor.ndim == 2 else dense(tensor).mT
        case Reshape():
            return dense(tensor).reshape(move.new)
    return torch.from_numpy(move.apply(dense(tensor).float().numpy()))


def keep_half_floats(weights: Mapping[str, Tensor], skeleton: Any) -> dict[str, Tensor]:
    """Return stand-ins for the 16-bit matrices that transformers would widen in private memory."""
    stand_ins: dict[int, Tensor] = {}  # by identity, so that tied names stay tied
    heads = set(skeleton.all_tied_weights_keys.values())  # embeddings that are multiplied by
    for name, module in skeleton.named_modules():
        path, is_conv1d = f"{name}.weight", type(module).__name__ == "Conv1D"
        weight = weights.get(path, weights.get(path.removeprefix(f"{skeleton.base_model_prefix}.")))
        if (
            (is_conv1d or type(module) is torch.nn.Linear or path in heads)
            and type(weight) is Tensor
            and weight.dtype in (torch.float16, torch.bfloat16)
            and weight.ndim == 2
            and weight.numel()
        ):
            source = HalfFloats(path, as_array(weight.t() if is_conv1d else weight))
            stand_ins[id(weight)] = LazyWeight(source, torch.float32, is_conv1d)
    return {name: stand_ins[id(w)] for name, w in weights.items() if id(w) in stand_ins}
