"""What adapter_config.json says, and which of its options amount to a plain merge."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from ....format.errors import FormatError
from ....models.jsonfiles import parse_json_object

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
