"""Opening an adapter: what its adapter_config.json says, and what each tensor does."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ....format.dtypes import F32
from ....format.errors import FormatError
from ....models.naming import plain_name
from ....models.values import parse_json_object
from ...arrays.lazy import LazyArray, Transposed
from ...arrays.views import Rows
from ...running.zip_members import hold_same_bytes
from ...source import Source
from ...sources import open_source
from ...sources.folders import hub
from ...sources.folders.huggingface import ADAPTER_WEIGHTS
from ...sources.folders.names import note_unused_files
from ...tensors import Tensor, cast
from .arrays import ExpertColumns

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
    | {"astra_config", "lora_ga_config", "target_parameters", "lora_bias"}
    | {"trainable_token_indices", "token_indices", "init_weights"}
)
# The values that other options may have. One that is listed nowhere must be off.
_PLAIN_VALUES = {
    "peft_type": ("LORA", "TRAINABLE_TOKENS"),
    "bias": ("none", "all", "lora_only"),
    # The other initialisations move part of the base's weights into the adapter.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
# Python's regular expressions have no time limit, so those that could backtrack at length are
# refused: a repeated group, or more repeats and choices than any list of modules needs.
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_MAX_REPEATS, _MAX_CHOICES = 4, 12

_PLAIN_PATTERN = re.compile(r"\^?(\w|\\?\.)+")

# A file that PEFT saved leaves out the adapter's name, but a plain state dict has "default".
_LORA_TENSOR = re.compile(
    r"(.+)\.lora_((?:embedding_)?[AB]|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?"
)
_TRAINED_TOKENS = re.compile(r"(.+)\.trainable_tokens_delta(\.default)?")
_INNER_MODULE = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")
_FROZEN_COPY = re.compile(r"\.(original_module\.|trainable_tokens_original)")  # nothing reads it
# The stacks that transformers' `experts` modules have, in the order that PEFT wraps them.
_STACKS = (("gate_up_proj", "up_proj"), ("down_proj",))
_PEFT_MODEL = "base_model.model."  # before every name; taking it off at once saves a search
_WRAPPED = ".base_layer"  # a module's name gains this for each wrapper around its own

# The axis of a weight that A spans. Only for stacks of experts has it been other than the inputs.
Span = Literal["inputs", "outputs", "first"]


class ByModule:
    """A number for each module: that of the first pattern to match it, or else the usual one.

    Some trainers list every module, so patterns that are only names are looked up, not tried.
    """

    def __init__(self, usual: float, special: dict[str, float], key: str, where: object) -> None:
        self.usual = usual
        self._values = list(special.values())
        self._names: dict[str, int] = {}
        self._patterns = []
        for place, text in enumerate(special):
            if _PLAIN_PATTERN.fullmatch(text):
                self._names.setdefault(text.replace("\\", ""), place)
            else:
                self._patterns.append((place, _module_pattern(text, key, where)))

    def __call__(self, module: str) -> float:
        if not self._values:
            return self.usual
        places = [self._names[end] for end in (f"^{module}", *_ends(module)) if end in self._names]
        places += (place for place, pattern in self._patterns if pattern.match(module))
        return self._values[min(places)] if places else self.usual


def _ends(name: str) -> list[str]:
    """Return `a.b.c`, `b.c` and `c`."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


@dataclass(frozen=True)
class LoraSettings:
    base: str | None  # the model that it was trained on
    rank: ByModule
    alpha: ByModule
    rank_stabilized: bool
    dora: bool
    lora_bias: bool
    fan_in_fan_out: bool
    modules_to_save: tuple[str, ...]
    keeps_tie: bool
    parameters: frozenset[str]  # the ends of the names of those that are adapted without a module
    stack_span: Span
    tokens: dict[str, list[int]]  # the trained rows, by the end of their module's name

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return self.alpha(module) / (rank**0.5 if self.rank_stabilized else rank)

    def saves_a_copy_of(self, module: str) -> bool:
        return module.endswith(self.modules_to_save)

    def targets(self, parameter: str) -> bool:
        return not self.parameters.isdisjoint(_ends(parameter))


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

    def numbers(key: str, default: int, pattern_key: str, least: float) -> ByModule:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and least <= value and abs(value) < _MAX_NUMBER

        usual, special = config.get(key, default), config.get(pattern_key) or {}
        if not is_valid(usual):
            raise malformed(key, "a positive number")
        if not isinstance(special, dict) or not all(map(is_valid, special.values())):
            raise malformed(pattern_key, "an object of positive numbers")
        return ByModule(usual, special, pattern_key, where)

    def names(key: str) -> list[str]:
        stated = config.get(key) or []
        if not isinstance(stated, list) or not all(isinstance(name, str) for name in stated):
            raise malformed(key, "a list of names")
        return stated

    tokens_key = "token_indices" if "token_indices" in config else "trainable_token_indices"
    tokens = config.get(tokens_key) or {}
    tokens = tokens if isinstance(tokens, dict) else {"": tokens}
    for ids in tokens.values():
        if not isinstance(ids, list) or not all(type(n) is int and n >= 0 for n in ids):
            raise malformed(tokens_key, "a list of token ids, or an object of such lists")
    return LoraSettings(
        base_of(config),
        numbers("r", _DEFAULT_RANK, "rank_pattern", 1),
        numbers("lora_alpha", _DEFAULT_ALPHA, "alpha_pattern", -math.inf),
        flag("use_rslora"),
        flag("use_dora"),
        flag("lora_bias"),
        flag("fan_in_fan_out"),
        tuple(names("modules_to_save")),
        flag("ensure_weight_tying"),
        frozenset(names("target_parameters")),
        _stack_span(config.get("peft_version")),
        tokens,
    )


