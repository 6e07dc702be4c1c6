"""GPT-2."""

from ..family import Architecture, Family
from ..roles import Role, unfused
from .meta import dense_layers, in_layers, sizes, without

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
FAMILIES = (GPT2,)
