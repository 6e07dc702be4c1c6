"""Llama, from which the other families say how they differ, and the words that they say it in."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..family import CLASSIFIER_CLASS, MTP_LAYERS, Architecture, Config, Family, Json, Shapes
from ..ops import Layer
from ..ops.attention import WINDOW_KEY, Attention
from ..ops.feed_forward import FeedForward
from ..ops.mixture import Mixture
from ..roles import ATTENTION, FEED_FORWARD, Role
from ..values import Values

_MAX_LABELS = 1 << 20
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def in_layers(stem: str = "layers", **modules: str) -> dict[Role, str]:
    return {Role[role]: f"{stem}.{{layer}}.{name}.weight" for role, name in modules.items()}


def parameters(stem: str = "layers", **names: str) -> dict[Role, str]:
    """Name tensors that are not called a module's "weight"."""
    return {Role[role]: f"{stem}.{{layer}}.{name}" for role, name in names.items()}


def experts(block: str, *names: str) -> dict[Role, str]:
    """Name a router, and the gate, up and down of experts that are stored apart."""
    gate, up, down = (f"{block}.experts.{{expert}}.{name}" for name in names or _PROJECTIONS)
    return in_layers(ROUTER=f"{block}.gate", EXPERT_GATE=gate, EXPERT_UP=up, EXPERT_DOWN=down)


def shared_expert(block: str) -> dict[Role, str]:
    gate, up, down = (f"{block}.{name}" for name in _PROJECTIONS)
    return in_layers(SHARED_GATE=gate, SHARED_UP=up, SHARED_DOWN=down)


def stacked_experts(block: str, router: str = "gate") -> dict[Role, str]:
    return in_layers(ROUTER=f"{block}.{router}") | {
        Role.EXPERT_GATE_UP: f"layers.{{layer}}.{block}.experts.gate_up_proj",
        Role.EXPERT_DOWN: f"layers.{{layer}}.{block}.experts.down_proj",
    }


def without(table: Mapping[Any, Any], *keys: Any) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def classes(stem: str) -> tuple[str, ...]:
    return f"{stem}ForCausalLM", f"{stem}Model"


def sizes(*numbers: int | None) -> dict[str, Any]:
    """Name a family's default vocabulary, width, feed-forward width, layers, heads, and so on."""
    keys = (
        *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
        *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
    )
    return dict(zip(keys, numbers, strict=True))


def dense_layers(config: Config, **attention: Any) -> Iterator[Layer]:
    for layer in range(len(config.layer_types)):
        yield Attention.of(config, layer, **attention), FeedForward.of(config)


def mixture_layers(config: Config, **attention: Any) -> Iterator[Layer]:
    for layer in range(len(config.layer_types)):
        yield Attention.of(config, layer, **attention), Mixture.of(config)


def classifier(family: Family, names: Mapping[Role, str], **own: Any) -> Family:
    """Return the family as transformers' sequence classifier. `names` are those of its head."""
    return replace(
        family,
        classes=(family.classes[-1].partition("For")[0].removesuffix("Model") + CLASSIFIER_CLASS,),
        names=without(family.names, Role.HEAD) | dict(names),
        defaults={**family.defaults, "id2label": None, "num_labels": None},
        settle=_settle_labels,
        spell=lambda config: {"label2id": {name: n for n, name in enumerate(config.labels)}},
        **own,
    )


def _settle_labels(config: Values) -> Json:
    stated = config.section("id2label").table
    count = len(stated) or config.count("num_labels", 2, limit=_MAX_LABELS)
    if config.get("classifier_pooling", "cls") not in ("cls", "mean"):
        raise config.wrong("classifier_pooling", '"cls" or "mean"')
    labels = {str(n): str(stated.get(str(n), f"LABEL_{n}")) for n in range(count)}
    return {"id2label": labels, "num_labels": count}


def mtp_caveat(config: Config) -> list[str]:
    caveat = "the file keeps the model's MTP layer, so only llama.cpp 1.0 and later builds load it"
    return [caveat] if config.get(MTP_LAYERS) else []


def ignoring_window(keys: Values, shapes: Shapes) -> Json:
    """Some files state a sliding window that llama.cpp does not apply to their architecture."""
    keys.get(WINDOW_KEY)
    return {}


NAMES = {
    Role.EMBEDDING: "embed_tokens.weight",
    **in_layers(
        ATTENTION_NORM="input_layernorm",
        QUERY="self_attn.q_proj",
        KEY="self_attn.k_proj",
        VALUE="self_attn.v_proj",
        ATTENTION_OUTPUT="self_attn.o_proj",
        FEED_FORWARD_NORM="post_attention_layernorm",
        GATE="mlp.gate_proj",
        UP="mlp.up_proj",
        DOWN="mlp.down_proj",
    ),
    Role.FINAL_NORM: "norm.weight",
    Role.HEAD: "lm_head.weight",
}
HEAD_NORMS = in_layers(QUERY_NORM="self_attn.q_norm", KEY_NORM="self_attn.k_norm")
POST_NORMS = in_layers(
    POST_ATTENTION_NORM="post_attention_layernorm",
    POST_FEED_FORWARD_NORM="post_feedforward_layernorm",
)
# Those of Meta's own releases.
META_NAMES = {
    Role.EMBEDDING: "tok_embeddings.weight",
    **in_layers(
        ATTENTION_NORM="attention_norm",
        QUERY="attention.wq",
        KEY="attention.wk",
        VALUE="attention.wv",
        ATTENTION_OUTPUT="attention.wo",
        FEED_FORWARD_NORM="ffn_norm",
        GATE="feed_forward.w1",
        UP="feed_forward.w3",
        DOWN="feed_forward.w2",
    ),
    Role.FINAL_NORM: "norm.weight",
    Role.HEAD: "output.weight",
}
DEFAULTS = sizes(32_000, 4096, 11_008, 32, 32, None, 2048) | {
    "head_dim": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
}

LLAMA = Family(
    "llama",
    (*classes("Llama"), "Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"),
    Architecture(
        "llama",
        reorders=(Attention,),
        biases=ATTENTION | FEED_FORWARD,
        rope_tensors=("llama3", "longrope"),
        claims=lambda keys: not keys.get("expert_count"),
        read=ignoring_window,
    ),
    NAMES,
    DEFAULTS | {"attention_bias": False, "mlp_bias": False},
    dense_layers,
    other_parts=("vision_model", "connector"),
    multimodal_types=("idefics3", "smolvlm"),
)
FAMILIES = (LLAMA,)
