"""A mixture of experts: a router chooses a few gated feed-forward networks for each token."""

from dataclasses import dataclass
from typing import ClassVar, Self

from ...format.errors import FormatError
from ..family import Config
from ..roles import Role
from . import Op, Weight
from .feed_forward import FeedForward, activation_of, network_weights

MAX_EXPERTS = 1 << 16  # far above any real model's
_SHARED_WIDTH = "shared_expert_intermediate_size"


@dataclass(frozen=True)
class Mixture(Op):
    KIND = "mixture"
    NORMS = FeedForward.NORMS
    GGUF_KEYS: ClassVar = {
        "num_local_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
        _SHARED_WIDTH: "expert_shared_feed_forward_length",
    }

    experts: int
    experts_used: int  # the top ones of a softmax over all
    renormalize: bool  # whether their weights are then made to add up to 1
    expert_width: int
    shared_width: int  # of an expert that every token goes through, weighed by a sigmoid; or 0
    activation: str

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(
            config.count("num_local_experts", limit=MAX_EXPERTS),
            config.count("num_experts_per_tok"),
            bool(config.table.get("norm_topk_prob", True)),
            config.count("moe_intermediate_size", config.count("intermediate_size")),
            config.count(_SHARED_WIDTH) if Role.SHARED_DOWN in config.family.roles else 0,
            activation_of(config),
        )

    def __post_init__(self) -> None:
        if self.experts_used > self.experts:
            raise FormatError(
                f"it cannot use {self.experts_used} of {self.experts} experts; "
                "mend the model's settings"
            )

    def tensors(self, width: int) -> dict[Role, Weight]:
        weights = {Role.ROUTER: Weight((self.experts, width), "matrix", "router", is_delicate=True)}
        roles = (Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN)
        weights |= network_weights(roles, width, self.expert_width, "expert_", self.experts)
        if self.shared_width:
            weights[Role.SHARED_ROUTER] = Weight((1, width), "matrix", "router", is_delicate=True)
            shared = (Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN)
            weights |= network_weights(shared, width, self.shared_width, "shared_")
        return weights
