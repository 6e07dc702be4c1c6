"""What a sentence-transformers model does around its transformer: in its files, and in GGUF."""

import json
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import numpy as np

from ..format.dtypes import Array
from ..format.errors import FormatError
from .roles import Role
from .spec import ModelSpec
from .values import UnsupportedModelError, Values, parse_json_object

if TYPE_CHECKING:
    from .tokenizers.files import TokenizerFiles

Assets = Mapping[str, bytes]
Metadata = Mapping[str, Any]

MODULES = "modules.json"
GGUF_PREFIX = "sentence_transformers."
TRUE_TOKEN_KEY = f"{GGUF_PREFIX}true_token_id"
RERANK_TEMPLATE = "rerank"  # the name of llama.cpp's, which is plain text with two places in it
RERANK_KEY = f"tokenizer.chat_template.{RERANK_TEMPLATE}"
DENSE_TENSORS = ("dense_2.weight", "dense_3.weight")
SENTENCE_TENSORS = (*DENSE_TENSORS, "cls.output.weight")  # GGUF's, which stand for modules
PAIR_ROLES = ("query", "document")  # of the messages that a reranker's chat template gets
NO_PAIRS = (
    "its chat template does not show the messages of the roles 'query' and 'document'; convert "
    "the model with a --chat-template that does"
)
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
    "method": ("forward",),
    "truncation": (True, "longest_first"),
    "add_special_tokens": (True,),
    **dict.fromkeys(("padding", "padding_side", "pad_to_multiple_of", "return_tensors")),
    **dict.fromkeys(("unpad_inputs", "attn_implementation", "dtype", "torch_dtype", "use_fast")),
    **dict.fromkeys(("trust_remote_code", "max_length", "model_max_length")),
    **dict.fromkeys(("return_token_type_ids", "logits_to_keep", *CARRIED[_TRANSFORMER])),
    "format": ("flat", "structured"),
}
# For each task of the transformer module: the model's output that it takes, and its name for that.
_TASKS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
_ANY_CUT = (True, "longest_first", "only_first")  # these are alike for a single text
_ANSWER_KEYS = ("true_token_id", "false_token_id")
_SIZE_ARGUMENTS = {"padding", "truncation", "max_length", "restore_suffix", "chat_template"}
# A template with one of these takes each message's content as a list of typed parts.
_STRUCTURED = re.compile(r"""content\[0]|\.type|'type'|"type"|message\.content\[""")
_TYPED_TOKENIZERS = re.compile(r"(Bert|Electra|Albert|ConvBert|MobileBert|SqueezeBert)\w*Tokenizer")
# Keys of a later module's config, with the values that they may have here.
_FIXED = {
    "module_input_name": ("sentence_embedding", "causal_logits"),
    "module_output_name": ("sentence_embedding", "scores"),
    "use_residual": (False,),
}
_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16}
_LENGTH_BYTES = 8  # before a safetensors header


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
    message_format: str | None = None  # "flat" or "structured", if texts go into the chat template
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    ranks: bool = False  # it scores pairs of texts, and the rest of these apply
    token_types: bool = False  # whether the tokenizer tells the model which text a token is of
    # A language model's score is the first of these tokens' logit, less that of any second.
    answers: tuple[int | str, ...] = ()
    activation: str | None = None  # the class in torch that the library applies to a score

    @property
    def default_prompt(self) -> str:
        return self.prompts[self.default_prompt_name] if self.default_prompt_name else ""

    def with_answer_ids(
        self, id_of: Callable[[str], int | None], spec: ModelSpec
    ) -> "SentenceSettings":
        ids = [id_of(token) if isinstance(token, str) else token for token in self.answers]
        known = tuple(n for n in ids if n is not None and n < spec.vocabulary)
        if len(known) < len(ids):
            raise UnsupportedModelError(
                f"the reranker answers with the tokens {self.answers}, which its vocabulary lacks; "
                "convert it with its own tokenizer"
            )
        return replace(self, answers=known)

    def messages(self, texts: Sequence[str], prompt: str) -> list[dict[str, Any]]:
        """Return the chat for one text, or for a query and a document."""
        turns = [("system", prompt)] if prompt else []
        turns += zip(PAIR_ROLES if texts[1:] else ["user"], texts, strict=True)
        is_flat = self.message_format == "flat"
        return [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]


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


