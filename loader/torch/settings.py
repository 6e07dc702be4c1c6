"""From a file's assets to a transformers class and its configuration, running nothing of theirs."""

import json
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging import CRITICAL
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import logging

from ...format.errors import FormatError, printable
from ...models import meta as meta_llama
from ..model import Model

# Settings that would have transformers fetch code, or open a file of the model's choosing.
_UNSAFE_KEY = re.compile(r"auto_map|fusion_config|.*_files?|_?(attn|experts)_implementation.*")
_MAX_NESTING = 32
# A configuration makes lists as long as these counts.
_COUNT = re.compile(r"(.*_)?(layers?|blocks|depth|experts|labels)")
_MAX_COUNT = 1_000_000

# Loading changes transformers' logging and torch's default type, which are the whole process's.
_global_settings = threading.RLock()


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
    with _global_settings:
        verbosity = logging.get_verbosity()
        logging.set_verbosity(CRITICAL)
        hook = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
        try:
            yield
        finally:
            logging.set_tqdm_hook(hook)
            logging.set_verbosity(verbosity)


def is_meta_llama(model: Model) -> bool:
    return meta_llama.has_meta_names(model) and "params.json" in model.assets


def read_settings(model: Model) -> dict[str, Any]:
    """Give the content of config.json, or its equivalent."""
    label = model._label
    if is_meta_llama(model):
        shapes = {name: model[name].shape for name in model}
        settings, notices = meta_llama.hugging_face_config(
            read_json(model, "params.json"), shapes, label
        )
        for notice in notices:
            warnings.warn(printable(f"{label}: {notice}"), stacklevel=3)
        return settings
    if "config.json" not in model.assets:
        raise FormatError(
            f"{label}: it has no config.json, so its architecture is unknown (GGUF files and lone "
            "checkpoints have none); convert the model's Hugging Face folder, or Meta's with its "
            "params.json, or use load_state_dict"
        )
    settings = read_json(model, "config.json")
    if settings.get("quantization_config"):
        raise FormatError(
            f"{label}: its weights were quantised by another library (config.json has a "
            "quantization_config); convert the model's floating-point release"
        )
    _check_counts(settings, label)
    return settings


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


def find_class(model: Model, config: Any, architecture: str | None) -> Any:
    listed = config.architectures
    name = architecture or (listed[0] if isinstance(listed, list) and listed else None)
    found = getattr(transformers, str(name), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        problem = f"transformers has no model class {name!r}" if name else "it names no model class"
        raise FormatError(
            f"{model._label}: {problem}; give load_model one as architecture=, or put it under "
            '"architectures" in config.json and convert again'
        )
    return found


def generation_config(model: Model, settings: dict[str, Any]) -> Any:
    """Older models keep their generation settings in config.json."""
    with as_format_error(model._label, "generation settings"):
        if "generation_config.json" in model.assets:
            own = read_json(model, "generation_config.json")
            return transformers.GenerationConfig.from_dict(own)
        return transformers.GenerationConfig.from_model_config(dict(settings))
