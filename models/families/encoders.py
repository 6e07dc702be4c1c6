"""The families that read a text in both directions, and their classifiers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..family import FULL, POOLING_CODES, SLIDING, Architecture, Config, Family, Json, Shapes
from ..ops import Block, Layer
from ..ops.attention import PATTERN_KEY, WINDOW_KEY
from ..ops.feed_forward import activation_of
from ..roles import ATTENTION, FEED_FORWARD, Role
from ..values import Values
from .google import GEMMA3
from .meta import classifier, dense_layers, in_layers, sizes, without

_TABLES = frozenset({Role.EMBEDDING, Role.POSITIONS, Role.TOKEN_TYPES})
_POOLER = {Role.POOLER: "pooler.dense.weight"}
_CLASSIFIER = {Role.CLASSIFIER: "classifier.weight"}
_HEAD_BIASES = frozenset({Role.POOLER, Role.CLASSIFIER})


def _sizes(vocabulary: int, inner: int, layers: int, context: int) -> dict[str, Any]:
    return without(sizes(vocabulary, 768, inner, layers, 12, None, context), "num_key_value_heads")


def _with_classifier(family: Family, prefix: str, names: dict[Role, str], **own: Any) -> Family:
    scoring = classifier(family, names, prefix=prefix, **own)
    return replace(family, classifier=scoring)


_BERT_NAMES = {
    Role.EMBEDDING: "embeddings.word_embeddings.weight",
    Role.POSITIONS: "embeddings.position_embeddings.weight",
    Role.TOKEN_TYPES: "embeddings.token_type_embeddings.weight",
    Role.EMBEDDING_NORM: "embeddings.LayerNorm.weight",
    **in_layers(
        "encoder.layer",
        QUERY="attention.self.query",
        KEY="attention.self.key",
        VALUE="attention.self.value",
        ATTENTION_OUTPUT="attention.output.dense",
        ATTENTION_SUM_NORM="attention.output.LayerNorm",
        UP="intermediate.dense",
        DOWN="output.dense",
        FEED_FORWARD_SUM_NORM="output.LayerNorm",
    ),
    **_POOLER,
}
_BERT_BIASES = frozenset(_BERT_NAMES) - _TABLES | _HEAD_BIASES
_BERT = Family(
    "bert",
    ("BertModel", "BertForMaskedLM", "BertForPreTraining"),
    Architecture("bert", biases=_BERT_BIASES, ranks=True),
    _BERT_NAMES,
    _sizes(30_522, 3072, 12, 512)
    | {"hidden_act": "gelu", "rms_norm_eps": 1e-12, "type_vocab_size": 2},
    dense_layers,
    config_keys={"rms_norm_eps": ("layer_norm_eps",)},
    fixed={
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
    },
    prefix="",
    biases=_BERT_BIASES,
    layer_norm=True,
    causal=False,
    other_parts=("cls",),
)
BERT = _with_classifier(_BERT, "bert.", _CLASSIFIER)


# RoBERTa numbers its positions from one past its padding token. GGUF holds it as a BERT without the
# rows before those, and these keys of our own bring it back as what it was.
_MODEL_TYPE_KEY, _PADDING_KEY = "model_type", "padding_position"


def _skipped_positions(config: Values) -> int:
    skipped = config.whole("pad_token_id", 1) + 1
    if skipped >= config.count("max_position_embeddings"):
        raise config.wrong("pad_token_id", "a number well below 'max_position_embeddings'")
    return skipped


def _read_roberta(keys: Values, shapes: Shapes) -> Json:
    keys.get(_MODEL_TYPE_KEY)
    padding = keys.whole(_PADDING_KEY, 1)
    positions = keys.count("context_length") + padding + 1
    return {"pad_token_id": padding, "max_position_embeddings": positions}


def _write_roberta(config: Config) -> Json:
    skipped = _skipped_positions(config)
    return {
        _MODEL_TYPE_KEY: config.family.model_type,
        _PADDING_KEY: skipped - 1,
        "context_length": config.count("max_position_embeddings") - skipped,
    }


def _roberta(model_type: str, stem: str, vocabulary: int) -> Family:
    family = replace(
        _BERT,
        model_type=model_type,
        classes=(f"{stem}Model", f"{stem}ForMaskedLM"),
        gguf=replace(
            _BERT.gguf,
            claims=lambda keys: keys.get(_MODEL_TYPE_KEY) == model_type,
            read=_read_roberta,
            write=_write_roberta,
        ),
        defaults={**_BERT.defaults, "vocab_size": vocabulary, "pad_token_id": 1},
        first_position=_skipped_positions,
        other_parts=("lm_head",),
    )
    head = {Role.POOLER: "classifier.dense.weight", Role.CLASSIFIER: "classifier.out_proj.weight"}
    return _with_classifier(family, "roberta.", head, other_parts=("lm_head", "pooler"))


ROBERTA = _roberta("roberta", "Roberta", 50_265)
XLM_ROBERTA = _roberta("xlm-roberta", "XLMRoberta", 30_522)

_NOMIC_BIASES = frozenset(
    {Role.EMBEDDING_NORM, Role.ATTENTION_SUM_NORM, Role.FEED_FORWARD_SUM_NORM, *_HEAD_BIASES}
)
# Nomic's own code has other keys for these, which count where transformers' are absent.
_NOMIC_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "max_trained_positions",
    "rope_theta": "rotary_emb_base",
}
_NOMIC_SWITCHES = (
    *("prenorm", "causal", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"),
    *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "moe_every_n_layers"),
)
_NOMIC_BERT = Family(
    "nomic_bert",
    ("NomicBertModel", "NomicBertForMaskedLM"),
    Architecture("nomic-bert", biases=_NOMIC_BIASES, free_head_width=False),
    {
        **{role: _BERT_NAMES[role] for role in (Role.EMBEDDING, Role.TOKEN_TYPES)},
        Role.EMBEDDING_NORM: "emb_ln.weight",
        **in_layers(
            "encoder.layers",
            QKV="attn.Wqkv",
            ATTENTION_OUTPUT="attn.out_proj",
            ATTENTION_SUM_NORM="norm1",
            GATE="mlp.fc12",
            UP="mlp.fc11",
            DOWN="mlp.fc2",
            FEED_FORWARD_SUM_NORM="norm2",
        ),
    },
    {
        **_BERT.defaults,
        **_sizes(30_528, 3072, 12, 2048),
        "head_dim": None,
        "hidden_act": "silu",
        "rope_theta": 1000.0,
    },
    dense_layers,
    config_keys={key: (key, own, key) for key, own in _NOMIC_KEYS.items()}
    | {"rms_norm_eps": ("layer_norm_eps", "layer_norm_epsilon", "layer_norm_eps")},
    fixed={
        **dict.fromkeys(_NOMIC_SWITCHES, (False,)),
        "activation_function": ("swiglu",),
        "rotary_emb_fraction": (1.0,),
        "rotary_emb_scale_base": (),
    },
    usual_rope={},
    prefix="",
    stacked_names={
        Role.EMBEDDING_NORM: _BERT_NAMES[Role.EMBEDDING_NORM],
        **in_layers(
            QUERY="self_attn.q_proj",
            KEY="self_attn.k_proj",
            VALUE="self_attn.v_proj",
            ATTENTION_OUTPUT="self_attn.o_proj",
            ATTENTION_SUM_NORM="post_attention_layernorm",
            GATE="mlp.gate_proj",
            UP="mlp.up_proj",
            DOWN="mlp.down_proj",
            FEED_FORWARD_SUM_NORM="post_mlp_layernorm",
        ),
    },
    biases=_NOMIC_BIASES,
    layer_norm=True,
    causal=False,
    other_parts=("cls", "pooler"),
)
NOMIC_BERT = _with_classifier(_NOMIC_BERT, "nomic_bert.", _POOLER | _CLASSIFIER, other_parts=())

_PERIOD, _ACTIVATION_KEY = "global_attn_every_n_layers", "hidden_activation"
_HEAD_POOLING_KEY, _HEAD_ACTIVATION_KEY = "classifier.pooling_type", "classifier.activation"


def _modern_layers(config: Config) -> Iterator[Layer]:
    """The embedding's norm serves as the first layer's."""
    layers = dense_layers(config)
    attention, network = next(layers)
    assert not isinstance(attention, Block)
    yield Block(attention), network
    yield from layers


def _read_modern(keys: Values, shapes: Shapes) -> Json:
    """The first layer of each period is global, where in other families the last is."""
    layers, slides = keys.count("block_count"), bool(keys.get(WINDOW_KEY))
    poolings = {code: name for name, code in POOLING_CODES.items()}
    entries = {
        "hidden_act": keys.get(_ACTIVATION_KEY, "gelu"),
        "classifier_pooling": poolings.get(keys.count(_HEAD_POOLING_KEY, POOLING_CODES["mean"])),
        "classifier_activation": keys.get(_HEAD_ACTIVATION_KEY, "gelu"),
    }
    if isinstance(keys.get(PATTERN_KEY), list):
        return entries
    period = keys.count(PATTERN_KEY, 3) if slides else 1
    kinds = [SLIDING if layer % period else FULL for layer in range(layers)]
    return entries | {_PERIOD: period, "layer_types": kinds}


def _write_modern(config: Config) -> Json:
    kinds = config.layer_types
    keys = {_ACTIVATION_KEY: config.get("hidden_act")}
    if SLIDING in kinds:
        keys[PATTERN_KEY] = [*kinds[1:], FULL].index(FULL) + 1
    if Role.CLASSIFIER in config.family.roles:
        keys[_HEAD_POOLING_KEY] = POOLING_CODES[config.get("classifier_pooling")]
        keys[_HEAD_ACTIVATION_KEY] = config.get("classifier_activation")
    return keys


def _modern_caveats(config: Config) -> list[str]:
    unread = {"the activation": activation_of(config) == "silu"}
    if Role.CLASSIFIER in config.family.roles:
        unread["the classifier's pooling"] = config.get("classifier_pooling") != "mean"
        unread["the classifier's activation"] = config.get("classifier_activation") != "gelu"
    return [
        f"llama.cpp reads {what} from the file only since 1.0; older builds give wrong results"
        for what, matters in unread.items()
        if matters
    ]


_MODERN_NORMS = frozenset(
    {
        *(Role.EMBEDDING_NORM, Role.ATTENTION_NORM, Role.FEED_FORWARD_NORM),
        *(Role.FINAL_NORM, Role.POOLER_NORM),
    }
)
_MODERN_BERT = Family(
    "modernbert",
    ("ModernBertModel", "ModernBertForMaskedLM"),
    Architecture(
        "modern-bert",
        modules={Role.GATE_UP: "ffn_up"},
        fused=frozenset({Role.QKV, Role.GATE_UP}),
        biases=frozenset(),
        window_period=3,
        free_head_width=False,
        ranks=True,
        read=_read_modern,
        write=_write_modern,
        caveats=_modern_caveats,
    ),
    {
        Role.EMBEDDING: "embeddings.tok_embeddings.weight",
        Role.EMBEDDING_NORM: "embeddings.norm.weight",
        **in_layers(
            ATTENTION_NORM="attn_norm",
            QKV="attn.Wqkv",
            ATTENTION_OUTPUT="attn.Wo",
            FEED_FORWARD_NORM="mlp_norm",
            GATE_UP="mlp.Wi",
            DOWN="mlp.Wo",
        ),
        Role.FINAL_NORM: "final_norm.weight",
    },
    {
        **_sizes(50_368, 1152, 22, 8192),
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
        "hidden_act": "gelu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "sliding_window": 128,
        _PERIOD: 3,
        "layer_types": None,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
    },
    _modern_layers,
    config_keys={
        "hidden_act": ("hidden_activation",),
        "rms_norm_eps": ("norm_eps",),
        "rope_theta": ("global_rope_theta",),
        "sliding_window": ("local_attention",),
    },
    fixed={"rope_scaling": ()},  # here it would stretch the sliding layers too
    layer_type=lambda config, layer: SLIDING if layer % config.count(_PERIOD) else FULL,
    local_rope="local_rope_theta",
    biases=frozenset({Role.CLASSIFIER}),
    bias_keys={
        "attention_bias": ATTENTION,
        "mlp_bias": FEED_FORWARD,
        "norm_bias": _MODERN_NORMS,
        "classifier_bias": frozenset({Role.POOLER}),
    },
    prefix="",
    layer_norm=True,
    causal=False,
    other_parts=("head", "decoder", "cls"),  # the last in GGUF
)
MODERN_BERT = _with_classifier(
    _MODERN_BERT,
    "model.",
    {Role.POOLER: "head.dense.weight", Role.POOLER_NORM: "head.norm.weight"} | _CLASSIFIER,
    other_parts=("decoder",),
)

_BOTH_WAYS = "use_bidirectional_attention"
_EMBEDDING_GEMMA = replace(
    GEMMA3,
    classes=("Gemma3TextModel",),
    gguf=Architecture(
        "gemma-embedding",
        window_period=6,
        has_dense_layers=True,
        read=lambda keys, shapes: {"query_pre_attn_scalar": keys.get("attention.key_length")},
        # llama.cpp needs a window even if no layer slides.
        write=lambda config: (
            {}
            if SLIDING in config.layer_types
            else {WINDOW_KEY: config.count("max_position_embeddings"), PATTERN_KEY: 1}
        ),
    ),
    names=without(GEMMA3.names, Role.HEAD),
    defaults=without(GEMMA3.defaults, "final_logit_softcapping", "tie_word_embeddings")
    | {_BOTH_WAYS: True},
    fixed=without(GEMMA3.fixed, _BOTH_WAYS),
    fits=lambda config: config.get(_BOTH_WAYS) is True,
    prefix="",
    causal=False,
    multimodal_types=(),
    other_parts=("lm_head", "output", "dense_2", "dense_3"),  # all but the first in GGUF
)
EMBEDDING_GEMMA = _with_classifier(_EMBEDDING_GEMMA, "model.", {Role.CLASSIFIER: "score.weight"})

FAMILIES = (ROBERTA, XLM_ROBERTA, BERT, NOMIC_BERT, MODERN_BERT, EMBEDDING_GEMMA)