def _tokenizer_files(assets: Assets, where: object) -> "TokenizerFiles":
    from .tokenizers.files import TokenizerFiles  # most models are opened without it

    return TokenizerFiles(assets, where)


def _chat_template(assets: Assets, metadata: Metadata, where: object) -> str:
    own = _tokenizer_files(assets, where).chat_templates().get("default")
    return own or str(metadata.get("tokenizer.chat_template", ""))


def is_sentence_model(assets: Assets, metadata: Metadata, spec: ModelSpec, where: object) -> bool:
    """Whether it is an embedder or a reranker."""
    if spec.pooling or not spec.family.causal or TRUE_TOKEN_KEY in metadata:
        return True
    return _is_reranker(assets, metadata, spec, where)


def _is_reranker(assets: Assets, metadata: Metadata, spec: ModelSpec, where: object) -> bool:
    """A language model is one if its modules say so, or if its template is for pairs alone."""
    if spec.classifier:
        return True
    if MODULES in assets:
        return bool(_config(assets, _WHOLE_MODEL, where).get("model_type") == "CrossEncoder")
    template = _chat_template(assets, metadata, where) if spec.family.causal else ""
    roles = set(re.findall(r"""["'](query|document|user)["']""", template))
    return roles == set(PAIR_ROLES)


def sentence_settings(
    assets: Assets, metadata: Metadata, spec: ModelSpec, where: object
) -> SentenceSettings:
    """Refuse a setting that would change the vectors or the scores otherwise."""
    from .tokenizers.from_gguf import gguf_options

    files, ranks = _tokenizer_files(assets, where), _is_reranker(assets, metadata, spec, where)
    options, modules = (
        gguf_options(metadata) | files.kept_options(),
        sentence_modules(assets, where),
    )
    whole, own = (_config(assets, name, where) for name in (_WHOLE_MODEL, _TRANSFORMER))
    answers = _answers(assets, modules, where) if ranks and not spec.classifier else ()
    task = _task(spec, answers)
    harmless = _HARMLESS | _task_settings(task) | ({} if ranks else {"truncation": _ANY_CUT})
    stated = Values(_flattened(own.table, own.what, harmless), own.what)
    prompts = {name: text or "" for name, text in whole.section("prompts").table.items()}
    default = whole.get("default_prompt_name")
    if not all(isinstance(text, str) for text in prompts.values()):
        raise whole.wrong("prompts", "texts")
    if default is not None and str(default) not in prompts:
        raise FormatError(f"{whole.what} lacks its default prompt; mend it")
    if whole.get("model_type") not in (None, "CrossEncoder" if ranks else "SentenceTransformer"):
        raise _unsupported(whole.what, "model_type", whole.get("model_type"))

    template, message_format = _chat_template(assets, metadata, where), None
    if "message" in own.section("modality_config") or (template and not modules):
        usual = "structured" if _STRUCTURED.search(template) else "flat"
        message_format = stated.get("format", usual)
    arguments = own.section("processing_kwargs").section("chat_template").table
    for key in _SIZE_ARGUMENTS & arguments.keys():
        raise _unsupported(own.what, key, arguments[key])
    settings = SentenceSettings(
        _length_limit(stated, options, spec, files.config),
        "left" if options.get("truncation_side") == "left" else "right",
        bool(own.get("do_lower_case")),
        prompts,
        default and str(default),
        whole.count("truncate_dim") if "truncate_dim" in whole else None,
        message_format,
        arguments if message_format else {},
    )
    if not ranks:
        return settings
    config = Values(files.config, "config.json")
    activation = whole.get("activation_fn") or config.section("sentence_transformers").get(
        "activation_fn", config.get("sbert_ce_default_activation_function")
    )
    return replace(
        settings,
        ranks=True,
        token_types=spec.token_types > 0
        and bool(stated.get("return_token_type_ids", _gives_token_types(files))),
        answers=answers,
        activation=activation and str(activation),
    )


