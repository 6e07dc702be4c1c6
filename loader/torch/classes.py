"""Choosing a file's transformers class, and building it without memory."""

import copy
import inspect
import math
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any

import torch
import transformers

from ...format.errors import FormatError
from ...models.config import _classes as model_classes
from ..model import Model
from .settings import as_format_error

_SPARE_MODULES = 1000
_MODULES_PER_TENSOR = 16  # real models have about one or two
# transformers' tables from a configuration to a class. Of those that fit equally, the first wins.
_KINDS = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "MODEL_MAPPING",
)


def build_skeleton(file: Model, config: Any, architecture: str | None) -> Any:
    """Build the model on the meta device, to learn its class, names and shapes.

    If config.json names no class, or only a wrapper, take the one that best fits the tensors.
    """
    stated = model_classes({"architectures": config.architectures})
    if name := architecture or next(iter(stated), None) or _transformers_name(config):
        return _build(_named_class(name, file._label), config, file)
    tables = [getattr(transformers, kind) for kind in _KINDS]
    candidates = [table[type(config)] for table in tables if type(config) in table]
    classes = [found for found in candidates if isinstance(found, type)]
    if not classes:
        raise _no_class(file._label, "it names no model class")
    skeletons = (_build(model_class, config, file) for model_class in classes)
    return min(skeletons, key=lambda skeleton: _misfits(skeleton, file))


def class_options(model_class: Any, file: Model) -> dict[str, Any]:
    """Leave out a BERT-like model's pooler if the file has none, as GGUF files never do."""
    is_optional = "add_pooling_layer" in inspect.signature(model_class).parameters
    if is_optional and not any("pooler." in name for name in file):
        return {"add_pooling_layer": False}
    return {}


def _transformers_name(config: Any) -> str | None:
    """Give the stated name if transformers has it, even if it does not look like a model's."""
    stated = config.architectures
    name = str(stated[0]) if isinstance(stated, list) and stated else "Auto"
    return name if not name.startswith("Auto") and hasattr(transformers, name) else None


def _named_class(name: str, label: str) -> Any:
    found = getattr(transformers, str(name), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise _no_class(label, f"transformers has no model class {name!r}")
    return found


def _no_class(label: str, problem: str) -> FormatError:
    return FormatError(
        f"{label}: {problem}; give load_model one as architecture=, or put it under "
        '"architectures" in config.json and convert again'
    )


def _misfits(skeleton: Any, file: Model) -> int:
    """Count the tensors that only one of the two has. Names may differ, so go by sizes."""
    tied = skeleton.all_tied_weights_keys
    wanted = Counter(t.numel() for name, t in skeleton.state_dict().items() if name not in tied)
    found = Counter(math.prod(file[name].shape) for name in file)
    return (wanted - found).total() + (found - wanted).total()


def _build(model_class: Any, config: Any, file: Model) -> Any:
    built, limit = count(), _SPARE_MODULES + _MODULES_PER_TENSOR * len(file)
    this_thread = threading.get_ident()

    def watch(*registration: object) -> None:
        if threading.get_ident() == this_thread and next(built) > limit:
            raise FormatError(
                f"{file._label}: config.json describes far more layers than its {len(file)} "
                "tensors can fill; convert the whole model, with its own config.json"
            )

    watching = torch.nn.modules.module.register_module_module_registration_hook(watch)
    with watching, torch.device("meta"), ExitStack() as shortcuts:
        # These are private. They save time, and only some image models cannot do without them.
        with suppress(ImportError):
            from transformers.initialization import meta_device_safe_creation_ops, no_init_weights

            shortcuts.enter_context(meta_device_safe_creation_ops())
            shortcuts.enter_context(no_init_weights())
        with as_format_error(file._label, "config.json"):
            return model_class(copy.deepcopy(config), **class_options(model_class, file))
