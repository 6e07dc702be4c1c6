"""A model's config from a GGUF file's metadata, as llama.cpp understands it, and back."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..format.errors import FormatError
from .config import MAX_HEAD_WIDTH, MAX_LAYERS, settled, unknown_family
from .families import EVERY_FAMILY
from .family import FULL, MTP_LAYERS, POOLING_CODES, RANK, SLIDING, Config, Family, Json, Shapes
from .naming import gguf_naming
from .ops import Op
from .ops.attention import read_windows, window_keys
from .roles import Role, unfused
from .rope import ROPE_TENSORS, Rope, rope_for_gguf, rope_from_gguf
from .sentence import TRUE_TOKEN_KEY
from .spec import ModelSpec
from .values import Values

ARCHITECTURE_KEY = "general.architecture"
TOKEN_TYPES_KEY = "tokenizer.ggml.token_type_count"
LABELS_KEY = "classifier.output_labels"
CLASSIFIER_TENSOR = "cls.output.weight"

ReadVector = Callable[[str], Sequence[float]]  # of a tensor that holds settings

_DEFAULT_BASE = 10_000.0
_MTP_KEY = "nextn_predict_layers"
# GGUF's key for each of the config's, besides those of the ops.
_MODEL_KEYS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
_IN_EVERY_CONFIG = ("head_dim", "num_key_value_heads", "intermediate_size")
_FRACTIONS = re.compile(r"scale$|softcapping$|epsilon$")  # keys that are f32, even if whole
# An architecture's keys, with their values, that restate what is read elsewhere, that only count
# beside a key that is read, or that describe an image encoder.
_IDLE = re.compile(
    r"(vocab_size|tensor_data_layout|use_parallel_residual|attention\.layer_norm_(rms_)?epsilon"
    r"|expert_(shared_)?feed_forward_length|rope\.(scale_linear|freq_base_swa|scaling\.finetuned)"
    r"|classifier\.output_labels|dense_[23]_feat_(in|out)"
    r"|rope\.scaling\.yarn_(beta_fast|beta_slow|attn_factor|truncate)|(vision|mm)\..*)=.*"
    r"|(expert_(group_count|group_used_count|gating_func|weights_scale)"
    r"|rope\.scaling\.yarn_ext_factor)=-?1(\.0)?",
    re.DOTALL,
)
# Keys under other prefixes that say that the matrices were rotated or rescaled, and need inputs
# that were too.
_TRANSFORMS_WEIGHTS = re.compile(
    r"^(prism|adapter)\.|^(?!general\.|tokenizer\.).*(hadamard|rotat(ed|ion)|quarot|spinquant)"
)


def gguf_family(metadata: Json, names: Collection[str] = ()) -> Family | None:
    """Return the first family of the file's architecture that claims it."""
    architecture = metadata.get(ARCHITECTURE_KEY)
    keys = _own_keys(metadata, str(architecture))
    families = (family for family in EVERY_FAMILY if family.gguf.name == architecture)
    family = next((family for family in families if family.gguf.claims(keys)), None)
    if family and CLASSIFIER_TENSOR in names and TRUE_TOKEN_KEY not in metadata:
        return family.classifier or family
    return family


def _key_table(family: Family) -> dict[str, str]:
    """Return GGUF's key for each of the family's config keys that has one."""
    table = _MODEL_KEYS | {
        "rms_norm_eps": f"attention.layer_norm_{'' if family.layer_norm else 'rms_'}epsilon"
    }
    # Python lists them as they were imported, which must not show in a file's bytes.
    for op in sorted(Op.__subclasses__(), key=lambda op: op.__name__):
        table |= op.GGUF_KEYS
    read = {*family.defaults, *_IN_EVERY_CONFIG}
    return {key: name for key, name in table.items() if key in read} | dict(family.gguf.keys)


def spec_from_gguf(
    metadata: Json, shapes: Shapes, read: ReadVector, family: Family | None = None
) -> ModelSpec:
    family = family or gguf_family(metadata, shapes)
    if family is None:
        known = dict.fromkeys(family.gguf.name for family in EVERY_FAMILY)
        raise unknown_family(metadata.get(ARCHITECTURE_KEY), known)
    architecture, table = family.gguf, _key_table(family)
    own = architecture.mend(_own_keys(metadata, architecture.name))
    spellings = {key: f"{architecture.name}.{key}" for key in own}
    vectors = _vectors(filter(architecture.holds_settings, shapes), shapes, read)
    divisors = {name: vectors.pop(name) for name in ROPE_TENSORS if name in vectors}
    keys = Values(own | vectors, "the metadata", spellings=spellings)
    implied = {
        "attention.causal": family.causal,
        "attention.value_length": keys.get("attention.key_length"),
    }
    for key, value in implied.items():
        if keys.get(key, value) != value:
            raise keys.unsupported(key, family)

    entries = {**family.defaults, **architecture.assumes}
    entries |= {key: keys.get(name) or architecture.assumes.get(key) for key, name in table.items()}
    for key, name in (("vocab_size", "token_embd"), ("type_vocab_size", "token_types")):
        if key in entries:
            shape = shapes.get(f"{name}.weight")
            entries[key] = _rows(shape) if shape else entries[key]
    if Role.CLASSIFIER in family.roles:
        entries |= _read_labels(keys, shapes, family)
    entries["tie_word_embeddings"] = Role.HEAD in family.roles and "output.weight" not in shapes
    layers = keys.count("block_count", limit=MAX_LAYERS)
    if family.mtp_layer and keys.get(_MTP_KEY):
        entries[MTP_LAYERS] = keys.count(_MTP_KEY, limit=min(layers - 1, 1))
        layers = entries["num_hidden_layers"] = layers - 1
    entries |= read_windows(keys, architecture, layers)
    entries |= architecture.read(keys, shapes)
    config = settled(
        Values(
            entries,
            keys.what,
            spellings={key: f"{architecture.name}.{name}" for key, name in table.items()},
        ),
        family,
    )

    biases = map(gguf_naming(family).locate, (name for name in shapes if name.endswith(".bias")))
    biased = unfused(slot.role for slot in biases if slot and slot.bias)
    poolings = {code: name for name, code in POOLING_CODES.items() if name != RANK}  # by its head
    config = replace(
        config,
        ropes=_ropes(keys, config, Values(divisors, "the file")),
        biases=(family.biases | biased & architecture.biases) & family.roles,
        pooling=poolings.get(keys.count("pooling_type")) if keys.get("pooling_type") else None,
    )
    _check_nothing_is_unread(metadata, keys, family)
    return ModelSpec.of(config)


