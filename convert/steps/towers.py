"""Taking a multimodal model's tower apart from its language model, and joining the two again."""

import json
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...format.dtypes import F32, Array
from ...format.errors import A_FEW, FormatError, listed, with_count
from ...format.pieces import Box
from ...models.binding import has_gguf_names
from ...models.config import CONFIG, family_of, spec_for_shapes
from ...models.gguf_metadata import ARCHITECTURE_KEY
from ...models.moves import Move
from ...models.naming import base_name
from ...models.roles import Role, Slot
from ...models.tokenizers import gguf_keys
from ...models.towers import MULTIMODAL, Tower, module_of, tower_of_checkpoint, tower_of_gguf
from ...models.towers.encoders import Link, Softplus
from ..arrays.lazy import Concatenated, Derived
from ..arrays.reader import Reader
from ..arrays.views import Member, Reshaped, Rows
from ..source import Source
from ..sources import gguf, open_source
from ..sources.folders.names import is_tower_file, tower_file_for, tower_file_name
from ..tensors import Tensor, cast
from .editing import json_asset, with_json_asset
from .ngram_tables import scattered
from .translating import from_gguf, moved

_SECTIONS = ("vision_config", "audio_config")
_TEXT_MODULES = ("mtp",)  # besides those that every model of a family has


def tower_of(source: Source) -> Tower | None:
    """Return the tower of a checkpoint that has one. Raise FormatError if GGUF cannot hold it."""
    config = json_asset(source, CONFIG)
    if not (shapes := {name: source.shapes[name] for name in _tower_names(source, config)}):
        return None
    model_type = str(config.get("model_type"))
    if not (model := MULTIMODAL.get(model_type)):
        raise FormatError(
            f"GGUF files are written for the towers of {', '.join(MULTIMODAL)}, and not for that "
            f"of {model_type:.80}"
        )
    if not family_of(config):
        text = config["text_config"].get("model_type")
        raise FormatError(f"a {model_type}'s tower is not known to go with a {text!s:.80}")
    parts = {part for encoder in model.encoders for part in encoder.parts}
    if others := sorted({module_of(name) for name in shapes} - parts):
        raise FormatError(f"its {listed(others, A_FEW)} is no known part of a {model_type}'s tower")
    return tower_of_checkpoint(model, source.assets, shapes, spec_for_shapes(config).width)


def _tower_names(source: Source, config: dict[str, Any]) -> list[str]:
    """List the tensors that are not the language model's, if the config speaks of a tower."""
    if has_gguf_names(source.tensors, source.metadata) or not any(map(config.get, _SECTIONS)):
        return []
    text = config.get("text_config")
    family = family_of(config) or (family_of(text) if isinstance(text, dict) else None)
    if not family:
        return []
    modules = {*map(module_of, family.names.values()), *_TEXT_MODULES}
    return [name for name in source.tensors if module_of(name) not in modules]


def without_tower(source: Source) -> Source:
    config = json_asset(source, CONFIG)
    names = set(_tower_names(source, config))
    text = replace(source, tensors={n: t for n, t in source.tensors.items() if n not in names})
    if family_of(config) or not names:
        return text
    tie = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    alone = {key: value for key, value in config["text_config"].items() if key != "architectures"}
    return with_json_asset(text, CONFIG, tie | alone)


def without_unknown_tower(source: Source) -> Source:
    """Leave out a tower that GGUF cannot hold, which makes the rest only a piece of a model."""
    try:
        tower_of(source)
    except FormatError as error:
        text = without_tower(source)
        counts = Counter(module_of(name) for name in source.tensors if name not in text.tensors)
        if not counts:
            raise
        return replace(
            text,
            lacks=[*source.lacks, f"{source.path}: {error}, so only its language model converts"],
            left_out=source.left_out + [with_count(*part) for part in counts.items()],
        )
    return source


def stored_tensors(tower: Tower, source: Source) -> dict[str, Tensor]:
    """Return the tower's tensors as GGUF has them."""
    tensors = {}
    for link in tower.links:
        whole = _as_link_has_it(source.tensors[link.name], link)
        for place, name in enumerate(link.stored):
            array = whole.array if link.shape else Reshaped(whole.array, (1,))
            if link.stored[1:]:
                size = link.shape[link.axis] // len(link.stored)
                array = Rows(array, range(place * size, (place + 1) * size), link.axis)
            tensors[name] = _after(replace(whole, array=array), link.moves)
    return tensors


def _original_tensor(link: Link, projector: Source) -> Tensor:
    undoing = [move.inverse() for move in reversed(link.moves)]
    parts = [_after(_as_link_has_it(projector.tensors[n], link), undoing) for n in link.stored]
    if len({part.dtype for part in parts}) > 1:
        parts = [cast(part, F32) for part in parts]
    arrays = tuple(part.array for part in parts)
    array = Concatenated(arrays, link.axis) if arrays[1:] else arrays[0]
    return replace(parts[0], array=array if link.shape else Member(array, 0))


