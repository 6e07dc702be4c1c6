"""Reading Hugging Face's layout: one file of weights or indexed shards, beside their assets."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ....format.errors import FETCH_AGAIN, FormatError, listed
from ....format.inputs import InputFile
from ....models.values import UnsupportedModelError, parse_json_object
from ...source import Source
from .. import container
from ..bad_input import HEAD_BYTES, check_not_stand_in, read_head
from ..gguf import is_imatrix
from ..keys import EVERYTHING
from ..limits import MAX_HEADER_BYTES, check_json_size, read_whole
from .assets import Folder, add_assets, check_inside, drop_asset
from .names import (
    INDEX,
    MISTRAL_WEIGHTS,
    SHARD,
    STANDARD_WEIGHTS,
    WEIGHTS_SUFFIXES,
    choose_weights,
    sibling_shards,
)

ReadFile = Callable[[InputFile, str | None], Source]
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in PEFT's order
_ADAPTER_CONFIG, _ROTATIONS = "adapter_config.json", "hadamard_packing.json"
_LISTS_WEIGHTS = re.compile(rb'"weight_map"\s*:')

_SEARCHED_BELOW = ("*/*", "snapshots/*/*")  # training runs and pipelines; a download cache


def is_index(path: Path, head: bytes) -> bool:
    is_text = head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and b"\0" not in head
    return bool(INDEX.fullmatch(path.name) or (is_text and _LISTS_WEIGHTS.search(head)))


def index_of(shard: Path) -> Path | None:
    """Find the index beside `shard` that lists it."""
    for index in sorted(shard.parent.glob("*.index*.json")):
        if not INDEX.fullmatch(index.name):
            continue
        try:
            if index.is_file() and shard.name in read_index(InputFile.at(index))[0].values():
                return index
        except FormatError:
            if SHARD.fullmatch(shard.name):  # any other file has nothing to do with it
                raise
    return None


def read_index(file: InputFile) -> tuple[dict[str, str], Any]:
    """Return each tensor's shard, and the total size that the index states."""
    content = read_whole(file, MAX_HEADER_BYTES)
    check_not_stand_in(file, content[:HEAD_BYTES])
    check_json_size(content, file.path)
    index = parse_json_object(content, file.path, "the shard index")
    shards, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise file.error(f"it has no weight_map from tensors to files; {FETCH_AGAIN}")
    for name in set(shards.values()):
        check_inside(name, file.path)
    return shards, metadata.get("total_size") if isinstance(metadata, dict) else None


def read_indexed(index: InputFile, read_file: ReadFile) -> Source:
    shard_of, total_size = read_index(index)
    expected = defaultdict(list)
    for name, shard in shard_of.items():
        expected[shard].append(name)
    parts = _read_shards(index.path, sorted(expected), read_file)
    source = _joined(index.path, parts)
    source.files.append(index)
    unlisted = []
    for shard, part in parts.items():
        if missing := [name for name in expected[shard] if name not in part.tensors]:
            raise part.files[0].error(
                f"this shard does not match {index.path.name}: it lacks {listed(missing)}; "
                "download the whole model again, from one revision"
            )
        for name, tensor in part.tensors.items():
            if name not in shard_of:
                unlisted.append(name)
            if shard_of.setdefault(name, shard) == shard:
                source.tensors[name] = tensor
            else:
                source.left_out.append(f"a second {name} in {shard}")
    if unlisted:
        source.notices.warn(f"{index.path} does not list {listed(unlisted)}, kept all the same")
    _compare_size(source, total_size)
    return with_assets(source, index.path)


def _compare_size(source: Source, stated: Any) -> None:
    """Only warn: writers disagree on whether ties and headers count, and some never update it."""
    if type(stated) is not int or not stated:
        return
    size = sum(tensor.nbytes for tensor in source.tensors.values())
    if stated != size:
        least = sum(tensor.nbytes for tensor in set(source.tensors.values()))
        if not least <= stated <= max(size, sum(file.size for file in source.files)):
            source.notices.warn(
                f"{source.path} states {stated} bytes of tensors but the shards hold {size}; "
                "they may come from different revisions"
            )


