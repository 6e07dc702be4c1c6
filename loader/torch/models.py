"""A transformers model over a file's mapping.

transformers does the loading, so names, prefixes, ties and buffers come out as they always do. It
keeps a tensor that already has the right type, and so nothing is copied.
"""

import re
import shlex
import warnings
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...format.container import StrPath
from ...format.errors import A_FEW, FormatError, listed, printable
from ...native import system
from ..file_bytes import writable_tensors
from ..model import Model
from ..opening import Options, open_model
from .tensors import adopt_linears, tensors_of, warn_of_opaque_types
from .threads import manage_threads, without_team

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_COMPUTE_TYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
}
# What a model may compute for itself, such as masks and position tables, beyond its file's size.
_SPARE_ELEMENTS = 1 << 28


def load_model(
    path: StrPath,
    *,
    dtype: torch.dtype | None = None,
    expert_budget: int | str | None = None,
    architecture: str | None = None,
    layout: str = "auto",
) -> "PreTrainedModel":
    """Return the transformers model that a file holds, frozen and in eval mode.

    dtype: the type to compute in; by default the file's own, and float32 if it is quantised.
    expert_budget: bytes, or a size such as "2G", for a cache through which experts are read.
    architecture: the name of a transformers class, instead of the one that the file implies.
    layout: as for `load`.

    A file that lacks a weight or a usable configuration raises FormatError.
    """
    # transformers takes seconds to import, and the rest of this package does without it.
    from . import settings, weights
    from .mixtures import MappedExperts

    if dtype not in (None, *_COMPUTE_TYPES.values()):
        raise ValueError(f"dtype must be one of {list(_COMPUTE_TYPES.values())}, not {dtype!r}")
    is_paged = expert_budget is not None
    # torch needs writable memory, but the experts of a paged model are never read from here.
    in_parts = is_paged and system.CHARGES_COPY_ON_WRITE
    file = open_model(path, Options(layout, writable=not in_parts, skip_experts=is_paged))
    writable = writable_tensors(path, file._container) if in_parts else {}
    dtype, label = dtype or _own_dtype(file), file._label
    described, recipes = settings.describe(file)
    warn_of_opaque_types(file)
    # The kernels round in their own way, and a lossless file must give transformers' very logits.
    is_packed = any(spec.dtype.multipliable for spec in file._container.index.specs)
    with settings.quietly(), without_team():
        config = settings.build_config(file, described)
        skeleton = settings.build_skeleton(file, config, architecture)
        weights.refuse_unapplied_scales(file, skeleton)
        experts = MappedExperts(file, skeleton, recipes)
        cache = None if expert_budget is None else experts.open_cache(path, expert_budget, layout)
        state = tensors_of(file, (name for name in file if name not in experts.names), writable)
        if recipes:
            state = weights.translated(state, recipes, dtype)
        else:
            state = weights.unwrapped(state, skeleton, label)
        if is_packed and dtype is torch.float32:
            state |= weights.keep_half_floats(state, skeleton)
        state |= experts.weights(dtype)
        _check_size(skeleton, state, label)
        with settings.as_format_error(label, "weights"):
            model, report = type(skeleton).from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=dtype,
                use_kernels=False,  # those are code from the Hub
                ignore_mismatched_sizes=True,  # reported below, by name
                output_loading_info=True,
                **settings.class_options(type(skeleton), file),
            )
        _check_report(model, report, label)
        if model.can_generate():
            model.generation_config = settings.generation_config(file, described)
        model.requires_grad_(False)
        adopt_linears(model)
        if is_packed:
            manage_threads(model)
    experts.install(model, cache)
    model.name_or_path = model.config.name_or_path = label
    model.content_id, model._path = file.content_id, file._path  # what save_state reads of a Model
    model.expert_cache = cache
    return model  # type: ignore[no-any-return]


def _own_dtype(file: Model) -> torch.dtype:
    index = file._container.index
    sizes: Counter[torch.dtype] = Counter()
    for spec in map(index.spec, index.tensors.values()):
        if spec.dtype.is_quantized:
            return torch.float32
        if spec.dtype.name in _COMPUTE_TYPES:
            sizes[_COMPUTE_TYPES[spec.dtype.name]] += spec.size
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def _check_size(skeleton: Any, weights: dict[str, Tensor], label: str) -> None:
    """transformers allocates what the file lacks before it says so."""
    tied = skeleton.all_tied_weights_keys
    tensors = (*skeleton.named_parameters(), *skeleton.named_buffers())
    needed = sum(tensor.numel() for name, tensor in tensors if name not in tied)
    held = sum(weight.numel() for weight in weights.values())
    if needed > held + _SPARE_ELEMENTS:
        raise FormatError(
            f"{label}: config.json describes a {type(skeleton).__name__} of {needed:,} values, but "
            f"the file holds {held:,}; convert the whole model, with its own config.json"
        )


def _check_report(model: Any, report: dict[str, Any], label: str) -> None:
    kind = type(model).__name__
    remedy = "convert the whole model, with its own config.json"
    if report["mismatched_keys"]:
        name, found, wanted = min(report["mismatched_keys"])
        raise FormatError(
            f"{label}: tensor '{name}' has shape {tuple(found)}, but config.json makes it "
            f"{tuple(wanted)}; {remedy}"
        )
    tensors = (*model.named_parameters(), *model.named_buffers())
    if missing := report["missing_keys"] or [name for name, tensor in tensors if tensor.is_meta]:
        if keys := _keys_holding(missing, report["unexpected_keys"]):
            key = shlex.quote(min(keys))
            remedy = f"such tensors lie under {_some(keys)}, so convert with --key {key}"
        raise FormatError(f"{label}: {kind} needs {_some(missing)}, which it lacks; {remedy}")
    if unused := report["unexpected_keys"]:
        if dropped := _in_own_layers(model, unused):
            raise FormatError(
                f"{label}: config.json describes a {kind} without {_some(dropped)}, so it would "
                "run as another model; convert it with its own config.json, or mend that with --set"
            )
        warnings.warn(printable(f"{label}: {kind} does not use {_some(unused)}"), stacklevel=3)


def _in_own_layers(model: Any, unused: Collection[str]) -> list[str]:
    """Return the unused tensors that belong to what runs, and not to another head or tower."""
    prefix = f"{model.base_model_prefix}."
    modules = {name.removeprefix(prefix): module for name, module in model.named_modules()}
    stacks = tuple(f"{n}." for n, m in modules.items() if isinstance(m, torch.nn.ModuleList))
    # Such a model keeps the layers that guess further tokens after its own.
    guesses_ahead = getattr(model.config, "num_nextn_predict_layers", 0)

    def belongs(name: str) -> bool:
        path, _, leaf = name.removeprefix(prefix).rpartition(".")
        if leaf == "bias":  # old checkpoints give that name to a mask, which has no weight
            return hasattr(modules.get(path), "weight")
        return leaf == "weight" and path.startswith(stacks) and not guesses_ahead

    return list(filter(belongs, unused))


def _keys_holding(missing: Collection[str], unused: Collection[str]) -> set[str]:
    """Return the parts of a training checkpoint, such as "ema", under which missing tensors lie."""
    wanted = set(missing)
    splits = ((name, dot.end()) for name in unused for dot in re.finditer(r"\.", name))
    return {name[: end - 1] for name, end in splits if name[end:] in wanted}


def _some(names: Collection[str]) -> str:
    return listed([f"'{name}'" for name in sorted(names)], A_FEW)