def _rows(shape: tuple[int, ...]) -> int:
    """llama.cpp's tools write a matrix of one row as a vector."""
    return shape[0] if shape[1:] else 1


def _read_labels(keys: Values, shapes: Shapes, family: Family) -> Json:
    is_softmax = Role.CLASSIFIER in family.gguf.moves  # of two rows, which make one score
    count = 1 if is_softmax else _rows(shapes.get(CLASSIFIER_TENSOR, ()))
    labels = keys.get(LABELS_KEY)
    named = enumerate(labels[:count] if isinstance(labels, list) and labels[count - 1 :] else ())
    return {"num_labels": count, "id2label": {str(n): label for n, label in named}}


def _own_keys(metadata: Json, architecture: str) -> dict[str, Any]:
    prefix = f"{architecture}."
    return {
        key.removeprefix(prefix): shortest(value) if isinstance(value, float) else value
        for key, value in metadata.items()
        if key.startswith(prefix)
    }


def _check_nothing_is_unread(metadata: Json, stated: Values, family: Family) -> None:
    """A key that is zero, false or empty switches its feature off."""
    for key, value in stated.table.items():
        usual = stated.table.get(key.removesuffix("_swa")) if key.endswith("_swa") else None
        is_off = not any(value) if isinstance(value, list) else value in (0, "", usual)
        if not (is_off or key in stated.asked or _IDLE.fullmatch(f"{key}={value!r:.20}")):
            raise stated.unsupported(key, family)
    for key, value in metadata.items():
        if value and _TRANSFORMS_WEIGHTS.search(key):
            raise stated.unsupported(key, family, value)


def shortest(value: float) -> float:
    """Return the 1e-05 that was meant by an f32's 9.99999974e-06."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))


def _vectors(names: Iterable[str], shapes: Shapes, read: ReadVector) -> dict[str, list[float]]:
    vectors = {}
    for name in names:
        if len(shapes[name]) != 1 or shapes[name][0] > MAX_HEAD_WIDTH:
            raise FormatError(f"tensor '{name}' has shape {shapes[name]}")
        vectors[name] = [shortest(value) for value in read(name)]
    return vectors


def _ropes(keys: Values, config: Config, divisors: Values) -> dict[str, Rope]:
    if "rope_theta" not in config.table:
        return {}
    head_width = config.count("global_head_dim", config.count("head_dim"), limit=MAX_HEAD_WIDTH)
    width = keys.count("rope.dimension_count", head_width, limit=MAX_HEAD_WIDTH)
    plain = Rope(keys.number("rope.freq_base", _DEFAULT_BASE), width)
    rope = local = rope_from_gguf(plain, keys, divisors, config.family)
    if config.family.local_rope:
        width = keys.count(
            "rope.dimension_count_swa", min(width, config.count("head_dim")), limit=MAX_HEAD_WIDTH
        )
        local = Rope(keys.number("rope.freq_base_swa", _DEFAULT_BASE), width)
    return {FULL: rope, SLIDING: local}


def gguf_metadata(spec: ModelSpec) -> tuple[dict[str, Any], dict[str, Sequence[float]]]:
    """Return the metadata and the vectors that hold settings, as far as llama.cpp reads any."""
    config, family = spec.config, spec.family
    keys: dict[str, Any] = {}
    for key, name in _key_table(family).items():
        if value := config.get(key):
            read = config.number if _FRACTIONS.search(name) else config.count
            keys[name] = value if isinstance(value, bool) else read(key)
    if spec.mtp_layers:
        keys |= {"block_count": len(spec.layers) + 1, _MTP_KEY: 1}
    keys["attention.value_length"] = keys["attention.key_length"]
    if not family.causal:
        keys["attention.causal"] = False
    if spec.pooling in POOLING_CODES:
        keys["pooling_type"] = POOLING_CODES[spec.pooling]
    if spec.classifier:
        keys[LABELS_KEY] = config.labels + ["no"] * (Role.CLASSIFIER in family.gguf.moves)
    keys |= window_keys(config)
    tensors: dict[str, Sequence[float]] = {}
    if config.ropes:
        rope_keys, tensors = rope_for_gguf(config.ropes[FULL], family.gguf.rope_tensors)
        keys |= rope_keys
    if family.local_rope and SLIDING in config.layer_types:
        keys["rope.freq_base_swa"] = config.ropes[SLIDING].base
    keys |= family.gguf.write(config)
    tensors |= {name: keys.pop(name) for name in list(keys) if family.gguf.holds_settings(name)}
    metadata = {
        f"{family.gguf.name}.{key}": value for key, value in keys.items() if value is not None
    }
    if spec.token_types:
        metadata[TOKEN_TYPES_KEY] = spec.token_types
    return {ARCHITECTURE_KEY: family.gguf.name} | metadata, tensors
