"""Downloading only what a conversion needs from a model on the Hugging Face hub."""

import json
import os
import posixpath
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ....format.errors import FormatError, counted, listed, printable
from ....format.inputs import InputFile
from ....format.lazy import needs_extra
from ...source import Source
from ..limits import MAX_ASSET_BYTES, read_whole
from .assets import (
    MODEL_CARD,
    MODULES,
    Folder,
    add_assets,
    add_model_card,
    asset_names,
    check_inside,
    embed,
    is_asset_name,
)
from .huggingface import has_standard_name, read_index
from .names import (
    INDEX,
    META_SHARD,
    SHARD,
    WEIGHTS_SUFFIXES,
    choose_weights,
    sibling_shards,
    tower_file_name,
)

PREFIX = "hf:/"  # pathlib drops the second slash
_LISTINGS = "llama-convert-listings"  # in a repository's cache: each commit's file names, as JSON
_GRAMMAR = "hf://org/name[@revision][/path]"
# huggingface_hub's own parser is newer than the oldest release that is supported, and refuses
# names without an owner, such as gpt2.
_ADDRESS = re.compile(
    r"hf://?((?P<type>model|dataset|space|kernel|bucket)s/(?=[^/]+/[^/]))?"
    r"(?P<repo>[\w.-]+(/[\w.-]+)?)"
    r"(/?@(?P<revision>refs/(pr/\d+|convert/[\w.-]+)|[^/\s]+))?"
    r"(/(?P<path>.*))?"
)

_CONFIG, _PARAMS = "config.json", "params.json"
_META_WEIGHTS = "consolidated"


class Address(NamedTuple):
    repo: str
    revision: str | None
    path: str  # of a file or a folder in the repository


def parse_address(text: str) -> Address:
    parsed = _ADDRESS.fullmatch(text)
    if not parsed:
        raise FormatError(f"{text}: not a model's address; write {_GRAMMAR}")
    if parsed["type"] not in (None, "model"):
        raise FormatError(f"{text}: a {parsed['type']}, not a model; download its files first")
    revision = parsed["revision"] and unquote(parsed["revision"])
    return Address(parsed["repo"], revision, (parsed["path"] or "").rstrip("/"))


