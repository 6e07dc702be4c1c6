"""Meta's Muse Glimmer: norms around each op, gated attention, and RoPE only within windows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..family import FULL, SLIDING, Architecture, Config, Family, Json, Shapes
from ..ops import Block, Layer, Weight
from ..ops.attention import Attention, read_windows
from ..ops.feed_forward import FeedForward
from ..roles import Role
from ..values import Values
from .meta import DEFAULTS, NAMES, POST_NORMS, in_layers, sizes

_QUERY_SCALE, _MULTIPLIER, _BASES = "qk_scale_factor", "output_multiplier", "layer_rope_theta"
_HEAD_NORMS = frozenset({Role.QUERY_NORM, Role.KEY_NORM})


@dataclass(frozen=True)
class _Attention(Attention):
    def tensors(self, width: int) -> dict[Role, Weight]:
        weights = super().tensors(width).items()
        return {role: each._replace(is_optional=role in _HEAD_NORMS) for role, each in weights}


def _settle(config: Values) -> Json:
    """Counting from the last layer, each fourth sees everything and has no RoPE."""
    layers = config.count("num_hidden_layers")
    slides = [(layers - 1 - layer) % 4 != 0 for layer in range(layers)]
    return {
        "layer_types": config.get("layer_types", [SLIDING if each else FULL for each in slides]),
        _BASES: [bool(b) for b in config.items(_BASES, layers)] if _BASES in config else slides,
        "logits_scaling": 1 / config.number(_MULTIPLIER),
    }


def _layers(config: Config) -> Iterator[Layer]:
    scale = config.number(_QUERY_SCALE) / math.sqrt(config.count("head_dim"))
    epsilon = config.number("post_norm_eps")
    for layer, turns in enumerate(config.table[_BASES]):
        own = {"scale": scale, "normed_heads": True, "gate": "by_element"}
        attention = _Attention.of(config, layer, **own, **({} if turns else {"rope": None}))
        ops = attention, FeedForward.of(config)
        yield [Block(op, *op.NORMS[:2], output_epsilon=epsilon) for op in ops]


def _norms(layers: int, head_width: int, query_scale: float) -> dict[str, list[float]]:
    """llama.cpp wants weights for the heads' norms, and the queries' scale is put in them."""
    return {
        f"blk.{layer}.{role.value}.weight": [value] * head_width
        for layer in range(layers)
        for role, value in ((Role.QUERY_NORM, query_scale), (Role.KEY_NORM, 1.0))
    }


def _read(keys: Values, shapes: Shapes) -> Json:
    layers, head_width = keys.count("block_count"), keys.count("attention.key_length")
    scale = keys.numbers("blk.0.attn_q_norm.weight", head_width)[0]
    for name, values in _norms(layers, head_width, scale).items():
        if keys.items(name, head_width) != values:
            raise keys.unsupported(name, MUSE_GLIMMER)
    if keys.get("rope.freq_base_swa") not in (None, keys.get("rope.freq_base")):
        raise keys.unsupported("rope.freq_base_swa", MUSE_GLIMMER)
    kinds = read_windows(keys, MUSE_GLIMMER.gguf, layers)["layer_types"]
    return {_QUERY_SCALE: scale, _BASES: [kind == SLIDING for kind in kinds]}


def _write(config: Config) -> Json:
    return _norms(len(config.layer_types), config.count("head_dim"), config.number(_QUERY_SCALE))


MUSE_GLIMMER = Family(
    "muse_glimmer_text",
    ("MuseGlimmerForConditionalGeneration", "MuseGlimmerModel", "MuseGlimmerTextModel"),
    Architecture(
        "muse-glimmer",
        reorders=(Attention,),
        window_period=4,
        lists_windows=True,
        head="required",
        keys={_MULTIPLIER: "logit_scale"},
        read=_read,
        write=_write,
        setting_vectors=r"blk\.[0-9]+\.attn_[qk]_norm\.weight",
    ),
    NAMES
    | POST_NORMS
    | in_layers(
        FEED_FORWARD_NORM="pre_feedforward_layernorm", ATTENTION_GATE="self_attn.gate_proj"
    ),
    {
        **DEFAULTS,
        **sizes(202_048, 6656, 19_968, 52, 32, 2, 131_072),
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "sliding_window": 2048,
        "layer_types": None,
        "final_logit_softcapping": 20.0,
        _QUERY_SCALE: 3.87,
        _MULTIPLIER: 26**-0.5,
        _BASES: None,
    },
    _layers,
    config_keys={"hidden_act": ("hidden_activation",)},
    fixed={"attention_bias": (False,)},
    spell=lambda config: {_BASES: [config.ropes[FULL].base * on for on in config.table[_BASES]]},
    settle=_settle,
    usual_rope={},
    prefix="model.language_model.",
    norms_add_one=True,
    plain_norms=frozenset({Role.FINAL_NORM}),
    unweighted_norms=_HEAD_NORMS | {Role.EMBEDDING_NORM},
    other_parts=("vision_tower", "vision_adapter", "vision_projection"),
    multimodal_types=("muse_glimmer",),
)
FAMILIES = (MUSE_GLIMMER,)
