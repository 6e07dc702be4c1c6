"""One model's settings, with every default and spelling resolved."""

from dataclasses import dataclass

from ..format.errors import FormatError
from .family import Family
from .roles import EXPERTS, FUSED, Role, unfused
from .rope import Rope

# Far above any real model's; they bound the work done before tensors are compared with settings.
MAX_LAYERS = 4096
MAX_EXPERTS = 1 << 16
MAX_HEAD_WIDTH = 1 << 16


@dataclass(frozen=True)
class Settings:
    family: Family
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    feed_forward: int  # the inner width of a layer without experts
    context: int
    epsilon: float
    activation: str  # "silu", "gelu" (by erf) or "gelu_tanh"
    windows: tuple[int | None, ...]  # for each layer: how many tokens one sees, itself included
    ropes: tuple[Rope | None, ...]  # for each layer
    biases: frozenset[Role]  # in terms of unfused roles
    tied_head: bool  # whether the embedding may stand in for a head that is absent
    attention_scale: float  # multiplies the scores
    attention_cap: float | None = None  # scaled scores become cap * tanh(score / cap)
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies each branch before it is added to the stream
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    experts: int = 0
    experts_used: int = 0  # the top ones of a softmax over all
    renormalize: bool = True  # whether their weights are then made to add up to 1
    expert_width: int = 0
    shared_expert_width: int = 0
    token_types: int = 0
    pooling: str | None = None  # of an embedding model: "mean", "cls", "lasttoken", "max", …

    def __post_init__(self) -> None:
        odd_pairs = any(rope and (rope.width % 2 or not rope.width) for rope in self.ropes)
        too_wide = any(rope and rope.width > self.head_width for rope in self.ropes)
        if self.heads % self.kv_heads or odd_pairs or too_wide:
            raise FormatError(
                f"{self.heads} heads of width {self.head_width} cannot share {self.kv_heads} key "
                "heads with RoPE; mend the model's settings"
            )
        if self.experts_used > self.experts:
            raise FormatError(
                f"it cannot use {self.experts_used} of {self.experts} experts; "
                "mend the model's settings"
            )

    @property
    def max_positions(self) -> int:
        """YaRN is usually added to a config that keeps the context length from before."""
        stretched = (rope for rope in set(self.ropes) if rope and rope.kind == "yarn")
        return max([self.context, *(int(r.original_context * r.factor) for r in stretched)])

    def has(self, role: Role) -> bool:
        """Whether the model has this module, on its own or as a part of a fused one."""
        return unfused([role]) <= unfused(self.family.names)

    def has_bias(self, role: Role) -> bool:
        return unfused([role]) <= self.biases

    def shape(self, role: Role) -> tuple[int, ...]:
        """Give a weight's shape: (outputs, inputs) for a matrix, and of one expert for those."""
        if role in FUSED:
            return sum(self.shape(part)[0] for part in FUSED[role]), self.width
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        inner = self.feed_forward
        if role in EXPERTS:
            inner = self.expert_width
        elif role in (Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN):
            inner = self.shared_expert_width
        match role:
            case Role.EMBEDDING | Role.HEAD:
                return self.vocabulary, self.width
            case Role.POSITIONS:
                return self.context, self.width
            case Role.TOKEN_TYPES:
                return self.token_types, self.width
            case Role.QUERY:
                return queries, self.width
            case Role.KEY | Role.VALUE:
                return keys, self.width
            case Role.ATTENTION_OUTPUT:
                return self.width, queries
            case Role.QUERY_NORM | Role.KEY_NORM if not self.family.norms_span_heads:
                return (self.head_width,)
            case Role.QUERY_NORM:
                return (queries,)
            case Role.KEY_NORM:
                return (keys,)
            case Role.ROUTER:
                return self.experts, self.width
            case Role.SHARED_ROUTER:
                return 1, self.width
            case Role.DOWN | Role.EXPERT_DOWN | Role.SHARED_DOWN:
                return self.width, inner
            case Role.GATE | Role.EXPERT_GATE | Role.SHARED_GATE:
                return inner, self.width
            case Role.UP | Role.EXPERT_UP | Role.SHARED_UP:
                return inner, self.width
        return (self.width,)