def _as_link_has_it(tensor: Tensor, link: Link) -> Tensor:
    if tensor.dtype.is_plain and not tensor.dtype.is_float:
        raise FormatError(f"'{link.name}' is {tensor.dtype}; start from the model in floats")
    is_foreign = tensor.transposed or tensor.dtype.has_multiplier
    return tensor if link.is_matrix and not is_foreign else cast(tensor, F32)


def _after(tensor: Tensor, moves: Sequence[Move | Softplus]) -> Tensor:
    for move in moves:
        if isinstance(move, Softplus):
            tensor = Tensor(F32, _Softplus(tensor.array, move))
        else:
            tensor = moved(tensor, move)
    return tensor


@dataclass(frozen=True)
class _Softplus(Derived):
    move: Softplus

    def read_into(self, box: Box, out: Array, reader: Reader) -> None:
        out[...] = self.move.apply(self.inner.read(box, reader))


def tower_file(source: Source) -> Path | None:
    """Return the mmproj file that goes with a model that was read from GGUF."""
    if source.format != gguf.FORMAT or not has_gguf_names(source.tensors, source.metadata):
        return None
    path = source.files[0].path
    if source.path.is_dir():
        name = tower_file_for(path.name, os.listdir(path.parent))
    else:
        name = tower_file_name(path.name)
    return path.with_name(name) if name and os.path.isfile(path.with_name(name)) else None


def with_files_of(source: Source, projector: Source) -> Source:
    source.notices.warn(*projector.notices.warnings)
    return replace(source, files=source.files + projector.files)


def with_tower(source: Source, target: str, adapted: Collection[str]) -> Source:
    """Join a model from GGUF to the tower in the file beside it, under Hugging Face's names.

    From GGUF to GGUF the two files are copied instead, unless an adapter changes the tower.
    `adapted` has the names of the tensors that adapters change.
    """
    if not (path := tower_file(source)):
        if target == "hf" and source.format == gguf.FORMAT:
            _tell_of_other_towers(source)
        return source
    parts = {part for model in MULTIMODAL.values() for e in model.encoders for part in e.parts}
    if target == "gguf" and parts.isdisjoint(map(module_of, adapted)):
        return source
    left_out = f"the tower in {path.name}"
    if target not in ("hf", "gguf", "llama-convert"):
        return replace(source, left_out=[*source.left_out, left_out])
    try:
        return _joined(source, open_source(path))
    except FormatError as error:
        problem = f"{path}: {str(error).removeprefix(f'{path}: ')}"
    if target == "hf":  # whoever asks for a folder wants the model that transformers had
        source = replace(source, lacks=[*source.lacks, problem])
    elif target != "gguf":
        source.notices.tell(problem)
    return source if target == "gguf" else replace(source, left_out=[*source.left_out, left_out])


def _tell_of_other_towers(source: Source) -> None:
    path = source.files[0].path
    if others := sorted(filter(is_tower_file, os.listdir(path.parent))):
        source.notices.tell(
            f"if {listed(others, A_FEW)} holds this model's tower, name it "
            f"{tower_file_name(path.name)} to have it in the folder"
        )


def _joined(source: Source, projector: Source) -> Source:
    spec, metadata = source.binding.spec, source.metadata
    tokens = metadata.get(f"{gguf_keys.PREFIX}tokens", [])
    architecture = metadata[ARCHITECTURE_KEY]
    tower = tower_of_gguf(projector.metadata, projector.shapes, architecture, spec.width, tokens)
    text = from_gguf(with_files_of(source, projector), has_tower=True)

    _, prefix, head_prefix = tower.model.prefixes
    names = {name: prefix + base_name(name) for name in text.tensors}
    names |= {name: name for name in text.tensors if module_of(name) in _TEXT_MODULES}
    if head := text.binding.names.get(Slot(Role.HEAD)):
        names[head] = head_prefix + head
    tensors = {new: text.tensors[old] for old, new in names.items()}
    tensors |= {link.name: _original_tensor(link, projector) for link in tower.links}
    origins = {new: text.origins[old] for old, new in names.items()}
    origins |= {link.name: list(link.stored) for link in tower.links}

    files = dict(tower.files)
    config = json_asset(text, CONFIG)
    if any(map(config.get, _SECTIONS)):  # --config gave it
        del files[CONFIG]
    else:
        inner = config.get("text_config", config)
        inner = {key: value for key, value in inner.items() if key != "architectures"}
        if tower.model.model_type == "mistral3" and inner["model_type"] == "llama":
            inner |= {"model_type": "mistral", "sliding_window": None}  # GGUF calls both llama
        tie = {"tie_word_embeddings": spec.tied_head}
        files[CONFIG] = {**files[CONFIG], **tie, "text_config": inner}
    written = {name: json.dumps(content, indent=2).encode() for name, content in files.items()}
    given = {name: text.assets[name] for name in files.keys() - {CONFIG} if name in source.assets}
    source.notices.tell(f"took the tower from {projector.path.name}")
    assets = text.assets | written | given
    return scattered(replace(text, tensors=tensors, assets=assets, origins=origins, bound=None))
