"""The files beside a model's weights that make it whole: configuration, tokenizer, templates."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ....format.errors import FETCH_AGAIN, FormatError
from ....format.filenames import stays_inside
from ....models.jsonfiles import as_plain_utf8, parse_json_object
from ...arrays.inputs import InputFile
from ...tensors import Source
from ..bad_input import HEAD_BYTES, check_not_stand_in
from ..limits import MAX_ASSET_BYTES, read_whole

_HUGGING_FACE_ASSETS = re.compile(
    r"((generation|tokenizer|adapter|quantize|quantization|(video_pre|pre)?processor)_)?config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|chat_template|normalizer|tekken)\.json"
    r"|(target_)?vocab(-src|-tgt)?\.(json|txt)|merges\.txt|bpe\.codes"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model|[\w-]+\.(spm|tiktoken)"
    r"|(chat_template|additional_chat_templates/[\w.-]+)\.jinja"
)
_META_ASSETS = re.compile(r"params\.json|tokenizer\.model(\.v\w+)?|tekken\.json")
TEMPLATES_FOLDER = "additional_chat_templates"
_UNICODE_TEXT = (".json", ".jinja", "merges.txt", "vocab.txt")
_PARSED_BYTES = 1 << 20  # a large tokenizer.json would take ten times its size in memory


class Folder:
    """A model's folder, out of which no name in it may lead.

    Links may lead into a download cache's blobs, or to where `anchor`, the model's main file,
    really lies: that is a folder of links that its user made.
    """

    def __init__(self, anchor: Path) -> None:
        self.path = anchor.parent
        self._homes = (Path(os.path.realpath(self.path)), Path(os.path.realpath(anchor)).parent)

    def names(self) -> list[str]:
        names = os.listdir(self.path)
        if (self.path / TEMPLATES_FOLDER).is_dir():
            names += (f"{TEMPLATES_FOLDER}/{n}" for n in os.listdir(self.path / TEMPLATES_FOLDER))
        return sorted(names)

    def file(self, name: str) -> InputFile:
        check_inside(name, self.path)
        path = self.path / name
        if not os.path.isfile(path):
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


def assets_of(weights_name: str) -> re.Pattern[str]:
    """Give the names that go with these weights: a folder may hold a model in both layouts."""
    return _META_ASSETS if weights_name.startswith("consolidated") else _HUGGING_FACE_ASSETS


def add_assets(source: Source, weights: Path) -> None:
    folder, wanted = Folder(weights), assets_of(weights.name)
    embed(source, ((name, folder.file(name)) for name in folder.names() if wanted.fullmatch(name)))


def embed(source: Source, files: Iterable[tuple[str, InputFile]]) -> None:
    for name, file in files:
        content = read_whole(file, MAX_ASSET_BYTES - sum(map(len, source.assets.values())))
        check_not_stand_in(file, content[:HEAD_BYTES])
        if name.endswith(_UNICODE_TEXT):
            content = as_plain_utf8(content, file.path)
        if name.endswith(".json"):
            _check_json(file, content)
        source.assets[name] = content
        source.files.append(file)


def _check_json(file: InputFile, content: bytes) -> None:
    if len(content) <= _PARSED_BYTES:
        parse_json_object(content, file.path, "it")
    elif not content.rstrip().endswith(b"}"):
        raise file.error(f"truncated: its JSON stops after {file.size} bytes; {FETCH_AGAIN}")
