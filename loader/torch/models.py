"""A transformers model over a file's mapping.

transformers does the loading, so names, prefixes, ties and buffers come out as they always do. It
keeps a tensor that already has the right type, and so nothing is copied.
"""

import copy
import threading
import warnings
from collections import Counter
from collections.abc import Collection
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...format.container import StrPath
from ...format.errors import FormatError, printable
from ...format.wording import A_FEW, listed
from ...models import meta as meta_llama
from ..model import Model
from ..opening import Options, open_model
from .lazy import LazyWeight
from .linear import adopt_linears
from .norms import adopt_norms
from .sources import ReorderedRows
from .tensors import tensors_of, warn_of_opaque_types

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
_SPARE_MODULES = 1000
_MODULES_PER_TENSOR = 16  # real models have about one or two


def load_model(
    path: StrPath,
    *,
    dtype: torch.dtype | None = None,
    expert_budget: int | str | None = None,
    architecture: str | None = None,
    layout: str = "auto",
) -> "PreTrainedModel":
    """Give the transformers model that a file holds, frozen and in eval mode.

    dtype: the type to compute in; by default the file's own, and float32 if it is quantised.
    expert_budget: bytes, or a size such as "2G", for a cache through which experts are read.
    architecture: the name of a transformers class, instead of the one in config.json.
    layout: as for `load`.

    A file that lacks a weight or a usable configuration raises FormatError.
    """
    # transformers takes seconds to import, and the rest of this package does without it.
    from . import settings
    from .mixtures import MappedExperts

    if dtype not in (None, *_COMPUTE_TYPES.values()):
        raise ValueError(f"dtype must be one of {list(_COMPUTE_TYPES.values())}, not {dtype!r}")
    file = open_model(path, Options(layout, writable=True, skip_experts=expert_budget is not None))
    dtype = dtype or _own_dtype(file)
    described = settings.read_settings(file)
    warn_of_opaque_types(file)
    with settings.quietly():
        config = settings.build_config(file, described)
        model_class = settings.find_class(file, config, architecture)
        with settings.as_format_error(file._label, "config.json"):
            skeleton = _skeleton(model_class, config, file)
        experts = MappedExperts(file, skeleton)
        cache = None if expert_budget is None else experts.open_cache(path, expert_budget, layout)
        weights = tensors_of(file, (name for name in file if name not in experts.names))
        if settings.is_meta_llama(file):
            weights = _from_meta(weights, described, dtype, file._label)
        weights |= experts.weights(dtype)
        _check_size(skeleton, weights, file._label)
        with settings.as_format_error(file._label, "weights"):
            model, report = model_class.from_pretrained(
                None,
                config=config,
                state_dict=weights,
                dtype=dtype,
                use_kernels=False,  # those are code from the Hub
                ignore_mismatched_sizes=True,  # reported below, by name
                output_loading_info=True,
            )
        _check_report(model, report, file._label)
        if model.can_generate():
            model.generation_config = settings.generation_config(file, described)
    model.requires_grad_(False)
    adopt_linears(model)
    # The kernel rounds in its own way, and a lossless file must give transformers' very logits.
    if any(spec.dtype.multipliable for spec in file._container.index.specs):
        adopt_norms(model)
    experts.install(model, cache)
    model.name_or_path = model.config.name_or_path = file._label
    model.content_id = file.content_id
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


def _skeleton(model_class: Any, config: Any, file: Model) -> Any:
    """Build the model without memory, to learn its names and shapes."""
    from transformers.initialization import meta_device_safe_creation_ops, no_init_weights

    built, limit = count(), _SPARE_MODULES + _MODULES_PER_TENSOR * len(file)
    this_thread = threading.get_ident()

    def watch(*registration: object) -> None:
        if threading.get_ident() == this_thread and next(built) > limit:
            raise FormatError(
                f"{file._label}: config.json describes far more layers than its {len(file)} "
                "tensors can fill; convert the whole model, with its own config.json"
            )

    watching = torch.nn.modules.module.register_module_module_registration_hook(watch)
    with watching, torch.device("meta"), meta_device_safe_creation_ops(), no_init_weights():
        return model_class(copy.deepcopy(config))


def _from_meta(
    weights: dict[str, Tensor], settings: dict[str, Any], dtype: torch.dtype, label: str
) -> dict[str, Tensor]:
    renamed = {}
    for name, new_name in meta_llama.hugging_face_names(weights, label).items():
        weight = weights[name]
        heads = meta_llama.rotary_heads(new_name, settings)
        # A matrix of another shape is left for the check of shapes to name.
        if heads and weight.shape[:-1] == (heads * settings["head_dim"],):
            order = torch.from_numpy(meta_llama.hugging_face_row_order(len(weight), heads))
            weight = LazyWeight(ReorderedRows(name, weight.to(dtype), order), dtype)
        renamed[new_name] = weight
    return renamed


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
        raise FormatError(f"{label}: {kind} needs {_some(missing)}, which it lacks; {remedy}")
    if unused := report["unexpected_keys"]:
        warnings.warn(printable(f"{label}: {kind} does not use {_some(unused)}"), stacklevel=3)


def _some(names: Collection[str]) -> str:
    return listed([f"'{name}'" for name in sorted(names)], A_FEW)
