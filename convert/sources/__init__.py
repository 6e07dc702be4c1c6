"""The input formats: a module each, with `recognises(file, head)` and `read(file)`."""

import errno
import os
from pathlib import Path
from types import ModuleType

from ..arrays.inputs import InputFile
from ..tensors import Source
from . import container, safetensors, zipped
from .bad_input import read_head, unrecognised
from .folders import hub, huggingface
from .folders import search as folders
from .folders.names import META_SHARD, SHARD
from .folders.partial import warn_if_partial
from .gguf import ggml
from .gguf import reader as gguf
from .keys import within_key
from .limits import check_source
from .marian import reader as marian
from .numpy import npy
from .pytorch import legacy as torch_legacy
from .pytorch import meta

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


def open_source(path: str | Path, key: str | None = None) -> Source:
    """Describe a file, a folder or an hf:// name, recognised by content. No tensor is read."""
    if str(path).startswith(hub.PREFIX):
        source = _read_model(hub.download(str(path)), key, is_whole_folder=True)
    elif os.path.isdir(path):
        folder = Path(path).absolute()
        source = _read_model(folders.find_weights(folder, _format_of), key, is_whole_folder=True)
        source.path = folder
        folders.note_unused(source, folder)
    else:
        source = _read_model(Path(path), key, is_whole_folder=False)
    check_source(source)
    warn_if_partial(source)
    return source


def _read_model(path: Path, key: str | None, *, is_whole_folder: bool) -> Source:
    """Read the model that a file holds, indexes or is a shard of."""
    file = InputFile.at(path)
    if not path.is_file():
        raise OSError(errno.ESPIPE, "not a regular file; save it to disk first", str(path))
    if META_SHARD.fullmatch(path.name):
        source = meta.read(file.path, _read_file)
    elif huggingface.is_index(path, read_head(file)):
        source = huggingface.read_indexed(file, _read_file)
    elif index := huggingface.index_of(file.path):
        source = huggingface.read_indexed(InputFile.at(index), _read_file)
    elif SHARD.fullmatch(path.name):
        source = huggingface.read_numbered(file.path, _read_file)
    else:
        source = _read_file(file, key)
        has_company = is_whole_folder or huggingface.has_standard_name(path)
        return huggingface.with_assets(source, file.path) if has_company else source
    return within_key(source, key)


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