def _stack_span(version: object) -> Span:
    """PEFT changed its mind in 0.19.0 and in 0.19.1. It has stated its version since 0.18."""
    numbers = [int(number) for number in re.findall(r"[0-9]{1,9}", str(version))[:3]]
    return "first" if numbers < [0, 19, 0] else "outputs" if numbers == [0, 19, 0] else "inputs"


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
class Change:
    """What an adapter does to one of the base's tensors."""

    name: str  # the tensor's, in the model as transformers holds it in memory
    expert: int | None  # one member, if that tensor is a stack


@dataclass(frozen=True)
class Replacement(Change):
    tensor: Tensor


@dataclass(frozen=True)
class TrainedRows(Change):
    rows: LazyArray  # f32, as are all the arrays below
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class BiasUpdate(Change):
    addend: LazyArray
    scale: float


@dataclass(frozen=True)
class Update(Change):
    """The low-rank update scale · b · a."""

    a: LazyArray  # (rank, inputs)
    b: LazyArray  # (outputs, rank)
    magnitudes: LazyArray | None  # DoRA's, (outputs,)
    scale: float
    span: Span

    def is_transposed(self, shape: tuple[int, ...], inputs_first: bool) -> bool:
        """Whether b · a is the transpose of the change to a matrix that is stored in this way."""
        if self.expert is not None and len(shape) == 2 and shape[0] != shape[1]:
            return self.a.shape[1] == shape[0]  # surer than the version, which tools overwrite
        return self.span == "first" or inputs_first == (self.span == "inputs")

    def factors(self, transposed: bool) -> tuple[LazyArray, LazyArray]:
        return (Transposed(self.a), Transposed(self.b)) if transposed else (self.b, self.a)


@dataclass(frozen=True)
class Adapter:
    source: Source
    settings: LoraSettings
    changes: list[Change]  # in the order that they apply

    @property
    def name(self) -> str:
        """Its address on the hub, or its folder's name without the path."""
        source = self.source
        if source.hub_name:
            return f"{source.hub_name}@{source.hub_revision}"
        return (source.path.parent if source.path.name in ADAPTER_WEIGHTS else source.path).name

    def misfit(self, name: str, ours: tuple[int, ...], theirs: tuple[int, ...]) -> FormatError:
        return FormatError(
            f"{self.source.path}: '{name}' has shape {ours} in the adapter but {theirs} in the "
            "base; give the model that it was trained on or, if the vocabulary grew, save the "
            "adapter with save_embedding_layers=True"
        )


def open_adapter(address: str, no_limits: bool = False) -> Adapter:
    source = _open_weights(address, no_limits)
    if not is_adapter(source):
        raise FormatError(
            f"{address}: not a PEFT adapter; give the folder that has {ADAPTER_CONFIG} and "
            f"{ADAPTER_WEIGHTS[0]}"
        )
    return read_adapter(source, address)


def read_adapter(source: Source, where: object) -> Adapter:
    settings = parse_settings(source.assets[ADAPTER_CONFIG], where)
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    replacements: dict[str, Tensor] = {}
    tokens: dict[str, Tensor] = {}
    for name, tensor in source.tensors.items():
        if match := _LORA_TENSOR.fullmatch(plain := plain_name(name.removeprefix(_PEFT_MODEL))):
            table, key = modules[match[1]], match[2] + (match[3] or "")
        elif match := _TRAINED_TOKENS.fullmatch(plain := _INNER_MODULE.sub("", plain)):
            table, key = tokens, match[1]
        elif not _FROZEN_COPY.search(name):
            table, key = replacements, plain
        else:
            continue
        # With a grown vocabulary, PEFT saves a module of modules_to_save twice.
        first = table.setdefault(key, tensor)
        if first is not tensor and not hold_same_bytes(first.array, tensor.array):
            raise FormatError(f"{where}: it holds '{name}' under two names; save it with PEFT")
    changes: list[Change] = [Replacement(name, None, new) for name, new in replacements.items()]
    changes += (_trained_rows(module, rows, settings, where) for module, rows in tokens.items())
    for module, parts in modules.items():
        changes += _updates(module, parts, settings, where)
    if not changes:
        raise FormatError(f"{where}: the adapter has no tensors; save it again")
    return Adapter(source, settings, changes)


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


