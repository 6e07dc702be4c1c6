"""What a tensor is for, whatever a file calls it."""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple


class Role(Enum):
    """A module of a transformer. Each value is GGUF's usual name for it.

    Where a model normalises follows from the norms that it has. Llama has one before each branch
    of a layer, OLMo 2 one at the end of each branch, Gemma both, and BERT one after each sum.
    """

    EMBEDDING = "token_embd"
    POSITIONS = "position_embd"
    TOKEN_TYPES = "token_types"
    EMBEDDING_NORM = "token_embd_norm"
    LAYER_INPUT_TABLE = "per_layer_token_embd"
    LAYER_INPUT_PROJECTION = "per_layer_model_proj"
    LAYER_INPUT_NORM = "per_layer_proj_norm"
    FINAL_STREAMS_NORM = "output_hc_norm"  # these three join several residual streams at the end
    FINAL_STREAMS_DOWN = "output_hc_down"
    FINAL_STREAMS_UP = "output_hc_up"

    ATTENTION_NORM = "attn_norm"  # also before whatever takes the place of attention in a layer
    QUERY = "attn_q"
    KEY = "attn_k"
    VALUE = "attn_v"
    QKV = "attn_qkv"
    QUERY_DOWN = "attn_q_a"
    QUERY_DOWN_NORM = "attn_q_a_norm"
    QUERY_UP = "attn_q_b"
    LATENT = "attn_kv_a_mqa"
    LATENT_NORM = "attn_kv_a_norm"
    KEY_UP = "attn_k_b"
    VALUE_UP = "attn_v_b"
    KEY_VALUE_UP = "attn_kv_b"
    ATTENTION_GATE = "attn_gate"
    QKV_GATE = "attn_qkv_gate"
    SINKS = "attn_sinks"
    QUERY_NORM = "attn_q_norm"
    KEY_NORM = "attn_k_norm"
    ATTENTION_OUTPUT = "attn_output"
    SHORT_CONVOLUTION_IN = "shortconv.in_proj"
    SHORT_CONVOLUTION = "shortconv.conv"
    SHORT_CONVOLUTION_OUT = "shortconv.out_proj"
    SSM_IN = "ssm_in"
    SSM_BETA = "ssm_beta"
    SSM_ALPHA = "ssm_alpha"
    SSM_BETA_ALPHA = "ssm_beta_alpha"
    SSM_CONVOLUTION = "ssm_conv1d"
    SSM_STEP_BIAS = "ssm_dt.bias"
    SSM_A = "ssm_a"
    SSM_D = "ssm_d"
    SSM_NORM = "ssm_norm"
    SSM_OUT = "ssm_out"
    POST_ATTENTION_NORM = "post_attention_norm"  # before the branch is added to the stream
    ATTENTION_SUM_NORM = "attn_output_norm"  # after it is added

    FEED_FORWARD_NORM = "ffn_norm"
    GATE = "ffn_gate"
    UP = "ffn_up"
    GATE_UP = "ffn_gate_up"
    DOWN = "ffn_down"
    ROUTER = "ffn_gate_inp"
    ROUTER_NORM = "ffn_gate_inp.scale"
    CHOICE_BIAS = "exp_probs_b.bias"  # counts when experts are chosen, not when they are weighed
    EXPERT_NORM = "pre_ffw_norm_2"
    EXPERT_LATENT_DOWN = "ffn_latent_down"
    EXPERT_GATE = "ffn_gate_exps"
    EXPERT_UP = "ffn_up_exps"
    EXPERT_GATE_UP = "ffn_gate_up_exps"
    EXPERT_DOWN = "ffn_down_exps"
    EXPERT_SCALE = "ffn_down_exps.scale"
    EXPERT_LATENT_UP = "ffn_latent_up"
    EXPERT_OUTPUT_NORM = "post_ffw_norm_2"
    SHARED_ROUTER = "ffn_gate_inp_shexp"  # its sigmoid weighs the shared expert
    SHARED_GATE = "ffn_gate_shexp"
    SHARED_UP = "ffn_up_shexp"
    SHARED_GATE_UP = "ffn_gate_up_shexp"
    SHARED_DOWN = "ffn_down_shexp"
    SHARED_OUTPUT_NORM = "post_ffw_norm_1"
    POST_FEED_FORWARD_NORM = "post_ffw_norm"
    FEED_FORWARD_SUM_NORM = "layer_output_norm"

    LAYER_INPUT_GATE = "inp_gate"
    LAYER_INPUT_OUT = "proj"
    POST_LAYER_INPUT_NORM = "post_norm"
    LAYER_SCALE = "layer_output_scale"

    ATTENTION_STREAMS_NORM = "hc_attn_norm"
    ATTENTION_STREAMS_DOWN = "hc_attn_down"
    ATTENTION_STREAMS_INJECT = "hc_attn_inject"
    ATTENTION_STREAMS_DOWN_INJECT = "hc_attn_down_inject"
    ATTENTION_STREAMS_UP = "hc_attn_up"
    FEED_FORWARD_STREAMS_NORM = "hc_ffn_norm"
    FEED_FORWARD_STREAMS_DOWN = "hc_ffn_down"
    FEED_FORWARD_STREAMS_INJECT = "hc_ffn_inject"
    FEED_FORWARD_STREAMS_DOWN_INJECT = "hc_ffn_down_inject"
    FEED_FORWARD_STREAMS_UP = "hc_ffn_up"
    INDEXER_QUERY = "indexer.q_proj"
    INDEXER_KEY = "indexer.k_proj"
    INDEXER_QUERY_KEY = "indexer.qk_proj"
    INDEXER_QUERY_NORM = "indexer.q_norm"
    INDEXER_KEY_NORM = "indexer.k_norm"
    NGRAM_KEY = "ple_key"
    NGRAM_VALUE = "ple_value"
    NGRAM_KEY_NORM = "ple_norm_key"
    NGRAM_QUERY_NORM = "ple_norm_query"
    NGRAM_CONVOLUTION_NORM = "ple_norm_conv"
    NGRAM_CONVOLUTION = "ple_conv1d"

    # Those of a layer for multi-token prediction (MTP), besides its blocks'.
    MTP_EMBEDDING = "nextn.embed_tokens"
    MTP_EMBEDDING_NORM = "nextn.enorm"
    MTP_HIDDEN_NORM = "nextn.hnorm"
    MTP_PROJECTION = "nextn.eh_proj"
    MTP_FINAL_NORM = "nextn.shared_head_norm"
    MTP_HEAD = "nextn.shared_head_head"
    MTP_STREAMS_NORM = "nextn.hc_head_norm"
    MTP_STREAMS_DOWN = "nextn.hc_head_down"
    MTP_STREAMS_UP = "nextn.hc_head_up"

    FINAL_NORM = "output_norm"
    HEAD = "output"
    POOLER = "cls"  # a matrix and an activation, on the row that stands for a text
    POOLER_NORM = "cls.norm"
    CLASSIFIER = "cls.output"

    @property
    def has_suffix(self) -> bool:
        """Whether GGUF's name ends here, without ".weight"."""
        return self.value.endswith((".bias", ".scale")) or self in (Role.SSM_A, Role.SSM_D)


