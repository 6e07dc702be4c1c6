"""From a file's assets to a transformers configuration, running none of their code."""

import copy
import inspect
import json
import math
import os
import re
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from logging import CRITICAL
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils import logging

from ...format.errors import FormatError, printable
from ...models import meta as meta_llama
from ...models.binding import has_gguf_names, recognise
from ...models.config import _classes as model_classes
from ...models.differences import config_for_gguf
from ...models.naming import hugging_face_naming, plain_name
from ...models.translation import Recipe, translate
from ..model import Model
from ..packed import PackedTensor

_TESTED_TRANSFORMERS = "5.27"
# Settings that would have transformers fetch code, or open a file of the model's choosing.
_UNSAFE_KEY = re.compile(r"auto_map|fusion_config|.*_files?|_?(attn|experts)_implementation.*")
_CALLER_OF_LOAD_MODEL = 4  # as a warning's stack level
_MAX_NESTING = 32
# A configuration makes lists as long as these counts.
_COUNT = re.compile(r"(.*_)?(layers?|blocks|depth|experts|labels)")
_MAX_COUNT = 1_000_000

# Loading changes transformers' logging and torch's default type, which are the whole process's.
_global_settings = threading.RLock()
_restorers: list[ExitStack] = []  # for the thread that holds it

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


class Description(NamedTuple):
    config: dict[str, Any]  # the content of config.json, or its equivalent
    recipes: dict[str, Recipe] | None = None  # unless the tensors have Hugging Face's names


def read_json(model: Model, name: str) -> dict[str, Any]:
    content = model.assets[name]
    try:
        value = _without_unsafe_keys(json.loads(content), _MAX_NESTING)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise FormatError(f"{model._label}: {name} is not a JSON object; mend it and convert again")
    return value


def _without_unsafe_keys(value: Any, depth: int) -> Any:
    if not depth:
        raise RecursionError
    if not isinstance(value, dict):
        return value
    return {
        key: _without_unsafe_keys(item, depth - 1)
        for key, item in value.items()
        if not _UNSAFE_KEY.fullmatch(key)
    }


@contextmanager
def as_format_error(label: str, what: str) -> Iterator[None]:
    """transformers meets bad settings with any exception at all."""
    try:
        yield
    except (FormatError, ImportError, MemoryError, Warning):
        raise
    except Exception as error:
        raise FormatError(
            f"{label}: transformers {transformers.__version__} cannot use its {what} "
            f"({type(error).__name__}: {' '.join(str(error).split())}); upgrade transformers, or "
            "mend the model and convert again"
        ) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' progress bar and report, which prints a file's names unescaped."""
    with _global_settings, ExitStack() as restorer:
        _restorers.append(restorer)
        restorer.callback(_restorers.remove, restorer)
        restorer.callback(torch.set_default_dtype, torch.get_default_dtype())
        restorer.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(CRITICAL)
        hook = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
        restorer.callback(logging.set_tqdm_hook, hook)
        yield


def _after_fork() -> None:
    """End, in a child, the load that another thread of its parent was in."""
    global _global_settings
    _global_settings = threading.RLock()
    for restorer in _restorers[::-1]:
        restorer.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def untested_transformers(problem: object) -> ImportError:
    return ImportError(
        f"mixtures of experts rest on private parts of transformers, which differ in version "
        f"{transformers.__version__} ({problem}); install the tested one with "
        f"pip install 'transformers=={_TESTED_TRANSFORMERS}.*'"
    )


def foreign_quantization(label: str, evidence: str) -> FormatError:
    return FormatError(
        f"{label}: its weights were quantised by another library ({evidence}); expand them by "
        "converting the original with --dtype, such as bf16 or q8_0"
    )


def describe(model: Model) -> Description:
    label = model._label
    if "hf_quant_config.json" in model.assets:
        raise foreign_quantization(label, "it has hf_quant_config.json")
    shapes = {name: model[name].shape for name in model}
    plain = {plain_name(name): shape for name, shape in shapes.items()}
    if "token_embd.weight" in shapes and has_gguf_names(shapes, model.metadata):
        return _translate(model, shapes, None)
    if meta_llama.has_meta_names(plain) and (
        params := meta_llama.config_of(plain, model.assets, model.metadata, label)
    ):
        return _translate(model, shapes, params.config)
    if "config.json" not in model.assets:
        raise FormatError(
            f"{label}: it has no config.json, so its architecture is unknown; convert the model's "
            "Hugging Face folder, Meta's with its params.json or a GGUF file, or use "
            "load_state_dict"
        )
    settings = read_json(model, "config.json")
    if settings.get("quantization_config"):
        raise foreign_quantization(label, "config.json has a quantization_config")
    _check_counts(settings, label)
    return Description(settings)


def _translate(
    model: Model, shapes: dict[str, tuple[int, ...]], config: dict[str, Any] | None
) -> Description:
    def read(name: str) -> list[float]:
        vector = model[name]
        values = vector.dequantize() if isinstance(vector, PackedTensor) else vector
        return list(map(float, values))

    binding = recognise(shapes, model.assets, model.metadata, model._label, read)
    for notice in binding.notices:
        warnings.warn(printable(f"{model._label}: {notice}"), stacklevel=_CALLER_OF_LOAD_MODEL)
    if config is None:
        config = config_for_gguf(binding.spec, model.metadata, model._label)
    naming = hugging_face_naming(binding.spec.family, stacked=True)
    return Description(config, translate(binding, naming))


def _check_counts(settings: dict[str, Any], label: str) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_counts(value, label)
        elif isinstance(value, int) and _COUNT.fullmatch(key) and value > _MAX_COUNT:
            raise FormatError(
                f"{label}: config.json has {key} = {value}, over the limit of {_MAX_COUNT}; "
                "mend it and convert again"
            )


def build_config(model: Model, settings: dict[str, Any]) -> Any:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise FormatError(
            f"{model._label}: transformers {transformers.__version__} has no model type "
            f"{model_type!r}, and a model's own code is never run; upgrade transformers, or use "
            "load_state_dict"
        )
    with tempfile.TemporaryDirectory() as folder, as_format_error(model._label, "config.json"):
        Path(folder, "config.json").write_text(json.dumps(settings))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def generation_config(model: Model, settings: dict[str, Any]) -> Any:
    """Older models keep their generation settings in config.json."""
    with as_format_error(model._label, "generation settings"):
        if "generation_config.json" in model.assets:
            own = read_json(model, "generation_config.json")
            return transformers.GenerationConfig.from_dict(own)
        return transformers.GenerationConfig.from_model_config(dict(settings))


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
    """Leave out a BERT-like model's pooler if the file has none, which GGUF calls cls."""
    is_optional = "add_pooling_layer" in inspect.signature(model_class).parameters
    if is_optional and not any("pooler." in name or name == "cls.weight" for name in file):
        return {"add_pooling_layer": False}
    return {}


def _transformers_name(config: Any) -> str | None:
    """Return the stated name if transformers has it, even if it does not look like a model's."""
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
