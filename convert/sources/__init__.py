"""The input formats: a module each, with `recognises(file, head)` and `read(file)`."""

import errno
import os
from pathlib import Path
from types import ModuleType

from ...format.inputs import InputFile, limits_lifted
from ..source import Source
from . import container, ggml, gguf, marian, npy, safetensors, zipped
from .bad_input import read_head, unrecognised
from .folders import hub, huggingface
from .folders import huggingface as folders
from .folders.assets import add_hub_origin, add_model_card
from .folders.hub import apply_config
from .folders.names import (
    META_SHARD,
    SHARD,
    has_preferred_weights,
    note_unused_config,
    note_unused_files,
)
from .keys import within_key
from .limits import check_source
from .pytorch import dcp, deepspeed, meta
from .pytorch import legacy as torch_legacy

# Those with a magic number come first.
_FORMATS = (
    container,
    gguf,
    ggml,
    zipped,
    torch_legacy,
    npy,
    safetensors,
    marian,
)
_NESTED = (zipped, torch_legacy)  # their `read` also takes the key


def open_source(
    path: str | Path,
    key: str | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    no_limits: bool = False,
    announce_download: bool = False,
) -> Source:
    """Describe a file, a folder or an hf:// name, recognised by content. No tensor is read.

    `config` is a folder or an hf:// name whose configuration and tokenizer the model takes.
    With `announce_download`, a warning comes before any weights are fetched from the hub.
    """
    with limits_lifted(no_limits):
        if str(path).startswith(hub.PREFIX):
            source = _read_repository(hub.Repository(str(path)), key, announce_download)
        elif os.path.isdir(path):
            source = _read_folder(Path(path).absolute(), key)
        elif dcp.is_part(Path(path).name) and os.path.isfile(path):
            part = Path(path).absolute()
            source = _with_companions(dcp.read(part.parent, key), part)
        else:
            source = _read_model(Path(path), key, takes_assets=False)
        if config is not None:
            apply_config(source, os.fspath(config))
        elif not source.hub_name:
            note_unused_config(source)
        check_source(source)
    return source


def _read_repository(repository: hub.Repository, key: str | None, announce: bool) -> Source:
    weights = repository.download_model(announce=announce)
    source = _read_model(weights, key, takes_assets=repository.takes_assets)
    source.hub_name, source.hub_revision = repository.name, repository.revision
    if any(map(huggingface.ADAPTER_WEIGHTS.__contains__, repository.files)):
        huggingface.note_adapter(source, weights)
    if not repository.given_file:
        note_unused_files(source, weights.parent, repository.files)
    return source


def _read_folder(folder: Path, key: str | None) -> Source:
    source = _read_weights_in(folder, key)
    if not source and (folder / deepspeed.LATEST).is_file():
        saved = _read_weights_in(deepspeed.latest_save(folder), key)
        source = saved and _with_companions(saved, folder / deepspeed.LATEST)
    if not source:
        raise folders.no_weights(folder)
    source.path = folder
    note_unused_files(source, folder)
    return source


def _read_weights_in(folder: Path, key: str | None) -> Source | None:
    names = os.listdir(folder)
    if not has_preferred_weights(names):  # a trainer may have gathered the model already
        if any(map(deepspeed.is_part, names)):
            return _with_companions(
                within_key(deepspeed.read(folder), key), folder / deepspeed.LATEST
            )
        if dcp.holds_checkpoint(folder, names):
            return _with_companions(dcp.read(folder, key), folder / dcp.METADATA)
    weights = folders.find_weights(folder, _format_of)
    return _read_model(weights, key, takes_assets=True) if weights else None


def _with_companions(source: Source, weights: Path) -> Source:
    """Add the assets, the model card and the hub's name that go with the file `weights`."""
    huggingface.with_assets(source, weights)
    add_model_card(source, weights)
    add_hub_origin(source, weights.parent)
    return source


def _read_model(path: Path, key: str | None, *, takes_assets: bool) -> Source:
    """Read the model that a file holds, indexes or is a shard of, and what belongs with it."""
    file = InputFile.at(path)
    if not path.is_file():
        raise OSError(errno.ESPIPE, "not a regular file; save it to disk first", str(path))
    if source := _read_shards(file):
        source, takes_assets = within_key(source, key), True
    else:
        source = _read_file(file, key)
        takes_assets = takes_assets or huggingface.has_standard_name(path)
        if takes_assets:
            huggingface.with_assets(source, file.path)
    if takes_assets:
        add_model_card(source, file.path)
    add_hub_origin(source, file.path.parent)
    return source


def _read_shards(file: InputFile) -> Source | None:
    if META_SHARD.fullmatch(file.path.name):
        return meta.read(file.path, _read_file)
    if huggingface.is_index(file.path, read_head(file)):
        return huggingface.read_indexed(file, _read_file)
    if index := huggingface.index_of(file.path):
        return huggingface.read_indexed(InputFile.at(index), _read_file)
    if SHARD.fullmatch(file.path.name):
        return huggingface.read_numbered(file.path, _read_file)
    return None


def _format_of(file: InputFile) -> ModuleType | None:
    head = read_head(file)
    return next((module for module in _FORMATS if head and module.recognises(file, head)), None)


def _read_file(file: InputFile, key: str | None) -> Source:
    module = _format_of(file)
    if not module:
        raise unrecognised(file, read_head(file))
    if module not in _NESTED:
        return within_key(module.read(file), key)
    source: Source = module.read(file, key)
    return source