class Slot(NamedTuple):
    """One tensor's place in a model."""

    role: Role
    layer: int | None = None
    expert: int | None = None  # None also for a stack of all of a layer's experts
    bias: bool = False


# Matrices that are several others, one above the other in this order.
FUSED = {
    Role.QKV: (Role.QUERY, Role.KEY, Role.VALUE),
    Role.GATE_UP: (Role.GATE, Role.UP),
    Role.EXPERT_GATE_UP: (Role.EXPERT_GATE, Role.EXPERT_UP),
    Role.SHARED_GATE_UP: (Role.SHARED_GATE, Role.SHARED_UP),
    Role.QKV_GATE: (Role.QKV, Role.ATTENTION_GATE),
    Role.SSM_BETA_ALPHA: (Role.SSM_BETA, Role.SSM_ALPHA),
    Role.KEY_VALUE_UP: (Role.KEY_UP, Role.VALUE_UP),
    Role.INDEXER_QUERY_KEY: (Role.INDEXER_QUERY, Role.INDEXER_KEY),
    Role.ATTENTION_STREAMS_DOWN_INJECT: (
        Role.ATTENTION_STREAMS_DOWN,
        Role.ATTENTION_STREAMS_INJECT,
    ),
    Role.FEED_FORWARD_STREAMS_DOWN_INJECT: (
        Role.FEED_FORWARD_STREAMS_DOWN,
        Role.FEED_FORWARD_STREAMS_INJECT,
    ),
}
_IN_ORDER = list(Role)
OUTSIDE_LAYERS = frozenset(
    _IN_ORDER[: _IN_ORDER.index(Role.ATTENTION_NORM)]
    + _IN_ORDER[_IN_ORDER.index(Role.FINAL_NORM) :]
)
EXPERTS = frozenset({Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_GATE_UP, Role.EXPERT_DOWN})
QKV = frozenset(FUSED[Role.QKV])
ATTENTION = QKV | {Role.ATTENTION_OUTPUT}
FEED_FORWARD = frozenset({Role.GATE, Role.UP, Role.DOWN})


def unfused(roles: Iterable[Role]) -> frozenset[Role]:
    return frozenset(part for role in roles for part in FUSED.get(role, (role,)))
