"""Which files beside a model's weights belong to it, in a folder or in a repository on the hub."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any, Protocol

from ....format.filenames import stays_inside
from ..limits import check_json_size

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


class Listing(Protocol):
    """Files by relative path, with `/` between the parts."""

    def names(self) -> list[str]:
        """Give the names at the top level."""

    def names_under(self, folder: str) -> list[str]:
        """Give the paths of the files in a subfolder, at any depth."""

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes: ...


def is_asset_name(name: str) -> bool:
    """Whether transformers or sentence-transformers would read a file of this name."""
    return bool(_HUGGING_FACE_ASSETS.fullmatch(name))


def asset_names(files: Listing, weights_name: str) -> list[str]:
    """Give the files that go with these weights: a folder may hold a model in both layouts."""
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
    """Give each subfolder that a parsed modules.json lists, with its class."""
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