class Repository:
    """The folder of a repository that an address leads to. Its files are fetched when read."""

    def __init__(self, address: str) -> None:
        self._address = address
        self.name, self.revision, path = parse_address(address)
        with needs_extra("hub"):
            import huggingface_hub.constants
        self._hub = huggingface_hub
        folder = "--".join(["models", *self.name.split("/")])
        self._cache = Path(huggingface_hub.constants.HF_HUB_CACHE, folder)
        with _explained(address):
            names, path = self._list_files(path)
        self._listing: list[str] | None = names  # until it is kept with its commit
        self.given_file = posixpath.basename(path) if path in names else None
        self._prefix = posixpath.join(posixpath.dirname(path) if self.given_file else path, "")
        self.files = {n.removeprefix(self._prefix) for n in names if n.startswith(self._prefix)}
        if path and not self.files:
            raise FormatError(
                f"{address}: it has no file or folder '{path}', only {listed(sorted(names))}; "
                f"write {_GRAMMAR}"
            )

    def _list_files(self, path: str) -> tuple[list[str], str]:
        try:
            return self._hub.list_repo_files(self.name, revision=self.revision), path
        except Exception:  # its errors share no base, and vary with its HTTP client
            if cached := self._cached_listing(path):
                return cached, path
            if not (self.revision and path):
                raise
        # What looks like a path may be the rest of a branch's name, as in @feature/x.
        self.revision = f"{self.revision}/{path}"
        return self._list_files("")

    def _cached_listing(self, path: str) -> list[str]:
        """Return the names from an earlier listing. The files that are cached may be only some."""
        commit = self._cached_commit()
        with suppress(OSError, ValueError):
            return list(json.loads((self._cache / _LISTINGS / commit).read_bytes()))
        with suppress(Exception):  # newer releases of huggingface_hub keep listings of their own
            return [f.path for f in self._hub.get_cached_repo_tree(self.name, revision=commit)]
        cached = self._cached_files()
        return cached if path in cached and not _takes_assets(posixpath.basename(path)) else []

    def _keep_listing(self, commit: str) -> None:
        content = json.dumps(self._listing).encode()
        with suppress(OSError):  # the cache may be read-only
            (self._cache / _LISTINGS).mkdir(exist_ok=True)
            (self._cache / _LISTINGS / commit).write_bytes(content)

    def _cached_commit(self) -> str:
        commit = self.revision or "main"
        check_inside(commit, self._address)
        with suppress(OSError):
            commit = (self._cache / "refs" / commit).read_text().strip()
        return commit

    def _cached_files(self) -> list[str]:
        snapshot = self._cache / "snapshots" / self._cached_commit()
        return Folder(snapshot / MODEL_CARD).names_under(".")

    def names(self) -> list[str]:
        return sorted(name for name in self.files if "/" not in name)

    def names_under(self, folder: str) -> list[str]:
        return sorted(name for name in self.files if name.startswith(f"{folder}/"))

    def has(self, name: str) -> bool:
        return name in self.files

    def read(self, name: str) -> bytes:
        return read_whole(InputFile.at(self.fetch(name)), MAX_ASSET_BYTES)

    def fetch(self, name: str) -> Path:
        name = self._prefix + name
        check_inside(name, self._address)
        with _explained(self._address):
            path = Path(self._hub.hf_hub_download(self.name, name, revision=self.revision))
        # The rest comes from the same commit, even if the branch moves meanwhile.
        self.revision = path.parents[name.count("/")].name
        if self._listing:
            self._keep_listing(self.revision)
            self._listing = None
        return path

    def download_model(self, *, announce: bool) -> Path:
        """Return the weights' main file in huggingface_hub's cache, with the rest beside it."""
        main = self._main_file()
        if INDEX.fullmatch(main):
            shards = sorted(set(read_index(InputFile.at(self.fetch(main)))[0].values()))
        elif META_SHARD.fullmatch(main):
            shards = list(filter(META_SHARD.fullmatch, self.names()))
        else:
            shards = sibling_shards(main)
        if missing := sorted(set(shards) - self.files):
            raise FormatError(
                f"{self._address}: the shard {missing[0]} is missing; try another revision"
            )
        if announce:
            self._announce(shards)
        paths = {name: self.fetch(name) for name in dict.fromkeys([main, *shards])}
        if self.has(tower := tower_file_name(main)):
            self.fetch(tower)
        if self.takes_assets:
            self.download_assets(main)
        return paths[main]

    @property
    def takes_assets(self) -> bool:
        return _takes_assets(self.given_file)

    def download_assets(self, weights_name: str) -> dict[str, Path]:
        paths = {name: self.fetch(name) for name in asset_names(self, weights_name)}
        if self.has(MODEL_CARD):
            with suppress(OSError):  # a model is whole without it
                self.fetch(MODEL_CARD)
        return paths

    def _main_file(self) -> str:
        if self.given_file and not SHARD.fullmatch(self.given_file):
            return self.given_file
        if self.given_file:  # an index that lists it stands for the whole model
            for index in filter(INDEX.fullmatch, self.names()):
                if self.given_file in read_index(InputFile.at(self.fetch(index)))[0].values():
                    return index
            return self.given_file
        main = choose_weights(self._address, self.names(), lambda n: n.endswith(WEIGHTS_SUFFIXES))
        if not main:
            below = {posixpath.dirname(n) for n in self.files if n.endswith(WEIGHTS_SUFFIXES)}
            folders = listed(sorted(below - {""}))
            remedy = f"; add one of its folders to the address: {folders}" if folders else ""
            raise FormatError(
                f"{self._address}: it has no weights of a supported kind at its top level{remedy}"
            )
        return main

    def _announce(self, names: list[str]) -> None:
        cached = self._cached_files()
        wanted = [path for name in names if (path := self._prefix + name) not in cached]
        if not wanted:
            return
        size = ""
        with suppress(Exception):  # the download explains any trouble with the hub
            found = self._hub.get_paths_info(self.name, wanted, revision=self.revision)
            size = f", {sum(getattr(file, 'size', 0) for file in found) / 1e6:,.0f} MB"
        warnings.warn(
            printable(
                f"{self._address}: describing it needs its weights, so they are being downloaded "
                f"into the hub's cache ({counted(len(wanted), 'file')}{size})"
            ),
            stacklevel=2,
        )


def _takes_assets(name: str | None) -> bool:
    """As on disk, one file of no standard name is read alone."""
    is_part = any(pattern.fullmatch(name or "") for pattern in (INDEX, SHARD, META_SHARD))
    return not name or is_part or has_standard_name(Path(name))


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no base, and vary with its HTTP client
        if isinstance(error, FormatError) or (isinstance(error, OSError) and error.errno):
            raise
        cause = " ".join(str(error).split())
        raise OSError(
            printable(
                f"{address}: cannot download it ({cause:.300}); check the name, the revision and "
                "the connection, and run `hf auth login` for a gated or private model"
            )
        ) from error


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
    path = _download(config) if config.startswith(PREFIX) else Path(config).absolute()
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
    repository = Repository(address)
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