def _task(spec: ModelSpec, answers: Collection[object]) -> str:
    if spec.classifier:
        return "sequence-classification"
    return "text-generation" if answers else "feature-extraction"


def _task_settings(task: str) -> dict[str, tuple[Any, ...]]:
    keys = ("transformer_task", "method_output_name", "module_output_name")
    return {key: (value,) for key, value in zip(keys, (task, *_TASKS[task]), strict=True)}


def _answers(
    assets: Assets, modules: SentenceModules | None, where: object
) -> tuple[int | str, ...]:
    if modules is None:
        return "yes", "no"
    for folder in (folder for kind, folder in modules.after if kind == "LogitScore"):
        config = module_config(assets, folder, where)
        if _ANSWER_KEYS[0] not in config:
            raise config.wrong(_ANSWER_KEYS[0], "a token's id")
        return tuple(config.whole(key, 0) for key in _ANSWER_KEYS if key in config)
    return ()


def _length_limit(stated: Values, options: Metadata, spec: ModelSpec, config: Metadata) -> int:
    """The library runs a model with RoPE to a stated length, even past the model's context."""
    keys = ("max_length", "model_max_length", "max_seq_length")  # the first that is there wins
    length = next((stated.count(key) for key in keys if key in stated), None)
    if length is None:
        limit = options.get("model_max_length")  # a tokenizer without one states 1e30
        return min(limit, spec.context) if type(limit) is int and limit > 0 else spec.context
    rope = [config.get(key) for key in ("rope_scaling", "rope_parameters")]
    is_dynamic = "dynamic" in str(rope) or config.get("rotary_scaling_factor")
    is_bounded = is_dynamic or Role.POSITIONS in spec.family.roles
    return min(length, spec.context) if is_bounded else length


def _gives_token_types(files: "TokenizerFiles") -> bool:
    if "model_input_names" in files.options:
        return "token_type_ids" in str(files.options["model_input_names"])
    if name := files.options.get("tokenizer_class") or files.config.get("tokenizer_class"):
        return bool(_TYPED_TOKENIZERS.match(str(name)))
    return files.config.get("model_type") in ("bert", "nomic_bert")


def _config(assets: Mapping[str, bytes], name: str, where: object) -> Values:
    if name == _TRANSFORMER and name not in assets:  # it was once named after the model's family
        name = next((n for n in assets if n.startswith("sentence_") and n.endswith(".json")), name)
    return Values(parse_json_object(assets.get(name, b"{}"), where, name), f"{where}: {name}")


def _flattened(
    config: Mapping[str, Any], what: str, harmless: Mapping[str, tuple[Any, ...] | None]
) -> dict[str, Any]:
    """Return the settings at any depth, by their last keys. Only text is ever embedded."""
    found: dict[str, Any] = {}
    for key, value in config.items():
        allowed = harmless.get(key, ())
        if isinstance(value, dict):
            is_skipped = re.search("image|audio|video|^chat_template$", key)
            found |= {} if is_skipped else _flattened(value, what, harmless)
        elif value is None or allowed is None or value in allowed:
            found[key] = value
        else:
            raise _unsupported(what, key, value)
    return found


def _unsupported(what: str, key: str, value: Any) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{what}: '{key:.80}': {value!r:.80} is not supported; use sentence-transformers"
    )


def module_config(assets: Assets, folder: str, where: object) -> Values:
    config = _config(assets, f"{folder}/config.json", where)
    for key, allowed in _FIXED.items():
        if config.get(key) not in (None, *allowed):
            raise _unsupported(config.what, key, config.get(key))
    return config


