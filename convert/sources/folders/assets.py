"""Embedding the files that make a model whole: configuration, tokenizer, templates, code."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from ....format.errors import FETCH_AGAIN, FormatError
from ....format.filenames import stays_inside
from ....format.inputs import InputFile
from ....models.jsonfiles import as_plain_utf8, parse_json_object
from ...source import Source
from ..bad_input import HEAD_BYTES, check_not_stand_in
from ..limits import MAX_ASSET_BYTES, check_json_size, read_whole
from .asset_names import MODULES, TEMPLATES_FOLDER, asset_names, is_asset_name, module_folders

__all__ = ["TEMPLATES_FOLDER", "Folder", "add_assets", "check_inside", "embed", "is_asset_name"]

_UNICODE_TEXT = (".json", ".jinja", "merges.txt", "vocab.txt")
_PARSED_BYTES = 1 << 20  # a large tokenizer.json would take ten times its size in memory
_MODULES_WITHOUT_FILES = ("Normalize",)  # git keeps no empty folder for them


class Folder:
    """A model's folder, out of which no name in it may lead.

    Links may lead into a download cache's blobs, or to where `anchor`, the model's main file,
    really lies: that is a folder of links that its user made.
    """

    def __init__(self, anchor: Path) -> None:
        self.path = anchor.parent
        self._homes = (Path(os.path.realpath(self.path)), Path(os.path.realpath(anchor)).parent)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def names_under(self, folder: str) -> list[str]:
        check_inside(folder, self.path)
        return sorted(
            Path(parent, name).relative_to(self.path).as_posix()
            for parent, _, names in os.walk(self.path / folder)
            for name in names
        )

    def has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)

    def read(self, name: str) -> bytes:
        return read_whole(self.file(name), MAX_ASSET_BYTES)

    def file(self, name: str) -> InputFile:
        check_inside(name, self.path)
        path = self.path / name
        if not self.has(name):
            raise FormatError(f"{path}: this part of the model is missing; {FETCH_AGAIN}")
        real = Path(os.path.realpath(path))
        in_cache = "blobs" in real.parts[-3:-1] or "/.git/annex/objects/" in real.as_posix()
        if not in_cache and not any(real.is_relative_to(home) for home in self._homes):
            raise FormatError(
                f"{path}: a link that leads outside the model's folder, to {real}; "
                "if that is meant, replace it with a copy"
            )
        return InputFile.at(path)


def check_inside(name: str, where: object) -> None:
    if not stays_inside(name, to_read=True):
        raise FormatError(f"{where}: the name '{name:.200}' leads outside the model's folder")


def add_assets(source: Source, weights: Path) -> None:
    folder = Folder(weights)
    embed(source, ((name, folder.file(name)) for name in asset_names(folder, weights.name)))
    for path, kind in module_folders(json.loads(source.assets.get(MODULES, b"[]"))).items():
        if not (folder.names_under(path) or kind.endswith(_MODULES_WITHOUT_FILES)):
            source.lacks.append(
                f"{folder.path / path} is missing, though {MODULES} lists it as a part of the "
                "model; download that folder too"
            )


def drop_asset(source: Source, path: Path) -> None:
    """Take back an embedded file, so that it counts as left out."""
    source.assets.pop(path.name, None)
    source.files = [file for file in source.files if file.path != path.absolute()]


def embed(source: Source, files: Iterable[tuple[str, InputFile]]) -> None:
    for name, file in files:
        content = read_whole(file, MAX_ASSET_BYTES - sum(map(len, source.assets.values())))
        check_not_stand_in(file, content[:HEAD_BYTES])
        if name.endswith(_UNICODE_TEXT):
            content = as_plain_utf8(content, file.path)
        if name == MODULES or (name.endswith(".json") and "/" in name):  # these may be lists
            _check_any_json(file, content)
        elif name.endswith(".json"):
            _check_json_object(file, content)
        source.assets[name] = content
        source.files.append(file)


def _check_any_json(file: InputFile, content: bytes) -> None:
    check_json_size(content, file.path)
    try:
        json.loads(content)
    except (ValueError, RecursionError) as error:
        raise file.error(f"it is not valid JSON ({error}); {FETCH_AGAIN}") from None


def _check_json_object(file: InputFile, content: bytes) -> None:
    if len(content) <= _PARSED_BYTES:
        parse_json_object(content, file.path, "it")
    elif not content.rstrip().endswith(b"}"):
        raise file.error(f"truncated: its JSON stops after {file.size} bytes; {FETCH_AGAIN}")
