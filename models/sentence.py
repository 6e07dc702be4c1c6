"""What a sentence-transformers model does with its transformer's output."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..format.errors import FormatError
from .jsonfiles import parse_json_object

MODULES = "modules.json"
_POOLING_FOLDER = "1_Pooling"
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


def sentence_files(pooling: str, width: int) -> dict[str, Any]:
    """Give the JSON files of a model that pools and normalises, as llama.cpp does by default."""
    folders = {"Transformer": "", "Pooling": _POOLING_FOLDER, "Normalize": "2_Normalize"}
    modules = [
        {"idx": n, "name": str(n), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, folder) in enumerate(folders.items())
    ]
    switches = {key: mode == pooling for mode, key in _POOLING_SWITCHES.items()}
    return {
        MODULES: modules,
        f"{_POOLING_FOLDER}/config.json": {"word_embedding_dimension": width} | switches,
    }