def _trained_rows(module: str, rows: Tensor, settings: LoraSettings, where: object) -> TrainedRows:
    """PEFT's name for them says "delta", but they take the place of the base's rows."""
    listed = [ids for end, ids in settings.tokens.items() if module.endswith(end)]
    # A head that is tied to the embedding follows it, without being named.
    tokens = next(iter(listed or settings.tokens.values()), [])
    if not (tokens and rows.dtype.is_float and rows.shape[:-1] == (len(tokens),)):
        raise FormatError(
            f"{where}: '{module}' has trained rows of shape {rows.shape} in {rows.dtype}, but "
            f"{ADAPTER_CONFIG} names {len(tokens)} tokens; save the adapter again"
        )
    return TrainedRows(f"{module}.weight", None, floats(rows), tuple(tokens))


def floats(tensor: Tensor) -> LazyArray:
    return cast(tensor, F32).array


def _target(module: str, settings: LoraSettings, where: object) -> tuple[str, str]:
    """Return the name of the adapted tensor, and the name that rank and alpha go by.

    PEFT saves no parameter's name. It nests a wrapper for each that it adapts in a module.
    """
    if not settings.parameters:
        return f"{module}.weight", module
    inner = module.replace(_WRAPPED, "")
    if settings.targets(weight := f"{inner}.weight"):
        return weight, weight
    if not inner.endswith(".experts"):
        return f"{module}.weight", module
    found = (
        [name for end in ends if settings.targets(name := f"{inner}.{end}")] for ends in _STACKS
    )
    stacks, depth = [names[0] for names in found if names], module.count(_WRAPPED)
    if depth >= len(stacks):
        raise FormatError(
            f"{where}: target_parameters in {ADAPTER_CONFIG} names no stack of experts for "
            f"'{module}'; merge it with PEFT's merge_and_unload, and convert the result"
        )
    return stacks[-1 - depth], stacks[-1 - depth]


def _updates(
    module: str, parts: dict[str, Tensor], settings: LoraSettings, where: object
) -> Iterator[Change]:
    kind = "embedding_" if "embedding_A" in parts or "embedding_B" in parts else ""
    wanted = [f"{kind}A", f"{kind}B", *["magnitude_vector"] * settings.dora]
    wanted += ["B.bias"] * settings.lora_bias
    if parts.keys() != set(wanted):
        raise FormatError(
            f"{where}: '{module}' has {_names(sorted(parts))}, but {ADAPTER_CONFIG} calls for "
            f"{_names(wanted)}; save the adapter again"
        )
    a_shape, b_shape = parts[wanted[0]].model_shape, parts[wanted[1]].model_shape
    if len(a_shape) > 2:
        raise FormatError(
            f"{where}: '{module}' is a convolution; merge it with PEFT's merge_and_unload"
        )
    name, key = _target(module, settings, where)
    rank, scale = settings.rank(key), settings.scale(key)
    experts = int(a_shape[0] // rank) if a_shape and key == name else 1
    if not (len(a_shape) == len(b_shape) == 2 and 0 < a_shape[0] == b_shape[1] == rank * experts):
        raise FormatError(
            f"{where}: '{module}' has factors of shapes {a_shape} and {b_shape}, but "
            f"{ADAPTER_CONFIG} gives it rank {rank}; save the adapter again, from all ranks"
        )
    for part in wanted[2:]:
        if parts[part].shape != b_shape[:1]:
            raise FormatError(
                f"{where}: '{module}' has {b_shape[0]} outputs but a lora_{part} of shape "
                f"{parts[part].shape}; save the adapter again"
            )
    if any(part.dtype.is_plain and not part.dtype.is_float for part in parts.values()):
        raise FormatError(f"{where}: the factors of '{module}' are not floats; save them as f32")

    arrays = {part: floats(tensor) for part, tensor in parts.items()}
    a, b, magnitudes = arrays[wanted[0]], arrays[wanted[1]], arrays.get("magnitude_vector")
    whole = Update(name, None, a, b, magnitudes, scale, "first" if kind else "inputs")
    if experts == 1 and name.endswith(".weight"):
        yield whole
    else:
        for expert in range(experts):
            rows = range(expert * int(rank), (expert + 1) * int(rank))
            own_a, own_b = Rows(a, rows, 0), ExpertColumns(b, expert, experts)
            yield replace(whole, expert=expert, a=own_a, b=own_b, span=settings.stack_span)
    if settings.lora_bias:
        yield BiasUpdate(f"{module}.bias", None, arrays["B.bias"], scale)


def _names(parts: list[str]) -> str:
    return " and ".join(f"lora_{part}" for part in parts)


def is_adapter(source: Source) -> bool:
    return ADAPTER_CONFIG in source.assets


def note_adapter_alone(source: Source) -> Source:
    """Say how to get a whole model."""
    base = base_of(parse_json_object(source.assets[ADAPTER_CONFIG], source.path, ADAPTER_CONFIG))
    base = f"{base:.200}" if base else "its base model"
    remedy = f"for a whole model, give {base} as IN and the adapter with --adapter"
    source.notices.warn(f"{source.path} is only an adapter, not a whole model")
    source.notices.tell(f"the adapter is converted as it is; {remedy}")
    return source
