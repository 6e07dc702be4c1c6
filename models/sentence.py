"""What a sentence-transformers model does around its transformer: in its files, and in GGUF."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..format.errors import FormatError
from .spec import ModelSpec
from .values import UnsupportedModelError, Values, parse_json_object

MODULES = "modules.json"
GGUF_PREFIX = "sentence_transformers."
_POOLING = "1_Pooling/config.json"
_WHOLE_MODEL = "config_sentence_transformers.json"
_TRANSFORMER = "sentence_bert_config.json"
# The switches in a pooling module's config, in the order in which their results are joined.
_POOLING_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The settings that GGUF carries under their own names, by the file that they belong to.
CARRIED = {
    _TRANSFORMER: ("max_seq_length", "do_lower_case", "query_length", "document_length"),
    _WHOLE_MODEL: ("default_prompt_name", "truncate_dim", "similarity_fn_name"),
    _POOLING: ("include_prompt",),
}
# The transformer module's other settings, with the values that change nothing; None is any.
_HARMLESS: dict[str, tuple[Any, ...] | None] = {
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "method": ("forward",),
    "method_output_name": ("last_hidden_state",),
    "truncation": (True, "longest_first", "only_first"),
    "add_special_tokens": (True,),
    **dict.fromkeys(("padding", "padding_side", "pad_to_multiple_of", "return_tensors")),
    **dict.fromkeys(("unpad_inputs", "attn_implementation", "dtype", "torch_dtype", "use_fast")),
    **dict.fromkeys(("trust_remote_code", "max_length", "model_max_length")),
    **dict.fromkeys(CARRIED[_TRANSFORMER]),
}


class SentenceModules(NamedTuple):
    pooling: str | None  # a key of _POOLING_SWITCHES, or several joined by "+"
    include_prompt: bool  # whether the prompt's tokens are pooled too
    after: tuple[tuple[str, str], ...]  # the other modules' class and folder: ("Dense", "2_Dense")


@dataclass(frozen=True)
class SentenceSettings:
    """What happens to a text before the transformer, and to the vector's length after it."""

    max_seq_length: int
    truncation_side: str = "right"
    do_lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None

    @property
    def default_prompt(self) -> str:
        return self.prompts[self.default_prompt_name] if self.default_prompt_name else ""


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
    pooling, config = None, {}
    for folder in (folder for kind, folder in modules if kind == "Pooling"):
        name = f"{folder}/config.json"
        if name not in assets:
            raise FormatError(f"{where}: {MODULES} names {name:.200}, which is missing")
        config = parse_json_object(assets[name], where, name)
        switched_on = [mode for mode, key in _POOLING_SWITCHES.items() if config.get(key)]
        modes = config.get("pooling_mode") or switched_on or "mean"
        pooling = "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    after = tuple(m for m in modules if m[0] not in ("Transformer", "Pooling", "Dropout"))
    return SentenceModules(pooling, bool(config.get("include_prompt", True)), after)


def sentence_settings(
    assets: Mapping[str, bytes], options: Mapping[str, Any], context: int, where: object
) -> SentenceSettings:
    """`options` are the tokenizer's. Refuse a setting that would change the vectors otherwise."""
    whole, own = (_config(assets, name, where) for name in (_WHOLE_MODEL, _TRANSFORMER))
    stated = Values(_flattened(own.table, own.what), own.what)
    lengths = ("max_length", "model_max_length", "max_seq_length")  # the first that is there wins
    length = next((stated.count(key) for key in lengths if key in stated), None)
    if length is None and type(limit := options.get("model_max_length")) is int and limit > 0:
        length = limit  # a tokenizer without one states 1e30
    prompts = {name: text or "" for name, text in whole.section("prompts").table.items()}
    default = whole.get("default_prompt_name")
    if not all(isinstance(text, str) for text in prompts.values()):
        raise whole.wrong("prompts", "texts")
    if default is not None and str(default) not in prompts:
        raise FormatError(f"{whole.what} lacks its default prompt; mend it")
    if whole.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise _unsupported(whole.what, "model_type", whole.get("model_type"))
    return SentenceSettings(
        min(length or context, context),
        "left" if options.get("truncation_side") == "left" else "right",
        bool(own.get("do_lower_case")),
        prompts,
        default and str(default),
        whole.count("truncate_dim") if "truncate_dim" in whole else None,
    )


def _config(assets: Mapping[str, bytes], name: str, where: object) -> Values:
    if name == _TRANSFORMER and name not in assets:  # it was once named after the model's family
        name = next((n for n in assets if n.startswith("sentence_") and n.endswith(".json")), name)
    return Values(parse_json_object(assets.get(name, b"{}"), where, name), f"{where}: {name}")


def _flattened(config: Mapping[str, Any], what: str) -> dict[str, Any]:
    """Return the settings at any depth, by their last keys. Only text is ever embedded."""
    found: dict[str, Any] = {}
    for key, value in config.items():
        harmless = _HARMLESS.get(key, ())
        if isinstance(value, dict) and key != "message":
            found |= {} if key in ("image", "audio", "video") else _flattened(value, what)
        elif value is None or harmless is None or value in harmless:
            found[key] = value
        else:
            raise _unsupported(what, key, value)
    return found


def _unsupported(what: str, key: str, value: Any) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{what}: '{key:.80}': {value!r:.80} is not supported; use sentence-transformers"
    )


def sentence_keys(
    assets: Mapping[str, bytes], settings: SentenceSettings, where: object
) -> dict[str, Any]:
    """Return GGUF keys for what llama.cpp leaves to its caller, so that an import restores it."""
    modules = sentence_modules(assets, where)
    if modules is None:
        return {}
    configs = {name: _config(assets, name, where) for name in (_TRANSFORMER, _WHOLE_MODEL)}
    keys = {key: config.get(key) for name, config in configs.items() for key in CARRIED[name]}
    keys |= {f"prompts.{name}": text for name, text in settings.prompts.items()}
    keys["max_seq_length"] = settings.max_seq_length
    keys["include_prompt"] = modules.include_prompt
    keys["normalize"] = any(kind == "Normalize" for kind, _ in modules.after)
    return {GGUF_PREFIX + k: value for k, value in keys.items() if type(value) in (bool, int, str)}


def sentence_files(settings: ModelSpec, metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the files of a model from GGUF. As in llama.cpp, it normalises by default."""
    if settings.pooling is None:
        return {}
    stated = _within(metadata, GGUF_PREFIX)
    folders = {"Transformer": "", "Pooling": _POOLING.partition("/")[0]}
    if stated.get("normalize", True):
        folders["Normalize"] = "2_Normalize"
    files: dict[str, Any] = {
        name: {key: stated[key] for key in keys if key in stated} for name, keys in CARRIED.items()
    }
    files[MODULES] = [
        {"idx": n, "name": str(n), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, folder) in enumerate(folders.items())
    ]
    files[_TRANSFORMER].setdefault("max_seq_length", settings.context)
    files[_WHOLE_MODEL]["prompts"] = _within(stated, "prompts.")
    files[_POOLING]["word_embedding_dimension"] = settings.width
    files[_POOLING] |= {key: mode == settings.pooling for mode, key in _POOLING_SWITCHES.items()}
    return {name: json.dumps(content, indent=2).encode() for name, content in files.items()}


def _within(table: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): table[key] for key in table if key.startswith(prefix)}
