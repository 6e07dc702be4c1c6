"""Opening an adapter: what its adapter_config.json says, and what each tensor does."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....format.errors import FormatError
from ....models.naming import plain_name
from ....models.values import parse_json_object
from ...running.zip_members import hold_same_bytes
from ...source import Source
from ...sources import open_source
from ...sources.folders import hub
from ...sources.folders.huggingface import ADAPTER_WEIGHTS
from ...sources.folders.names import note_unused_files
from ...tensors import Tensor

ADAPTER_CONFIG = "adapter_config.json"
_DEFAULT_RANK = _DEFAULT_ALPHA = 8
_MAX_NUMBER = 1e9  # far above any rank or alpha, and well within f32
# Options that are read here, that the saved tensors restate, or that matter only in training.
_COVERED = frozenset(
    {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"}
    | {"fan_in_fan_out", "modules_to_save", "ensure_weight_tying", "base_model_name_or_path"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"modules_to_tie", "target_modules_to_tie", "task_type", "auto_mapping", "revision"}
    | {"peft_version", "inference_mode", "merge_weights", "lora_dropout", "runtime_config"}
    | {"megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config"}
    | {"astra_config", "lora_ga_config"}
)
# The values that other options may have. One that is listed nowhere must be off.
_PLAIN_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other initialisations move part of the base's weights into the adapter.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
# Python's regular expressions have no time limit, so those that could backtrack at length are
# refused: a repeated group, or more repeats and choices than any list of modules needs.
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_MAX_REPEATS, _MAX_CHOICES = 4, 12

Patterns = list[tuple[re.Pattern[str], float]]

# A file that PEFT saved leaves out the adapter's name, but a plain state dict has "default".
_LORA_TENSOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>(embedding_)?[AB]|magnitude_vector)(\.default)?(\.weight)?"
)
_INNER_MODULE = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
_FROZEN_COPY = ".original_module."  # of a module in modules_to_save; nothing reads it


@dataclass(frozen=True)
class LoraSettings:
    base: str | None  # the model that it was trained on
    ranks: Patterns  # the first that matches a module counts, and the last matches all
    alphas: Patterns
    rank_stabilized: bool
    dora: bool
    fan_in_fan_out: bool
    modules_to_save: tuple[str, ...]
    keeps_tie: bool

    def rank(self, module: str) -> float:
        return _first_match(self.ranks, module)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _first_match(self.alphas, module) / (rank**0.5 if self.rank_stabilized else rank)

    def saves_a_copy_of(self, module: str) -> bool:
        return module.endswith(self.modules_to_save)


def _first_match(patterns: Patterns, module: str) -> float:
    return next(value for pattern, value in patterns if pattern.match(module))


def base_of(config: dict[str, Any]) -> str | None:
    name = config.get("base_model_name_or_path")
    return name if isinstance(name, str) and name else None


def parse_settings(content: bytes, where: object) -> LoraSettings:
    config = parse_json_object(content, where, ADAPTER_CONFIG)
    if not config.get("peft_type"):
        raise FormatError(f"{where}: {ADAPTER_CONFIG} has no peft_type, so PEFT did not write it")
    for key in sorted(config, key=lambda key: key != "peft_type"):  # it explains the others
        value = config[key]
        if value and key not in _COVERED and value not in _PLAIN_VALUES.get(key, ()):
            raise FormatError(
                f"{where}: {key:.100} = {json.dumps(value):.100} in {ADAPTER_CONFIG} is more than "
                "a plain LoRA merge; merge it with PEFT's merge_and_unload, and convert the result"
            )

    def malformed(key: str, wanted: str) -> FormatError:
        found = json.dumps(config.get(key))
        return FormatError(f"{where}: {key} in {ADAPTER_CONFIG} must be {wanted}, not {found:.200}")

    def flag(key: str) -> bool:
        if not isinstance(config.get(key), bool | None):
            raise malformed(key, "true or false")
        return bool(config.get(key))

    def numbers(key: str, default: int, pattern_key: str, least: float) -> Patterns:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value and abs(value) < _MAX_NUMBER

        usual, special = config.get(key, default), config.get(pattern_key) or {}
        if not is_valid(usual):
            raise malformed(key, "a positive number")
        if not isinstance(special, dict) or not all(map(is_valid, special.values())):
            raise malformed(pattern_key, "an object of positive numbers")
        patterns = [(_module_pattern(text, pattern_key, where), special[text]) for text in special]
        return [*patterns, (re.compile(""), usual)]

    saved = config.get("modules_to_save") or []
    if not isinstance(saved, list) or not all(isinstance(name, str) for name in saved):
        raise malformed("modules_to_save", "a list of names")
    return LoraSettings(
        base_of(config),
        numbers("r", _DEFAULT_RANK, "rank_pattern", 1),
        numbers("lora_alpha", _DEFAULT_ALPHA, "alpha_pattern", -math.inf),
        flag("use_rslora"),
        flag("use_dora"),
        flag("fan_in_fan_out"),
        tuple(saved),
        flag("ensure_weight_tying"),
    )


def _module_pattern(text: str, key: str, where: object) -> re.Pattern[str]:
    """Compile a pattern as PEFT does: it matches whole trailing parts of a module's name."""
    repeats, choices = (sum(map(text.count, signs)) for signs in ("*+{", "?("))
    try:
        if _REPEATED_GROUP.search(text) or repeats > _MAX_REPEATS or choices > _MAX_CHOICES:
            raise re.error("it could take too long to match")
        return re.compile(rf"(.*\.)?({text})$")
    except (re.error, OverflowError) as error:
        raise FormatError(
            f"{where}: cannot use '{text:.200}' of {key} in {ADAPTER_CONFIG} ({error}); "
            "list the modules' names instead"
        ) from None


