"""GPT-2 and gpt-oss."""

from collections.abc import Iterator

from ..family import FULL, SLIDING, Architecture, Config, Family, Json
from ..moves import Interleave
from ..ops import Layer
from ..ops.attention import Attention
from ..ops.mixture import Mixture
from ..roles import ATTENTION, EXPERTS, FEED_FORWARD, Role, unfused
from ..rope import ORIGINAL_CONTEXT
from .meta import (
    DEFAULTS,
    NAMES,
    classes,
    dense_layers,
    in_layers,
    parameters,
    sizes,
    without,
)

_NAMES = {
    Role.EMBEDDING: "wte.weight",
    Role.POSITIONS: "wpe.weight",
    **in_layers(
        "h",
        ATTENTION_NORM="ln_1",
        QKV="attn.c_attn",
        ATTENTION_OUTPUT="attn.c_proj",
        FEED_FORWARD_NORM="ln_2",
        UP="mlp.c_fc",
        DOWN="mlp.c_proj",
    ),
    Role.FINAL_NORM: "ln_f.weight",
    Role.HEAD: "lm_head.weight",
}
_BIASES = unfused(_NAMES) - {Role.EMBEDDING, Role.POSITIONS, Role.HEAD}
GPT2 = Family(
    "gpt2",
    ("GPT2LMHeadModel", "GPT2Model"),
    Architecture("gpt2", biases=_BIASES),
    _NAMES,
    without(sizes(50_257, 768, None, 12, 12, None, 1024), "num_key_value_heads")
    | {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
    dense_layers,
    config_keys={
        "hidden_size": ("hidden_size", "n_embd"),
        "intermediate_size": ("intermediate_size", "n_inner"),
        "num_hidden_layers": ("num_hidden_layers", "n_layer"),
        "num_attention_heads": ("num_attention_heads", "n_head"),
        "max_position_embeddings": ("max_position_embeddings", "n_positions"),
        "hidden_act": ("activation_function",),
        "rms_norm_eps": ("layer_norm_epsilon",),
    },
    fixed={
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    prefix="transformer.",
    biases=_BIASES,
    layer_norm=True,
    transposed=frozenset({Role.QKV, Role.ATTENTION_OUTPUT, Role.UP, Role.DOWN}),
)


def _layers(config: Config) -> Iterator[Layer]:
    for layer in range(len(config.layer_types)):
        yield Attention.of(config, layer), Mixture.of(config, activation="clamped_swiglu")


def _write(config: Config) -> Json:
    truncates = config.ropes[FULL].truncate
    inner = config.count("intermediate_size")
    return {
        "expert_feed_forward_length": inner,
        "rope.scaling.yarn_truncate": None if truncates else False,
    }


def _yarn_caveat(config: Config) -> list[str]:
    caveat = "llama.cpp rounds the range of YaRN's blend to whole pairs, and the model does not"
    return [] if config.ropes[FULL].truncate else [caveat]


_EXPERTS = parameters(
    EXPERT_GATE_UP="mlp.experts.gate_up_proj", EXPERT_DOWN="mlp.experts.down_proj"
)
_MIXTURE_BIASES = unfused(EXPERTS) | {Role.ROUTER}
GPT_OSS = Family(
    "gpt_oss",
    classes("GptOss"),
    Architecture(
        "gpt-oss",
        modules={Role.FEED_FORWARD_NORM: "post_attention_norm"},
        biases=ATTENTION | _MIXTURE_BIASES,
        window_period=2,
        head="required",
        assumes={"sliding_window": 128},
        write=_write,
        caveats=_yarn_caveat,
    ),
    without(NAMES, *FEED_FORWARD)
    | _EXPERTS
    | in_layers(ROUTER="mlp.router")
    | parameters(SINKS="self_attn.sinks"),
    {
        **without(DEFAULTS, "hidden_act"),
        **sizes(201_088, 2880, 2880, 36, 64, 8, 131_072),
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
    _layers,
    config_keys={"num_local_experts": ("num_experts", "num_local_experts")},
    fixed={"swiglu_alpha": (1.702,), "swiglu_limit": (7,), "attention_bias": (True,)},
    layer_type=lambda config, layer: FULL if layer % 2 else SLIDING,
    usual_rope={"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL_CONTEXT: 4096},
    biases=ATTENTION | _MIXTURE_BIASES,
    stacked_names=_EXPERTS,
    transposed=frozenset(_EXPERTS),
    moves={Role.EXPERT_GATE_UP: lambda op: (Interleave((op.expert_width,) * 2, op.expert_width),)},
)
FAMILIES = (GPT2, GPT_OSS)
