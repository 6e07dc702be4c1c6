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

    ATTENTION_NORM = "attn_norm"  # also before whatever takes the place of attention in a layer
    QUERY = "attn_q"
    KEY = "attn_k"
    VALUE = "attn_v"
    QKV = "attn_qkv"
    QUERY_NORM = "attn_q_norm"
    KEY_NORM = "attn_k_norm"
    ATTENTION_OUTPUT = "attn_output"
    SHORT_CONVOLUTION_IN = "shortconv.in_proj"
    SHORT_CONVOLUTION = "shortconv.conv"
    SHORT_CONVOLUTION_OUT = "shortconv.out_proj"
    POST_ATTENTION_NORM = "post_attention_norm"  # before the branch is added to the stream
    ATTENTION_SUM_NORM = "attn_output_norm"  # after it is added

    FEED_FORWARD_NORM = "ffn_norm"
    GATE = "ffn_gate"
    UP = "ffn_up"
    GATE_UP = "ffn_gate_up"
    DOWN = "ffn_down"
    ROUTER = "ffn_gate_inp"
    EXPERT_GATE = "ffn_gate_exps"
    EXPERT_UP = "ffn_up_exps"
    EXPERT_GATE_UP = "ffn_gate_up_exps"
    EXPERT_DOWN = "ffn_down_exps"
    SHARED_ROUTER = "ffn_gate_inp_shexp"  # its sigmoid weighs the shared expert
    SHARED_GATE = "ffn_gate_shexp"
    SHARED_UP = "ffn_up_shexp"
    SHARED_DOWN = "ffn_down_shexp"
    POST_FEED_FORWARD_NORM = "post_ffw_norm"
    FEED_FORWARD_SUM_NORM = "layer_output_norm"

    FINAL_NORM = "output_norm"
    HEAD = "output"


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
}
BEFORE_LAYERS = (Role.EMBEDDING, Role.POSITIONS, Role.TOKEN_TYPES, Role.EMBEDDING_NORM)
AFTER_LAYERS = (Role.FINAL_NORM, Role.HEAD)
EXPERTS = frozenset({Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_GATE_UP, Role.EXPERT_DOWN})
QKV = frozenset(FUSED[Role.QKV])
ATTENTION = QKV | {Role.ATTENTION_OUTPUT}
FEED_FORWARD = frozenset({Role.GATE, Role.UP, Role.DOWN})


def unfused(roles: Iterable[Role]) -> frozenset[Role]:
    return frozenset(part for role in roles for part in FUSED.get(role, (role,)))
