"""What a sentence-transformers model does with its transformer's output."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..format.errors import FormatError
from .jsonfiles import parse_json_object
from .settings import Settings

MODULES = "modules.json"
_POOLING_FOLDER = "1_Pooling"
_OPTIONS = "sentence_bert_config.json"
_KEPT_OPTIONS = {"max_seq_length": int, "do_lower_case": bool}
_GGUF_PREFIX = "sentence_transformers."
# The switches in a pooling module's config, in the order in which their results are joined.
_POOLING_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class SentenceModules(NamedTuple):
    pooling: str | None  # a key of _POOLING_SWITCHES, or several joined by "+"
    after: tuple[tuple[str, str], ...]  # the other modules' class and folder: ("Dense", "2_Dense")


def sentence_modules(assets: Mapping[str, bytes], where: object) -> SentenceModules | None:
    if MODULES not in assets:
        return None
    try:
        modules = [
            (module["type"].rpartition(".")[2], str(module["path"]))
            for module in json.loads(assets[MODULES])
        ]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{where}: {MODULES} is malformed ({error!s:.200}); mend it") from None
    pooling = None
    for folder in (folder for kind, folder in modules if kind == "Pooling"):
        name = f"{folder}/config.json"
        if name not in assets:
            raise FormatError(f"{where}: {MODULES} names {name:.200}, which is missing")
        config = parse_json_object(assets[name], where, name)
        # sentence-transformers pools by the mean unless that is switched off.
        modes = config.get("pooling_mode") or [
            mode for mode, key in _POOLING_SWITCHES.items() if config.get(key, mode == "mean")
        ]
        pooling = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    after = tuple(module for module in modules if module[0] not in ("Transformer", "Pooling"))
    return SentenceModules(pooling, after)


def sentence_keys(assets: Mapping[str, bytes], where: object) -> dict[str, Any]:
    """Give GGUF keys for what llama.cpp leaves to its caller, so that an import restores it."""
    modules = sentence_modules(assets, where)
    if modules is None:
        return {}
    stated = parse_json_object(assets.get(_OPTIONS, b"{}"), where, _OPTIONS)
    keys = {
        key: stated[key] for key, kind in _KEPT_OPTIONS.items() if type(stated.get(key)) is kind
    }
    keys["normalize"] = any(kind == "Normalize" for kind, _ in modules.after)
    return {_GGUF_PREFIX + key: value for key, value in keys.items()}


def sentence_files(settings: Settings, metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Give the files of a model from GGUF. As in llama.cpp, it normalises by default."""
    if settings.pooling is None:
        return {}
    folders = {"Transformer": "", "Pooling": _POOLING_FOLDER}
    if metadata.get(f"{_GGUF_PREFIX}normalize", True):
        folders["Normalize"] = "2_Normalize"
    modules = [
        {"idx": n, "name": str(n), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, folder) in enumerate(folders.items())
    ]
    switches = {key: mode == settings.pooling for mode, key in _POOLING_SWITCHES.items()}
    kept = {
        key: metadata[name] for key in _KEPT_OPTIONS if (name := _GGUF_PREFIX + key) in metadata
    }
    files = {
        MODULES: modules,
        f"{_POOLING_FOLDER}/config.json": {"word_embedding_dimension": settings.width} | switches,
        _OPTIONS: {"max_seq_length": settings.context} | kept,
    }
    return {name: json.dumps(content, indent=2).encode() for name, content in files.items()}
