"""`--config`: giving a checkpoint the configuration and tokenizer of another folder."""

import os
from pathlib import Path

from ....format.errors import FormatError
from ....format.wording import listed
from ...source import Source
from . import hub
from .asset_names import MODULES, asset_names, is_asset_name
from .assets import Folder, add_assets, embed
from .origin import add_model_card

_CONFIG, _PARAMS = "config.json", "params.json"
_META_WEIGHTS = "consolidated"


def apply_config(source: Source, config: str) -> None:
    """Replace the source's own config, and its tokenizer if the other has one."""
    given = _read_assets(config)
    own, source.assets = source.assets, given.assets
    # A tokenizer's files outrank one another, so those of two tokenizers are never mixed.
    has_tokenizer = any(map(is_tokenizer_file, given.assets))
    replaced = []
    for name, content in own.items():
        if name not in given.assets and not (has_tokenizer and is_tokenizer_file(name)):
            source.assets[name] = content
        elif given.assets.get(name) != content:
            replaced.append(name)
    if replaced:
        source.left_out.append(f"its own {listed(replaced)}, which --config replaces")
    source.files += (file for file in given.files if file not in source.files)
    source.lacks += given.lacks
    source.model_card = source.model_card or given.model_card


def is_tokenizer_file(name: str) -> bool:
    is_setting = name == MODULES or "config" in name.removeprefix("tokenizer_config")
    return is_asset_name(name) and not is_setting


def _read_assets(config: str) -> Source:
    path = _download(config) if config.startswith(hub.PREFIX) else Path(config).absolute()
    os.stat(path)  # a mistyped path gets the system's own message
    folder = path if path.is_dir() else path.parent
    if path.is_dir():
        path = next((p for n in (_CONFIG, _PARAMS) if (p := folder / n).exists()), folder / _CONFIG)
    if path.suffix != ".json" or not path.is_file():
        raise _no_config(config)
    given = Source(path, "configuration", [], {})
    if path.name == _PARAMS:
        add_assets(given, folder / _META_WEIGHTS)
    elif path.name == _CONFIG:
        add_assets(given, path)
    else:  # a config under a name of its own
        files = Folder(path)
        names = [name for name in asset_names(files, path.name) if name != _CONFIG]
        embed(given, [(_CONFIG, files.file(path.name)), *((n, files.file(n)) for n in names)])
    given.assets.pop("adapter_config.json", None)  # it describes that folder's weights
    add_model_card(given, path)
    return given


def _download(address: str) -> Path:
    repository = hub.Repository(address)
    name = repository.given_file or next(filter(repository.has, (_CONFIG, _PARAMS)), "")
    if not name.endswith(".json"):
        raise _no_config(address)
    repository.download_assets(_META_WEIGHTS if name == _PARAMS else name)
    return repository.fetch(name)


def _no_config(config: str) -> FormatError:
    return FormatError(
        f"{config}: --config found no {_CONFIG} here; give the folder or the hf:// name of the "
        "model that the checkpoint was trained from"
    )