def read_numbered(shard: Path, read_file: ReadFile) -> Source:
    """Read shards that have no index, going by the count in their names."""
    parts = _read_shards(shard, sibling_shards(shard.name), read_file)
    source = _joined(shard, parts)
    for part in parts.values():
        if repeated := sorted(part.tensors.keys() & source.tensors.keys()):
            raise part.files[0].error(
                f"another shard also holds {listed(repeated)}, and no index says which counts"
            )
        source.tensors |= part.tensors
    return with_assets(source, shard)


def _read_shards(anchor: Path, names: list[str], read_file: ReadFile) -> dict[str, Source]:
    folder = Folder(anchor)
    if missing := [name for name in names if not os.path.isfile(folder.path / name)]:
        raise FormatError(
            f"{anchor}: {len(missing)} of {len(names)} shards missing: {listed(missing)}; "
            f"download them into {folder.path}"
        )
    files = {name: folder.file(name) for name in names}
    # Many spellings of one file's name would each cost a parse, and count towards the limits.
    if len({os.path.realpath(file.path) for file in files.values()}) < len(files):
        raise FormatError(f"{anchor}: two of its shards are the same file; {FETCH_AGAIN}")
    return {name: read_file(file, EVERYTHING) for name, file in files.items()}


def _joined(path: Path, parts: dict[str, Source]) -> Source:
    """Gather all but the tensors."""
    formats = ", ".join(sorted({part.format for part in parts.values()}))
    source = Source(path, f"{formats} in {len(parts)} shards", [], {})
    for part in parts.values():
        source.files += part.files
        source.metadata |= part.metadata
        source.left_out += part.left_out
        source.notices.warn(*part.notices.warnings)
        source.lacks += part.lacks

    def verify() -> None:
        for part in parts.values():
            part.verify()

    source.verify = verify
    return source


def has_standard_name(path: Path) -> bool:
    return bool(STANDARD_WEIGHTS.fullmatch(path.name) or MISTRAL_WEIGHTS.fullmatch(path.name))


def with_assets(source: Source, weights: Path) -> Source:
    """Embed what lies beside the weights, unless they carry their own."""
    if not source.assets:
        add_assets(source, weights)
    if _is_whole(source, weights) and _ADAPTER_CONFIG in source.assets:
        # With that file, transformers would look for the adapter.
        drop_asset(source, weights.with_name(_ADAPTER_CONFIG))
    if any(weights.with_name(name).exists() for name in ADAPTER_WEIGHTS):
        note_adapter(source, weights)
    if _ROTATIONS in source.assets:
        raise UnsupportedModelError(
            f"{weights.with_name(_ROTATIONS)}: the model's matrices are rotated, and give other "
            "results in any engine that does not rotate their inputs; start from its plain release"
        )
    return source


def note_adapter(source: Source, weights: Path) -> None:
    if _is_whole(source, weights) and weights.with_name(_ADAPTER_CONFIG).exists():
        source.adapter_beside = weights.parent


def _is_whole(source: Source, weights: Path) -> bool:
    return "config.json" in source.assets and not weights.name.startswith("adapter_model.")


def find_weights(folder: Path, format_of: Callable[[InputFile], ModuleType | None]) -> Path | None:
    names = sorted(name for name in os.listdir(folder) if not (folder / name).is_dir())

    def found_format(name: str) -> ModuleType | None:
        return format_of(InputFile.at(folder / name)) if (folder / name).is_file() else None

    names = [n for n in names if not (n.endswith(".gguf") and _is_imatrix(folder / n))]

    name = (
        # One of our own files is more likely an earlier conversion's output than the model.
        choose_weights(folder, names, lambda name: found_format(name) not in (None, container))
        or choose_weights(folder, names, lambda name: found_format(name) is container)
        # Opening what is only named like a model says what is wrong with it.
        or choose_weights(folder, names, lambda name: name.endswith(WEIGHTS_SUFFIXES))
    )
    return Folder(folder / name).file(name).path if name else None


def no_weights(folder: Path) -> FormatError:
    below = {
        path.parent.relative_to(folder).as_posix()
        for pattern in _SEARCHED_BELOW
        for path in folder.glob(pattern)
        if path.name.endswith((*WEIGHTS_SUFFIXES, ".distcp"))
    }
    remedy = f"give one of its folders: {listed(sorted(below))}" if below else "download them first"
    return FormatError(f"{folder}: this folder holds no model weights; {remedy}")


def _is_imatrix(path: Path) -> bool:
    return path.is_file() and is_imatrix(read_head(InputFile.at(path)))