@dataclass(frozen=True)
class Update:
    """One module's low-rank update, b · a."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    magnitudes: Tensor | None  # DoRA's, (outputs,)
    scale: float
    is_embedding: bool  # its inputs are the tokens


@dataclass(frozen=True)
class Adapter:
    source: Source
    settings: LoraSettings
    updates: dict[str, Update]  # by the name of the weight that each is added to
    replacements: dict[str, Tensor]  # whole tensors, which the updates apply to in turn

    @property
    def name(self) -> str:
        """Its address on the hub, or its folder's name without the path."""
        source = self.source
        if source.hub_name:
            return f"{source.hub_name}@{source.hub_revision}"
        return (source.path.parent if source.path.name in ADAPTER_WEIGHTS else source.path).name


def open_adapter(address: str, no_limits: bool = False) -> Adapter:
    source = _open_weights(address, no_limits)
    if ADAPTER_CONFIG not in source.assets:
        raise FormatError(
            f"{address}: not a PEFT adapter; give the folder that has {ADAPTER_CONFIG} and "
            f"{ADAPTER_WEIGHTS[0]}"
        )
    settings = parse_settings(source.assets[ADAPTER_CONFIG], address)
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    replacements: dict[str, Tensor] = {}
    for name, tensor in source.tensors.items():
        if match := _LORA_TENSOR.fullmatch(plain_name(name)):
            table, key = modules[match["module"]], match["part"]
        elif _FROZEN_COPY not in name:
            table, key = replacements, _INNER_MODULE.sub("", plain_name(name))
        else:
            continue
        # With a grown vocabulary, PEFT saves a module of modules_to_save twice.
        if not hold_same_bytes(table.setdefault(key, tensor).array, tensor.array):
            raise FormatError(f"{address}: it holds '{name}' under two names; save it with PEFT")
    if not modules and not replacements:
        raise FormatError(f"{address}: the adapter has no tensors; save it again")
    updates = {
        f"{module}.weight": _update(module, parts, settings, address)
        for module, parts in modules.items()
    }
    return Adapter(source, settings, updates, replacements)


def _open_weights(address: str, no_limits: bool) -> Source:
    """Name the adapter's own file, since a whole model may lie beside it."""
    if address.startswith(hub.PREFIX):
        repository = hub.Repository(address)
        name = (
            None if repository.given_file else next(filter(repository.has, ADAPTER_WEIGHTS), None)
        )
        if name or repository.given_file:
            file = f"{address.rstrip('/')}/{name}" if name else address
            return open_source(file, no_limits=no_limits)
        return Source(Path(address), "", [], {})  # a whole model is not worth downloading
    folder = Path(address).resolve()
    weights = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)
    source = open_source(weights or address, no_limits=no_limits)
    if weights:
        source.path = folder
        note_unused_files(source, folder)
    return source


def _update(module: str, parts: dict[str, Tensor], settings: LoraSettings, where: str) -> Update:
    kind = "embedding_" if any(part.startswith("embedding_") for part in parts) else ""
    wanted = [f"{kind}A", f"{kind}B", *["magnitude_vector"] * settings.dora]
    if set(parts) != set(wanted):
        raise FormatError(
            f"{where}: '{module}' has {_names(sorted(parts))}, but {ADAPTER_CONFIG} calls for "
            f"{_names(wanted)}; save the adapter again"
        )
    a, b, magnitudes = parts[wanted[0]], parts[wanted[1]], parts.get("magnitude_vector")
    if len(a.shape) > 2:
        raise FormatError(
            f"{where}: '{module}' is a convolution; merge it with PEFT's merge_and_unload"
        )
    rank, a_shape, b_shape = settings.rank(module), a.model_shape, b.model_shape
    if not (len(a_shape) == len(b_shape) == 2 and a_shape[0] == b_shape[1] == rank):
        raise FormatError(
            f"{where}: '{module}' has factors of shapes {a_shape} and {b_shape}, but "
            f"{ADAPTER_CONFIG} gives it rank {rank}; save the adapter again, from all ranks"
        )
    if magnitudes and magnitudes.shape != b_shape[:1]:
        raise FormatError(
            f"{where}: '{module}' has {b_shape[0]} outputs but magnitudes of shape "
            f"{magnitudes.shape}; save the adapter again"
        )
    if any(part.dtype.is_plain and not part.dtype.is_float for part in parts.values()):
        raise FormatError(f"{where}: the factors of '{module}' are not floats; save them as f32")
    return Update(a, b, magnitudes, settings.scale(module), bool(kind))


def _names(parts: list[str]) -> str:
    return " and ".join(f"lora_{part}" for part in parts)


def note_if_adapter(source: Source) -> Source:
    """Say how to get a whole model, if this is an adapter alone."""
    if ADAPTER_CONFIG not in source.assets:
        return source
    base = base_of(parse_json_object(source.assets[ADAPTER_CONFIG], source.path, ADAPTER_CONFIG))
    base = f"{base:.200}" if base else "its base model"
    remedy = f"for a whole model, give {base} as IN and the adapter with --adapter"
    source.notices.warn(f"{source.path} is only an adapter, not a whole model")
    source.notices.tell(f"the adapter is converted as it is; {remedy}")
    return source