def module_tensors(
    assets: Assets, folder: str, kind: str, shapes: Mapping[str, list[Any]], where: object
) -> list[Array]:
    """Read a module's weights, as f32. `kind` describes the module that these shapes make."""
    name = f"{folder}/model.safetensors"
    try:
        content = memoryview(assets[name])
        data = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        header, tensors = json.loads(bytes(content[_LENGTH_BYTES:data])), []
        for tensor, shape in shapes.items():
            entry = header[tensor]
            start, end = entry["data_offsets"]
            if entry["shape"] != shape or not 0 <= start < end:
                raise ValueError(f"'{tensor}' has shape {entry['shape']}")
            stored = content[data + start : data + end]
            values = np.frombuffer(stored, _SAFETENSORS_TYPES[entry["dtype"]])
            tensors.append(values.reshape(shape).astype(np.float32))
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(
            f"{where}: {name:.200} is not {kind} ({error!s:.200}); download the model again"
        ) from None
    return tensors


class Dense(NamedTuple):
    weight: Array  # f32 (outputs, inputs)
    bias: Array | None
    activation: str  # the name of its class in torch

    @property
    def checksum(self) -> int:
        return zlib.crc32(
            b"" if self.bias is None else self.bias.data, zlib.crc32(self.weight.data)
        )


def dense_layer(assets: Assets, folder: str, width: int, where: object) -> Dense:
    for name in (f"{folder}/config.json", f"{folder}/model.safetensors"):
        if name not in assets:
            raise FormatError(
                f"{where}: its dense layer lacks {name:.200}; convert the model's whole "
                "folder again"
            )
    config = module_config(assets, folder, where)
    outputs = config.get("out_features")
    shapes = {"linear.weight": [outputs, width]}
    shapes |= {"linear.bias": [outputs]} if config.get("bias", True) else {}
    kind = f"a dense layer from {width} to {outputs!s:.20} features"
    weight, *bias = module_tensors(assets, folder, kind, shapes, where)
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    return Dense(weight, bias[0] if bias else None, activation)


def dense_layers(assets: Assets, width: int, where: object) -> list[Dense]:
    modules, layers = sentence_modules(assets, where), []
    width *= len(str(modules and modules.pooling).split("+"))
    for kind, folder in modules.after if modules else ():
        if kind == "Dense":
            layers.append(dense_layer(assets, folder, width, where))
            width = len(layers[-1].weight)
    return layers


def sentence_keys(assets: Assets, settings: SentenceSettings, where: object) -> dict[str, Any]:
    """Return GGUF keys for what llama.cpp leaves to its caller, so that an import restores it."""
    modules = sentence_modules(assets, where)
    if modules is None and not settings.ranks:
        return {}
    configs = {name: _config(assets, name, where) for name in (_TRANSFORMER, _WHOLE_MODEL)}
    keys = {key: config.get(key) for name, config in configs.items() for key in CARRIED[name]}
    keys |= {f"prompts.{name}": text for name, text in settings.prompts.items()}
    keys |= {"max_seq_length": settings.max_seq_length, "message_format": settings.message_format}
    if settings.template_arguments:
        keys["template_arguments"] = json.dumps(settings.template_arguments)
    if settings.ranks:
        keys |= {"token_types": settings.token_types, "activation_fn": settings.activation}
        keys |= dict(zip(_ANSWER_KEYS, settings.answers, strict=False))
    elif modules:
        keys["include_prompt"] = modules.include_prompt
        keys["normalize"] = any(kind == "Normalize" for kind, _ in modules.after)
    return {GGUF_PREFIX + k: value for k, value in keys.items() if type(value) in (bool, int, str)}


def without_rerank_key(metadata: Metadata) -> dict[str, Any]:
    """llama.cpp's template is not Jinja, so a folder does not get it as it is."""
    return {key: value for key, value in metadata.items() if key != RERANK_KEY}


