"""A file's tensors under the names, and in the orientation, that transformers expects."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...format.errors import FormatError
from ...models.meta import hugging_face_row_order
from ...models.naming import plain_name
from ...models.translation import Part, Recipe
from ..model import Model
from .lazy import LazyWeight, dense
from .settings import foreign_quantization
from .sources import HalfFloats, JoinedRows, SelectedRows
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
    if len(recipe.shape) == 3:  # experts in a module that only transformers can run
        members = [[dense(tensors[part.name]) for part in parts] for parts in recipe.parts]
        stacks = [torch.cat(member, dim=-2) for member in members]
        return torch.stack(stacks).reshape(recipe.shape)
    parts = [_part(part, tensors[part.name], dtype) for part in recipe.parts[0]]
    weight = parts[0]
    if len(parts) > 1 and weight.ndim == 1:
        weight = torch.cat(parts)
    elif len(parts) > 1:
        joined = JoinedRows(recipe.parts[0][0].name, [part.to(dtype) for part in parts])
        weight = LazyWeight(joined, dtype)
    if recipe.add:
        weight = weight.float() + recipe.add
    if weight.ndim < len(recipe.shape):  # GGUF stores a matrix of one row as a vector
        weight = weight[None]
    return weight.t() if recipe.transpose else weight


def _part(part: Part, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if part.rows is None and not part.reorder_heads:
        return tensor
    wanted = part.rows or range(len(tensor))
    if not part.reorder_heads and not isinstance(tensor, LazyWeight):
        return tensor[wanted.start : wanted.stop]
    rows = torch.arange(wanted.start, wanted.stop)
    if part.reorder_heads:
        rows = rows[torch.from_numpy(hugging_face_row_order(len(rows), part.reorder_heads))]
    if tensor.ndim == 1:
        return tensor[rows]
    return LazyWeight(SelectedRows(part.name, tensor.to(dtype), rows), dtype)


def keep_half_floats(weights: Mapping[str, Tensor], skeleton: Any) -> dict[str, Tensor]:
    """Give stand-ins for the 16-bit matrices that transformers would widen in private memory."""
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
