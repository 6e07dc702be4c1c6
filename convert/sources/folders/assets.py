"""The files beside a model's weights that belong to it: which they are, and reading them."""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ....format.atomic import stays_inside
from ....format.errors import FETCH_AGAIN, FormatError
from ....format.inputs import InputFile
from ....models.values import as_plain_utf8, parse_json_object
from ...source import Source
from ..bad_input import HEAD_BYTES, check_not_stand_in
from ..limits import MAX_ASSET_BYTES, check_json_size, read_whole

TEMPLATES_FOLDER = "additional_chat_templates"
MODULES = "modules.json"  # sentence-transformers' list of a model's stages
_HUGGING_FACE_ASSETS = re.compile(
    r"((generation|tokenizer|adapter|(hf_)?quant|quantize|quantization)_)?config\.json"
    r"|(video_pre|pre)?processor_config\.json"
    r"|(modules|sentence_[\w-]+_config|config_sentence_transformers)\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|chat_template|normalizer|tekken)\.json"
    r"|hadamard_packing\.json"
    r"|(target_)?vocab(-src|-tgt)?\.(json|txt)|merges\.txt|bpe\.codes"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model(\.v\w+)?"
    r"|[\w-]+\.(spm|tiktoken)"
    rf"|(chat_template|{TEMPLATES_FOLDER}/[\w.-]+)\.jinja"
)
_META_ASSETS = re.compile(r"params\.json|tokenizer\.model(\.v\w+)?|tekken\.json")
# The keys whose values name a class as "module.Class": of config.json and its kin, of their
# custom_pipelines, and of modules.json.
_CODE_KEYS = ("auto_map", "impl", "type")
_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+(?P<module>[\w.]+)[ \t]+)?import[ \t]+(?P<names>\([^()]*\)|.*)",
    re.MULTILINE,
)

__all__ = ["TEMPLATES_FOLDER", "Folder", "add_assets", "check_inside", "embed", "is_asset_name"]

_UNICODE_TEXT = (".json", ".jinja", "merges.txt", "vocab.txt")
_PARSED_BYTES = 1 << 20  # a large tokenizer.json would take ten times its size in memory
_MODULES_WITHOUT_FILES = ("Normalize",)  # git keeps no empty folder for them

MODEL_CARD = "README.md"
# huggingface_hub's cache writes "--" for the slash, and allows none within a name.
_SNAPSHOT = re.compile(r"/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(/|$)")


class Listing(Protocol):
    """Files by relative path, with `/` between the parts."""

    def names(self) -> list[str]:
        """Return the names at the top level."""

    def names_under(self, folder: str) -> list[str]:
        """Return the paths of the files in a subfolder, at any depth."""

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes: ...


def is_asset_name(name: str) -> bool:
    """Whether transformers or sentence-transformers would read a file of this name."""
    return bool(_HUGGING_FACE_ASSETS.fullmatch(name))


def asset_names(files: Listing, weights_name: str) -> list[str]:
    """Return the files that go with these weights: a folder may hold a model in both layouts."""
    if weights_name.startswith("consolidated"):
        return list(filter(_META_ASSETS.fullmatch, files.names()))
    names = set(filter(is_asset_name, files.names() + files.names_under(TEMPLATES_FOLDER)))
    settings = {}
    for name in names:
        if name.endswith(("config.json", MODULES)):
            check_json_size(content := files.read(name), name)
            settings[name] = parsed_json(content)
    for folder in module_folders(settings.get(MODULES)):
        names.update(_module_files(files.names_under(folder)))
    return sorted(names | _python_files(files, list(_named_modules(list(settings.values())))))


def parsed_json(content: bytes) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None  # embedding the file reports what is wrong with it


def module_folders(modules: Any) -> dict[str, str]:
    """Return each subfolder that a parsed modules.json lists, with its class."""
    stages = [m for m in modules if isinstance(m, dict)] if isinstance(modules, list) else []
    paths = {posixpath.normpath(str(m.get("path") or ".")): str(m.get("type")) for m in stages}
    return {path: kind for path, kind in paths.items() if path != "."}


def _module_files(names: list[str]) -> list[str]:
    """Leave out hidden files, and pickled weights that are also there as safetensors."""
    twins = {
        name.removesuffix("model.safetensors") + "pytorch_model.bin"
        for name in names
        if name.endswith("/model.safetensors")
    }
    return [name for name in names if name not in twins and stays_inside(name)]


def _named_modules(settings: Any) -> Iterator[str]:
    """Yield the Python modules that parsed JSON names, as paths without `.py`."""
    waiting = [(settings, False)]
    while waiting:
        value, names_code = waiting.pop()
        if isinstance(value, dict):
            waiting += ((part, names_code or key in _CODE_KEYS) for key, part in value.items())
        elif isinstance(value, list):
            waiting += ((part, names_code) for part in value)
        elif names_code and isinstance(value, str):
            # "org/name--module.Class" is in another repository, but a copy often lies here.
            yield value.rpartition("--")[2].rpartition(".")[0].replace(".", "/")


def _python_files(files: Listing, waiting: list[str]) -> set[str]:
    """Find the modules' files and those that they import. The text is searched, never run."""
    found, seen = set(), {""}
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        for name in (f"{module}.py", f"{module}/__init__.py"):
            if name not in found and stays_inside(name) and files.has(name):
                found.add(name)
                waiting.append(posixpath.dirname(module))
                waiting += _imports(name, files.read(name).decode("utf-8-sig", "replace"))
    return found


def _imports(name: str, code: str) -> Iterator[str]:
    for statement in _IMPORT.finditer(code):
        module = statement["module"] or ""
        dots = len(module) - len(module.lstrip("."))
        package = name.split("/")[:-dots] if dots else []
        base = [*package, *filter(None, module.split("."))]
        yield "/".join(base)
        for imported in re.findall(r"[\w.]+", statement["names"]):  # each may be a module
            yield "/".join([*base, *imported.split(".")])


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


def add_hub_origin(source: Source, folder: Path) -> None:
    if snapshot := _SNAPSHOT.search(Path(os.path.realpath(folder)).as_posix()):
        source.hub_name = snapshot["name"].replace("--", "/")
        source.hub_revision = snapshot["commit"]


def add_model_card(source: Source, weights: Path) -> None:
    with suppress(FormatError, OSError):  # a model is whole without it
        source.model_card = Folder(weights).read(MODEL_CARD)