def sentence_files(
    spec: ModelSpec, metadata: Metadata, names: Collection[str], read: Callable[[str], Array]
) -> dict[str, bytes]:
    """Return the files of a model from GGUF. `read` gives one of the file's tensors as f32."""
    stated = _within(metadata, GGUF_PREFIX)
    answers = {key: stated[key] for key in _ANSWER_KEYS if key in stated}
    ranks = bool(spec.classifier or answers)
    if not ranks and not spec.pooling:
        return {}
    files: dict[str, Any] = {
        name: {key: stated[key] for key in keys if key in stated} for name, keys in CARRIED.items()
    }
    own, whole, pooling = files[_TRANSFORMER], files[_WHOLE_MODEL], files.pop(_POOLING)
    own.setdefault("max_seq_length", spec.context)
    whole["prompts"] = _within(stated, "prompts.")
    modules: list[tuple[str, dict[str, Any]]] = []  # after the transformer: each one's files
    processing: dict[str, Any] = {}
    if ranks:
        whole |= {"model_type": "CrossEncoder"}
        whole |= {key: stated[key] for key in stated.keys() & {"activation_fn"}}
        modules += [("LogitScore", {"config.json": answers})] if answers else []
        if spec.token_types:
            is_wordpiece = metadata.get("tokenizer.ggml.model") == "bert"
            processing["text"] = {"return_token_type_ids": stated.get("token_types", is_wordpiece)}
        if RERANK_KEY in metadata and "max_seq_length" not in stated:  # another tool's file
            stated["message_format"] = "flat"
            files["chat_template.jinja"] = _as_jinja(str(metadata[RERANK_KEY])).encode()
    else:
        pooling["word_embedding_dimension"] = spec.width
        pooling |= {key: mode == spec.pooling for mode, key in _POOLING_SWITCHES.items()}
        modules.append(("Pooling", {"config.json": pooling}))
        modules += [("Dense", _dense_files(read(name))) for name in DENSE_TENSORS if name in names]
        modules += [("Normalize", {})] * bool(stated.get("normalize", True))  # as llama.cpp does
    if "template_arguments" in stated:
        content = str(stated["template_arguments"]).encode(errors="replace")
        processing["chat_template"] = parse_json_object(content, "the metadata", GGUF_PREFIX)
    own |= {"processing_kwargs": processing} if processing else {}
    if ranks or "message_format" in stated:
        own |= _modalities(_task(spec, answers), stated.get("message_format"))
    files[MODULES] = []
    for number, (kind, contents) in enumerate([("Transformer", {}), *modules]):
        folder = f"{number}_{kind}" if number else ""
        package = "cross_encoder.modules" if kind == "LogitScore" else "models"
        entry = {"path": folder, "type": f"sentence_transformers.{package}.{kind}"}
        files[MODULES].append({"idx": number, "name": str(number), **entry})
        files |= {f"{folder}/{name}": content for name, content in contents.items()}
    return {
        name: content if isinstance(content, bytes) else json.dumps(content, indent=2).encode()
        for name, content in files.items()
    }


def _modalities(task: str, message_format: str | None) -> dict[str, Any]:
    output, name = _TASKS[task]
    text = {"method": "forward", "method_output_name": output}
    message = {"message": text | {"format": message_format}} if message_format else {}
    modalities = {"text": text, **message}
    return {"transformer_task": task, "modality_config": modalities, "module_output_name": name}


def _as_jinja(template: str) -> str:
    places = {f"{{{role}}}": f"messages[{at - 2}].content" for at, role in enumerate(PAIR_ROLES)}
    parts = filter(None, re.split(f"({'|'.join(map(re.escape, places))})", template))
    quoted = (places.get(part) or json.dumps(part, ensure_ascii=False) for part in parts)
    return "".join(f"{{{{ {expression} }}}}" for expression in quoted)


def _dense_files(weight: Array) -> dict[str, Any]:
    weight = np.atleast_2d(weight)
    entry = {"dtype": "F32", "shape": weight.shape, "data_offsets": [0, weight.nbytes]}
    header = json.dumps({"linear.weight": entry}).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    length = len(header).to_bytes(_LENGTH_BYTES, "little")
    config = {"in_features": weight.shape[-1], "out_features": len(weight), "bias": False}
    return {
        "config.json": config | {"activation_function": "torch.nn.modules.linear.Identity"},
        "model.safetensors": length + header + weight.astype("<f4").tobytes(),
    }


def _within(table: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): table[key] for key in table if key.startswith(prefix)}
