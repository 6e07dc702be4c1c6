"""Opening an adapter, and sorting its tensors by what they do."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ....format.errors import FormatError
from ....models.jsonfiles import parse_json_object
from ....models.naming import plain_name
from ...source import Source
from ...sources import open_source
from ...sources.folders import hub
from ...sources.folders.huggingface import ADAPTER_WEIGHTS
from ...sources.folders.left_out import note_unused_files
from ...tensors import Tensor
from ..peeking import hold_same_bytes
from .settings import ADAPTER_CONFIG, LoraSettings, base_of, parse_settings

# A file that PEFT saved leaves out the adapter's name, but a plain state dict has "default".
_LORA_TENSOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>(embedding_)?[AB]|magnitude_vector)(\.default)?(\.weight)?"
)
_INNER_MODULE = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
_FROZEN_COPY = ".original_module."  # of a module in modules_to_save; nothing reads it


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
